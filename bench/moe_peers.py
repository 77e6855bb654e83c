"""The same mixture of experts in other libraries. torch has plain weights and transformers' ways.

Every peer runs SiLU without biases, whatever sprat runs.
"""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import ggml
import humming_peer
import kt
import marlin_peer
from peers import code_bits, working
from timing import Calls

#: Up to this many routes, copying each route's expert can beat sorting.
_MOST_BATCHED_ROUTES = 16


class Routing(NamedTuple):
    ids: torch.Tensor
    weights: torch.Tensor


class Stacks(NamedTuple):
    gate_up: torch.Tensor  #: [experts, 2 * intermediate, hidden].
    down: torch.Tensor  #: [experts, hidden, intermediate].

    def by_role(self) -> dict[str, torch.Tensor]:
        gate, up = self.gate_up.cpu().chunk(2, 1)
        return {"gate": gate, "up": up, "down": self.down.cpu()}


def _gated(gate_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_up.chunk(2, -1)
    return F.silu(gate) * up


def _weighted_sum(rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return (rows.view(*weights.shape, -1) * weights[..., None]).sum(1)


def grouped(stacks: Stacks, x: torch.Tensor, routing: Routing) -> torch.Tensor:
    ids, order = routing.ids.flatten().sort()
    experts = torch.arange(len(stacks.down), device=x.device)
    ends = torch.searchsorted(ids, experts, right=True, out_int32=True)
    rows = x[order // routing.ids.shape[1]]
    rows = _gated(torch._grouped_mm(rows, stacks.gate_up.mT, offs=ends))
    rows = torch._grouped_mm(rows, stacks.down.mT, offs=ends)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(ids), device=x.device))
    return _weighted_sum(rows[places], routing.weights)


def batched(stacks: Stacks, x: torch.Tensor, routing: Routing) -> torch.Tensor:
    ids = routing.ids.flatten()
    rows = x[:, None].expand(-1, routing.ids.shape[1], -1).reshape(len(ids), 1, -1)
    rows = _gated(rows @ stacks.gate_up[ids].mT) @ stacks.down[ids].mT
    return _weighted_sum(rows, routing.weights)


def loop(stacks: Stacks, x: torch.Tensor, routing: Routing) -> torch.Tensor:
    y = torch.zeros_like(x)
    for expert in routing.ids.unique().tolist():
        tokens, slots = torch.where(routing.ids == expert)
        rows = F.linear(_gated(F.linear(x[tokens], stacks.gate_up[expert])), stacks.down[expert])
        y.index_add_(0, tokens, rows * routing.weights[tokens, slots, None])
    return y


class MoePeers:
    """The peers for one shape, whose experts repeat those of `distinct`."""

    def __init__(
        self,
        distinct: Stacks,
        shape: tuple[int, int, int],
        footprint: int,
        libraries: Collection[str],
    ) -> None:
        """`shape` is experts, top-k and the most tokens."""
        self._distinct = distinct
        self._shape = shape
        self._footprint = footprint
        self._libraries = libraries
        self._weights: dict[str, list[Any]] = {}

    def for_row(
        self, scheme: str, x: torch.Tensor, routings: Sequence[Routing]
    ) -> dict[str, Calls]:
        peers = self._torch(x, routings) if "torch" in self._libraries else {}
        if "ggml" in self._libraries and (kind := ggml.type_for(scheme)):
            peers[f"ggml-{kind}"] = functools.partial(self._ggml, kind, x, routings)
        for method in kt.methods_for(scheme) if "kt-kernel" in self._libraries else ():
            peers[f"kt-{method}"] = functools.partial(self._kt, method, x, routings)
        return working(peers | self.on_gpu(scheme, x, routings))

    def on_gpu(
        self, scheme: str, x: torch.Tensor, routings: Sequence[Routing]
    ) -> dict[str, Callable[[], Calls]]:
        """What makes the calls of each library that compiles its own GPU kernels."""
        experts = self._shape[0]

        def stacks(peer: Any) -> list[Any]:
            key = f"{peer.__name__} {scheme}"
            if key not in self._weights:
                self._weights[key] = [
                    peer.Matrices(
                        scheme, (experts, *stack.shape[1:]), x, self._count(code_bits(scheme))
                    )
                    for stack in self._distinct
                ]
            return self._weights[key]

        def humming(form: str, library: str) -> Calls:
            return humming_peer.moe(stacks(humming_peer), x, routings, form, library)

        makers: dict[str, Callable[[], Calls]] = {
            library + ("" if form == "indexed" else "-grouped"): functools.partial(
                humming, form, library
            )
            for library in humming_peer.LIBRARIES
            if library in self._libraries and humming_peer.runs(scheme)
            for form in humming_peer.forms_for(routings[0].ids.numel(), experts)
        }
        if "marlin" in self._libraries and marlin_peer.runs(scheme):
            makers["marlin"] = lambda: marlin_peer.moe(stacks(marlin_peer), x, routings)
        return makers

    def _torch(
        self, x: torch.Tensor, routings: Sequence[Routing]
    ) -> dict[str, Callable[[], Calls]]:
        routings = [Routing(ids.long(), weights.to(x.dtype)) for ids, weights in routings]

        def calls(peer: Callable[..., torch.Tensor]) -> Calls:
            copies = self._copies("bf16", 16, lambda: Stacks(*map(self._repeated, self._distinct)))
            return [
                functools.partial(peer, stacks, x, routing)
                for routing in routings
                for stacks in copies
            ]

        peers = [grouped]
        if not x.is_cuda:
            peers.append(loop)
        elif routings[0].ids.numel() <= _MOST_BATCHED_ROUTES:
            peers.append(batched)
        return {peer.__name__: functools.partial(calls, peer) for peer in peers}

    def _ggml(self, kind: str, x: torch.Tensor, routings: Sequence[Routing]) -> Calls:
        def pack() -> list[ggml.Matrices]:
            return [
                ggml.Matrices(self._repeated(ggml.quantize(stack, kind)), kind, stack.shape[-1])
                for stack in self._distinct.by_role().values()
            ]

        copies = self._copies(kind, 8 if kind == "q8_0" else 4, pack)
        return [ggml.moe(stacks, x, *routing) for routing in routings for stacks in copies]

    def _kt(self, method: str, x: torch.Tensor, routings: Sequence[Routing]) -> Calls:
        stacks = list(self._distinct.by_role().values())
        layer = functools.partial(kt.Layer, method, stacks, self._shape)
        return kt.calls(self._copies(method, 8 if method == "AMXINT8" else 4, layer), x, routings)

    def _repeated(self, stack: torch.Tensor) -> torch.Tensor:
        return stack[torch.arange(self._shape[0], device=stack.device) % len(stack)]

    def _copies(self, key: str, bits: int, make: Callable[[], object]) -> list[Any]:
        if key not in self._weights:
            self._weights[key] = [make() for _ in range(self._count(bits))]
        return self._weights[key]

    def _count(self, bits: int) -> int:
        nbytes = self._shape[0] * sum(stack[0].numel() for stack in self._distinct) * bits / 8
        return math.ceil(self._footprint / nbytes)
