"""Slow and obviously right: the oracle that kernels are checked against."""

import torch
from torch.utils.dlpack import to_dlpack

from sprat import _core
from sprat.tensors import on_host
from sprat.weight import Weight


def linear(weight: Weight, x: torch.Tensor, activations: str = "wide") -> torch.Tensor:
    """x W^T in float64 on the CPU. With "declared", x is first rounded as the weight declares."""
    y = torch.empty((*x.shape[:-1], weight.shape[0]), dtype=torch.float64, device="cpu")
    _core.reference_linear(weight.native, to_dlpack(on_host(x)), activations, to_dlpack(y))
    return y
