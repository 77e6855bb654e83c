"""Which layers `quantize=` leaves alone."""

from sprat import _core


def reason_to_keep(path: str, shape: tuple[int, int], hidden: int | None) -> str | None:
    """Why a layer other than the output head stays unquantized, or None if it may be quantized."""
    return _core.reason_to_keep(path, *shape, hidden if isinstance(hidden, int) else 0)
