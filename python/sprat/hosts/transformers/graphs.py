"""Has `generate` replay each decoding step from a CUDA graph, without compiling anything."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten
from transformers import PreTrainedModel, StaticCache
from transformers.cache_utils import StaticLayer

#: Attention reads all of a static cache in every step, and its mask spans prompt times cache.
LONGEST_CONTEXT = 16384


def can_replay(model: PreTrainedModel, context: int) -> bool:
    """Other kinds of cache layer count tokens in Python, which a replay would not run."""
    if model.device.type != "cuda" or model.config.is_encoder_decoder or context > LONGEST_CONTEXT:
        return False
    return bool(model._can_compile_fullgraph) and all(
        type(layer) is StaticLayer for layer in StaticCache(model.config, context).layers
    )


def install(model: PreTrainedModel) -> None:
    """Takes the compiler's place in `generate(cache_implementation="static")`."""
    model.get_compiled_call = lambda *_: _Steps(model)  # type: ignore[method-assign]


class _Steps:
    """The steps of one generation. The first is eager, and the second is captured."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self._forward = forward
        self._graph: torch.cuda.CUDAGraph | None = None
        self._can_capture: bool | None = None
        self._inputs: list[Any] = []
        self._output: Any = None

    def __call__(self, **inputs: Any) -> Any:
        if self._can_capture is None:
            return self._try_out(inputs)
        leaves, structure = tree_flatten(inputs)
        if self._can_capture and self._graph is None:
            self._inputs = [x.clone() if isinstance(x, torch.Tensor) else x for x in leaves]
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                self._output = self._forward(**tree_unflatten(self._inputs, structure))
        if self._graph is None or list(map(_kind, leaves)) != list(map(_kind, self._inputs)):
            return self._forward(**inputs)
        for captured, given in zip(self._inputs, leaves, strict=True):
            if isinstance(given, torch.Tensor):
                captured.copy_(given)
        self._graph.replay()
        return self._output

    def _try_out(self, inputs: dict[str, Any]) -> Any:
        """A step that waits for the GPU, as dynamic RoPE does, cannot be captured."""
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                output = self._forward(**inputs)
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        self._can_capture = not any("called a synchronizing" in str(w.message) for w in caught)
        return output


def _kind(value: object) -> object:
    """What a graph has built in."""
    return (value.shape, value.dtype) if isinstance(value, torch.Tensor) else value
