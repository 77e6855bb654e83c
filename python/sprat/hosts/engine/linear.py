"""Packs what a host's loader put in a linear layer."""

import torch

from sprat.hosts.engine.options import Options
from sprat.hosts.engine.sheet import Patch, Sheet
from sprat.hosts.engine.traced import TracedMatrix
from sprat.linear import Linear
from sprat.weight import Weight


class LinearShard:
    """One rank's part of a linear layer. The host adds the ranks up, or joins them."""

    def __init__(self, weight: TracedMatrix, options: Options) -> None:
        parts = _parts_of(weight.sheet, weight.dtype, options)
        self.layer = Linear(parts, None, weight.device, options.activations)
        self._is_padded = self.layer.in_features < weight.shape[1]
        weight.seal()

    def __call__(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        y = self.layer.forward(x[..., : self.layer.in_features] if self._is_padded else x)
        return y if bias is None else y.add_(bias)


def _parts_of(sheet: Sheet, dtype: torch.dtype, options: Options) -> list[Weight]:
    """A weight for each band of rows, without the columns of zeros that a host pads with."""
    bands = sheet.bands(*map(range, sheet.shape))
    filled = [tile.columns.stop for band in bands for tile in band if tile.source]
    columns = range(max(filled, default=sheet.shape[1]))
    # Whole matrices are rounded, so that the result is the same at every size of parallelism.
    rounded = {source: options.rounded(source) for source in sheet.sources()}

    def part(first: Patch) -> Weight:
        if first.source and first.columns == columns:
            return first.cut_from(rounded[first.source])
        return Weight.plain(sheet.values(first.rows, columns, dtype), sheet.name)

    return [part(band[0]) for band in bands]
