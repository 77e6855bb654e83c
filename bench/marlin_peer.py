"""SGLang's Marlin (PyPI: sglang) on random weights, with the options that SGLang gives it.

It runs the schemes that have 16-bit inputs. For experts a call includes SGLang's sort of the
routes, both products, SiLU and the weighted sum. The last two are those of `moe_steps`, since
SGLang's own layer needs its compiled package. Left out, in its favour: biases, and any activation
that costs more than SiLU.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

import gpu_peer
from gpu_peer import Tensors
from timing import Calls


class _Type(NamedTuple):
    """A type of code. Marlin knows it by its `id`, which packs these fields."""

    exponent: int
    mantissa: int
    bias: int = 0
    nan_kind: int = 1

    @property
    def id(self) -> int:
        is_float = self.exponent > 0  # Its floats are signed and have no infinity.
        flags = is_float << 16 | is_float << 49 | self.nan_kind << 50
        return self.exponent | self.mantissa << 8 | self.bias << 17 | flags


_E4M3, _E2M1 = _Type(4, 3, nan_kind=2), _Type(2, 1, nan_kind=0)
#: The type and the group, which is 0 for a whole row.
_FLOATS = {"fp8-weight-only": (_E4M3, 0), "nvfp4": (_E2M1, 16), "mxfp4": (_E2M1, 32)}


def is_installed() -> bool:
    return gpu_peer.are_installed("sglang", "tvm_ffi", "triton")


def runs(scheme: str) -> bool:
    int4 = gpu_peer.int4_of(scheme)
    return int4.group in (32, 64, 128) if int4 else scheme in _FLOATS


class Matrices:
    """Copies of one matrix [outputs, inputs], or of a stack [experts, outputs, inputs].

    They are made in Marlin's layout, where random codes are as random as in any other.
    """

    def __init__(self, scheme: str, shape: Sequence[int], like: torch.Tensor, copies: int) -> None:
        *stack, self.rows, self.columns = shape
        self.scheme, self.experts = scheme, math.prod(stack)
        rows, columns, device = self.rows, self.columns, like.device
        int4 = gpu_peer.int4_of(scheme)
        self.type, group = (
            (_Type(0, 4, 0 if int4.has_zeros else 8), int4.group) if int4 else _FLOATS[scheme]
        )
        bits, codes = (8, "float8e4m3") if self.type == _E4M3 else (4, "uint4")
        groups = (*stack, columns // (group or columns), rows)
        scale = 1 / ((gpu_peer.BYTE_DEVIATION if bits == 8 else 4) * math.sqrt(columns))
        # It shifts float codes into the input's type, and leaves their exponents' bias to a scale.
        bias = 127 if like.dtype == torch.bfloat16 else 15

        tensors = {
            "codes": gpu_peer.random_words((*stack, columns // 16, rows * bits // 2), codes, device)
        }
        random_bytes = functools.partial(
            torch.randint, size=groups, dtype=torch.uint8, device=device
        )
        if scheme == "nvfp4":
            tensors["scales"] = random_bytes(22 << 3, 23 << 3)  # From 2^7, in unsigned E5M3.
            tensors["global"] = like.new_full((self.experts,), scale * 2.0 ** (bias - 1 - 7))
        elif scheme == "mxfp4":
            exponent = 127 + round(math.log2(scale))
            tensors["scales"] = random_bytes(exponent - 1, exponent + 1)
        else:
            scale *= 2.0 ** (bias - 7) if bits == 8 else 1
            tensors["scales"] = gpu_peer.random_scales(groups, scale, device).to(like.dtype)
        if int4 and int4.has_zeros:
            tensors["zeros"] = gpu_peer.random_words((*groups[:-1], rows // 8), codes, device)
        if int4 and int4.has_order:
            tensors["order"] = torch.rand(*stack, columns, device=device).argsort().int()
            tensors["groups"] = tensors["order"].sort().values // group
        self.copies = gpu_peer.cloned(tensors, copies)
        processors = torch.cuda.get_device_properties(device).multi_processor_count
        self.locks = torch.zeros(4 * processors, dtype=torch.int32, device=device)

    def operands(self, weights: Tensors) -> list[torch.Tensor | None]:
        """What both of its products take after the codes and the bias."""
        return [*map(weights.get, ("scales", "global", "zeros", "groups", "order")), self.locks]


def linear(matrices: Matrices, x: torch.Tensor) -> Calls:
    is_narrow = matrices.rows < 2048 <= matrices.columns
    product = functools.partial(
        gpu_peer.sglang_kernels("gemm.gptq_marlin").gptq_marlin_gemm,
        b_q_type=matrices.type,
        size_m=len(x),
        size_n=matrices.rows,
        size_k=matrices.columns,
        use_atomic_add=is_narrow and _adds_atomically(x),
        use_fp32_reduce=True,
    )
    return [
        functools.partial(product, x, None, weights["codes"], *matrices.operands(weights))
        for weights in matrices.copies
    ]


def moe(
    stacks: Sequence[Matrices],
    x: torch.Tensor,
    routings: Sequence[tuple[torch.Tensor, torch.Tensor]],
) -> Calls:
    """`stacks` is the gate and up projections, then the down projection."""
    experts, routes = stacks[0].experts, routings[0][0].numel()
    block = next((size for size in (8, 16, 32, 48) if routes < 0.9 * size * experts), 64)
    steps = gpu_peer.triton_steps()
    gemm = functools.partial(
        gpu_peer.sglang_kernels("moe.moe_wna16_marlin").moe_wna16_marlin_gemm,
        moe_block_size=block,
        mul_topk_weights=False,
        is_ep=False,
        b_q_type=stacks[0].type,
        use_atomic_add=stacks[0].scheme != "mxfp4" and _adds_atomically(x),
        use_fp32_reduce=True,
        expert_ids_are_sorted=True,
        has_inactive_prefix_count=True,
    )

    def product(stack: Matrices, copy: int, rows: torch.Tensor, *tables: torch.Tensor) -> Any:
        weights, y = stack.copies[copy], rows.new_empty(routes, stack.rows)
        sizes = {"size_m": len(rows), "size_n": stack.rows, "size_k": stack.columns}
        operands = weights["codes"], None, *stack.operands(weights)
        return gemm(rows, y, *operands, *tables, top_k=routes // len(rows), **sizes)

    def call(copy: int, ids: torch.Tensor, weights: torch.Tensor) -> object:
        tables = *gpu_peer.sorted_routes(ids, experts, block), weights
        rows = steps.gated(product(stacks[0], copy, x, *tables))
        return steps.weighted_sum(product(stacks[1], copy, rows, *tables), weights)

    copies = range(len(stacks[0].copies))
    return [functools.partial(call, copy, *routing) for routing in routings for copy in copies]


def _adds_atomically(x: torch.Tensor) -> bool:
    return x.dtype == torch.float16 or torch.cuda.get_device_capability(x.device) >= (9, 0)
