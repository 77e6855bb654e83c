"""A model without weights, built from its config alone."""

from collections.abc import Iterator
from pathlib import Path

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from sprat.errors import Error, explained
from sprat.tensors import FLOAT_TYPES, dtype_name


def build_skeleton(
    folder: Path, dtype: torch.dtype | None, attention: str | None, trust_remote_code: bool
) -> PreTrainedModel:
    """The unquantized architecture on the meta device."""
    with explained(f"{folder / 'config.json'}: cannot build this model"):
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        # transformers would otherwise hand the checkpoint to a quantizer of its own.
        for part in _parts(config):
            vars(part).pop("quantization_config", None)
        if dtype is None:
            stored = config.dtype or config.get_text_config().dtype or torch.float32
            dtype = stored if stored in FLOAT_TYPES else torch.bfloat16
        # A config may name a repository of attention kernels, which is code.
        if attention is not None or "/" in str(config._attn_implementation):
            config._attn_implementation = attention
        with torch.device("meta"):
            return _instantiate(config, dtype, trust_remote_code)


def checked_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    """The type that a user asks for; None leaves it to the config."""
    if dtype in (None, "auto"):
        return None
    for known in FLOAT_TYPES:
        if dtype in (known, dtype_name(known)):
            return known
    raise Error(f"cannot run a model in {dtype}; needed float32, float16 or bfloat16")


def _parts(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    yield config
    for value in vars(config).values():
        if isinstance(value, PreTrainedConfig):
            yield from _parts(value)


def _instantiate(config: PreTrainedConfig, dtype: torch.dtype, trusted: bool) -> PreTrainedModel:
    """The class that saved the checkpoint, since its names match; else the causal model."""
    model: PreTrainedModel
    saved_by = getattr(transformers, (config.architectures or [""])[0], None)
    if (
        isinstance(saved_by, type)
        and issubclass(saved_by, PreTrainedModel)
        and saved_by.config_class is type(config)
    ):
        model = saved_by._from_config(config, dtype=dtype)
    else:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=trusted)
    return model
