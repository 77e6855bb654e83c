"""What model code gets when it reads the `.weight` of a packed layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch.utils._pytree import tree_map_only

from sprat.errors import Error


class MatrixInfo(NamedTuple):
    """The part of a matrix that a compiled graph may ask about."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class LazyMatrix(torch.Tensor):
    """A read-only tensor without storage, whose values are computed for each use."""

    _values: Callable[[], torch.Tensor]

    @staticmethod
    def __new__(cls, info: MatrixInfo, values: Callable[[], torch.Tensor]) -> LazyMatrix:
        matrix = torch.Tensor._make_wrapper_subclass(
            cls, info.shape, dtype=info.dtype, device=info.device
        )
        matrix._values = values
        return matrix

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if operator is torch.ops.aten.detach.default:  # Also `.data`, which must stay read-only.
            (matrix,) = args
            return cls(MatrixInfo(matrix.shape, matrix.dtype, matrix.device), matrix._values)
        kwargs = kwargs or {}
        if operator._schema.is_mutable and isinstance(kwargs.get("out", args[0]), cls):
            _refuse_change()
        args, kwargs = tree_map_only(cls, lambda matrix: matrix._values(), (args, kwargs))
        return operator(*args, **kwargs)

    def numpy(self, *, force: bool = False) -> Any:
        return self._values().numpy(force=force)

    def tolist(self) -> list[Any]:
        return self._values().tolist()

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        _refuse_change()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"LazyMatrix(shape={list(self.shape)}, dtype={self.dtype}, device='{self.device}')"


def _refuse_change() -> NoReturn:
    raise Error("the weight of a sprat layer is packed and cannot change; build a new layer")
