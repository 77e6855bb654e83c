"""A matrix that is put together from parts of weights."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import torch

from sprat.errors import Error
from sprat.weight import Weight


class Patch(NamedTuple):
    """A rectangle of a sheet. It shows `source` from the corner (`top`, `left`), or else zeros."""

    rows: range
    columns: range
    source: Weight | None = None
    top: int = 0
    left: int = 0

    @classmethod
    def of(cls, source: Weight) -> Patch:
        return cls(range(source.shape[0]), range(source.shape[1]), source)

    def within(self, rows: range, columns: range) -> Patch | None:
        rows, columns = _overlap(self.rows, rows), _overlap(self.columns, columns)
        if not (rows and columns):
            return None
        top = self.top + rows.start - self.rows.start
        return Patch(
            rows, columns, self.source, top, self.left + columns.start - self.columns.start
        )

    def moved(self, down: int, right: int) -> Patch:
        rows, columns = self.rows, self.columns
        return self._replace(
            rows=range(rows.start + down, rows.stop + down),
            columns=range(columns.start + right, columns.stop + right),
        )

    def cut_from(self, whole: Weight) -> Weight:
        """This patch's part of its source, or of that source in another format."""
        bottom, right = self.top + len(self.rows), self.left + len(self.columns)
        return whole[self.top : bottom, self.left : right]


class Sheet:
    """Later patches cover earlier ones. Several threads may add to a sheet."""

    def __init__(self, name: str, shape: tuple[int, int], patches: Iterable[Patch] = ()) -> None:
        self.name = name
        self.shape = shape
        self.patches = list(patches)
        #: True from when a host builds the layer until its loader starts.
        self.awaits_loader = False

    def check_loader_started(self) -> None:
        """Before that, a model takes a matrix only to share its storage, and a sheet has none."""
        if self.awaits_loader:
            raise Error(
                f"{self.name}: the model uses this matrix before it is loaded; "
                "this architecture packs its own experts, and sprat does not support it"
            )

    def bands(self, rows: range, columns: range) -> list[list[Patch]]:
        """Patches that tile a rectangle, in bands of rows, each from left to right.

        Raises if a part of the rectangle was never filled.
        """
        self.check_loader_started()
        patches = [inside for patch in self.patches if (inside := patch.within(rows, columns))]
        bands = []
        for band in _cut(rows, (patch.rows for patch in patches)):
            crossing = [patch for patch in reversed(patches) if band.start in patch.rows]
            tiles = []
            for span in _cut(columns, (patch.columns for patch in crossing)):
                covering = (patch.within(band, span) for patch in crossing)
                if (tile := next(filter(None, covering), None)) is None:
                    raise self._missing(band, span)
                tiles.append(tile)
            bands.append(tiles)
        return bands

    def values(self, rows: range, columns: range, dtype: torch.dtype) -> torch.Tensor:
        """A rectangle of the logical matrix, on the CPU."""
        values = torch.zeros(len(rows), len(columns), dtype=dtype, device="cpu")
        for band in self.bands(rows, columns):
            for tile in band:
                if tile.source is not None:
                    top, left = tile.rows.start - rows.start, tile.columns.start - columns.start
                    target = values[top : top + len(tile.rows), left : left + len(tile.columns)]
                    target.copy_(tile.cut_from(tile.source).as_applied())
        return values

    def sources(self) -> list[Weight]:
        return list(dict.fromkeys(patch.source for patch in self.patches if patch.source))

    def _missing(self, rows: range, columns: range) -> Error:
        found = ", ".join(source.name for source in self.sources()) or "nothing"
        return Error(
            f"{self.name}: the checkpoint has no weight for rows {rows.start} to {rows.stop - 1} "
            f"and columns {columns.start} to {columns.stop - 1} of {list(self.shape)}; "
            f"found {found}"
        )


def _overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _cut(whole: range, parts: Iterable[range]) -> list[range]:
    """`whole`, cut at both ends of each part."""
    ends = {end for part in (whole, *parts) for end in (part.start, part.stop)}
    return [range(begin, end) for begin, end in pairwise(sorted(ends))]
