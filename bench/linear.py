"""Times sprat.Linear beside torch's kernels and the machine's limit, and checks every result."""

import argparse
import csv
import functools
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

import sprat
from peers import Peers, copies_needed
from sprat import reference
from timing import CpuTimer, CudaTimer, Work

SCHEMES = "int4-g128,w8a8,fp8,fp8-weight-only,fp8-block,w4afp8,nvfp4,mxfp4,bf16"
TOKENS = {"cpu": "1,16,512", "cuda": "1,16,64,256,4096"}


class Row(NamedTuple):
    scheme: str
    shape: str
    tokens: int
    activations: str  #: As asked, and as run.
    sprat_us: float
    after_foreign_us: float | None
    peer: str
    peer_us: float
    speedup: float
    limit_us: float
    share: float
    error: float
    is_right: bool
    kernel: str
    all_peers_us: str


HEADER = (
    f"{'scheme':<16}{'N x K':>12}{'tokens':>7}  {'activations':<14}{'sprat us':>10}{'foreign':>9}"
    f"  {'best peer':<11}{'peer us':>10}{'speedup':>8}{'limit us':>10}{'share':>6}{'error':>9}"
    "  all peers"
)


def line(row: Row) -> str:
    foreign = "-" if row.after_foreign_us is None else f"{row.after_foreign_us:.1f}"
    return (
        f"{row.scheme:<16}{row.shape:>12}{row.tokens:>7}  {row.activations:<14}"
        f"{row.sprat_us:>10.1f}{foreign:>9}  {row.peer:<11}{row.peer_us:>10.1f}"
        f"{row.speedup:>7.2f}x{row.limit_us:>10.1f}{row.share:>6.0%}{row.error:>9.1e}"
        f"{'' if row.is_right else ' WRONG'}  {row.all_peers_us}"
    )


def error_of(layer: sprat.Linear, weight: sprat.Weight, x: torch.Tensor, mode: str) -> float:
    """Relative to fp64, over tokens and bands of outputs spread from the first to the last."""
    tokens = torch.linspace(0, len(x) - 1, min(len(x), 4)).long()
    starts = torch.linspace(0, max(weight.shape[0] - 64, 0), 4).long().tolist()
    bands = [slice(start, start + 64) for start in starts]
    x_rows, y_rows = x[tokens].cpu(), layer(x)[tokens].cpu()
    rounding = "declared" if mode == "declared" else "wide"
    expected = torch.cat([reference.linear(weight[band], x_rows, rounding) for band in bands], 1)
    found = torch.cat([y_rows[:, band] for band in bands], 1)
    return float((found - expected).norm() / expected.norm())


def measure(
    timer: CpuTimer | CudaTimer,
    weight: sprat.Weight,
    layers: list[sprat.Linear],
    peers: Peers,
    x: torch.Tensor,
) -> Row:
    (rows, columns), tokens, asked = weight.shape, len(x), layers[0].activations
    (launch,) = layers[0].launches(tokens, x.dtype)
    error = error_of(layers[0], weight, x, launch.activations)

    # The limit is that of the narrowest input that the row allows, whichever sprat chooses.
    if x.is_cuda:
        is_8bit = asked != "wide" and weight.declared_activations.startswith(("int8", "e4m3"))
    else:
        declares_int8 = asked != "wide" and weight.declared_activations.startswith("int8")
        is_8bit = declares_int8 or launch.activations == "int8"
    moved = weight.nbytes + tokens * (rows + columns) * x.element_size()
    calls = [functools.partial(layer, x) for layer in layers]
    timing = timer.time(
        {"sprat": calls, **peers.for_row(weight.scheme, x)},
        Work(moved, 2 * tokens * rows * columns, is_8bit),
    )

    micros = {name: seconds * 1e6 for name, seconds in timing.seconds.items()}
    ours = micros.pop("sprat")
    best = min(micros, key=micros.__getitem__)
    return Row(
        scheme=weight.scheme,
        shape=f"{rows}x{columns}",
        tokens=tokens,
        activations=asked if asked == launch.activations else f"{asked}:{launch.activations}",
        sprat_us=ours,
        after_foreign_us=timing.after_foreign and timing.after_foreign * 1e6,
        peer=best,
        peer_us=micros[best],
        speedup=micros[best] / ours,
        limit_us=timing.limit * 1e6,
        share=timing.share,
        error=error,
        is_right=error <= (2e-2 if launch.activations == "int8" else 5e-3),
        kernel=launch.kernel,
        all_peers_us=" ".join(f"{name}={value:.1f}" for name, value in micros.items()),
    )


def rows_of(options: argparse.Namespace, timer: CpuTimer | CudaTimer) -> Iterator[Row]:
    random = functools.partial(torch.randn, dtype=torch.bfloat16, device=options.device)
    footprint = options.footprint * 10**6 if options.footprint else timer.footprint
    for shape in options.shape.split(","):
        rows, columns = map(int, shape.split("x"))
        matrix = random(rows, columns)
        peers, on_host = Peers(matrix, footprint), matrix.cpu()
        for scheme, mode in itertools.product(
            options.scheme.split(","), options.activations.split(",")
        ):
            is_plain = scheme == "bf16"
            weight = sprat.Weight.plain(on_host) if is_plain else sprat.quantize(on_host, scheme)
            layers = [
                sprat.Linear(weight, None, options.device, mode)
                for _ in range(copies_needed(weight.nbytes, footprint))
            ]
            for tokens in (options.tokens or TOKENS[options.device]).split(","):
                yield measure(timer, weight, layers, peers, random(int(tokens), columns))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=TOKENS, default=sprat.default_device().type)
    parser.add_argument("--scheme", default=SCHEMES, help="a list, such as %(default)s")
    parser.add_argument("--shape", default="4096x4096", help="a list of NxK")
    parser.add_argument("--tokens", help=f"a list; by default {TOKENS}")
    parser.add_argument("--activations", default="auto", help="a list of auto,wide,declared,int8")
    parser.add_argument("--rounds", type=int, default=7, help="samples per median")
    parser.add_argument("--footprint", type=int, metavar="MB", help="of weights to rotate over")
    parser.add_argument("--csv", type=Path, help="also write the rows to this file")
    options = parser.parse_args()

    torch.manual_seed(0)
    path = sprat.kernel_path(options.device)
    timer = (CudaTimer if options.device == "cuda" else CpuTimer)(options.rounds)
    print(f"{path} kernels, {timer.describe()}, torch {torch.__version__}\n{HEADER}", flush=True)
    rows = []
    for row in rows_of(options, timer):
        print(line(row), flush=True)
        rows.append(row)
        if options.csv:  # After every row, so that a run cut short keeps its rows.
            with options.csv.open("w", newline="") as file:
                csv.writer(file).writerows([Row._fields, *rows])
    return 0 if all(row.is_right for row in rows) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except sprat.Error as error:
        sys.exit(f"error: {error}")
