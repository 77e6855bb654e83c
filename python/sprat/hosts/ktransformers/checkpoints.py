"""Finds a layer's experts under `weight_path`."""

from __future__ import annotations

import os
import re
import weakref
from pathlib import Path

from safetensors import safe_open

from sprat.checkpoint import Checkpoint
from sprat.errors import Error, explained
from sprat.hosts.ktransformers.arguments import INSTEAD

#: A model's layers share one, since a large one takes seconds to open.
_checkpoints: weakref.WeakValueDictionary[str, Checkpoint] = weakref.WeakValueDictionary()


def open_checkpoint(weight_path: str | os.PathLike[str] | None, anew: bool) -> Checkpoint:
    if weight_path is None:
        raise Error(f"there is no weight_path; {INSTEAD}")
    name = os.fspath(weight_path)
    if not anew and (known := _checkpoints.get(name)) is not None:
        return known
    for file in sorted(Path(name).glob("*.safetensors"))[:2]:
        with explained(f"{file}: cannot read its header"), safe_open(file, "pt") as tensors:  # type: ignore[no-untyped-call]
            if any(re.match(r"blk\.\d+\.ffn_", key) for key in tensors.keys()):  # noqa: SIM118
                raise Error(f"{file} holds kt-kernel's converted weights; {INSTEAD}")
    checkpoint = _checkpoints[name] = Checkpoint(weight_path)
    return checkpoint


def prefix_of(checkpoint: Checkpoint, layer: int) -> str:
    found = [
        prefix
        for prefix in checkpoint.expert_layers
        if f"layers.{layer}." in prefix and not re.search(r"(^|\.)(mtp|vis\w+)\.", prefix)
    ]
    if len(found) != 1:
        raise Error(
            f"{checkpoint.folder}: found {len(found)} sets of experts in layer {layer}, needed one"
        )
    return found[0]
