"""Which cache a model will get. SGLang decides that only after the model has loaded."""

from typing import Any

from sglang.srt.mem_cache.kv_cache_dtype import configure_kv_cache_dtype
from sglang.srt.runtime_context import get_model, get_spec
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm


def is_fp8(model_config: Any) -> bool:
    """Whether this model's runner, be it a draft's, has a cache that takes a checkpoint's scales.

    An unquantized cache does not divide by them, yet attention would multiply by them.
    """
    spec, is_draft = get_spec(), model_config.is_draft_model
    algorithm = SpeculativeAlgorithm.from_string(spec.speculative_algorithm)
    is_dflash, backend = algorithm.is_dflash_family(), spec.speculative_draft_attention_backend
    if is_draft and is_dflash:
        # Such a draft may inherit an attention backend that cannot read FP8.
        from sglang.srt.speculative import draft_worker_common

        backend = draft_worker_common.resolve_draft_worker_attention_backend()
    label, _ = configure_kv_cache_dtype(
        server_args_kv_cache_dtype=get_model().kv_cache_dtype,
        quant_config=None,  # sprat's never asks for FP8 by itself.
        model_dtype=model_config.dtype,
        is_draft_worker=is_draft,
        is_dflash=is_dflash,
        speculative_draft_attention_backend=backend,
        speculative_draft_kv_cache_dtype=spec.speculative_draft_kv_cache_dtype,
        model_config=model_config,
    )
    return label in ("fp8_e4m3", "fp8_e5m2")  # "mxfp8" computes scales of its own.
