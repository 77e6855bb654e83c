"""Makes whichever cache a model is given, or makes for itself, hold FP8.

transformers' cache layers only join, cut and reorder tensors, so they hold bytes as readily as
floats. Each attention module is therefore handed the cache behind an `Fp8Cache`, and growth,
sliding windows, static buffers and beam search stay transformers' own.
"""

from typing import Any

import torch
from transformers import Cache, DynamicCache, EncoderDecoderCache, PreTrainedModel, cache_utils

from sprat import kv_cache
from sprat.checkpoint import Checkpoint, KvScales
from sprat.errors import Error, explained
from sprat.hosts.transformers.names import Names

#: Exactly these: their subclasses compute with what they hold, or take other states' type from it.
_PLAIN_LAYERS = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.StaticLayer,
    cache_utils.StaticSlidingWindowLayer,
)
_CACHE_ARGUMENTS = ("cache", "past_key_values", "past_key_value", "layer_past")


class Fp8Cache:
    """One attention module's view of a cache: states are stored as E4M3 and come back widened."""

    def __init__(self, cache: Cache, key_scales: torch.Tensor, value_scales: torch.Tensor) -> None:
        self._cache = cache
        self._scales = (key_scales, value_scales)

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if layer_idx < len(self._cache.layers):  # Otherwise the cache adds a plain layer.
            _check_layer(self._cache.layers[layer_idx], layer_idx)
        key_scales, value_scales = self._scales
        all_keys, all_values = self._cache.update(
            _to_bytes(keys, key_scales), _to_bytes(values, value_scales), layer_idx, *args, **kwargs
        )
        return (
            kv_cache.load(all_keys, key_scales, keys.dtype),
            kv_cache.load(all_values, value_scales, values.dtype),
        )

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)


def check_architecture(skeleton: PreTrainedModel) -> None:
    """Raises unless all of the model's keys and values can go through an `Fp8Cache`."""
    refusal = f"{type(skeleton).__name__} cannot have an FP8 cache"
    if skeleton.config.is_encoder_decoder or any(
        "CrossAttention" in type(module).__name__ or getattr(module, "is_cross_attention", False)
        for module in skeleton.modules()
    ):
        raise Error(f"{refusal}: its cross-attention reads the cache's tensors directly")
    with explained(refusal):
        layers = DynamicCache(config=skeleton.config).layers
    numbered = {module.layer_idx for module in _attention_modules(skeleton).values()}
    for index, layer in enumerate(layers):
        if isinstance(layer, cache_utils.CacheLayerMixin):
            _check_layer(layer, index)
            if index not in numbered:
                raise Error(f"{refusal}: found no attention module for its layer {index}")
    if not any(isinstance(layer, cache_utils.CacheLayerMixin) for layer in layers):
        raise Error(f"{refusal}: it caches no keys or values")


def read_scales(
    skeleton: PreTrainedModel, checkpoint: Checkpoint, names: Names
) -> dict[str, KvScales]:
    """Each attention module's scales, by its path in the model; 1 where none are stored."""
    one = torch.ones(1, dtype=torch.float32, device="cpu")
    scales = dict.fromkeys(_attention_modules(skeleton), KvScales(one, one))
    config = skeleton.config.get_text_config(decoder=True)
    # The scales have no place in the model, so a projection beside them shows where they belong.
    for weight in [
        *(f"{name}.weight" for name in checkpoint.modules),
        *checkpoint.unquantized_tensors,
    ]:
        attention = weight.rsplit(".", 2)[0]
        if (stored := checkpoint.kv_scales(attention)) is None:
            continue
        if (path := names.target(weight).key.rsplit(".", 2)[0]) not in scales:
            continue
        if getattr(config, "kv_lora_rank", None):
            raise Error(
                f"{attention} is latent attention with stored cache scales, which may have been "
                "calibrated on other tensors than transformers caches; load it without kv_cache"
            )
        scales[path] = stored
    return scales


def install(model: PreTrainedModel, scales: dict[str, KvScales]) -> None:
    """From now on, these attention modules keep FP8 in any cache."""
    for path, (key, value) in scales.items():
        module = model.get_submodule(path)
        # Buffers follow the model to another device. As integers, they ignore a change of its type.
        module.register_buffer("sprat_key_scales", key.view(torch.int32), persistent=False)
        module.register_buffer("sprat_value_scales", value.view(torch.int32), persistent=False)
        module.register_forward_pre_hook(_hand_over_view, with_kwargs=True)


def _attention_modules(model: PreTrainedModel) -> dict[str, torch.nn.Module]:
    """The innermost attention modules that know their place in the cache."""

    def is_attention(module: torch.nn.Module) -> bool:
        index = getattr(module, "layer_idx", None)
        return "Attention" in type(module).__name__ and isinstance(index, int)

    return {
        path: module
        for path, module in model.named_modules()
        if is_attention(module) and sum(map(is_attention, module.modules())) == 1
    }


def _hand_over_view(
    module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def view_of(value: Any, name: str = "") -> Any:
        if isinstance(value, Cache) and not isinstance(value, EncoderDecoderCache):
            keys, values = module.sprat_key_scales, module.sprat_value_scales
            return Fp8Cache(value, keys.view(torch.float32), values.view(torch.float32))
        if isinstance(value, Cache) or (value is not None and name in _CACHE_ARGUMENTS):
            raise Error(f"{type(value).__name__} cannot hold FP8; needed a dynamic or static cache")
        return value

    return tuple(map(view_of, args)), {name: view_of(v, name) for name, v in kwargs.items()}


def _check_layer(layer: Any, index: int) -> None:
    if type(layer) not in _PLAIN_LAYERS:
        raise Error(
            f"layer {index} of the cache is a {type(layer).__name__}, which cannot hold FP8; "
            "needed a dynamic or static layer, with or without a sliding window"
        )
    if layer.is_initialized and layer.keys.dtype != torch.uint8:
        raise Error(
            f"layer {index} of the cache already holds {layer.keys.dtype}, so it cannot hold FP8; "
            "start from an empty cache, without early_initialization or a chunked static prefill"
        )


def _to_bytes(states: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """uint8, because not every device and compiler can index or join float8."""
    return kv_cache.store(states, scales, states.new_empty(states.shape, dtype=torch.uint8))
