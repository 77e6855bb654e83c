"""What kt-kernel's arguments mean to sprat."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import torch

from sprat import placement
from sprat.errors import Error, explained
from sprat.tensors import describe

#: What each method makes of unquantized weights; None leaves them as they are. Quantized weights
#: run as they are stored, whatever the method.
SCHEMES = {
    **dict.fromkeys(("AMXINT4", "MOE_INT4"), "int4-g128"),
    **dict.fromkeys(("AMXINT8", "MOE_INT8"), "w8a8"),
    "BF16": None,
}
STORED_METHODS = (
    "RAWINT4",
    "GPTQ_INT4",
    "SYCL_GPTQ_INT4",
    "FP8",
    "FP8_PERCHANNEL",
    "MXFP4",
    "NVFP4",
    "MXFP8",
)
#: kt-kernel takes these too, and ignores them in inference.
FINE_TUNING = frozenset(
    (
        "lora_rank",
        "lora_alpha",
        "lora_dropout",
        "max_cache_depth",
        "group_size",
        "zero_point",
        "full_weight_grad",
    )
)
INSTEAD = (
    "pass the model's original safetensors checkpoint as weight_path (--kt-weight-path); it runs "
    "as it is stored if it is quantized, and otherwise the method AMXINT4 or AMXINT8 quantizes it"
)


def check_supported(
    method: str, mode: str, cpu_save: bool, weight_path: str | os.PathLike[str] | None
) -> None:
    if mode != "inference":
        raise Error(f"the mode is {mode!r}, but sprat is for inference only")
    if cpu_save:
        raise Error(
            f"cpu_save asks for kt-kernel's converted files, which sprat does not need; {INSTEAD}"
        )
    path = Path(weight_path or "")
    has_only_gguf = (
        bool(weight_path) and any(path.glob("*.gguf")) and not any(path.glob("*.safetensors"))
    )
    if method == "LLAMAFILE" or path.suffix == ".gguf" or has_only_gguf:
        raise Error(f"{weight_path}: sprat does not read GGUF (the method LLAMAFILE); {INSTEAD}")
    if method not in SCHEMES and method not in STORED_METHODS:
        raise Error(
            f"unknown method {method!r}; use one of {', '.join([*SCHEMES, *STORED_METHODS])}"
        )


def gpu_slots(
    mask: torch.Tensor | Sequence[bool] | None, count: int | None, experts: int
) -> list[int]:
    if count is not None and not (isinstance(count, int) and 0 <= count <= experts):
        raise Error(f"num_gpu_experts is {count!r}, needed 0 to {experts}")
    if mask is None:
        return list(range(count or 0))
    flags = placement.checked(mask)
    if not isinstance(flags, list) or len(flags) != experts or not set(flags) <= {0, 1}:
        raise Error(f"gpu_experts_mask is {describe(mask)}, needed {experts} truth values")
    slots = [slot for slot, is_on_gpu in enumerate(flags) if is_on_gpu]
    if count is not None and slots != list(range(count)):
        raise Error(
            f"num_gpu_experts puts the first {count} experts on the GPU, but gpu_experts_mask "
            f"puts {slots} there; pass only one of them"
        )
    return slots


def cores_of(nodes: Sequence[int] | None) -> list[int] | None:
    if not nodes:
        return None
    cores = []
    for node in nodes:
        links = Path(f"/sys/devices/system/node/node{node}").glob("cpu[0-9]*")
        own = {int(link.name.removeprefix("cpu")) for link in links} & os.sched_getaffinity(0)
        if not own:
            raise Error(f"numa_nodes lists {node}, where this process has no core")
        cores.append(sorted(own))
    # In turns, so that fewer threads than cores still cover every node.
    return [core for turn in zip(*cores, strict=False) for core in turn]


def checked_map(slot_map: torch.Tensor | None, slots: int, experts: int) -> list[int]:
    with explained("the slot map must list an expert for each slot"):
        logical = list(range(slots)) if slot_map is None else torch.as_tensor(slot_map).tolist()
        if len(logical) != slots or not all(type(e) is int and 0 <= e < experts for e in logical):
            raise Error(
                f"needed an expert from 0 to {experts - 1} for each of {slots} slots, "
                f"found {logical}"
            )
    return logical
