"""Builds one rank's layers of SGLang, or of its stand-in, and loads them through the adapter."""

import json
from importlib.util import find_spec
from types import SimpleNamespace

import torch
from safetensors.torch import save_file

import sglang_stand_in
import sprat

if find_spec("sglang") is None:
    sglang_stand_in.install()

from sglang.srt import runtime_context
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.server_args import ServerArgs

from sprat.devices import resolve
from sprat.hosts.engine.hybrid import Rank
from sprat.hosts.engine.options import Options
from sprat.hosts.engine.source import Source
from sprat.hosts.sglang import scaling, weights
from sprat.hosts.sglang.methods import SpratConfig

EXPERTS = "mlp.experts"
_FUSED = {
    "qkv_proj": {"q_proj": "q", "k_proj": "k", "v_proj": "v"},
    "gate_up_proj": {"gate_proj": 0, "up_proj": 1},
    "fused_qkvg_proj": {"q_proj": 0, "k_proj": 1, "v_proj": 2, "g_proj": 3},
}


class InMemory:
    """A checkpoint of weights that are in memory, and perhaps one layer of experts."""

    dialect, folder = "any", "memory"

    def __init__(self, experts=None, **weights):
        self._experts, self.weight = experts, weights.get
        self.modules, self.unquantized_tensors, self.config = list(weights), [], {}
        self.expert_layers = [EXPERTS] if experts else []
        self.bias = self.kv_scales = lambda name: None
        self.native = SimpleNamespace(
            release_pages=lambda: None, expert_contents=lambda prefix: ([], []), tensor=self.tensor
        )

    def tensor(self, name):
        raise sprat.Error(name)

    def experts(self, prefix):
        absent = [None] * len(self._experts["up"])
        biases = dict.fromkeys(("gate_bias", "up_bias", "down_bias"), absent)
        return biases | {"activation": "silu"} | self._experts


def on_disk(folder, tensors, **config):
    folder.mkdir(exist_ok=True)
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return sprat.Checkpoint(folder)


def become_rank(rank=0, tp=1, ep=1, dp=1):
    runtime_context.reset_context()
    arguments = ServerArgs(model_path="dummy", tp_size=tp, ep_size=ep, attn_dp_size=dp)
    runtime_context.publish(
        arguments, role="test", ranks=runtime_context.SpawnRanks(world_rank=rank)
    )


def load(checkpoint, layers, block=None, device="cpu", scales_cache=False, **options):
    """`layers` maps each path to a function of `quant_config` and `prefix`. Returns the model."""
    source = Source(checkpoint, Options(**{"activations": "wide"} | options))
    config, model = SpratConfig(source, scales_cache=scales_cache), torch.nn.Module()
    for path, build in layers.items():
        parent = model
        for name in path.split(".")[:-1]:
            if not hasattr(parent, name):
                parent.add_module(name, (block or torch.nn.Module)())
            parent = getattr(parent, name)
        with torch.device(device):
            parent.add_module(path.split(".")[-1], build(quant_config=config, prefix=path))
    scaling.apply_once(model)
    _load_weights(dict(model.named_parameters()), weights.tensors_for(model, source))
    weights.pack(model, source, Rank(resolve(device)))
    return model


def _load_weights(parameters, tensors):
    """As a model of SGLang does, it renames tensors and passes over unknown ones."""
    for stored, tensor in tensors:
        choices = {stored: ()}
        for fused, parts in _FUSED.items():
            choices |= {stored.replace(p, fused): (i,) for p, i in parts.items() if p in stored}
        if (down := ".0.down_proj.weight") in stored and "experts" in stored:
            choices = {stored.replace(down, ".w2_weight"): (stored, "w2", 0)}
        for name, arguments in choices.items():
            if name in parameters:
                parameters[name].weight_loader(parameters[name], tensor, *arguments)
                break


def run_linear(layer, x):
    """Without the exchange between ranks."""
    return layer.quant_method.apply(layer, x, layer.bias)


def experts_layer(count, hidden, width, **options):
    options = {"layer_id": 0, "top_k": 2} | options
    return {EXPERTS: lambda **host: FusedMoE(count, hidden, width, **options, **host)}


def run_experts(model, x, ids, routing_weights):
    layer = model.get_submodule(EXPERTS)
    routes = StandardTopKOutput(routing_weights, ids.int(), None)
    return layer.run_moe_core(layer.dispatcher.dispatch(x, routes)).hidden_states
