"""Has transformers build the model around the layers that sprat packs."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from logging import ERROR
from pathlib import Path
from typing import Any, NoReturn

import torch
from transformers import GenerationConfig, PreTrainedModel
from transformers.utils import logging

from sprat.checkpoint import Checkpoint
from sprat.errors import Error, explained
from sprat.hosts.transformers.plan import Plan
from sprat.tensors import copy_of, empty, temporary

#: Elements of a tensor, such as an embedding, that is worth pages of its own.
_LARGE = 1 << 24


def load_host_model(
    skeleton: PreTrainedModel,
    checkpoint: Checkpoint,
    plan: Plan,
    configs: Path,
    device: torch.device,
) -> PreTrainedModel:
    """The model on the CPU, with norms, embeddings and biases, and stand-ins for the matrices.

    A stand-in is one element, expanded. transformers renames, ties and counts it like any tensor.
    `device` is where the model will go.
    """
    tensors: dict[str, Any] = {
        name: torch.zeros((), dtype=dtype, device="cpu").expand(shape)
        for name, (shape, dtype) in plan.stand_ins.items()
    }
    tensors |= {f"{module}.bias": checkpoint.bias(module) for module in plan.host_biases}
    tensors |= {
        f"{module}.weight": checkpoint.weight(module).as_applied() for module in plan.host_matrices
    }
    for name in plan.host_tensors:
        stored = checkpoint.native.tensor(name)
        is_temporary = device.type != "cpu" and math.prod(stored.shape) > _LARGE
        tensors[name] = copy_of(stored, temporary if is_temporary else empty)
        checkpoint.native.release_pages()

    architecture: Any = type(skeleton)
    with explained(f"{checkpoint.folder}: transformers cannot load this model"), _quietly():
        loaded, report = architecture.from_pretrained(
            None,
            config=skeleton.config,
            state_dict=tensors,
            dtype=skeleton.dtype,
            generation_config=_generation_config(configs),
            use_kernels=False,  # They are code from the hub.
            ignore_mismatched_sizes=True,  # To name them below.
            output_loading_info=True,
        )
    _check(report, checkpoint, architecture.__name__)
    model: PreTrainedModel = loaded
    model.name_or_path = model.config.name_or_path = str(checkpoint.folder)
    model.save_pretrained = _refuse_to_save  # type: ignore[method-assign]
    model.tie_weights = _keep_ties  # type: ignore[method-assign]
    model.requires_grad_(False)
    return model


def _generation_config(folder: Path) -> GenerationConfig | None:
    if not (folder / "generation_config.json").exists():
        return None
    return GenerationConfig.from_pretrained(folder)


def _check(report: dict[str, Any], checkpoint: Checkpoint, architecture: str) -> None:
    problems = [
        *(f"{key} is missing" for key in sorted(report["missing_keys"])),
        *(f"{key} is stored but unused" for key in sorted(report["unexpected_keys"])),
        *(
            f"{key} has the shape {list(found)}, needed {list(needed)}"
            for key, found, needed in sorted(report["mismatched_keys"])
        ),
        *report["error_msgs"],
    ]
    if problems:
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise Error(
            f"{checkpoint.folder} does not fit {architecture}: {'; '.join(problems[:3])}{more}"
        )


def _refuse_to_save(*_: Any, **__: Any) -> NoReturn:
    raise Error("cannot save a model whose layers are packed; its checkpoint is the saved form")


def _keep_ties(*_: Any, **__: Any) -> None:
    """Loading made the ties, and a packed head already has its embedding's values."""


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers' bar would count stand-ins, and `_check` raises what its report would list."""
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(max(verbosity, ERROR))
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()
