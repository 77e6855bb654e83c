"""Which layers `quantize=` leaves alone."""

import re

from transformers import PreTrainedModel

from sprat.hosts.transformers.plan import Layer

_ROUTER = re.compile(r"router|(^|[._])gate$")
_KEYS_OR_VALUES = re.compile(r"(^|\.)([qkv]_proj|query|key|value)$")
#: Below this, a projection's outputs are gates or step sizes: they amplify rounding errors, and
#: rounding them saves next to nothing.
_NARROW = 128


def reason_to_keep(layer: Layer, skeleton: PreTrainedModel) -> str | None:
    """Why a layer stays unquantized, or None if it may be quantized."""
    outputs, inputs = layer.shape
    if skeleton.get_submodule(layer.path) is skeleton.get_output_embeddings():
        return "output head"
    if _ROUTER.search(layer.path):
        return "router or gate"
    hidden = getattr(skeleton.config.get_text_config(), "hidden_size", None)
    if outputs < min(_NARROW, inputs) and outputs != hidden:
        return None if _KEYS_OR_VALUES.search(layer.path) else "narrow projection"
    return None
