"""The same mixture of experts in torch's bf16 kernels, in the three ways that transformers has."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from peers import working
from timing import Calls

#: Up to this many routes, copying each route's expert can beat sorting.
_MOST_BATCHED_ROUTES = 16


class Routing(NamedTuple):
    ids: torch.Tensor
    weights: torch.Tensor


class Stacks(NamedTuple):
    gate_up: torch.Tensor  #: [experts, 2 * intermediate, hidden].
    down: torch.Tensor  #: [experts, hidden, intermediate].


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

    def __init__(self, distinct: Stacks, experts: int, footprint: int) -> None:
        self._distinct = distinct
        self._experts = experts
        self._footprint = footprint

    def for_row(self, x: torch.Tensor, routings: Sequence[Routing]) -> dict[str, Calls]:
        routings = [Routing(ids.long(), weights.to(x.dtype)) for ids, weights in routings]

        def calls(peer: Callable[..., torch.Tensor]) -> Calls:
            return [
                functools.partial(peer, stacks, x, routing)
                for routing in routings
                for stacks in self._copies
            ]

        peers = [grouped]
        if not x.is_cuda:
            peers.append(loop)
        elif routings[0].ids.numel() <= _MOST_BATCHED_ROUTES:
            peers.append(batched)
        return working({peer.__name__: functools.partial(calls, peer) for peer in peers})

    @functools.cached_property
    def _copies(self) -> list[Stacks]:
        gate_up, down = self._distinct
        which = torch.arange(self._experts, device=down.device) % len(down)
        nbytes = self._experts * (gate_up[0].nbytes + down[0].nbytes)
        return [
            Stacks(gate_up[which], down[which]) for _ in range(math.ceil(self._footprint / nbytes))
        ]
