"""What `sprat inspect`, `verify` and `quantize` do. Each returns what its `--json` prints.

None of it needs torch, which takes seconds to import.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypedDict

from sprat import _core
from sprat.errors import Error
from sprat.hub import ModelFiles, expanded

Model = str | os.PathLike[str]
#: Told the bytes read so far, and their total.
Progress = Callable[[int, int], None]


class KernelChoice(TypedDict):
    tokens: int
    activations: str
    kernel: str


class LayerGroup(TypedDict):
    pattern: str
    count: int
    scheme: str
    declared_activations: str
    shape: list[int]
    bytes: int
    kernels: list[KernelChoice]


class RankMemory(TypedDict):
    experts: int
    linear: int
    other: int
    total: int


class Inspection(TypedDict):
    dialect: str
    model_type: str
    tensors: int
    bytes: int
    device: str
    layers: list[LayerGroup]
    ranks: int
    memory_per_rank: RankMemory
    refusals: list[str]


class KernelCheck(TypedDict):
    name: str
    kernel: str
    error: float
    bound: float


class WeightError(TypedDict):
    name: str
    scheme: str
    error: float
    rescaled_error: float


class Verification(TypedDict):
    dialect: str
    tensors: int
    bytes: int
    device: str
    kernels: list[KernelCheck]
    weights: list[WeightError]
    faults: list[str]


class SchemeCount(TypedDict):
    scheme: str
    reason: str
    matrices: int


class QuantizeReport(TypedDict):
    schemes: list[SchemeCount]
    files: list[str]
    input_bytes: int
    output_bytes: int
    warnings: list[str]


def inspect(
    model: Model,
    *,
    device: Any = None,
    activations: str = "auto",
    tp: int = 1,
    ep: int = 1,
    revision: str | None = None,
) -> Inspection:
    """Describes a model from its config and headers. Of a hub model it fetches nothing else."""
    index = _device_index(device)
    for name, ranks in (("tp", tp), ("ep", ep)):
        if not isinstance(ranks, int) or not 1 <= ranks < 2**31:
            raise Error(f"{name} is {ranks!r}, needed a number of ranks")
    files = ModelFiles(model, revision, only_configs=True)
    if files.is_local:
        return _core.inspect(files.folder, None, index, str(activations), tp, ep)
    return _core.inspect(files.name, files.fetch_heads(), index, str(activations), tp, ep)


def verify(
    model: Model,
    *,
    against: Model | None = None,
    device: Any = None,
    activations: str = "auto",
    revision: str | None = None,
    progress: Progress | None = None,
) -> Verification:
    """Scans a model for damage, and compares its kernels with the reference on `device`."""
    index = _device_index(device)
    _core.check_activations(str(activations))
    files = ModelFiles(model, revision, only_configs=True)
    if not files.is_local:
        _core.Checkpoint.dialect_of(files.folder)  # Refuses a format before its download.
    original = None if against is None else ModelFiles(against, only_configs=True).fetch_weights()
    return _core.verify(files.fetch_weights(), original, index, str(activations), progress)


def quantize_model(
    model: Model,
    out: Model,
    scheme: str,
    *,
    overrides: Mapping[str, str] | Iterable[tuple[str, str]] = (),
    shard_bytes: int = 5_000_000_000,
    revision: str | None = None,
    progress: Progress | None = None,
) -> QuantizeReport:
    """Writes a model to the new folder `out` as compressed-tensors, or dequantized for "bf16".

    `overrides` gives other schemes to the modules that match shell patterns; the first wins.
    """
    pairs = overrides.items() if isinstance(overrides, Mapping) else overrides
    rules = [(str(pattern), str(other)) for pattern, other in pairs]
    for name in (str(scheme), *(other for _, other in rules)):
        _core.check_target(name)
    if not isinstance(shard_bytes, int) or not 1 <= shard_bytes < 2**62:
        raise Error(f"shard_bytes is {shard_bytes!r}, needed a number of bytes")
    target = expanded(out)
    _core.check_is_new(target)
    files = ModelFiles(model, revision, with_code=True)  # It is copied, and never run.
    _core.Checkpoint.dialect_of(files.folder)
    return _core.quantize_model(
        files.fetch_weights(), target, str(scheme), rules, shard_bytes, progress
    )


def _device_index(device: Any) -> int:
    """The extension's number for a device. None is the first GPU, if there is one."""
    if device is None:
        return 0 if _core.cuda_device_count() > 0 else -1
    if not (found := re.fullmatch(r"cpu|cuda(?::([0-9]{1,4}))?", str(device))):
        raise Error(f"unknown device {device!r}; use cpu, cuda or cuda:N")
    index = -1 if found[0] == "cpu" else int(found[1] or 0)
    _core.kernel_path(index)
    return index
