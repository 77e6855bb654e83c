"""Humming's products (PyPI: humming-kernels) on random weights, with the tiles of its heuristics.

"humming" turns dependent launch on, which those heuristics leave off on Hopper. "humming-serial"
does not. A call includes the quantization of its input. For experts it includes one sort of the
routes by SGLang's kernel, Humming's fused SiLU and quantization, and the weighted sum. With many
rows for each expert its grouped form is timed too, which scatters the input while quantizing it.

Left out, in its favour: the second sort where the two products' tiles differ, all sorting in the
grouped form or without SGLang, the input's permutation for act-order, biases, and any activation
that costs more than SiLU.
"""

import functools
import importlib
import json
import math
from collections.abc import Sequence
from typing import Any

import torch

import gpu_peer
from gpu_peer import Tensors
from timing import Call, Calls

LIBRARIES = ("humming", "humming-serial")
_SILU = {
    "activation_type": "binary_split",
    "activation_impl": "__fdividef(a, 1.f + __expf(-a)) * b",
}
#: From this many rows for each expert, the grouped form can win.
_FEWEST_GROUPED_ROWS = 64

_Fields = dict[str, object]
_E4M3 = "float8e4m3"
_GROUP = "weight_scale_group_size"
#: The fields of its schemas for weights and for inputs.
_SCHEMAS: dict[str, tuple[_Fields, _Fields]] = {
    "w8a8": ({"b_dtype": "uint8"}, {"a_dtype": "int8"}),
    "fp8": ({"b_dtype": _E4M3}, {"a_dtype": _E4M3}),
    "fp8-weight-only": ({"b_dtype": _E4M3}, {}),
    "fp8-g128": (
        {"b_dtype": _E4M3, _GROUP: 128},
        {"a_dtype": _E4M3, "input_scale_group_size": 128},
    ),
    "fp8-block": (
        {"b_dtype": _E4M3, _GROUP: 128, "weight_scale_group_size_n": 128},
        {"a_dtype": _E4M3, "input_scale_group_size": 128},
    ),
    "w4afp8": ({"b_dtype": "uint4", _GROUP: 128}, {"a_dtype": _E4M3}),
    "nvfp4": (
        {"b_dtype": "float4e2m1", _GROUP: 16, "bs_dtype": _E4M3, "weight_scale_2_type": "tensor"},
        {},
    ),
    "mxfp4": ({"b_dtype": "float4e2m1", _GROUP: 32, "bs_dtype": "float8e8m0"}, {}),
}


def is_installed() -> bool:
    return gpu_peer.are_installed("humming", "triton")


def runs(scheme: str) -> bool:
    return scheme in _SCHEMAS or gpu_peer.int4_of(scheme) is not None


def forms_for(routes: int, experts: int) -> list[str]:
    return ["indexed"] + ["grouped_contiguous"] * (routes >= _FEWEST_GROUPED_ROWS * experts)


def _humming(module: str) -> Any:
    return importlib.import_module(f"humming.{module}")


class Matrices:
    """Copies of one matrix [outputs, inputs], or of a stack [experts, outputs, inputs]."""

    def __init__(self, scheme: str, shape: Sequence[int], like: torch.Tensor, copies: int) -> None:
        if int4 := gpu_peer.int4_of(scheme):
            fields: _Fields = {
                "b_dtype": "uint4",
                _GROUP: int4.group,
                "has_zero_point": int4.has_zeros,
            }
            input_fields: _Fields = {}
        else:
            fields, input_fields = _SCHEMAS[scheme]
        schema = _humming("schema").HummingWeightSchema(**fields)
        *stack, rows, columns = shape
        sizes = {"shape_n": rows, "shape_k": columns, "num_experts": stack[0] if stack else None}
        deviation = gpu_peer.BYTE_DEVIATION if schema.b_dtype.num_bits == 8 else 4
        scale = 1 / (deviation * math.sqrt(columns))

        tensors = {}
        for name, stored in schema.get_tensors_attrs(**sizes, param_dtype=like.dtype).items():
            if stored["dtype"] == torch.int32:
                tensors[name] = gpu_peer.random_words(
                    stored["shape"], str(fields["b_dtype"]), like.device
                )
            else:
                size = 1 if stored["dtype"] == torch.float8_e4m3fn else scale
                tensors[name] = gpu_peer.random_scales(stored["shape"], size, like.device).to(
                    stored["dtype"]
                )

        transform = _humming("transform")
        config = transform.prepare_layer_config(
            **sizes,
            weight_schema=schema,
            input_schema=_humming("schema").HummingInputSchema(**input_fields),
            torch_dtype=like.dtype,
            device=like.device,
            tensors=tensors,
        )
        self.config, tensors = transform.prepare_fp16_e8m0_scale(config, tensors)
        self.copies = gpu_peer.cloned(
            transform.transform_humming_tensors(self.config, tensors), copies
        )
        count = _humming("ops").get_stream_k_locks_numel(like.device)
        self.locks = torch.zeros(count, dtype=torch.int32, device=like.device)


