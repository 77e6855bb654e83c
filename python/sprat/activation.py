"""The function between an expert's projections."""

from __future__ import annotations

from typing import NamedTuple

from sprat import _core
from sprat.errors import explained


class Activation(NamedTuple):
    """A function of the gate's output `a` and the up projection's `u`.

    `name` is "silu", "gelu", "gelu_tanh", "gpt_oss", "relu2" or "situ", or what a model's config
    calls one of them. A parameter that is None has the value that goes with the name.
    """

    name: str
    limit: float | None = None  #: Above 0, `a` is capped at it and `u` clamped to within it.
    alpha: float | None = None  #: "gpt_oss" is a sigmoid(alpha a) (u + 1).
    beta: float | None = None  #: "situ" takes beta tanh(a / beta) sigmoid(a),
    linear_beta: float | None = None  #: times linear_beta tanh(u / linear_beta), or with 0 times u.


def native_activation(activation: str | Activation) -> _core.Activation:
    given = activation if isinstance(activation, Activation) else Activation(str(activation))
    parameters = given._asdict()
    native = _core.Activation.parse(str(parameters.pop("name")))
    for parameter, value in parameters.items():
        if value is not None:
            with explained(f"{given}: {parameter} must be a number"):
                setattr(native, parameter, float(value))
    return native


def activation_of(native: _core.Activation) -> Activation:
    """With every parameter filled in."""
    return Activation._make(getattr(native, field) for field in Activation._fields)
