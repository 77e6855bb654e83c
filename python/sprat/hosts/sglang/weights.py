"""Fills a model that SGLang has built on sprat's methods."""

import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.layers.quantization.kv_cache import BaseKVCacheMethod

from sprat.errors import Error
from sprat.hosts.engine import hybrid
from sprat.hosts.engine.experts import ExpertsShare
from sprat.hosts.engine.hybrid import Rank
from sprat.hosts.engine.linear import LinearShard
from sprat.hosts.engine.source import Source
from sprat.hosts.sglang import refusals
from sprat.hosts.sglang.methods import DenseMethod, SpratLinearMethod, SpratMoEMethod
from sprat.placement import LayerSize

_log = logging.getLogger("sprat")


def tensors_for(model: torch.nn.Module, source: Source) -> Iterator[tuple[str, torch.Tensor]]:
    """What the model's `load_weights` is given. `pack` then finishes the job."""
    for _, layer, _ in _layers(model, SpratLinearMethod):
        layer.weight.sheet.awaits_loader = False
    # SGLang passes over a missing tensor in silence, so each leaves a trace.
    for _, parameter in _loaded_by_sglang(model):
        parameter.data.fill_(torch.nan)
    shapes = [method.shape(layer) for _, layer, method in _layers(model, SpratMoEMethod)]
    return source.tensors(torch.get_default_dtype(), max(shapes, default=None))


def pack(model: torch.nn.Module, source: Source, rank: Rank) -> None:
    for name, parameter in _loaded_by_sglang(model):
        if parameter.isnan().any():
            raise Error(f"{name}: the checkpoint lacks this tensor or a part of it, or it has NaN")
    schemes = Counter([*_pack_linear_layers(model, source), *_pack_experts(model, source, rank)])
    for path, layer, _ in _layers(model, BaseKVCacheMethod):
        if scales := source.cache_scales(path.rpartition(".")[0]):
            layer.k_scale.data.fill_(scales[0])
            layer.v_scale.data.fill_(scales[1])
    # SGLang answers a request to update the weights with this, before it changes any.
    model._derived_weight_cache_error = refusals.RELOAD  # type: ignore[assignment]
    _log.info("sprat runs %s", ", ".join(f"{n} {s}" for s, n in schemes.items()) or "no layer")


def _pack_linear_layers(model: torch.nn.Module, source: Source) -> Iterator[str]:
    for _, layer, method in _layers(model, SpratLinearMethod):
        matrix = layer.weight
        for weight in matrix.sheet.sources():
            if getattr(layer, "bias", None) is None and source.has_bias(weight.name):
                raise Error(f"{weight.name}.bias is stored, but this model's layer has no bias")
        method.shard = LinearShard(matrix, source.options)
        # It has no storage, so whatever walks the parameters must not meet it.
        del layer.weight
        vars(layer)["weight"] = matrix
        source.checkpoint.native.release_pages()
        yield f"{'+'.join(dict.fromkeys(method.shard.layer.schemes))} linear layers"


def _pack_experts(model: torch.nn.Module, source: Source, rank: Rank) -> Iterator[str]:
    """They come last, and get the GPU memory that the other layers leave."""
    checkpoint, options = source.checkpoint, source.options
    shares = {}
    for _, layer, method in _layers(model, SpratMoEMethod):
        if (share := method.share(layer)).experts:
            shares[method] = share
            rank = rank._replace(top_k=layer.top_k or rank.top_k)

    def size_of(share: ExpertsShare) -> LayerSize:
        stored = checkpoint.experts(share.prefix)
        share.check(stored)
        return share.size(stored, options)

    placed = hybrid.place(options.gpu_experts, list(shares.values()), size_of, rank)
    for (method, share), where in zip(shares.items(), placed, strict=True):
        method.moe = share.pack(checkpoint.experts(share.prefix), rank.device, options, **where)
        checkpoint.native.release_pages()
        split = f" with {len(where['gpu_experts'])} on the GPU" if where else ""
        yield f"{'+'.join(method.moe.schemes)} layers of {len(share.experts)} experts{split}"


def _loaded_by_sglang(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """The dense tensors of quantized layers."""
    for _, layer, method in _layers(model, (SpratLinearMethod, DenseMethod)):
        if isinstance(method, DenseMethod):
            yield f"{method.name}.weight", layer.weight
        if (bias := getattr(layer, "bias", None)) is not None:
            yield f"{method.name}.bias", bias


def _layers(model: torch.nn.Module, kinds: Any) -> list[tuple[str, Any, Any]]:
    """The path, module and method of each layer whose method is of these classes."""
    found = []
    for path, module in model.named_modules():
        method = getattr(module, "quant_method", None)
        method = getattr(method, "gpu_method", method)  # The --kt-* flags wrap it.
        if isinstance(method, kinds):
            found.append((path, module, method))
    return found
