"""Divides a model's experts between a GPU and the CPU."""

import itertools
import logging
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers import PreTrainedModel

from sprat import placement
from sprat.errors import Error, explained
from sprat.hosts.transformers.host_experts import HostExperts
from sprat.linear import Linear
from sprat.moe import Moe

_log = logging.getLogger("sprat")

#: One choice for every layer, or a choice for each layer's path.
ModelGpuExperts = placement.GpuExperts | Mapping[str, placement.GpuExperts]

#: Modules that stand between a block's experts and the residual stream, or scale what it adds.
_AFTER_EXPERTS = ("post_feedforward_layernorm", "post_mlp_layernorm", "post_moe_norm")
#: How many tensors of the widest kind a prompt has alive at once, with norms working in float32.
_LIVE_ACTIVATIONS = 8
_ROUTE_COUNTS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")


class HybridPlan:
    """`load`'s options for hybrid layers, checked against the model before any weight is read."""

    def __init__(
        self,
        skeleton: PreTrainedModel,
        experts: dict[str, HostExperts],
        device: torch.device,
        gpu_experts: ModelGpuExperts | None,
        max_context: int | None,
        cpu_threads: int | None,
        deferred: int | None,
    ) -> None:
        self._config = skeleton.config.get_text_config()
        self._experts, self._device = experts, device
        self._threads = _count("cpu_threads", cpu_threads, 1)
        self._deferred = _count("max_deferred_experts_per_token", deferred, 0)
        #: The tokens for which `auto` leaves room.
        self.max_context = _count("max_context", max_context, 1)
        self._was_asked = gpu_experts is not None
        self._ids = None if gpu_experts is None else self._listed(gpu_experts)
        if self._deferred:
            _check_can_defer(skeleton, experts)

    @property
    def needs_budget(self) -> bool:
        return self._ids is None and bool(self._experts) and self._device.type == "cuda"

    def fit(
        self, model: PreTrainedModel, sizes: list[placement.LayerSize], has_fp8_cache: bool
    ) -> None:
        """Chooses the counts, once the linear layers have taken their part of the GPU."""
        longest = (
            getattr(self._config, "max_position_embeddings", None) or placement.DEFAULT_CONTEXT
        )
        tokens = self.max_context or min(longest, placement.DEFAULT_CONTEXT)
        cache = _cache_values(self._config, tokens) * (1 if has_fp8_cache else model.dtype.itemsize)
        reserved = _bytes_to_move(model) + cache + _activation_bytes(model, self._config, tokens)
        routes = [getattr(self._config, name, None) for name in _ROUTE_COUNTS]
        top_k = next((count for count in routes if isinstance(count, int)), 8)
        count = placement.experts_that_fit(sizes, self._device, reserved, tokens, top_k)
        self._ids = {path: placement.ids_of(count, e.count) for path, e in self._experts.items()}
        if count < (most := max(size.experts for size in sizes)):
            _log.log(
                logging.INFO if self._was_asked else logging.WARNING,
                "the model is too large for %s, so %d of each layer's %d experts go there and the "
                "rest run on the CPU, which leaves room for %d tokens of context",
                *(self._device, count, most, tokens),
            )

    def options_for(self, path: str) -> dict[str, Any]:
        """Keyword arguments of `Moe`."""
        return {
            "gpu_experts": None if self._ids is None else self._ids[path],
            "cpu_threads": self._threads,
        }

    def link(self, model: PreTrainedModel) -> None:
        """Each layer defers to the next one that has experts on the CPU, so the last never does."""
        if not self._deferred:
            return
        layers = [m for m in model.modules() if isinstance(m, Moe) and m.host_nbytes > 0]
        for layer, following in itertools.pairwise(layers):
            layer.defer_to(following, self._deferred)

    def _listed(self, gpu_experts: ModelGpuExperts) -> dict[str, list[int]] | None:
        """None for `auto`."""
        if isinstance(gpu_experts, Mapping):
            if odd := set(gpu_experts) ^ set(self._experts):
                raise Error(
                    f"gpu_experts {'lacks' if min(odd) in self._experts else 'names'} {min(odd)}, "
                    "needed the path of each layer of experts and no other"
                )
            wanted = {path: placement.checked(choice) for path, choice in gpu_experts.items()}
        else:
            choice = placement.checked(gpu_experts)
            if choice == "auto":
                return None
            if not self._experts:
                raise Error("gpu_experts is given, but this model has no layers of fused experts")
            wanted = dict.fromkeys(self._experts, choice)
        ids = {}
        for path, choice in wanted.items():
            if isinstance(choice, str):
                raise Error(f"gpu_experts has auto for {path}; auto is for the whole model")
            ids[path] = placement.ids_of(choice, self._experts[path].count)
            if ids[path] and self._device.type != "cuda":
                raise Error("gpu_experts puts experts on a GPU, but the device is cpu; use cuda")
        return ids


def _count(name: str, value: int | None, least: int) -> int | None:
    with explained(f"{name} is {value!r}"):
        if value is not None and operator.index(value) < least:
            raise Error(f"{name} is {value}, needed {least} or more")
    return value


def _check_can_defer(skeleton: PreTrainedModel, experts: dict[str, HostExperts]) -> None:
    """A late sum stands in for the real one only if both are simply added to the residual."""
    hidden = getattr(skeleton.config.get_text_config(), "hidden_size", None)
    if not experts:
        raise Error("max_deferred_experts_per_token is given, but this model has no fused experts")
    if (
        skeleton.config.is_encoder_decoder
        or any(layer.shape[1] != hidden for layer in experts.values())
        or any(name in path for path, _ in skeleton.named_modules() for name in _AFTER_EXPERTS)
    ):
        raise Error(
            f"cannot defer experts in {type(skeleton).__name__}, which does not add their output "
            "straight to one residual stream"
        )


def _bytes_to_move(model: PreTrainedModel) -> int:
    """Of what is still on the CPU. Stand-ins have next to no storage."""
    tensors = itertools.chain(model.parameters(), model.buffers())
    storages = [tensor.untyped_storage() for tensor in tensors if tensor.device.type == "cpu"]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _cache_values(config: Any, tokens: int) -> int:
    """In the keys and values of one sequence, with a layer more for the copy that growing makes."""
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    per_token = heads * (getattr(config, "qk_head_dim", size) + getattr(config, "v_head_dim", size))
    kinds: Sequence[str] = getattr(config, "layer_types", None) or [""] * config.num_hidden_layers
    window = min(getattr(config, "sliding_window", None) or tokens, tokens)
    held = sum(window if "sliding" in kind else tokens for kind in kinds if "linear" not in kind)
    return int(per_token * (held + tokens))


def _activation_bytes(model: PreTrainedModel, config: Any, tokens: int) -> int:
    """Of a prompt's pass through one block. The head sees only the last token."""
    widths = [m.in_features for m in model.modules() if isinstance(m, Linear)]
    return int(
        _LIVE_ACTIVATIONS * tokens * max(config.hidden_size, *widths, 0) * model.dtype.itemsize
    )
