"""Slow and obviously right: the oracle that kernels are checked against."""

from collections.abc import Sequence

import torch
from torch.utils.dlpack import to_dlpack

from sprat import _core
from sprat.activation import Activation, native_activation
from sprat.experts import Biases, Matrices, gather
from sprat.tensors import on_host
from sprat.weight import Weight


def linear(
    weight: Weight | torch.Tensor, x: torch.Tensor, activations: str = "wide"
) -> torch.Tensor:
    """x W^T in float64 on the CPU. With "declared", x is first rounded as the weight declares."""
    weight, x = weight if isinstance(weight, Weight) else Weight.plain(weight), on_host(x)
    y = torch.empty((*x.shape[:-1], weight.shape[0]), dtype=torch.float64, device="cpu")
    _core.reference_linear(weight.native, to_dlpack(x), activations, to_dlpack(y))
    return y


def moe(
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    *,
    gate: Matrices | None = None,
    up: Matrices,
    down: Matrices,
    activation: str | Activation = "silu",
    activations: str = "wide",
    gate_bias: Biases | None = None,
    up_bias: Biases | None = None,
    down_bias: Biases | None = None,
    weight_on_input: bool = False,
    experts: Sequence[int] | None = None,
    intermediate: slice | range | None = None,
) -> torch.Tensor:
    """What a `Moe` with these arguments computes, in float64 on the CPU."""
    kept = gather((gate, up, down), (gate_bias, up_bias, down_bias), experts, intermediate)
    y = torch.empty(x.shape, dtype=torch.float64, device="cpu")
    _core.reference_moe(
        [expert.native() for expert in kept],
        native_activation(activation),
        weight_on_input,
        to_dlpack(on_host(x)),
        to_dlpack(on_host(ids)),
        to_dlpack(on_host(weights)),
        activations,
        to_dlpack(y),
    )
    return y
