"""A checkpoint as a host's loader sees it."""

from collections.abc import Iterator, Mapping, Sequence

import torch

from sprat.checkpoint import Checkpoint
from sprat.errors import Error
from sprat.hosts.engine.names import StoredNames, closest
from sprat.hosts.engine.options import Options
from sprat.hosts.engine.traced import ExpertsMarker, TracedMatrix
from sprat.hosts.policy import reason_to_keep
from sprat.tensors import FLOAT_TYPES, dtype_of

#: What the tensor of a stack's down projections may be called.
_STACKED_DOWN = ("down_proj", "down_proj_blocks", "down_proj_packed")


class Source:
    """Shows a checkpoint as if it were unquantized, with one marker for each layer of experts."""

    def __init__(self, checkpoint: Checkpoint, options: Options) -> None:
        options.check_not_rounded_twice(checkpoint)
        self.checkpoint = checkpoint
        self.options = options
        self._of_experts = {
            name for prefix in checkpoint.expert_layers for name in _contents(checkpoint, prefix)
        }
        self._quantized = {name for name in checkpoint.modules if name not in self._of_experts}
        plain = [
            name.removesuffix(".weight")
            for name in checkpoint.unquantized_tensors
            if name.endswith(".weight") and name not in self._of_experts
        ]
        self._names = StoredNames(self._quantized, plain)
        parents = {name.rpartition(".")[0] for name in (*self._quantized, *plain)}
        self._cache_scales = {
            name: scales for name in sorted(parents) if (scales := checkpoint.kv_scales(name))
        }
        config = checkpoint.config
        self._hidden_size = (config.get("text_config") or config).get("hidden_size")

    @property
    def has_cache_scales(self) -> bool:
        return bool(self._cache_scales)

    def is_worth_packing(
        self, layer: str, shape: tuple[int, int], fused: Mapping[str, Sequence[str]]
    ) -> bool:
        """Whether a linear layer seems to be quantized. The host runs the others best itself."""
        if self.options.quantize is not None:
            return reason_to_keep(layer, shape, self._hidden_size) is None
        return self._names.may_be_quantized(layer, fused)

    def tensors(
        self, dtype: torch.dtype, experts_shape: tuple[int, int, int] | None
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Names and tensors for the model's `load_weights`.

        `experts_shape` is the [experts, hidden, intermediate] that the model expects. Without it,
        experts are shown as the linear layers that they consist of.
        """
        checkpoint = self.checkpoint
        skipped = self._of_experts if experts_shape else set()
        for name in checkpoint.unquantized_tensors:
            if name not in skipped:
                yield name, self._plain(name)
                checkpoint.native.release_pages()
        for module in checkpoint.modules:
            if module not in skipped:
                yield f"{module}.weight", TracedMatrix.stored(checkpoint.weight(module), dtype)
                if (bias := checkpoint.bias(module)) is not None:
                    yield f"{module}.bias", bias
        if experts_shape:
            for prefix in checkpoint.expert_layers:
                yield self._marker(prefix, torch.empty(experts_shape, dtype=dtype, device="meta"))

    def cache_scales(self, attention: str) -> tuple[float, float] | None:
        """One scale for the keys and one for the values: the largest, if each head has its own."""
        if (name := closest(attention, self._cache_scales)) is None:
            return None
        key, value = self._cache_scales[name]
        return float(key.max()), float(value.max())

    def has_bias(self, module: str) -> bool:
        """Some producers store zeros for a layer without a bias."""
        bias = self.checkpoint.bias(module) if module in self._quantized else None
        return bias is not None and bool(bias.any())

    def _plain(self, name: str) -> torch.Tensor:
        stored = self.checkpoint.native.tensor(name)
        if name.endswith(".weight") and len(stored.shape) == 2:
            dtype = dtype_of(stored)
            if dtype.is_floating_point and dtype.itemsize == 1:
                raise Error(f"{name}: found {stored.dtype} with no scale, needed one")
            if self.options.quantize is not None and dtype in FLOAT_TYPES:
                weight = self.checkpoint.weight(name.removesuffix(".weight"))
                return TracedMatrix.stored(weight, dtype)
        return self.checkpoint.tensor(name)

    def _marker(self, prefix: str, layout: torch.Tensor) -> tuple[str, ExpertsMarker]:
        """It goes by the name of the stack of down projections, or of the first of them."""
        if any(self._is_stored(f"{prefix}.{leaf}") for leaf in _STACKED_DOWN):
            return f"{prefix}.down_proj", ExpertsMarker(prefix, layout)
        is_w2 = any(f"{prefix}.0.{leaf}" in self._of_experts for leaf in ("w2", "w2.weight"))
        name = f"{prefix}.0.{'w2' if is_w2 else 'down_proj'}.weight"
        return name, ExpertsMarker(prefix, layout[0])

    def _is_stored(self, name: str) -> bool:
        try:
            self.checkpoint.native.tensor(name)
        except Error:
            return False
        return True


def _contents(checkpoint: Checkpoint, prefix: str) -> list[str]:
    """The modules and tensors of a layer of experts."""
    try:
        modules, tensors = checkpoint.native.expert_contents(prefix)
    except Error:
        # The model may have no use for this layer. If it does, reading it raises the same.
        modules, tensors = checkpoint.modules, checkpoint.unquantized_tensors
    return [name for name in (*modules, *tensors) if name.startswith(f"{prefix}.")]
