"""Packs one rank's share of a layer of experts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from sprat.activation import Activation
from sprat.errors import Error
from sprat.experts import StoredExperts
from sprat.hosts.engine.options import Options
from sprat.moe import Moe


class ExpertsShare(NamedTuple):
    """What a host's layer is, and which part of it this rank runs."""

    name: str
    shape: tuple[int, int, int]  #: [experts, hidden, intermediate] of the whole layer.
    experts: Sequence[int]  #: The stored expert behind each local id.
    rank: int = 0  #: Among the `ranks` that divide the intermediate width.
    ranks: int = 1
    activation: Activation = Activation("silu")
    weight_on_input: bool = False
    has_bias: bool = False
    may_be_padded: bool = False  #: The host may have rounded the intermediate width up.

    def check(self, stored: StoredExperts) -> None:
        """Raises unless these are the experts that the host would load."""
        count, hidden, width = self.shape
        down = stored["down"][0]
        if len(stored["up"]) != count:
            raise Error(f"{self.name}: found {len(stored['up'])} experts, needed {count}")
        is_padded = self.may_be_padded and down.shape[0] == hidden and down.shape[1] < width
        if down.shape != (hidden, width) and not is_padded:
            raise Error(
                f"{down.name}: found the shape {list(down.shape)}, needed {[hidden, width]}"
            )
        for weights, biases in (
            (stored["gate"] or [], stored["gate_bias"]),
            (stored["up"], stored["up_bias"]),
            (stored["down"], stored["down_bias"]),
        ):
            for weight, bias in zip(weights, biases, strict=False):
                if bias is None and self.has_bias:
                    raise Error(f"{weight.name}.bias is missing")
                if bias is not None and not self.has_bias and bias.any():
                    raise Error(f"{weight.name}.bias is stored, but this model's experts have none")

    def pack(
        self, stored: StoredExperts, device: torch.device, options: Options, **placement: Any
    ) -> Moe:
        """`placement` has the arguments of `Moe` that put some experts on the CPU."""
        self.check(stored)
        arguments: dict[str, Any] = {**stored, **placement}
        arguments |= {"activation": self.activation, "weight_on_input": self.weight_on_input}
        for role in ("gate", "up", "down"):
            if (weights := arguments[role]) is not None:
                arguments[role] = [options.rounded(weights[expert]) for expert in self.experts]
            biases = arguments.pop(f"{role}_bias")
            if self.has_bias and weights is not None:
                arguments[f"{role}_bias"] = [biases[expert] for expert in self.experts]
        width = stored["down"][0].shape[1]
        cut = range(width * self.rank // self.ranks, width * (self.rank + 1) // self.ranks)
        return Moe(device=device, activations=options.activations, intermediate=cut, **arguments)
