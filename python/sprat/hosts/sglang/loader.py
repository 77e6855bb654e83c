"""SGLang's default loader, with sprat's reader in place of its own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.layers import quantization
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.model_loader.utils import get_model_architecture, set_default_torch_dtype
from sglang.srt.plugins.hook_registry import HookType
from sglang.srt.runtime_context import get_exec, get_parallel, get_schedule, get_server_args

from sprat.checkpoint import Checkpoint
from sprat.devices import resolve
from sprat.errors import Error
from sprat.hosts.engine.hybrid import Rank, threads_of_rank
from sprat.hosts.engine.options import Options
from sprat.hosts.engine.source import Source
from sprat.hosts.sglang import METHOD, hooks, kv_cache, refusals, scaling, weights
from sprat.hosts.sglang.methods import SpratConfig
from sprat.placement import DEFAULT_CONTEXT


def install() -> None:
    """Each hook leaves a model of any other method, such as a draft, to SGLang."""
    around: dict[str, Callable[..., Any]] = {
        "sglang.srt.model_loader.weight_utils.get_quant_config": _get_config,
        "sglang.srt.model_loader.utils.get_model_architecture": _with_fused_experts,
        "sglang.srt.model_loader.loader.get_model_loader": _get_loader,
        "sglang.srt.model_loader.loader.resolve_model_shared_experts": _without_shared_experts,
    }
    hooks.apply_now(HookType.AROUND, around)
    quantization.QUANTIZATION_METHODS[METHOD] = SpratConfig
    quantization.CPU_QUANTIZATION_METHODS[METHOD] = SpratConfig


class SpratLoader(DefaultModelLoader):
    def model_quant_config(self, model_config: Any) -> SpratConfig:
        config: SpratConfig = super().model_quant_config(model_config)
        self._source = config.source
        return config

    def load_weights(self, *, model: Any, model_config: Any, device_config: Any) -> Any:
        if getattr(model, "secondary_weights", ()):
            raise Error(f"{type(model).__name__} loads a second checkpoint, which sprat cannot")
        source, device = self._source, torch.device(device_config.device)
        rank = _this_rank(device)
        scaling.apply_once(model)
        with set_default_torch_dtype(model_config.dtype), _on_every_core(rank):
            self.load_weights_only(model, weights.tensors_for(model, source), device)
            weights.pack(model, source, rank)
            self.postprocess_weights(model, device)
        return model.eval()


def _this_rank(device: torch.device) -> Rank:
    parallel, schedule = get_parallel(), get_schedule()
    ranks = parallel.dp_size * parallel.tp_size * parallel.pp_size
    chunk = schedule.chunked_prefill_size or 0  # -1 turns chunks off.
    return Rank(
        resolve(device),
        ranks_on_node=max(ranks // parallel.nnodes, 1),
        free_share=1 - (schedule.mem_fraction_static or 1),
        tokens=chunk if chunk > 0 else DEFAULT_CONTEXT,
    )


@contextmanager
def _on_every_core(rank: Rank) -> Iterator[None]:
    """sprat packs on torch's threads, of which SGLang leaves one to the rank of a GPU."""
    before = torch.get_num_threads()
    torch.set_num_threads(max(before, threads_of_rank(rank.ranks_on_node)))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _get_config(
    original: Callable[..., Any],
    model_config: Any,
    load_config: Any,
    packed_modules_mapping: dict[str, list[str]],
    *others: Any,
) -> Any:
    if model_config.quantization != METHOD:
        return original(model_config, load_config, packed_modules_mapping, *others)
    arguments = resolving_view(get_server_args())
    # A draft has a format of its own.
    load_format = getattr(load_config.load_format, "value", load_config.load_format)
    refusals.check_arguments(
        lambda name: load_format if name == "load_format" else getattr(arguments, name)
    )
    options = Options.from_environment()
    if options.gpu_experts is not None and arguments.kt_weight_path is not None:
        raise Error("SPRAT_GPU_EXPERTS and --kt-weight-path both place the experts; use only one")
    source = Source(Checkpoint(_folder_of(model_config, load_config)), options)
    scales_cache = source.has_cache_scales and kv_cache.is_fp8(model_config)
    config = SpratConfig(source, get_model_architecture(model_config)[1], scales_cache)
    config.update_packed_modules_mapping(packed_modules_mapping)
    return config


def _get_loader(original: Callable[..., Any], load_config: Any, model_config: Any = None) -> Any:
    if model_config is None or model_config.quantization != METHOD:
        return original(load_config, model_config)
    return SpratLoader(load_config)


def _with_fused_experts(original: Callable[..., Any], model_config: Any) -> Any:
    """For a method that is not on its list, SGLang would run Mixtral's experts one by one."""
    if model_config.quantization != METHOD:
        return original(model_config)
    model_config.quantization = "fp8"
    try:
        return original(model_config)
    finally:
        model_config.quantization = METHOD


def _without_shared_experts(
    original: Callable[..., Any], model_config: Any, load_config: Any
) -> Any:
    """Not every model asks the method before it appends its shared experts to the routed ones."""
    if model_config.quantization != METHOD:
        return original(model_config, load_config)
    with get_exec().moe.override(disable_shared_experts_fusion=True):
        return original(model_config, load_config)


def _folder_of(model_config: Any, load_config: Any) -> Path:
    """SGLang does the download, so that its revision, cache and checksum flags hold."""
    model, revision = model_config.model_path, model_config.revision
    folder = Path(DefaultModelLoader(load_config)._prepare_weights(model, revision, False)[0])
    if folder.parent.name == "snapshots" and not Path(model).exists():
        # It fetches neither a producer's side files nor, into --download-dir, the config.
        huggingface_hub.snapshot_download(
            model, revision=folder.name, cache_dir=load_config.download_dir, allow_patterns="*.json"
        )
    return folder
