"""Runs a packed layer on torch tensors: directly, and as an operator that torch can trace."""

import weakref
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

from sprat import _core
from sprat.devices import current_stream
from sprat.errors import Error


def run_linear(layer: _core.Linear, x: torch.Tensor, out_features: int) -> torch.Tensor:
    """`x` is [..., in_features] with any strides. This is the hot path of eager decoding."""
    *leading, in_features = x.shape
    y = x.new_empty(*leading, out_features)
    if not x.is_contiguous():
        x = x.reshape(-1, in_features)
        if x.stride(1) != 1 or x.stride(0) < in_features:
            x = x.contiguous()
    source, target, stream = to_dlpack(x), to_dlpack(y), current_stream(x.get_device())
    if needed := layer.try_forward(source, target, stream, 0, 0):
        workspace = x.new_empty(needed, dtype=torch.uint8)
        layer.try_forward(source, target, stream, workspace.data_ptr(), needed)
    return y


# A graph names a layer by a handle: a one-byte tensor on the layer's device, of which only the
# address matters. A tensor is an input of the graph, so layers of one shape share compiled code,
# where a number would be compiled in. CUDA graphs treat a module's tensors as fixed in place.
_layers: dict[int, _core.Linear] = {}


def handle_for(layer: _core.Linear, device: torch.device) -> torch.Tensor:
    """A new handle, which keeps `layer` alive."""
    handle = torch.empty(1, dtype=torch.uint8, device=device)
    _layers[handle.data_ptr()] = layer
    weakref.finalize(handle, _layers.pop, handle.data_ptr())
    return handle


def _linear(x: torch.Tensor, handle: torch.Tensor, out_features: int) -> torch.Tensor:
    layer = _layers.get(handle.data_ptr())
    if layer is None:
        raise Error("a graph that calls a sprat layer cannot be copied, frozen or saved")
    return run_linear(layer, x, out_features)


def _refuse_backward(gradient: torch.Tensor, handle: torch.Tensor, in_features: int) -> None:
    raise Error("sprat layers are for inference, and have no backward pass")


def _fake(x: torch.Tensor, handle: torch.Tensor, features: int) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], features))


_library = torch.library.Library("sprat", "FRAGMENT")
for _name, _kernel in (("linear", _linear), ("linear_backward", _refuse_backward)):
    _library.define(f"{_name}(Tensor x, Tensor handle, int features) -> Tensor")
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"sprat::{_name}", _fake, lib=_library)


class _WithoutBackward(torch.autograd.Function):
    """Fails in the backward pass, where dropping the gradient would train a wrong model.

    The refusal is an operator, so that a forward pass still compiles.
    """

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, handle: torch.Tensor, out_features: int) -> Any:
        ctx.save_for_backward(handle)
        ctx.in_features = x.shape[-1]
        return torch.ops.sprat.linear(x, handle, out_features)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        (handle,) = ctx.saved_tensors
        return torch.ops.sprat.linear_backward(gradient, handle, ctx.in_features), None, None


def traced_linear(x: torch.Tensor, handle: torch.Tensor, out_features: int) -> torch.Tensor:
    """`run_linear` through the dispatcher, where tracers and autograd see it."""
    operator = torch.ops.sprat.linear
    if x.requires_grad and torch.is_grad_enabled():
        operator = _WithoutBackward.apply
    y: torch.Tensor = operator(x, handle, out_features)
    return y
