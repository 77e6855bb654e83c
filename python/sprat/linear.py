"""The linear layer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.dlpack import to_dlpack

from sprat import _core, devices, ops
from sprat.errors import Error
from sprat.lazy_matrix import LazyMatrix, MatrixInfo
from sprat.packed_layer import PackedLayer
from sprat.tensors import dtype_name
from sprat.weight import Weight, checked_bias

_is_compiling = torch.compiler.is_compiling


class Launch(NamedTuple):
    """One launch of a layer: a range of outputs whose weights share a format."""

    outputs: range
    activations: str  #: "wide", "declared" or "int8".
    kernel: str  #: For people to read.


class Linear(PackedLayer[_core.Linear]):
    """y = x W^T + bias, with W packed for one device.

    `weight` is a `Weight`, a plain matrix, or a list of them whose rows are stacked, in any mix
    of formats. `activations` is "auto", "wide", "declared" or "int8". The input is
    [..., in_features] in bfloat16, float16 or float32, and the output has the same type.
    """

    def __init__(
        self,
        weight: Weight | torch.Tensor | Sequence[Weight | torch.Tensor],
        bias: torch.Tensor | None = None,
        device: devices.DeviceLike = "cpu",
        activations: str = "auto",
    ) -> None:
        listed: Sequence[Any] = weight if isinstance(weight, (list, tuple)) else [weight]
        parts = [part if isinstance(part, Weight) else Weight.plain(part) for part in listed]
        if not parts:
            raise Error("a linear layer needs at least one weight")
        super().__init__(parts[0].name, activations)
        self.in_features = parts[0].shape[1]
        self.out_features = sum(part.shape[0] for part in parts)
        self.schemes = tuple(part.scheme for part in parts)
        self._bias = None if bias is None else checked_bias(bias, self.name, self.out_features)
        self._sources = [part.source for part in parts]
        self._pack_parts(parts, devices.resolve(device))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        self._check_input(x, self.in_features)
        if ops.needs_dispatcher(x):
            y = torch.ops.sprat.linear(x.detach(), self._handle, self.out_features)
            return ops.without_backward(y, x)
        return ops.run_linear(self._native, x, self.out_features)

    def launches(self, tokens: int, dtype: torch.dtype = torch.bfloat16) -> list[Launch]:
        """What a call with that many tokens runs."""
        return [
            Launch(range(begin, end), activations, kernel)
            for begin, end, activations, kernel in self._native.launches(tokens, dtype_name(dtype))
        ]

    @property
    def weight(self) -> torch.Tensor:
        """The logical matrix [out_features, in_features], read-only and never kept.

        Its shape, type and device are free. Its values are read from the checkpoint on each use.
        """
        info = MatrixInfo(
            torch.Size((self.out_features, self.in_features)), self.dtype, self.device
        )
        if _is_compiling():
            return info  # type: ignore[return-value]
        return LazyMatrix(info, self._matrix)

    @property
    def bias(self) -> torch.Tensor | None:
        """The bias, read-only."""
        if (bias := self._bias) is None:
            return None
        if _is_compiling():
            return bias.to(self.device, self.dtype)
        info = MatrixInfo(bias.shape, self.dtype, self.device)
        return LazyMatrix(info, lambda: bias.to(info.device, info.dtype, copy=True))

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self._bias is not None}, scheme={'+'.join(dict.fromkeys(self.schemes))}, "
            f"activations={self.activations}, device={self.device}"
        )

    def _pack_parts(self, parts: Sequence[Weight], device: torch.device) -> None:
        bias = None if self._bias is None else to_dlpack(self._bias)
        self._pack(device, _core.Linear, [part.native for part in parts], bias)

    def _move(self, device: torch.device, purpose: str) -> None:
        self._pack_parts(self._read_again(purpose), device)

    def _read_again(self, purpose: str) -> list[Weight]:
        if None in self._sources:
            self._refuse_without_checkpoint(purpose)
        return [Weight.read(source) for source in self._sources if source]

    def _matrix(self) -> torch.Tensor:
        rows = [part.as_applied() for part in self._read_again("give the values of .weight")]
        return torch.cat(rows).to(self.device, self.dtype)
