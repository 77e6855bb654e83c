"""Finds a model's fused experts, and establishes what they compute by running them."""

import copy
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from transformers import PreTrainedModel

from sprat import reference
from sprat.activation import Activation
from sprat.errors import Error, explained

_PROBE_EXPERTS, _PROBE_HIDDEN, _PROBE_INTERMEDIATE, _PROBE_TOKENS = 3, 8, 6, 96
#: Above float32's rounding, and below the difference between the two GELUs.
_TOLERANCE = 5e-5


@dataclass
class HostExperts:
    """A module that is known to compute what a `Moe` with this activation does."""

    path: str
    parameters: list[str]
    count: int
    shape: tuple[int, int]  #: Of an up projection: [intermediate, hidden].
    has_gate: bool
    has_bias: bool
    activation: Activation

    @property
    def size(self) -> int:
        return self.count * (2 + self.has_gate) * self.shape[0] * self.shape[1]


def find_experts(skeleton: PreTrainedModel) -> dict[str, HostExperts]:
    """By path. Raises for fused experts that sprat cannot stand in for."""
    found = {}
    for path, module in skeleton.named_modules():
        if "expert" in f"{path} {type(module).__name__}".lower() and _holds_matrices(module):
            found[path] = _describe(path, module, skeleton)
    return found


def _holds_matrices(module: torch.nn.Module) -> bool:
    return not isinstance(module, torch.nn.Linear) and any(
        parameter.ndim > 1 for parameter in module.parameters(recurse=False)
    )


def _describe(path: str, module: Any, skeleton: PreTrainedModel) -> HostExperts:
    subject = f"cannot run {type(skeleton).__name__}: {path} ({type(module).__name__})"

    def refuse(reason: str) -> NoReturn:
        raise Error(f"{subject} {reason}")

    if not hasattr(module, "is_concatenated"):
        refuse("holds fused experts, but not behind transformers' interface for experts")
    # The checkpoint reader knows from the model's type whether a stack interleaves.
    if module.is_concatenated == (skeleton.config.model_type == "gpt_oss"):
        refuse("orders the rows of gate and up in a way that sprat does not expect")
    found = {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}
    with explained(f"{subject} has unknown parameters"):
        _, hidden, intermediate = _by_rows(module, module.down_proj).shape
        needed = _shapes(module, module.num_experts, hidden, intermediate)
    if found != needed:
        refuse(f"holds {found}, needed {needed}")
    with explained(f"{subject} cannot be tried out"):
        error, activation = _closest_activation(module)
    if not error <= _TOLERANCE:
        refuse("computes a function that is none of sprat's activations between two projections")
    return HostExperts(
        path,
        list(found),
        module.num_experts,
        (intermediate, hidden),
        module.has_gate,
        module.has_bias,
        activation,
    )


def _first_name(module: Any) -> str:
    return "gate_up_proj" if module.has_gate else "up_proj"


def _by_rows(module: Any, stack: torch.Tensor) -> torch.Tensor:
    """[experts, outputs, inputs]."""
    return stack.mT if module.is_transposed else stack


def _shapes(module: Any, count: int, hidden: int, intermediate: int) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for name, rows, columns in (
        (_first_name(module), intermediate * (1 + module.has_gate), hidden),
        ("down_proj", hidden, intermediate),
    ):
        shapes[name] = (count, columns, rows) if module.is_transposed else (count, rows, columns)
        if module.has_bias:
            shapes[f"{name}_bias"] = (count, rows)
    return shapes


def _candidates(module: Any) -> Iterator[Activation]:
    """The module's attributes only suggest parameters. The probe decides."""
    limit = getattr(module, "swiglu_limit", None) or getattr(module, "limit", None) or 0
    alpha = getattr(module, "swiglu_alpha", None) or getattr(module, "alpha", None)
    for name in ("silu", "gpt_oss", "gelu", "gelu_tanh") if module.has_gate else ("relu2",):
        yield Activation(name, limit if limit < float("inf") else 0, alpha)


@torch.no_grad()
def _closest_activation(module: Any) -> tuple[float, Activation]:
    """Runs the module's own forward on small random parameters, against sprat's reference."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    probe = copy.copy(module)
    probe.num_experts, probe.training = _PROBE_EXPERTS, False
    shapes = _shapes(module, _PROBE_EXPERTS, _PROBE_HIDDEN, _PROBE_INTERMEDIATE)
    values = {name: random(*shape) for name, shape in shapes.items()}
    probe._parameters = {name: tensor.double() for name, tensor in values.items()}

    # From where the activations bend to far past any clamp.
    magnitudes = torch.logspace(-1.5, 4, _PROBE_TOKENS, dtype=torch.float32, device="cpu")
    x = random(_PROBE_TOKENS, _PROBE_HIDDEN) * magnitudes[:, None]
    ids = random(_PROBE_TOKENS, _PROBE_EXPERTS).topk(2).indices
    weights = random(_PROBE_TOKENS, 2)
    expected = inspect.unwrap(type(module).forward)(probe, x.double(), ids, weights.double())

    first = _first_name(module)
    experts: dict[str, Any] = {"down": _by_rows(module, values["down_proj"])}
    experts["gate"], experts["up"] = _gate_and_up(module, _by_rows(module, values[first]))
    if module.has_bias:
        experts["gate_bias"], experts["up_bias"] = _gate_and_up(module, values[f"{first}_bias"])
        experts["down_bias"] = values["down_proj_bias"]

    def error_of(activation: Activation) -> float:
        found = reference.moe(x, ids, weights, **experts, activation=activation)
        errors = (found - expected).norm(dim=1) / (expected.norm(dim=1) + 1e-3)
        return float(errors.nan_to_num(nan=1).max())

    errors = {activation: error_of(activation) for activation in _candidates(module)}
    closest = min(errors, key=errors.__getitem__)
    return errors[closest], closest


def _gate_and_up(module: Any, rows: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    if not module.has_gate:
        return None, rows
    return rows.chunk(2, 1) if module.is_concatenated else (rows[:, ::2], rows[:, 1::2])
