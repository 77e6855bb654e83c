"""Times sprat.Moe beside other libraries and the machine's limit, and checks every result."""

import argparse
import functools
import itertools
import math
import statistics
from collections.abc import Iterator
from typing import Any

import torch

import sprat
from harness import Case, Row, Timer, row_of, run, weight_in
from moe_peers import MoePeers, Routing, Stacks
from sprat import reference
from timing import Work

TOKENS = {"cpu": "1,16,512", "cuda": "1,16,256,4096"}
GPU_FOOTPRINT = 1_200_000_000
#: Only this many experts are quantized. The rest repeat them, each packed in memory of its own.
DISTINCT_EXPERTS = 5
FEWEST_ROUTINGS = 4
#: "gpt_oss" comes with biases, as in that model. "situ" is Kimi-K3's.
CHOICES = {"--routing": ("uniform", "skewed"), "--activation": ("silu", "gpt_oss", "situ")}


def uniform_routings(experts: int, top_k: int, tokens: int, device: str) -> list[Routing]:
    return routings_by(torch.ones(experts), top_k, tokens, device)


def skewed_routings(experts: int, top_k: int, tokens: int, device: str) -> list[Routing]:
    """By Zipf's law: the n-th most popular expert is drawn with a weight of 1 / n."""
    return routings_by(1 / (torch.randperm(experts) + 1), top_k, tokens, device)


def routings_by(popularity: torch.Tensor, top_k: int, tokens: int, device: str) -> list[Routing]:
    """Enough to touch every expert.

    Each is drawn by popularity, but renumbered to take the experts that have waited longest: by
    chance it would find some in a cache, which a model's other layers would have swept.
    """
    experts = len(popularity)
    queue, taken = torch.randperm(experts), 0
    routings: list[Routing] = []
    while len(routings) < FEWEST_ROUTINGS or taken < experts:
        scores, ids = (torch.rand(tokens, experts) ** (popularity.mean() / popularity)).topk(top_k)
        touched, ranks = ids.unique(return_inverse=True)
        ids = queue[(taken + ranks) % experts]
        routings.append(Routing(ids.to(device, torch.int32), scores.softmax(-1).to(device)))
        taken += len(touched)
    return routings


def error_of(
    layer: sprat.Moe, experts: dict[str, Any], x: torch.Tensor, routing: Routing, rounding: str
) -> float:
    """Relative to fp64, over tokens spread from the first to the last."""
    tokens = torch.linspace(0, len(x) - 1, min(len(x), 3)).long()
    found = layer(x, *routing).cpu()[tokens]
    inputs = (tensor.cpu()[tokens] for tensor in (x, *routing))
    expected = reference.moe(*inputs, **experts, activations=rounding)
    return float((found - expected).norm() / expected.norm())


def measure(
    timer: Timer,
    scheme: str,
    experts: dict[str, Any],
    layers: list[sprat.Moe],
    peers: MoePeers,
    x: torch.Tensor,
    routings: list[Routing],
) -> Row:
    layer, weight, tokens, device = layers[0], experts["up"][0], len(x), x.device.type
    hidden, intermediate = layer.hidden_features, layer.intermediate_features
    top_k = routings[0].ids.shape[1]
    shape = f"{layer.num_experts}x{top_k}x{hidden}x{intermediate}"
    chosen, kernel = layer.launch(tokens, top_k, x.dtype)
    case = Case(scheme, weight, shape, tokens, device, layer.activations, chosen, kernel)
    error = error_of(layer, experts, x, routings[0], case.rounding)
    is_fp4 = chosen == "declared" and weight.declared_activations.startswith("e2m1")
    bound = 1e-2 if chosen == "wide" else 6e-2 if is_fp4 else 3e-2

    touched = statistics.mean(len(ids.cpu().unique()) for ids, _ in routings)
    moved = round(touched * expert_bytes(experts)) + 2 * x.nbytes
    calls = [functools.partial(copy, x, *routing) for routing in routings for copy in layers]
    timing = timer.time(
        {"sprat": calls, **peers.for_row(scheme, x, routings)},
        Work(moved, 6 * tokens * top_k * hidden * intermediate, case.is_8bit),
    )
    return row_of(case, timing, error, bound)


def expert_bytes(experts: dict[str, Any]) -> int:
    return sum(experts[role][0].nbytes for role in ("gate", "up", "down"))


def repeated(scheme: str, matrices: torch.Tensor, count: int) -> list[sprat.Weight]:
    weights = [weight_in(scheme, matrix, seed) for seed, matrix in enumerate(matrices)]
    return [weights[number % len(weights)] for number in range(count)]


def rows_of(options: argparse.Namespace, timer: Timer) -> Iterator[Row]:
    random = functools.partial(torch.randn, dtype=options.dtype, device=options.device)
    routings_of = skewed_routings if options.routing == "skewed" else uniform_routings
    footprint = GPU_FOOTPRINT if options.device == "cuda" else timer.footprint
    footprint = options.footprint * 10**6 if options.footprint else footprint
    for shape in options.shape.split(","):
        count, top_k, hidden, intermediate = map(int, shape.split("x"))
        distinct = Stacks(
            random(DISTINCT_EXPERTS, 2 * intermediate, hidden) / math.sqrt(hidden),
            random(DISTINCT_EXPERTS, hidden, intermediate) / math.sqrt(intermediate),
        )
        peers = MoePeers(distinct, (count, top_k, max(options.tokens)), footprint, options.peers)
        matrices = distinct.by_role()
        for scheme, mode in itertools.product(
            options.scheme.split(","), options.activations.split(",")
        ):
            experts: dict[str, Any] = {
                role: repeated(scheme, stack, count) for role, stack in matrices.items()
            }
            experts["activation"] = options.activation
            if options.activation == "gpt_oss":
                for role, stack in matrices.items():
                    experts[f"{role}_bias"] = list(torch.randn(count, stack.shape[1]) / 10)
            layers = [
                sprat.Moe(**experts, device=options.device, activations=mode)
                for _ in range(math.ceil(footprint / (count * expert_bytes(experts))))
            ]
            for tokens in options.tokens:
                x, routings = (
                    random(tokens, hidden),
                    routings_of(count, top_k, tokens, options.device),
                )
                yield measure(timer, scheme, experts, layers, peers, x, routings)
            del layers  # Before the next are packed.


if __name__ == "__main__":
    run(
        rows_of,
        __doc__,
        ("experts x top-k x hidden x intermediate", "128x8x2048x768"),
        TOKENS,
        CHOICES,
    )
