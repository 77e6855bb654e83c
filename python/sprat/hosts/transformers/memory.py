"""Estimates the GPU memory that a model needs beside its packed layers."""

import itertools
import re

import torch
from transformers import PreTrainedModel

from sprat.hosts.transformers.graphs import LONGEST_CONTEXT

#: The cached values of a token, for each output of a projection. Values are as wide as keys.
_CACHED = {"k_proj": 2, "kv_proj": 2, "kv_a_proj_with_mqa": 1, "wk": 1}
_CACHED |= dict.fromkeys(("qkv_proj", "query_key_value", "Wqkv"), 1)
#: Modules with such projections, whose memory does not grow with the text.
_KEEPS_NO_CACHE = re.compile("Delta|KDA|Linear|Lightning|Vision|Audio")
#: How many tensors of the widest kind a prompt has alive at once, with norms working in float32.
_LIVE_ACTIVATIONS = 8
#: Eager attention holds its scores, their softmax in float32, and that in the model's type.
_LIVE_SCORES = 4
#: A static cache needs a mask, as truth values and as numbers.
_LIVE_MASKS = 2


def bytes_on_cpu(model: PreTrainedModel) -> int:
    """What is yet to move to the GPU. Stand-ins have next to no storage."""
    tensors = itertools.chain(model.parameters(), model.buffers())
    storages = [tensor.untyped_storage() for tensor in tensors if tensor.device.type == "cpu"]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def cached_values(skeleton: PreTrainedModel, prompt: int, context: int) -> int:
    """In the keys and values of one sequence, with a layer more for the copy that growing makes."""
    layers = [0]
    for module in skeleton.modules():
        if _KEEPS_NO_CACHE.search(type(module).__name__):
            continue
        window = getattr(module, "sliding_window", None) or context
        tokens = min(max(window, prompt), context)  # A window drops nothing during the prompt.
        for name, child in module.named_children():
            if isinstance(child, torch.nn.Linear):
                layers.append(tokens * child.out_features * _CACHED.get(name, 0))
    return sum(layers) + max(layers)


def has_eager_attention(skeleton: PreTrainedModel) -> bool:
    return bool(skeleton.config.get_text_config()._attn_implementation == "eager")


def activation_values(skeleton: PreTrainedModel, prompt: int) -> int:
    """Of a prompt's pass through one block. The head sees only the last token."""
    widest = max(m.in_features for m in skeleton.modules() if isinstance(m, torch.nn.Linear))
    values = _LIVE_ACTIVATIONS * prompt * widest
    values += _LIVE_MASKS * min(prompt, LONGEST_CONTEXT) ** 2
    if has_eager_attention(skeleton):
        # `vars`, since a config whose layers differ refuses to give one count for all.
        heads: int = vars(skeleton.config.get_text_config()).get("num_attention_heads", 64)
        values += _LIVE_SCORES * heads * prompt**2
    return values
