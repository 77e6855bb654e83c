"""Keys and values [batch, heads, tokens, head size] to FP8 and back, on the CPU or a GPU.

A scale is a number, or float32 on the same device: one value, or one for each head.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch.utils.dlpack import to_dlpack

from sprat import _core, ops
from sprat.devices import current_stream
from sprat.errors import Error
from sprat.tensors import describe

Scale = torch.Tensor | float


def store(states: torch.Tensor, scale: Scale, out: torch.Tensor | None = None) -> torch.Tensor:
    """e4m3(clamp(states / scale, -448, 448)). `out` is float8_e4m3fn, or uint8 for its bytes."""
    return _call(torch.ops.sprat.store_kv, states, scale, out, torch.float8_e4m3fn)


def load(
    cache: torch.Tensor,
    scale: Scale,
    dtype: torch.dtype = torch.bfloat16,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """cache * scale, in `out` or else in a new tensor of `dtype`."""
    return _call(torch.ops.sprat.load_kv, cache, scale, out, dtype)


def _call(
    operator: Callable[..., None],
    source: torch.Tensor,
    scale: Scale,
    out: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    for tensor in (source, source if out is None else out):
        if not isinstance(tensor, torch.Tensor) or tensor.ndim != 4:
            raise Error(
                f"FP8 cache: found {describe(tensor)}, needed [batch, heads, tokens, head size]"
            )
    if not isinstance(scale, torch.Tensor):
        if not (isinstance(scale, (int, float)) and 0 < scale <= torch.finfo(torch.float32).max):
            raise Error(f"FP8 cache: found a scale of {scale!r}, needed a finite value above 0")
        scale = source.new_full((1,), scale, dtype=torch.float32)
    if out is None:
        out = source.new_empty(source.shape, dtype=dtype)
    operator(source.detach(), scale, out)
    return out


def _kernel(
    transfer: Callable[..., None], source: torch.Tensor, scales: torch.Tensor, out: torch.Tensor
) -> None:
    if source.stride(-1) != 1:
        source = source.contiguous()
    stream = current_stream(source.get_device())
    transfer(to_dlpack(source), to_dlpack(scales.contiguous()), to_dlpack(out), stream)


def _fake(source: torch.Tensor, scales: torch.Tensor, out: torch.Tensor) -> None:
    """The operators only write to `out`."""


for _name, _transfer in (("store_kv", _core.store_kv), ("load_kv", _core.load_kv)):
    _schema = f"{_name}(Tensor source, Tensor scales, Tensor(a!) out) -> ()"
    ops.define(_schema, partial(_kernel, _transfer), _fake)
