"""What the GPU libraries' peers share: random weights, and the sorting of routes."""

import importlib
import importlib.util
import math
import re
from typing import Any, NamedTuple

import torch

Tensors = dict[str, torch.Tensor]
#: The standard deviation of `random_words` as E4M3 or int8.
BYTE_DEVIATION = 40
_POOL_BYTES = 1 << 24


class Int4(NamedTuple):
    group: int
    has_zeros: bool
    has_order: bool


def int4_of(scheme: str) -> Int4 | None:
    match = re.fullmatch(r"int4-g(\d+)(-zeros)?(-actorder)?", scheme)
    return Int4(int(match[1]), bool(match[2]), bool(match[3])) if match else None


def are_installed(*packages: str) -> bool:
    return all(importlib.util.find_spec(package) is not None for package in packages)


def sglang_kernels(module: str) -> Any:
    return importlib.import_module(f"sglang.kernels.ops.{module}")


def triton_steps() -> Any:
    """Imported late, since a CPU build of torch has no Triton."""
    return importlib.import_module("moe_steps")


def random_words(shape: tuple[int, ...], codes: str, device: torch.device) -> torch.Tensor:
    """int32 words of normal "float8e4m3" or offset "uint8" codes, or else of uniform bits."""
    nbytes = 4 * math.prod(shape)
    values = torch.randn(min(nbytes, _POOL_BYTES), device=device) * BYTE_DEVIATION
    if codes == "float8e4m3":
        pool = values.to(torch.float8_e4m3fn).view(torch.uint8)
    elif codes == "uint8":
        pool = (values + 128.5).clamp(0, 255).to(torch.uint8)
    else:
        pool = torch.randint_like(values, 256, dtype=torch.uint8)
    return pool.repeat(math.ceil(nbytes / len(pool)))[:nbytes].view(torch.int32).view(shape)


def random_scales(shape: tuple[int, ...], size: float, device: torch.device) -> torch.Tensor:
    return (torch.rand(shape, device=device) + 0.5) * size


def cloned(tensors: Tensors, count: int) -> list[Tensors]:
    return [tensors] + [{k: v.clone() for k, v in tensors.items()} for _ in range(count - 1)]


def sorted_routes(ids: torch.Tensor, experts: int, block: int) -> tuple[torch.Tensor, ...]:
    """By SGLang's kernels: the routes in padded blocks, each block's expert, and the length."""
    if len(ids) == 1 and ids.numel() <= 32:
        sort = sglang_kernels("moe.moe_align_single_token").moe_align_single_token
        return tuple(sort(ids, block, return_inactive_prefix_count=True))
    buckets = experts + 1  # The first is for routes that have no expert.
    blocks = min(ids.numel(), math.ceil(ids.numel() / block) + buckets)
    tables = ids.new_empty(blocks * block), ids.new_empty(blocks), ids.new_empty(2)
    sort = sglang_kernels("moe.moe_align").moe_align_block_size
    scratch = ids.new_empty(buckets + 1)
    sort(ids, buckets, block, *tables, scratch, True, write_inactive_prefix_count=True)
    return tables
