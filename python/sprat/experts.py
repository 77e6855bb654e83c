"""Turns lists of weights and biases into the extension's experts."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypedDict

import torch
from torch.utils.dlpack import to_dlpack

from sprat import _core
from sprat.activation import Activation
from sprat.errors import Error, explained
from sprat.tensors import describe
from sprat.weight import Source, Weight, checked_bias

#: One for each expert. A tensor with a leading axis of experts is such a list too.
Matrices = Sequence[Weight | torch.Tensor] | torch.Tensor
Biases = Sequence[torch.Tensor | None] | torch.Tensor


class StoredExperts(TypedDict):
    """A checkpoint's experts, as keyword arguments of `Moe` and `reference.moe`."""

    gate: list[Weight] | None
    up: list[Weight]
    down: list[Weight]
    gate_bias: list[torch.Tensor | None]
    up_bias: list[torch.Tensor | None]
    down_bias: list[torch.Tensor | None]
    activation: Activation
    weight_on_input: bool


class Expert(NamedTuple):
    """The weights and float32 biases of gate, up and down, and the part of their width to use."""

    weights: tuple[Weight | None, Weight, Weight]
    biases: tuple[torch.Tensor | None, ...]
    intermediate: tuple[int, int] | None

    def native(self) -> _core.Expert:
        gate, up, down = self.weights
        biases = [None if bias is None else to_dlpack(bias) for bias in self.biases]
        whole = _core.Expert(gate.native if gate else None, up.native, down.native, *biases)
        return whole if self.intermediate is None else whole.slice(*self.intermediate)

    def source(self) -> Callable[[], _core.Expert] | None:
        """Reads this expert from its files again, if it came from files. It holds no matrix."""
        sources: list[Source] = [w.source for w in self.weights if w and w.source]
        if len(sources) < sum(weight is not None for weight in self.weights):
            return None
        biases, intermediate = self.biases, self.intermediate

        def read() -> _core.Expert:
            *gate, up, down = map(Weight.read, sources)
            return Expert((gate[0] if gate else None, up, down), biases, intermediate).native()

        return read


def gather(
    matrices: tuple[Matrices | None, Matrices, Matrices],
    biases: tuple[Biases | None, Biases | None, Biases | None],
    subset: Sequence[int] | None = None,
    intermediate: slice | range | None = None,
) -> list[Expert]:
    """The experts in `subset`, from lists for gate, up and down. C++ checks their shapes."""
    count = _length("up", matrices[1])
    for role, weights, bias in zip(("gate", "up", "down"), matrices, biases, strict=True):
        for name, listed in ((role, weights), (f"{role}_bias", bias)):
            if (listed is not None or name == "down") and _length(name, listed) != count:
                raise Error(f"{name} lists {_length(name, listed)} experts, but up lists {count}")

    experts = []
    for number in _numbers(subset, count):
        gate = None if matrices[0] is None else _weight(matrices[0], "gate", number)
        up, down = _weight(matrices[1], "up", number), _weight(matrices[2], "down", number)
        own_biases = tuple(
            None
            if listed is None or listed[number] is None
            else checked_bias(listed[number], (weight or up).name, (weight or up).shape[0])
            for weight, listed in zip((gate, up, down), biases, strict=True)
        )
        experts.append(Expert((gate, up, down), own_biases, _bounds(intermediate, up)))
    if not experts:
        raise Error("a mixture-of-experts layer needs at least one expert")
    return experts


def _length(name: str, listed: object) -> int:
    if isinstance(listed, (list, tuple)) or (isinstance(listed, torch.Tensor) and listed.ndim > 1):
        return len(listed)
    raise Error(f"{name} is {describe(listed)}, needed a list with an entry for each expert")


def _weight(listed: Matrices, role: str, number: int) -> Weight:
    entry = listed[number]
    return entry if isinstance(entry, Weight) else Weight.plain(entry, f"{role}[{number}]")


def _numbers(subset: Sequence[int] | None, count: int) -> Sequence[int]:
    if subset is None:
        return range(count)
    with explained("experts must list the numbers of experts"):
        listed = list(subset)
        numbers = [operator.index(number) for number in listed]
    if listed and torch.as_tensor(listed[0]).dtype == torch.bool:
        raise Error("experts is a mask of truth values, needed the numbers of the experts to keep")
    for number in numbers:
        if not 0 <= number < count:
            raise Error(f"experts lists {number}, needed numbers from 0 to {count - 1}")
    return numbers


def _bounds(cut: slice | range | None, up: Weight) -> tuple[int, int] | None:
    """Unlike a list's slice, a cut past the width is an error: ranks must cover it exactly."""
    if cut is None:
        return None
    if not isinstance(cut, (slice, range)) or cut.step not in (None, 1):
        raise Error(f"intermediate is {cut!r}, needed a range such as range(0, 384)")
    with explained(f"intermediate is {cut!r}"):
        stop = up.shape[0] if cut.stop is None else cut.stop
        begin, end = operator.index(cut.start or 0), operator.index(stop)
    if not 0 <= begin < end <= up.shape[0]:
        raise Error(f"{up.name}: intermediate is {cut}, needed a part of range(0, {up.shape[0]})")
    return begin, end
