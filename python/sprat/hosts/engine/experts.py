"""Packs one rank's share of a layer of experts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from sprat.activation import Activation
from sprat.errors import Error
from sprat.experts import StoredExperts
from sprat.hosts.engine.options import Options
from sprat.moe import Moe
from sprat.placement import LayerSize


class ExpertsShare(NamedTuple):
    """What a host's layer is, and which part of it this rank runs."""

    prefix: str  #: Where the checkpoint has the experts.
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
            raise Error(f"{self.prefix}: found {len(stored['up'])} experts, needed {count}")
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

    def size(self, stored: StoredExperts, options: Options) -> LayerSize:
        """Of what `pack` would build."""
        size = LayerSize.of(stored, self.experts, self._cut(stored))
        return size._replace(activation=self.activation).converted(options.rounded)

    def pack(
        self, stored: StoredExperts, device: torch.device, options: Options, **placed: Any
    ) -> Moe:
        """`placed` has the arguments of `Moe` that put some experts on the CPU."""
        self.check(stored)
        arguments: dict[str, Any] = {**stored, **placed}
        arguments |= {"activation": self.activation, "weight_on_input": self.weight_on_input}
        arguments |= {"experts": self.experts, "intermediate": self._cut(stored)}
        own = set(self.experts)
        for role in ("gate", "up", "down"):
            if (weights := arguments[role]) is not None:
                arguments[role] = [
                    options.rounded(w) if n in own else w for n, w in enumerate(weights)
                ]
            if not self.has_bias:
                del arguments[f"{role}_bias"]
        return Moe(device=device, activations=options.activations, **arguments)

    def _cut(self, stored: StoredExperts) -> range:
        width = stored["down"][0].shape[1]
        return range(width * self.rank // self.ranks, width * (self.rank + 1) // self.ranks)
