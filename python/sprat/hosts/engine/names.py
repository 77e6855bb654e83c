"""Guesses from a layer's name how its matrix is stored, before the host's loader shows it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"),
    "fused_qkv_a_proj_with_mqa": ("q_a_proj", "kv_a_proj_with_mqa"),
}


class StoredNames:
    """A wrong guess costs memory or speed, and never changes a result.

    Hosts rename the front of a module's name, so the stored modules that share the longest ending
    with it speak for it.
    """

    def __init__(self, quantized: Iterable[str], plain: Iterable[str]) -> None:
        self._is_quantized = {ending: False for name in plain for ending in _endings(name)}
        self._is_quantized |= {ending: True for name in quantized for ending in _endings(name)}
        self._has_quantized = any(self._is_quantized.values())

    def may_be_quantized(self, layer: str, fused: Mapping[str, Sequence[str]]) -> bool:
        """`fused` lists the parts of the model's fused layers, beyond the usual ones."""
        parent, _, leaf = layer.rpartition(".")
        parts = {leaf, *_FUSED.get(leaf, ()), *fused.get(leaf, ())}
        for endings in zip(*(_endings(f"{parent}.{part}") for part in parts), strict=False):
            if known := [self._is_quantized[e] for e in endings if e in self._is_quantized]:
                return any(known)
        return self._has_quantized


def closest(module: str, stored: Iterable[str]) -> str | None:
    """The stored module of the same layer number whose name has the most in common with this."""
    words = module.split(".")
    numbers = list(filter(str.isdigit, words))
    return max(
        (name for name in stored if list(filter(str.isdigit, name.split("."))) == numbers),
        key=lambda name: -len(set(words) ^ set(name.split("."))),
        default=None,
    )


def _endings(name: str) -> Iterator[str]:
    """The longest first."""
    words = name.split(".")
    return (".".join(words[first:]) for first in range(len(words)))
