"""Times sprat.Linear beside other libraries and the machine's limit, and checks every result."""

import argparse
import functools
import itertools
from collections.abc import Iterator

import torch

import sprat
from harness import Case, Row, Timer, row_of, run, weight_in
from peers import Peers, copies_needed
from sprat import reference
from timing import Work

TOKENS = {"cpu": "1,16,512", "cuda": "1,16,64,256,4096"}


def error_of(layer: sprat.Linear, weight: sprat.Weight, x: torch.Tensor, rounding: str) -> float:
    """Relative to fp64, over tokens and bands of outputs spread from the first to the last."""
    tokens = torch.linspace(0, len(x) - 1, min(len(x), 4)).long()
    starts = torch.linspace(0, max(weight.shape[0] - 64, 0), 4).long().tolist()
    bands = [slice(start, start + 64) for start in starts]
    x_rows, y_rows = x[tokens].cpu(), layer(x)[tokens].cpu()
    expected = torch.cat([reference.linear(weight[band], x_rows, rounding) for band in bands], 1)
    found = torch.cat([y_rows[:, band] for band in bands], 1)
    return float((found - expected).norm() / expected.norm())


def measure(
    timer: Timer,
    scheme: str,
    weight: sprat.Weight,
    layers: list[sprat.Linear],
    peers: Peers,
    x: torch.Tensor,
) -> Row:
    (rows, columns), tokens, asked = weight.shape, len(x), layers[0].activations
    (launch,) = layers[0].launches(tokens, x.dtype)
    shape, chosen = f"{rows}x{columns}", launch.activations
    case = Case(scheme, weight, shape, tokens, x.device.type, asked, chosen, launch.kernel)
    error = error_of(layers[0], weight, x, case.rounding)

    moved = weight.nbytes + tokens * (rows + columns) * x.element_size()
    calls = [functools.partial(layer, x) for layer in layers]
    timing = timer.time(
        {"sprat": calls, **peers.for_row(scheme, x)},
        Work(moved, 2 * tokens * rows * columns, case.is_8bit),
    )
    return row_of(case, timing, error, 2e-2 if chosen == "int8" else 5e-3)


def rows_of(options: argparse.Namespace, timer: Timer) -> Iterator[Row]:
    random = functools.partial(torch.randn, dtype=options.dtype, device=options.device)
    footprint = options.footprint * 10**6 if options.footprint else timer.footprint
    for shape in options.shape.split(","):
        rows, columns = map(int, shape.split("x"))
        matrix = random(rows, columns)
        peers, on_host = Peers(matrix, footprint, options.peers), matrix.cpu()
        for scheme, mode in itertools.product(
            options.scheme.split(","), options.activations.split(",")
        ):
            weight = weight_in(scheme, on_host)
            layers = [
                sprat.Linear(weight, None, options.device, mode)
                for _ in range(copies_needed(weight.nbytes, footprint))
            ]
            for tokens in options.tokens:
                yield measure(timer, scheme, weight, layers, peers, random(tokens, columns))


if __name__ == "__main__":
    run(rows_of, __doc__, ("outputs x inputs", "4096x4096"), TOKENS)
