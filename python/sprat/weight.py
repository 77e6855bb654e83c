"""Weight matrices, quantized or plain."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.utils.dlpack import to_dlpack

from sprat import _core
from sprat.errors import Error, explained
from sprat.tensors import describe, empty, native_matrix, on_host

Source = Callable[[], _core.Weight]


class Weight:
    """An immutable view of a stored matrix [outputs, inputs]. Nothing is unpacked until it is read.

    Weights come from `Checkpoint.weight`, from `quantize` and from slicing.
    """

    def __init__(self, native: _core.Weight, source: Source | None = None) -> None:
        self.native = native
        #: Reads this weight from its files again. A layer keeps it, since it holds no memory.
        self.source = source

    @classmethod
    def read(cls, source: Source) -> Weight:
        return cls(source(), source)

    @classmethod
    def plain(cls, matrix: torch.Tensor, name: str = "weight") -> Weight:
        """An unquantized weight. It shares the memory of a contiguous host tensor."""
        return cls(_core.Weight.plain(native_matrix(matrix, name)))

    @property
    def name(self) -> str:
        return self.native.name

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.native.rows, self.native.columns))

    @property
    def scheme(self) -> str:
        """Such as "int4-g128", "fp8-block" or "bf16"."""
        return self.native.scheme

    @property
    def declared_activations(self) -> str:
        """How the checkpoint declares that inputs are rounded: "none", "int8 per token", ..."""
        return self.native.declared_activations

    @property
    def input_scales(self) -> torch.Tensor | None:
        """What multiplies each input before the product, where the checkpoint has that."""
        scales = self.native.input_scales
        return torch.tensor(scales, dtype=torch.float32, device="cpu") if scales else None

    @property
    def nbytes(self) -> int:
        """Stored bytes; a slice counts its share."""
        return self.native.nbytes

    def dequantize(self) -> torch.Tensor:
        """The values in float32 on the CPU, without `input_scales`."""
        values = empty(self.shape, torch.float32)
        self.native.dequantize(to_dlpack(values))
        return values

    def as_applied(self) -> torch.Tensor:
        """The float32 matrix that multiplies an input: `dequantize()` times `input_scales`."""
        values, scales = self.dequantize(), self.input_scales
        return values if scales is None else values * scales

    def __getitem__(self, index: slice | tuple[slice, slice]) -> Weight:
        """Any non-empty range of rows and of columns. A cut may pass through a group."""
        cuts = index if isinstance(index, tuple) else (index, slice(None))
        if len(cuts) != 2 or not all(isinstance(c, slice) and c.step in (None, 1) for c in cuts):
            raise Error(f"{self.name}: found the index {index}, needed ranges, as in w[:8, 32:64]")
        with explained(f"{self.name}: cannot take {index}"):
            rows, columns = (c.indices(n)[:2] for c, n in zip(cuts, self.shape, strict=True))
        whole = self.source
        source = None if whole is None else lambda: whole().slice(rows, columns)
        return Weight(self.native.slice(rows, columns), source)

    def __repr__(self) -> str:
        return f"Weight({self.name!r}, shape={list(self.shape)}, scheme={self.scheme!r})"


def quantize(matrix: torch.Tensor, scheme: str) -> Weight:
    """Rounds a matrix [outputs, inputs] to the nearest codes of a scheme, such as "int4-g128"."""
    return Weight(_core.quantize(native_matrix(matrix, "weight"), str(scheme)))


def checked_bias(bias: object, name: str, rows: int) -> torch.Tensor:
    """A float32 copy, on the host, of the bias of a weight with that many rows."""
    if not (isinstance(bias, torch.Tensor) and bias.shape == (rows,) and bias.is_floating_point()):
        raise Error(
            f"{name}: the bias is {describe(bias)}, needed [{rows}] of a floating-point type"
        )
    return on_host(bias, torch.float32).clone()
