"""What every layer with packed weights does as a torch module."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar

import torch

from sprat import _core, devices, ops
from sprat.errors import Error
from sprat.tensors import FLOAT_TYPES, describe, dtype_name

Native = TypeVar("Native", _core.Linear, _core.Moe)
Layer = TypeVar("Layer", bound="PackedLayer[Any]")

#: Packing builds these in, so a new value would be shown and not used.
_FIXED = frozenset({"weight", "bias", "activation", "activations", "weight_on_input"})


class PackedLayer(torch.nn.Module, Generic[Native]):
    """Owns a layer of the extension, whose memory is torch's and whose weights never change."""

    _native: Native

    def __init__(self, name: str, activations: str) -> None:
        super().__init__()
        self.name = name
        self.activations = str(activations)
        #: What model code takes for the type of its activations. A call may use any other.
        self.dtype = torch.get_default_dtype()

    @property
    def nbytes(self) -> int:
        """The size of the packed weights."""
        return self._native.nbytes

    def _move(self, device: torch.device, purpose: str) -> None:
        """Reads the weights from their checkpoint again, and packs them for `device`."""
        raise NotImplementedError

    def _check_input(self, x: torch.Tensor, features: int) -> None:
        if not (
            isinstance(x, torch.Tensor)
            and x.ndim
            and x.shape[-1] == features
            and x.dtype in FLOAT_TYPES
            and x.device == self.device
        ):
            raise Error(
                f"{self.name}: the input is {describe(x)}, needed [..., {features}] "
                f"of float32, float16 or bfloat16 on {self.device}"
            )

    def _refuse_without_checkpoint(self, purpose: str) -> NoReturn:
        raise Error(
            f"{self.name}: cannot {purpose}, because this layer holds only packed weights and "
            "has no checkpoint to read them from; use the Weight that it was built from"
        )

    @torch.inference_mode(False)
    def _pack(self, device: torch.device, build: Callable[..., Native], *arguments: Any) -> None:
        """`build` takes `arguments`, then the device, activations, allocator and stream."""
        allocations: list[weakref.ref[torch.Tensor]] = []

        def empty(nbytes: int, index: int) -> torch.Tensor:
            tensor = devices.empty_bytes(nbytes, index)
            if tensor.device == device:  # Hosts expect all of a module's buffers on its device.
                allocations.append(weakref.ref(tensor))
            return tensor

        index = devices.index_of(device)
        stream = devices.current_stream(index)
        self._native = build(*arguments, index, self.activations, empty, stream)
        self.device = device
        self._handle = ops.handle_for(self._native, device)
        # As buffers, they count in a host's memory reports and stay out of `state_dict`.
        self._buffers.clear()
        for number, allocation in enumerate(allocations):
            if (tensor := allocation()) is not None:
                self.register_buffer(f"packed_{number}", tensor, persistent=False)

    def _apply(
        self: Layer, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True
    ) -> Layer:
        """Behind `to`, `cuda`, `half` and the like. A move packs the weights for the new device."""
        target = fn(torch.empty(0, dtype=self.dtype, device=self.device))
        if target.dtype not in FLOAT_TYPES:
            raise Error(
                f"{self.name}: cannot run in {dtype_name(target.dtype)}; "
                "needed float32, float16 or bfloat16"
            )
        if target.device != self.device:
            device = devices.resolve(target.device)
            self._move(device, f"move from {self.device} to {device}")
        self.dtype = target.dtype
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        if offered := [key for key in state_dict if key.startswith(prefix)]:
            raise Error(f"cannot load {offered[0]} into a packed layer; build a new layer")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and "_native" in vars(self):
            raise Error(f"{self.name}: cannot set {name} of a packed layer; build a new layer")
        super().__setattr__(name, value)

    def __deepcopy__(self: Layer, memo: dict[int, Any]) -> Layer:
        """Packed weights never change, so a copy shares them."""
        shared = (self._native, self._handle, *self._buffers.values())
        memo.update({id(value): value for value in shared})
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__dict__.update(copy.deepcopy(self.__dict__, memo))
        return twin

    def __getstate__(self) -> NoReturn:
        raise Error(f"{self.name}: a packed layer cannot be pickled; load its checkpoint again")
