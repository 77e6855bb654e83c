"""Divides one rank's experts between its GPU and its share of the host's cores."""

import logging
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from sprat import _core, placement
from sprat.errors import Error
from sprat.hosts.engine.experts import ExpertsShare

_log = logging.getLogger("sprat")

#: Shares of the GPU's memory: what "auto" leaves for the KV cache, and the least that a model must
#: leave for it to stay on the GPU unasked.
_CACHE_SHARE = 0.1
_LEAST_CACHE_SHARE = 0.02


class Rank(NamedTuple):
    """What the host knows of this process."""

    device: torch.device
    ranks_on_node: int = 1
    free_share: float = 0  #: Of the GPU's memory, what neither weights nor the cache may take.
    tokens: int = placement.DEFAULT_CONTEXT  #: In the largest call.
    top_k: int = 8


def place(
    wanted: placement.GpuExperts | None,
    shares: Sequence[ExpertsShare],
    size_of: Callable[[ExpertsShare], placement.LayerSize],
    rank: Rank,
) -> list[dict[str, Any]]:
    """Keyword arguments of `Moe` for each share.

    A count is of each rank's own experts. Ids and masks are of the whole layer's.
    """
    choice = "auto" if wanted is None else placement.checked(wanted)
    if rank.device.type == "cpu" or not shares:
        if shares and choice not in ("auto", 0, []):
            raise Error("SPRAT_GPU_EXPERTS puts experts on a GPU, but the device is cpu")
        return [{} for _ in shares]
    if isinstance(choice, str):
        choice = _count_that_fits(list(map(size_of, shares)), rank, was_asked=wanted is not None)

    def options(share: ExpertsShare) -> dict[str, Any]:
        if isinstance(choice, int):
            ids = placement.ids_of(choice, len(share.experts))
        else:
            chosen = set(placement.ids_of(choice, share.shape[0]))
            ids = [local for local, expert in enumerate(share.experts) if expert in chosen]
        if len(ids) == len(share.experts):
            return {}
        return {"gpu_experts": ids, "cpu_threads": threads_of_rank(rank.ranks_on_node)}

    return list(map(options, shares))


def threads_of_rank(ranks_on_node: int) -> int:
    """An equal share of the cores, less one for the thread that drives the GPU."""
    own, usable = len(os.sched_getaffinity(0)), _core.available_threads()
    # A host may confine a rank to one memory node, but not its launcher. A quota holds for all.
    shared = usable if usable < own else max(own, len(os.sched_getaffinity(os.getppid())))
    return max(min(own, shared // ranks_on_node) - 1, 1)


def _count_that_fits(sizes: list[placement.LayerSize], rank: Rank, was_asked: bool) -> int:
    total = torch.cuda.get_device_properties(rank.device).total_memory
    most = max(size.experts for size in sizes)

    def fitting(cache_share: float) -> int:
        reserved = int(total * (rank.free_share + cache_share))
        return placement.experts_that_fit(sizes, rank.device, reserved, rank.tokens, rank.top_k)

    if not was_asked and fitting(_LEAST_CACHE_SHARE) >= most:
        return most
    if (count := fitting(_CACHE_SHARE)) < most:
        _log.warning(
            "the model is too large for %s, so %d of each layer's %d experts go there and the "
            "rest run on the CPU; SPRAT_GPU_EXPERTS sets that number",
            *(rank.device, count, most),
        )
    return count
