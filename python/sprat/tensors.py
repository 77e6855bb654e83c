"""Passes tensors between torch and the extension."""

import math
import mmap
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress

import torch
from torch.utils.dlpack import to_dlpack

from sprat import _core
from sprat.errors import Error, explained

FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe(value: object) -> str:
    """What was found, for an error message."""
    if isinstance(value, torch.Tensor):
        return f"{dtype_name(value.dtype)} {list(value.shape)} on {value.device}"
    return f"a {type(value).__name__}"


def on_host(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """The values of `tensor`, contiguous in host memory; copied only if they are not."""
    if not isinstance(tensor, torch.Tensor):
        raise Error(f"found {describe(tensor)}, needed a tensor")
    if tensor.is_meta or tensor.layout != torch.strided:
        raise Error(f"found {describe(tensor)} ({tensor.layout}), needed a dense tensor with data")
    return tensor.detach().to("cpu", dtype).resolve_neg().contiguous()


def native_matrix(matrix: object, name: str) -> _core.Tensor:
    """A floating-point matrix for the extension, which keeps it alive."""
    if not isinstance(matrix, torch.Tensor) or matrix.ndim != 2 or matrix.dtype not in FLOAT_TYPES:
        raise Error(
            f"{name}: found {describe(matrix)}, needed a matrix of float32, float16 or bfloat16"
        )
    return _core.Tensor(to_dlpack(on_host(matrix)), name)


def dtype_of(stored: _core.Tensor) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, stored.dtype)
    return dtype


def _allocating(shape: Sequence[int], dtype: torch.dtype) -> AbstractContextManager[None]:
    return explained(f"out of host memory: needed {math.prod(shape) * dtype.itemsize} bytes more")


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    with _allocating(shape, dtype):
        return torch.empty(shape, dtype=dtype, device="cpu")


def temporary(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Memory that returns to the system. Freed between packed layers, malloc's would stay."""
    with _allocating(shape, dtype):
        pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, mmap.MAP_PRIVATE)
    with suppress(OSError):  # A kernel may lack huge pages, which only save time.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)


def copy_of(
    stored: _core.Tensor, allocate: Callable[[Sequence[int], torch.dtype], torch.Tensor] = empty
) -> torch.Tensor:
    """A stored tensor in memory of its own, because a checkpoint's mapping is read-only."""
    tensor = allocate(stored.shape, dtype_of(stored))
    stored.copy_to(to_dlpack(tensor))
    return tensor
