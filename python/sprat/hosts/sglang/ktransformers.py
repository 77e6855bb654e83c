"""Runs SGLang's --kt-* flags on sprat's stand-in for kt-kernel."""

import functools
from typing import Any

from sglang.srt.layers.moe import kt_ep_wrapper
from sglang.srt.model_executor.runner import decode_cuda_graph_runner
from sglang.srt.plugins.hook_registry import HookType
from sglang.srt.runtime_context import get_parallel

from sprat.errors import Error
from sprat.hosts.ktransformers import KTMoEWrapper
from sprat.hosts.sglang import hooks, scaling


@functools.cache
def install() -> None:
    hooks.apply_now(HookType.AFTER, {"sglang.srt.model_loader.loader._initialize_model": _prepare})
    for module in (kt_ep_wrapper, decode_cuda_graph_runner):
        module.KTMoEWrapper, module.KTRANSFORMERS_AVAILABLE = KTMoEWrapper, True


def _prepare(model: Any, *arguments: Any, **options: Any) -> None:
    """For any quantization method: the CPU's experts need the routed scaling too."""
    if get_parallel().moe_ep_size > 1:
        # SGLang would give the first rank's CPU experts the ids of another rank's.
        raise Error("sprat cannot honour --ep-size with --kt-weight-path; set SPRAT_GPU_EXPERTS")
    scaling.apply_once(model)
