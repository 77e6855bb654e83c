"""The layouts that Marlin, CUTLASS and TensorRT-LLM kernels take; docs/layouts.md has the formulas.

Leading axes, written "...", are experts. A tensor's result is on that tensor's device.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.dlpack import to_dlpack

from sprat import _core
from sprat.errors import Error
from sprat.tensors import copy_of, describe, dtype_name, on_host
from sprat.weight import Weight

_ROW_ORDERS = (_core.reorder_gated_rows, _core.shuffle_rows)


class MarlinWeight(NamedTuple):
    """What a Marlin kernel needs of a weight [N, K] that has G groups, on the CPU."""

    codes: torch.Tensor  #: int32 [K / 16, N * bits / 2].
    scales: torch.Tensor  #: [G, N].
    zeros: torch.Tensor | None  #: int32 [G, N * bits / 32]; None if symmetric.
    #: With act-order, int32 [K]: the input that each column of `codes` multiplies, and its group.
    input_order: torch.Tensor | None
    input_groups: torch.Tensor | None


class Nvfp4Factors(NamedTuple):
    """The float32 factors that a kernel with NVFP4 weights and inputs takes."""

    alphas: torch.Tensor  #: Multiply the sums; shaped like the weight scales.
    inverse_input_scales: torch.Tensor  #: Multiply the inputs; one for each expert, or a scalar.


def to_marlin(weight: Weight | Sequence[Weight], dtype: torch.dtype) -> MarlinWeight:
    """An int4, int8 or E4M3 weight, for a kernel that computes in float16 or bfloat16.

    A list of experts gives each field a leading axis.
    """
    if isinstance(weight, Weight):
        parts = _core.to_marlin(weight.native, dtype_name(dtype))
    elif isinstance(weight, Sequence) and all(isinstance(expert, Weight) for expert in weight):
        parts = _core.experts_to_marlin([expert.native for expert in weight], dtype_name(dtype))
    else:
        raise Error(f"found {describe(weight)}, needed a Weight or a list of them")
    return MarlinWeight._make(None if part is None else copy_of(part) for part in parts)


def marlin_repack(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Unsigned codes, uint8 or E4M3 [..., N, K], as int32 [..., K / 16, N * bits / 2]."""
    return _apply(_core.marlin_repack, codes, bits)


def marlin_permute_scales(scales: torch.Tensor) -> torch.Tensor:
    """Permutes scales [..., G, N], in the order that Marlin has for that G."""
    return _apply(_core.marlin_permute_scales, scales)


def marlin_permute_bias(bias: torch.Tensor) -> torch.Tensor:
    """Permutes a bias [..., N]."""
    return _apply(_core.marlin_permute_bias, bias)


def marlin_zero_points(zeros: torch.Tensor, bits: int) -> torch.Tensor:
    """Zero points, uint8 [..., G, N], as int32 [..., G, N * bits / 32]."""
    return _apply(_core.marlin_zero_points, zeros, bits)


def marlin_fold_exponent_bias(scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The scales of E4M3 codes, times 2^8 in float16 or 2^120 in bfloat16."""
    return _apply(_core.marlin_fold_exponent_bias, scales, dtype_name(dtype))


def swizzle_block_scales(scales: torch.Tensor) -> torch.Tensor:
    """Block scales [..., M, C] in 128-by-4 tiles, padded with zeros to whole tiles."""
    return _apply(_core.swizzle_block_scales, scales)


def reorder_gated_rows(matrix: torch.Tensor) -> torch.Tensor:
    """Interleaves the two halves of the rows of [..., M, C]. TensorRT-LLM wants up, then gate."""
    return _apply(_core.reorder_gated_rows, matrix)


def shuffle_rows(matrix: torch.Tensor, epilogue_tile: int = 128) -> torch.Tensor:
    """Shuffles the rows of [..., M, C] for a TensorRT-LLM kernel with that epilogue tile."""
    return _apply(_core.shuffle_rows, matrix, epilogue_tile)


def shuffle_block_scales(scales: torch.Tensor, epilogue_tile: int = 128) -> torch.Tensor:
    """The block scales of shuffled rows: `shuffle_rows`, then the swizzle."""
    return _apply(_core.shuffle_block_scales, scales, epilogue_tile)


def nvfp4_factors(
    weight_scales: torch.Tensor, input_scales: torch.Tensor, share_input_scale: bool = False
) -> Nvfp4Factors:
    """From global scales that multiply, of one shape: [], [experts] or [experts, fused parts].

    Fused parts take their largest input scale. With `share_input_scale`, so do all experts.
    """
    parts = _core.nvfp4_factors(
        _native(weight_scales), _native(input_scales), bool(share_input_scale)
    )
    return Nvfp4Factors._make(copy_of(part).to(weight_scales.device) for part in parts)


def _native(tensor: torch.Tensor) -> _core.Tensor:
    return _core.Tensor(to_dlpack(on_host(tensor)), "")


def _apply(layout: Callable[..., _core.Tensor], tensor: torch.Tensor, *rest: Any) -> torch.Tensor:
    if (
        layout in _ROW_ORDERS
        and isinstance(tensor, torch.Tensor)
        and dtype_name(tensor.dtype) == "float4_e2m1fn_x2"
    ):
        # Pairs of codes move as the bytes that they are.
        return _apply(layout, tensor.view(torch.uint8), *rest).view(tensor.dtype)
    return copy_of(layout(_native(tensor), *rest)).to(tensor.device)
