"""Runs a packed layer on torch tensors: directly, and as an operator that torch can trace."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

from sprat import _core
from sprat.devices import current_stream
from sprat.errors import Error

_is_compiling = torch.compiler.is_compiling
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_jit_tracing = torch._C._is_tracing
_library = torch.library.Library("sprat", "FRAGMENT")


def define(schema: str, kernel: Callable[..., object], fake: Callable[..., object]) -> None:
    """Adds an operator to `torch.ops.sprat`, for every device."""
    name = _library.define(schema)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"sprat::{name}", fake, lib=_library)


def needs_dispatcher(*inputs: torch.Tensor) -> bool:
    """The dispatcher costs as much as a small product, so only calls that need it go there."""
    if _is_compiling() or _dispatch_modes() or _is_jit_tracing():
        return True
    for x in inputs:  # noqa: SIM110 (a generator would double the cost)
        if type(x) is not torch.Tensor or x.requires_grad or x.is_neg():
            return True
    return False


def as_rows(x: torch.Tensor) -> Any:
    """A capsule of [..., columns] whose rows are evenly spaced and dense, copied only if needed."""
    if not x.is_contiguous():
        x = x.reshape(-1, x.shape[-1])
        if x.stride(1) != 1 or x.stride(0) < x.shape[1]:
            x = x.contiguous()
    return to_dlpack(x)


def run_linear(layer: _core.Linear, x: torch.Tensor, out_features: int) -> torch.Tensor:
    """`x` is [..., in_features] with any strides. This is the hot path of eager decoding."""
    *leading, _ = x.shape
    y = x.new_empty(*leading, out_features)
    source, target, stream = as_rows(x), to_dlpack(y), current_stream(x.get_device())
    if needed := layer.try_forward(source, target, stream, 0, 0):
        workspace = torch.UntypedStorage(needed, device=x.device)
        layer.try_forward(source, target, stream, workspace.data_ptr(), needed)
    return y


def run_moe(
    layer: _core.Moe, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """`x` is [..., hidden_features] and the others are [..., top_k], with any strides."""
    y = x.new_empty(*x.shape)
    operands = as_rows(x), as_rows(ids), as_rows(weights), to_dlpack(y)
    stream = current_stream(x.get_device())
    if needed := layer.try_forward(*operands, stream, 0, 0):
        workspace = torch.UntypedStorage(needed, device=x.device)
        layer.try_forward(*operands, stream, workspace.data_ptr(), needed)
    return y


class PendingCall:
    """A call of a layer of experts that the CPU may still be working on."""

    def __init__(
        self, layer: _core.Moe, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> None:
        self._layer = layer
        self._ticket: int | None = None
        if not x.is_cuda:
            self._y = run_moe(layer, x, ids, weights)
            return
        needed = layer.workspace_bytes(x.numel() // x.shape[-1], ids.shape[-1])
        self._y, self._workspace = x.new_empty(x.shape), x.new_empty(needed, dtype=torch.uint8)
        operands = as_rows(x), as_rows(ids), as_rows(weights), to_dlpack(self._y)
        stream = current_stream(x.get_device())
        self._ticket = layer.submit(*operands, stream, self._workspace.data_ptr(), needed)

    def result(self) -> torch.Tensor:
        """Makes the current stream wait for the CPU. Take it before the layer's next call."""
        if self._ticket is not None:
            self._layer.collect(self._ticket, current_stream(self._y.get_device()))
            self._ticket = None
        return self._y


# A graph names a layer by a handle: a one-byte tensor on the layer's device, of which only the
# address matters. A tensor is an input of the graph, so layers of one shape share compiled code,
# where a number would be compiled in. CUDA graphs treat a module's tensors as fixed in place.
_layers: dict[int, Any] = {}


def handle_for(layer: _core.Linear | _core.Moe, device: torch.device) -> torch.Tensor:
    """A new handle, which keeps `layer` alive."""
    handle = torch.empty(1, dtype=torch.uint8, device=device)
    _layers[handle.data_ptr()] = layer
    weakref.finalize(handle, _layers.pop, handle.data_ptr())
    return handle


def _layer_of(handle: torch.Tensor) -> Any:
    layer = _layers.get(handle.data_ptr())
    if layer is None:
        raise Error("a graph that calls a sprat layer cannot be copied, frozen or saved")
    return layer


def _refuse_backward(gradient: torch.Tensor, source: torch.Tensor) -> None:
    raise Error("sprat layers are for inference, and have no backward pass")


define(
    "linear(Tensor x, Tensor handle, int features) -> Tensor",
    lambda x, handle, features: run_linear(_layer_of(handle), x, features),
    lambda x, handle, features: x.new_empty((*x.shape[:-1], features)),
)
define(
    "moe(Tensor x, Tensor ids, Tensor weights, Tensor handle) -> Tensor",
    lambda x, ids, weights, handle: run_moe(_layer_of(handle), x, ids, weights),
    lambda x, ids, weights, handle: x.new_empty(x.shape),
)
define(
    "refuse_backward(Tensor gradient, Tensor source) -> Tensor",
    _refuse_backward,
    lambda gradient, source: source.new_empty(source.shape),
)


class _WithoutBackward(torch.autograd.Function):
    """Fails in the backward pass, where dropping the gradient would train a wrong model.

    The refusal is an operator, so that a forward pass still compiles.
    """

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, source: torch.Tensor) -> Any:
        ctx.save_for_backward(source)
        return result.clone()  # An input that is returned could not be changed in place.

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        (source,) = ctx.saved_tensors
        return gradient, torch.ops.sprat.refuse_backward(gradient, source)


def without_backward(result: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
    """`result`, which an operator computed from detached `sources`, as autograd must see it."""
    for source in sources:
        if source.requires_grad and torch.is_grad_enabled():
            result = _WithoutBackward.apply(result, source)
    return result
