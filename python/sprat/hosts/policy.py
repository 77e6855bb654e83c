"""Which layers `quantize=` leaves alone."""

import re

_ROUTER = re.compile(r"router|(^|[._])gate$")
_KEYS_OR_VALUES = re.compile(r"(^|\.)([qkv]_proj|query|key|value)$")
#: Below this, a projection's outputs are gates or step sizes: they amplify rounding errors, and
#: rounding them saves next to nothing.
_NARROW = 128


def reason_to_keep(path: str, shape: tuple[int, int], hidden: int | None) -> str | None:
    """Why a layer other than the output head stays unquantized, or None if it may be quantized."""
    outputs, inputs = shape
    if _ROUTER.search(path):
        return "router or gate"
    if outputs < min(_NARROW, inputs) and outputs != hidden:
        return None if _KEYS_OR_VALUES.search(path) else "narrow projection"
    return None
