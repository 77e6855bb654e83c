"""The little of SGLang that sprat's adapter meets, so that its logic is tested without SGLang.

`make test-sglang` runs the same tests of layers on the real classes.
"""

import pkgutil
import sys
from collections import defaultdict, namedtuple
from contextlib import suppress
from importlib.metadata import entry_points
from types import ModuleType, SimpleNamespace
from typing import ClassVar

import torch

_MODULES = """
    version srt.server_args srt.runtime_context srt.plugins.hook_registry srt.eplb.expert_location
    srt.layers.linear srt.layers.radix_attention srt.layers.quantization.base_config
    srt.layers.quantization.kv_cache srt.layers.quantization.unquant srt.layers.moe.topk
    srt.layers.moe.fused_moe_triton.layer srt.layers.moe.token_dispatcher
"""

__version__ = "1.0.1"
QUANTIZATION_METHODS = {"fp8": None, "awq": None}
QUANTIZATION_CHOICES = list(QUANTIZATION_METHODS)
add_quantization_method_choices = QUANTIZATION_CHOICES.extend
HookType = SimpleNamespace(AROUND="around", AFTER="after")
ServerArgs = SpawnRanks = SimpleNamespace
StandardCombineInput = namedtuple("StandardCombineInput", "hidden_states")
StandardTopKOutput = namedtuple("StandardTopKOutput", "topk_weights topk_ids router_logits")
_parallel = SimpleNamespace()


def install():
    """Every module of the stand-in has all of its names."""
    names = {key: value for key, value in globals().items() if not key.startswith("__")}
    for module in _MODULES.split():
        words = ["sglang", *module.split(".")]
        for name in (".".join(words[: end + 1]) for end in range(len(words))):
            sys.modules[name] = ModuleType(name)
            vars(sys.modules[name]).update(names, __version__=__version__)


class HookRegistry:
    _hooks: ClassVar = defaultdict(list)
    _patched: ClassVar = set()

    @classmethod
    def register(cls, target, hook, kind):
        cls._hooks[target].append((kind, hook, None))

    @classmethod
    def apply_hooks(cls):
        """It only notes which targets exist."""
        for target in cls._hooks:
            with suppress(ImportError, AttributeError):
                pkgutil.resolve_name(target)
                cls._patched.add(target)


def load_plugins():
    for plugin in entry_points(group="sglang.srt.plugins"):
        plugin.load()()


def publish(arguments, role, ranks):
    size, rank = arguments.tp_size, ranks.world_rank
    per_expert, per_batch = size // arguments.ep_size, size // arguments.attn_dp_size
    vars(_parallel).update(tp_size=size, moe_ep_size=arguments.ep_size, moe_tp_size=per_expert)
    _parallel.moe_ep_rank, _parallel.moe_tp_rank = divmod(rank, per_expert)
    _parallel.groups = {"tp": (rank, size), "attn_tp": (rank % per_batch, per_batch)}


def reset_context():
    vars(_parallel).clear()


def get_parallel():
    return _parallel


def get_global_expert_location_metadata():
    return None


class QuantizationConfig:
    def __init__(self):
        self.packed_modules_mapping = {}


class LinearMethodBase:
    pass


class FusedMoEMethodBase:
    pass


class UnquantizedLinearMethod:
    def create_weights(self, layer, inputs, outputs, *sizes, **attributes):
        layer.weight = torch.nn.Parameter(torch.empty(sum(outputs), inputs), requires_grad=False)
        vars(layer.weight).update(attributes)

    def apply(self, layer, x, bias=None):
        return torch.nn.functional.linear(x, layer.weight, bias)


class BaseKVCacheMethod:
    def __init__(self, config):
        pass


class RadixAttention(torch.nn.Module):
    def __init__(self, *sizes, layer_id, quant_config):
        super().__init__()
        self.quant_method = quant_config.get_quant_method(self, "")
        self.k_scale = self.v_scale = None
        if self.quant_method is not None:
            self.k_scale, self.v_scale = torch.tensor(-1.0), torch.tensor(-1.0)