class _Product:
    """The kernels that the heuristics choose for this many rows."""

    def __init__(self, matrices: Matrices, form: str, rows: int, library: str) -> None:
        config, overlaps = matrices.config, library == "humming"
        # Which lets the copy engine load the scales of the input's groups.
        is_transposed = form == "dense" and config.input_scale_group_size > 0
        compute = {"gemm_type": form, "use_m_major_input_scale": is_transposed}
        tuning = _humming("tune").get_heuristics_config(config, shape_m=rows, **compute)
        self.block: int = tuning["block_shape"][0]
        self._prepare = functools.partial(
            _humming("forward").may_process_input,
            config,
            m_major_scale=is_transposed,
            use_pdl=overlaps,
        )
        self._multiply = functools.partial(
            _humming("ops").humming_gemm,
            layer_config=config.to_str(),
            compute_config=json.dumps(compute),
            tuning_config=json.dumps({**tuning, "use_pdl": True} if overlaps else tuning),
            locks=matrices.locks,
        )

    def __call__(self, weights: Tensors, x: torch.Tensor, before: _Fields, **routes: object) -> Any:
        codes, group_scales, token_scales = self._prepare(x, **before)
        scales = token_scales if group_scales is None else group_scales
        return self._multiply(inputs=codes, input_scale=scales, **weights, **routes)


def linear(matrices: Matrices, x: torch.Tensor, library: str) -> Calls:
    product = _Product(matrices, "dense", len(x), library)
    return [functools.partial(product, weights, x, {}) for weights in matrices.copies]


def moe(
    stacks: Sequence[Matrices],
    x: torch.Tensor,
    routings: Sequence[tuple[torch.Tensor, torch.Tensor]],
    form: str,
    library: str,
) -> Calls:
    """`stacks` is the gate and up projections, then the down projection."""
    experts, top_k = stacks[0].config.num_experts, routings[0][0].shape[1]
    first, second = (_Product(stack, form, len(x) * top_k, library) for stack in stacks)
    weighted_sum = gpu_peer.triton_steps().weighted_sum
    tables_for = _humming("testing.data").generate_moe_tensors
    sorts = gpu_peer.are_installed("sglang", "tvm_ffi")
    silu: _Fields = {**_SILU}

    def named(tables: Sequence[torch.Tensor]) -> Tensors:
        return dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), tables, strict=True))

    def indexed(ids: torch.Tensor, weights: torch.Tensor) -> list[Call]:
        blocks = {first.block, second.block}
        presorted = {size: named(tables_for(ids, experts, form, size)[2:]) for size in blocks}

        def call(gate_up: Tensors, down: Tensors) -> object:
            tables = dict(presorted)
            if sorts:
                tables[first.block] = named(gpu_peer.sorted_routes(ids, experts, first.block))
            rows = first(gate_up, x, {}, top_k=top_k, **tables[first.block])
            return weighted_sum(second(down, rows, silu, **tables[second.block]), weights)

        return [functools.partial(call, *pair) for pair in pairs]

    def grouped(ids: torch.Tensor, weights: torch.Tensor) -> list[Call]:
        starts = tables_for(ids, experts, form)[1]
        places = ids.flatten().argsort(stable=True).argsort().view_as(ids)
        scatter: _Fields = {"layout": "scatter", "scatter_idx": places}

        def call(gate_up: Tensors, down: Tensors) -> object:
            rows = first(gate_up, x, scatter, expert_layout=starts)
            return weighted_sum(second(down, rows, silu, expert_layout=starts), weights, places)

        return [functools.partial(call, *pair) for pair in pairs]

    pairs = list(zip(stacks[0].copies, stacks[1].copies, strict=True))
    calls_for = indexed if form == "indexed" else grouped
    return [call for routing in routings for call in calls_for(*routing)]
