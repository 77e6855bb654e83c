"""Tensors without storage, which follow a host's loader from a checkpoint to its layers."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_map_only

from sprat.errors import Error
from sprat.hosts.engine.sheet import Patch, Sheet
from sprat.tensors import FLOAT_TYPES, on_host
from sprat.weight import Weight

_log = logging.getLogger("sprat")
_aten = torch.ops.aten
_VIEWS = frozenset(
    getattr(_aten, name)
    for name in (
        *("alias", "as_strided", "detach", "permute", "select", "slice", "split"),
        *("split_with_sizes", "squeeze", "t", "transpose", "unbind", "unsqueeze", "view"),
    )
)


@dataclass
class _Base:
    """What the views of one matrix share."""

    sheet: Sheet
    is_stored: bool
    is_sealed: bool = False
    kept: torch.Tensor | None = None


class TracedMatrix(torch.Tensor):
    """A stored matrix, a layer's matrix, or a view of either.

    Slicing, joining and copying only move patches between sheets. Any other operator gets the
    logical values, so code that sprat has never seen computes what it would with dense weights.
    """

    _shared: _Base

    @staticmethod
    def __new__(cls, shared: _Base, layout: torch.Tensor, device: torch.device) -> TracedMatrix:
        matrix = _wrapper(cls, layout, device)
        matrix._shared = shared
        return matrix  # type: ignore[no-any-return]

    @classmethod
    def stored(cls, weight: Weight, dtype: torch.dtype) -> TracedMatrix:
        """What a loader is given in place of a weight's tensors."""
        sheet = Sheet(weight.name, (weight.shape[0], weight.shape[1]), [Patch.of(weight)])
        return cls._over(sheet, dtype, torch.device("cpu"), is_stored=True)

    @classmethod
    def empty(
        cls, name: str, shape: tuple[int, int], dtype: torch.dtype, device: torch.device
    ) -> TracedMatrix:
        """What a layer has for its `.weight`."""
        return cls._over(Sheet(name, shape), dtype, device, is_stored=False)

    @property
    def sheet(self) -> Sheet:
        return self._shared.sheet

    @property
    def data(self) -> torch.Tensor:
        return super().data

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        """torch would swap the storage, which nothing reads. This copies into the sheet."""
        name = self.sheet.name
        is_alias = isinstance(values, TracedMatrix) and values._shared is self._shared
        if is_alias and _geometry(values) == _geometry(self):
            return  # As when a module is moved to where it already is.
        self.sheet.check_loader_started()
        if self._shared.is_stored or self.shape != self.sheet.shape:
            raise Error(f"{name}: sprat can replace the data only of a layer's whole matrix")
        if values.dtype != self.dtype:
            raise Error(f"{name}: found the type {values.dtype}, needed {self.dtype}")
        self.copy_(values)

    def seal(self) -> None:
        """The sheet has been packed, so it can no longer change."""
        self._shared.is_sealed = True

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, kind, first = kwargs or {}, operator.overloadpacket, args[0]
        traced = None
        if operator._schema.is_mutable:
            if isinstance(kwargs.get("out"), cls):
                raise Error(f"{kwargs['out'].sheet.name}: cannot be the output of {kind}")
            if isinstance(first, cls):
                return first._change(operator, args[1:], kwargs)
        elif kind is _aten.cat:
            traced = cls._joined(*args, **kwargs)
        elif isinstance(first, cls):
            traced = first._follow(operator, args[1:], kwargs)
        return _on_values(operator, args, kwargs) if traced is None else traced

    def data_ptr(self) -> NoReturn:
        raise Error(
            f"{self.sheet.name}: this model passes the layer's matrix to a kernel of its own, "
            "but sprat holds it packed"
        )

    def __dlpack__(self, **options: Any) -> NoReturn:  # type: ignore[override]
        self.data_ptr()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"TracedMatrix({self.sheet.name!r}, shape={list(self.shape)}, dtype={self.dtype})"

    @classmethod
    def _over(
        cls, sheet: Sheet, dtype: torch.dtype, device: torch.device, is_stored: bool
    ) -> TracedMatrix:
        layout = torch.empty(sheet.shape, dtype=dtype, device="meta")
        return cls(_Base(sheet, is_stored), layout, device)

    @classmethod
    def _joined(cls, parts: Sequence[torch.Tensor], dim: int = 0) -> TracedMatrix | None:
        traced = [part for part in parts if isinstance(part, cls)]
        if not all(part._shared.is_stored for part in traced) or any(p.ndim != 2 for p in parts):
            return None
        layout = torch.cat([_layout(part) for part in parts], dim)
        name, patches, offset = traced[0].sheet.name, [], 0
        for part in parts:
            corner = (0, offset) if dim % 2 else (offset, 0)
            patches += [patch.moved(*corner) for patch in _patches_of(part, name)]
            offset += part.shape[dim]
        sheet = Sheet(name, (layout.shape[0], layout.shape[1]), patches)
        return cls._over(sheet, layout.dtype, traced[0].device, is_stored=True)

    def _follow(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """The result of a view or a copy, or None if it needs the values."""
        kind, shared = operator.overloadpacket, self._shared
        if kind in _VIEWS and operator is not _aten.view.dtype:
            if shared.is_sealed and kind is not _aten.detach:
                return None
            views = operator(_layout(self), *args, **kwargs)
            with torch.inference_mode(self.is_inference()):
                return tree_map_only(
                    torch.Tensor, lambda view: TracedMatrix(shared, view, self.device), views
                )
        # A copy of a layer's matrix may go to a kernel, so only those of stored ones are traced.
        if kind in (_aten.clone, _aten._to_copy) and shared.is_stored and self._rectangle():
            dtype, device = kwargs.get("dtype") or self.dtype, kwargs.get("device") or self.device
            if dtype in FLOAT_TYPES:
                name, shape = self.sheet.name, (self.shape[0], self.shape[1])
                return self._over(Sheet(name, shape, _patches_of(self, name)), dtype, device, True)
        return None

    def _change(self, operator: Any, args: Any, kwargs: Any) -> TracedMatrix:
        name = self.sheet.name
        if self._shared.is_sealed:
            raise Error(f"{name}: the weight of a sprat layer is packed and cannot change")
        if self.numel() == 0:
            return self
        if (rectangle := self._rectangle()) is None:
            raise Error(f"{name}: this model loads the matrix in an order that sprat cannot follow")
        rows, columns = rectangle
        if operator is _aten.zero_.default:
            patches = [Patch(range(len(rows)), range(len(columns)))]
        elif operator is _aten.copy_.default:
            if args[0].shape != self.shape:
                found = list(args[0].shape)
                raise Error(f"{name}: found the shape {found}, needed {list(self.shape)}")
            patches = _patches_of(args[0], name)
        else:
            patches = _patches_of(_on_values(operator, (self, *args), kwargs), name)
        self.sheet.patches.extend([patch.moved(rows.start, columns.start) for patch in patches])
        return self

    def _rectangle(self) -> tuple[range, range] | None:
        """The rows and columns of the sheet, if this view is a block of them."""
        width = self.sheet.shape[1]
        if self.ndim != 2 or self.stride() != (width, 1):
            return None
        top, left = divmod(int(self.storage_offset()), width)
        return range(top, top + self.shape[0]), range(left, left + self.shape[1])

    def _values(self) -> torch.Tensor:
        shared, sheet = self._shared, self.sheet
        if not shared.is_sealed and (rectangle := self._rectangle()):
            return sheet.values(*rectangle, self.dtype).to(self.device)
        if (whole := shared.kept) is None:
            rows, columns = map(range, sheet.shape)
            with torch.inference_mode(False):  # torch treats the result as a view of this tensor.
                whole = sheet.values(rows, columns, self.dtype).to(self.device)
        if shared.is_sealed and shared.kept is None:
            # A forward pass reads it, and will again, perhaps inside a captured graph.
            _log.warning("%s: the model reads this matrix, so a dense copy is kept", sheet.name)
            shared.kept = whole
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())