class LinearBase(torch.nn.Module):
    def __init__(self, inputs, outputs, bias=True, *, quant_config, prefix, parallel_group="tp"):
        super().__init__()
        self.rank, self.ranks = _parallel.groups[parallel_group]
        sizes = outputs if isinstance(outputs, list) else [outputs]
        self.input_size, self.output_size = inputs, sum(sizes)
        columns, self.rows = self.divide(inputs, sizes)
        self.quant_method = quant_config.get_quant_method(self, prefix)
        dtype = torch.get_default_dtype()
        self.quant_method.create_weights(
            self, columns, self.rows, inputs, sum(sizes), dtype, weight_loader=self.load
        )
        self.bias = torch.nn.Parameter(torch.zeros(sum(self.rows))) if bias else None
        if bias:
            self.bias.weight_loader = self.load

    def divide(self, inputs, sizes):
        return inputs, [size // self.ranks for size in sizes]

    def load(self, parameter, tensor, part=0, rank=None):
        rows = self.rows[part]
        target = parameter.data.narrow(0, sum(self.rows[:part]), rows)
        target.copy_(tensor.narrow(0, rows * (self.rank if rank is None else rank), rows))


ColumnParallelLinear = MergedColumnParallelLinear = LinearBase


class QKVParallelLinear(LinearBase):
    def __init__(self, hidden, head, heads, kv_heads, **options):
        self.replicas = max(_parallel.groups[options.get("parallel_group", "tp")][1] // kv_heads, 1)
        super().__init__(hidden, [head * heads, *2 * [head * kv_heads * self.replicas]], **options)

    def load(self, parameter, tensor, part):
        rank = self.rank if part == "q" else self.rank // self.replicas
        super().load(parameter, tensor, "qkv".index(part), rank)


class RowParallelLinear(LinearBase):
    def divide(self, inputs, sizes):
        return inputs // self.ranks, sizes

    def load(self, parameter, tensor):
        parameter.data.copy_(tensor.chunk(self.ranks, 1)[self.rank] if tensor.ndim > 1 else tensor)


class FusedMoE(torch.nn.Module):
    uses_expert_location = use_presharded_weights = False
    should_fuse_routed_scaling_factor_in_topk = False

    def __init__(self, count, hidden, width, *, quant_config, prefix, **options):
        super().__init__()
        self.num_experts, self.hidden_size, self.top_k = count, hidden, options["top_k"]
        self.with_bias = options.get("with_bias", False)
        self.num_fused_shared_experts = options.get("num_fused_shared_experts", 0)
        self.moe_tp_rank, self.moe_tp_size = _parallel.moe_tp_rank, _parallel.moe_tp_size
        local = count // _parallel.moe_ep_size
        self.local = range(local * _parallel.moe_ep_rank, local * (_parallel.moe_ep_rank + 1))
        defaults = dict.fromkeys(
            [
                "gemm1_alpha",
                "gemm1_beta",
                "gemm1_clamp_limit",
                "swiglu_limit",
                "routed_scaling_factor",
                "no_combine",
                "no_combine_rows",
            ]
        )
        defaults |= {"activation": "silu", "is_gated": True, "apply_router_weight_on_input": False}
        self.moe_runner_config = SimpleNamespace(**defaults | options)
        self.quant_method = quant_config.get_quant_method(self, prefix)
        self.quant_method.create_weights(
            self, local, hidden, width // self.moe_tp_size, None, moe_intermediate_size=width
        )
        self.quant_method.create_moe_runner(self, self.moe_runner_config)
        self.dispatcher = SimpleNamespace(dispatch=self._dispatch)

    def _weight_loader_expert_ids(self, parameter, expert):
        return [self.local.index(expert)] if expert in self.local else []

    def _dispatch(self, x, routes):
        ids = routes.topk_ids - self.local.start
        ids = ids.where((ids >= 0) & (ids < len(self.local)), -1)
        return SimpleNamespace(hidden_states=x, topk_output=routes._replace(topk_ids=ids))

    def run_moe_core(self, dispatch_output):
        return self.quant_method.apply(layer=self, dispatch_output=dispatch_output)
