"""sprat as one of SGLang's quantization methods."""

from __future__ import annotations

from typing import Any

import torch
from sglang.srt.eplb.expert_location import get_global_expert_location_metadata
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.quantization.base_config import (
    FusedMoEMethodBase,
    LinearMethodBase,
    QuantizationConfig,
)
from sglang.srt.layers.quantization.kv_cache import BaseKVCacheMethod
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.runtime_context import get_parallel

from sprat.errors import Error
from sprat.hosts.engine.experts import ExpertsShare
from sprat.hosts.engine.linear import LinearShard
from sprat.hosts.engine.source import Source
from sprat.hosts.engine.traced import ExpertsMarker, TracedMatrix
from sprat.hosts.sglang import METHOD, refusals
from sprat.moe import Moe
from sprat.tensors import FLOAT_TYPES

#: Models pass the matrices of these layers to kernels of their own, so they stay dense.
_READ_BY_MODELS = (
    *(".kv_b_proj", ".q_b_proj", ".fused_qkv_a_proj_with_mqa", ".wo_a"),
    *(".f_a_proj", ".f_b_proj", ".b_proj", ".routed_expert_down_proj", ".routed_expert_up_proj"),
    *(".indexer.wk", ".indexer.weights_proj", ".indexer.wk_weights_proj"),
)
#: Kimi-K3 also joins these with its router.
_READ_BY_KIMI_K3 = (".shared_experts.gate_up_proj", ".shared_experts.down_proj")


class SpratConfig(QuantizationConfig):
    def __init__(self, source: Source, architecture: str = "", scales_cache: bool = False) -> None:
        super().__init__()
        self.source = source
        self._scales_cache = scales_cache
        self._dense = _READ_BY_MODELS + _READ_BY_KIMI_K3 * architecture.startswith("KimiK3")

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        if isinstance(layer, LinearBase):
            shape = (layer.output_size, layer.input_size)
            if not self.source.is_worth_packing(prefix, shape, self.packed_modules_mapping):
                return UnquantizedLinearMethod()
            if f".{prefix}".endswith(self._dense):
                return DenseMethod(prefix)
            return SpratLinearMethod(prefix)
        if isinstance(layer, FusedMoE):
            return SpratMoEMethod(prefix)
        if isinstance(layer, RadixAttention) and self._scales_cache:
            return BaseKVCacheMethod(self)
        return None

    def can_fuse_shared_expert(self) -> bool:
        return False

    def get_name(self) -> str:
        return METHOD

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return list(FLOAT_TYPES)

    def get_scaled_act_names(self) -> list[str]:
        return []

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> SpratConfig:
        raise Error("sprat reads a model from its files, so only SGLang's default loader can ask")


class DenseMethod(UnquantizedLinearMethod):
    """SGLang runs the layer, on its share of the dequantized matrix."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name


class SpratLinearMethod(LinearMethodBase):
    shard: LinearShard

    def __init__(self, name: str) -> None:
        self.name = name

    def create_weights(
        self,
        layer: torch.nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        """The parameter looks like an unquantized one, so the layer's own loader shards it."""
        shape = (sum(output_partition_sizes), input_size_per_partition)
        matrix = TracedMatrix.empty(self.name, shape, params_dtype, torch.empty(0).device)
        matrix.sheet.awaits_loader = True
        layer.weight = torch.nn.Parameter(matrix, requires_grad=False)
        vars(layer.weight).update(attributes, input_dim=1, output_dim=0)

    def apply(
        self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        return self.shard(x, bias)


class SpratMoEMethod(FusedMoEMethodBase):
    def __init__(self, name: str) -> None:
        self.name = name
        #: Where the checkpoint has this layer's experts, once the model's loader has shown it.
        self._prefix: str | None = None
        #: None while the rank has no experts, as when the --kt-* flags put all on the CPU.
        self.moe: Moe | None = None

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        if layer.num_fused_shared_experts:
            raise Error(f"{self.name}: sprat needs --disable-shared-experts-fusion for this model")
        if layer.use_presharded_weights:
            raise Error(f"{self.name}: sprat cannot load experts that are stored in shards")
        self._width = attributes["moe_intermediate_size"]
        # Only its loader matters, which the marker of this layer's experts reaches.
        layer.w2_weight = torch.nn.Parameter(torch.empty(0, dtype=params_dtype), False)
        layer.w2_weight.weight_loader = self._take_marker

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        self._activation = refusals.activation_of(self.name, moe_runner_config)

    def shape(self, layer: Any) -> tuple[int, int, int]:
        """[experts, hidden, intermediate] of the whole layer, without replicas of experts."""
        locations = get_global_expert_location_metadata() if layer.uses_expert_location else None
        count = layer.num_experts if locations is None else locations.num_logical_experts
        return count, layer.hidden_size, self._width

    def share(self, layer: Any) -> ExpertsShare:
        """The layer itself says which stored experts it would load, and under which ids."""
        if self._prefix is None:
            raise Error(
                f"the experts of {self.name} are missing, or stored under names that sprat does "
                "not know"
            )
        shape = self.shape(layer)
        stored_as = {
            local: expert
            for expert in range(shape[0])
            for local in layer._weight_loader_expert_ids(layer.w2_weight, expert)
        }
        return ExpertsShare(
            self._prefix,
            shape,
            experts=[stored_as[local] for local in range(len(stored_as))],
            rank=layer.moe_tp_rank,
            ranks=layer.moe_tp_size,
            activation=self._activation,
            weight_on_input=layer.moe_runner_config.apply_router_weight_on_input,
            has_bias=layer.with_bias,
            may_be_padded=layer.w2_weight.is_cpu and get_parallel().tp_size > 1,
        )

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        x, routes = dispatch_output.hidden_states, dispatch_output.topk_output
        if self.moe is None:
            return StandardCombineInput(torch.zeros_like(x))
        if not hasattr(routes, "topk_ids"):
            routes = routes.to_standard()
        return StandardCombineInput(self.moe.forward(x, routes.topk_ids, routes.topk_weights))

    def _take_marker(self, parameter: Any, marker: Any, *arguments: Any, **options: Any) -> None:
        if not isinstance(marker, ExpertsMarker):
            raise Error(f"{self.name}: the experts are stored under names that sprat does not know")
        if self._prefix not in (None, marker.prefix):
            raise Error(f"{self._prefix} and {marker.prefix} are both stored for {self.name}")
        self._prefix = marker.prefix