class ExpertsMarker(torch.Tensor):
    """Stands for the experts under a stored prefix. The layer that it reaches is theirs."""

    prefix: str

    @staticmethod
    def __new__(cls, prefix: str, layout: torch.Tensor) -> ExpertsMarker:
        marker = _wrapper(cls, layout, torch.device("cpu"))
        marker.prefix = prefix
        return marker  # type: ignore[no-any-return]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kind, marker = operator.overloadpacket, args[0]
        if not isinstance(marker, cls) or kind not in (*_VIEWS, _aten.clone):
            found: list[str] = []
            tree_map_only(cls, lambda each: found.append(each.prefix), (args, kwargs))
            raise Error(
                f"{found[0]}: this model loads its experts in a way that sprat cannot follow"
            )
        views = operator(_layout(marker), *args[1:], **kwargs or {})
        return tree_map_only(torch.Tensor, lambda view: cls(marker.prefix, view), views)


def _wrapper(cls: type, layout: torch.Tensor, device: torch.device) -> Any:
    return torch.Tensor._make_wrapper_subclass(
        cls,
        layout.shape,
        layout.stride(),
        layout.storage_offset(),
        dtype=layout.dtype,
        device=device,
    )


def _geometry(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _layout(tensor: torch.Tensor) -> torch.Tensor:
    """A meta tensor of the same geometry, on which torch works out a view's."""
    start = int(tensor.storage_offset())
    span = sum(size * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    storage = torch.empty(start + span + 1, dtype=tensor.dtype, device="meta")
    return storage.as_strided(tensor.shape, tensor.stride(), start)


def _on_values(operator: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(TracedMatrix, TracedMatrix._values, (args, kwargs))
    return operator(*args, **kwargs)


def _patches_of(matrix: torch.Tensor, name: str) -> list[Patch]:
    """A matrix as patches that count from its corner."""
    if isinstance(matrix, TracedMatrix):
        if rectangle := matrix._rectangle():
            rows, columns = rectangle
            bands = matrix.sheet.bands(rows, columns)
            return [tile.moved(-rows.start, -columns.start) for band in bands for tile in band]
        matrix = matrix._values()
    if not matrix.any():
        return [Patch(range(matrix.shape[0]), range(matrix.shape[1]))]
    # The loader may use its buffer again, and a slice would keep the whole matrix alive.
    return [Patch.of(Weight.plain(on_host(matrix).clone(), name))]
