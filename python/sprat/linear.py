"""The linear layer."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch.utils.dlpack import to_dlpack

from sprat import _core, devices, ops
from sprat.errors import Error
from sprat.lazy_matrix import LazyMatrix, MatrixInfo
from sprat.tensors import FLOAT_TYPES, describe, dtype_name, on_host
from sprat.weight import Weight

_is_compiling = torch.compiler.is_compiling
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_jit_tracing = torch._C._is_tracing


class Launch(NamedTuple):
    """One launch of a layer: a range of outputs whose weights share a format."""

    outputs: range
    activations: str  #: "wide", "declared" or "int8".
    kernel: str  #: For people to read.


class Linear(torch.nn.Module):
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
        super().__init__()
        listed: Sequence[Any] = weight if isinstance(weight, (list, tuple)) else [weight]
        parts = [part if isinstance(part, Weight) else Weight.plain(part) for part in listed]
        if not parts:
            raise Error("a linear layer needs at least one weight")
        self.name = parts[0].name
        self.in_features = parts[0].shape[1]
        self.out_features = sum(part.shape[0] for part in parts)
        self.schemes = tuple(part.scheme for part in parts)
        self.activations = str(activations)
        #: The type of `.weight` and `.bias`, which model code takes for that of its activations.
        self.dtype = torch.get_default_dtype()
        self._bias = None if bias is None else self._checked_bias(bias)
        self._sources = [part.source for part in parts]
        self._pack(parts, devices.resolve(device))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not (
            isinstance(x, torch.Tensor)
            and x.ndim
            and x.shape[-1] == self.in_features
            and x.dtype in FLOAT_TYPES
            and x.device == self.device
        ):
            raise Error(
                f"{self.name}: the input is {describe(x)}, needed [..., {self.in_features}] "
                f"of float32, float16 or bfloat16 on {self.device}"
            )
        # The dispatcher costs as much as a small product, so only calls that need it go there.
        if (
            _is_compiling()
            or type(x) is not torch.Tensor
            or x.requires_grad
            or x.is_neg()
            or _dispatch_modes()
            or _is_jit_tracing()
        ):
            return ops.traced_linear(x, self._handle, self.out_features)
        return ops.run_linear(self._native, x, self.out_features)

    def launches(self, tokens: int, dtype: torch.dtype = torch.bfloat16) -> list[Launch]:
        """What a call with that many tokens runs."""
        return [
            Launch(range(begin, end), activations, kernel)
            for begin, end, activations, kernel in self._native.launches(tokens, dtype_name(dtype))
        ]

    @property
    def nbytes(self) -> int:
        """The size of the packed weights."""
        return self._native.nbytes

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

    def _checked_bias(self, bias: object) -> torch.Tensor:
        if not (
            isinstance(bias, torch.Tensor)
            and bias.shape == (self.out_features,)
            and bias.is_floating_point()
        ):
            raise Error(
                f"{self.name}: the bias is {describe(bias)}, "
                f"needed [{self.out_features}] of a floating-point type"
            )
        return on_host(bias, torch.float32).clone()

    @torch.inference_mode(False)
    def _pack(self, parts: Sequence[Weight], device: torch.device) -> None:
        allocations: list[weakref.ref[torch.Tensor]] = []

        def empty(nbytes: int) -> torch.Tensor:
            tensor = torch.empty(nbytes, dtype=torch.uint8, device=device)
            allocations.append(weakref.ref(tensor))
            return tensor

        index = devices.index_of(device)
        self._native = _core.Linear(
            [part.native for part in parts],
            None if self._bias is None else to_dlpack(self._bias),
            index,
            self.activations,
            empty,
            devices.current_stream(index),
        )
        self.device = device
        self._handle = ops.handle_for(self._native, device)
        # As buffers, they count in a host's memory reports and stay out of `state_dict`.
        self._buffers.clear()
        for number, allocation in enumerate(allocations):
            if (tensor := allocation()) is not None:
                self.register_buffer(f"packed_{number}", tensor, persistent=False)

    def _read_again(self, purpose: str) -> list[Weight]:
        parts = [Weight.read(source) for source in self._sources if source is not None]
        if len(parts) < len(self._sources):
            raise Error(
                f"{self.name}: cannot {purpose}, because this layer holds only packed weights and "
                "has no checkpoint to read them from; use the Weight that it was built from"
            )
        return parts

    def _matrix(self) -> torch.Tensor:
        rows = []
        for part in self._read_again("give the values of .weight"):
            values, scales = part.dequantize(), part.input_scales
            rows.append(values if scales is None else values * scales)
        return torch.cat(rows).to(self.device, self.dtype)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Linear:
        """Behind `to`, `cuda`, `half` and the like. A move packs the weights for the new device."""
        target = fn(torch.empty(0, dtype=self.dtype, device=self.device))
        if target.dtype not in FLOAT_TYPES:
            raise Error(
                f"{self.name}: cannot run in {dtype_name(target.dtype)}; "
                "needed float32, float16 or bfloat16"
            )
        if target.device != self.device:
            device = devices.resolve(target.device)
            self._pack(self._read_again(f"move from {self.device} to {device}"), device)
        self.dtype = target.dtype
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        if offered := [key for key in state_dict if key.startswith(prefix)]:
            raise Error(f"cannot load {offered[0]} into a packed layer; build a new layer")

    def __deepcopy__(self, memo: dict[int, Any]) -> Linear:
        """Packed weights never change, so a copy shares them."""
        shared = (self._native, self._handle, self._sources, *self._buffers.values())
        memo.update({id(value): value for value in shared})
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__dict__.update(copy.deepcopy(self.__dict__, memo))
        return twin

    def __getstate__(self) -> NoReturn:
        raise Error(f"{self.name}: a packed layer cannot be pickled; load its checkpoint again")
