"""Times a hybrid layer beside its two halves and the PCIe link, and checks every result."""

import argparse
import functools
import itertools
import math
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

import sprat
from moe import DISTINCT_EXPERTS, error_of, expert_bytes, repeated, uniform_routings
from moe_peers import Routing
from timing import capture

NEVER = 2**40
#: The CPU's experts rotate over at least this much, so that no cache holds them.
FOOTPRINT = 600_000_000
#: After it, the threads of the last contender have stopped spinning.
SETTLE_SECONDS = 0.03
#: Keeps an idle GPU busy while a graph is being launched.
LAUNCH_CYCLES = 1_000_000

#: Runs a round, and returns the seconds that one call took.
Timed = Callable[[], float]


class Shape:
    """Random experts of one size and scheme."""

    def __init__(self, name: str, scheme: str) -> None:
        self.name = name
        self.count, self.top_k, self.hidden, intermediate = map(int, name.split("x"))
        sizes = {"gate": (intermediate, self.hidden), "up": (intermediate, self.hidden)}
        self.experts: dict[str, Any] = {
            role: repeated(
                scheme, self.random(DISTINCT_EXPERTS, *size).cpu() / size[1] ** 0.5, self.count
            )
            for role, size in (sizes | {"down": (self.hidden, intermediate)}).items()
        }
        self.expert_bytes = expert_bytes(self.experts)

    @staticmethod
    def random(*size: int) -> torch.Tensor:
        return torch.randn(size, dtype=torch.bfloat16, device="cuda")

    def hybrid(self, on_gpu: int, **options: Any) -> sprat.Moe:
        return sprat.Moe(**self.experts, device="cuda", gpu_experts=on_gpu, **options)

    def half(self, kept: range, device: str) -> sprat.Moe:
        return sprat.Moe(**self.experts, experts=kept, device=device)

    def inputs(self, tokens: int) -> tuple[torch.Tensor, list[Routing]]:
        routings = uniform_routings(self.count, self.top_k, tokens, "cuda")
        return self.random(tokens, self.hidden), routings


def from_graph(calls: Sequence[Callable[[], object]]) -> Timed:
    graph = capture(calls, torch.cuda.Stream())

    def timed() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # Wakes the threads, and keeps the GPU busy while the next is queued.
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / len(calls)

    return timed


def on_cpu(calls: Sequence[Callable[[], object]]) -> Timed:
    def timed() -> float:
        for call in calls:
            call()
        start = time.perf_counter()
        for call in calls:
            call()
        return (time.perf_counter() - start) / len(calls)

    return timed


def race(contenders: dict[str, Timed], rounds: int) -> dict[str, float]:
    """Medians in microseconds."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _, (name, timed) in itertools.product(range(rounds), contenders.items()):
        time.sleep(SETTLE_SECONDS)
        samples[name].append(timed())
    return {name: 1e6 * statistics.median(values) for name, values in samples.items()}


def calls_of(
    layers: list[sprat.Moe], x: torch.Tensor, routings: list[Routing], first_id: int = 0
) -> list[Callable[[], object]]:
    device = layers[0].device
    moved = [((ids - first_id).to(device), weights.to(device)) for ids, weights in routings]
    return [functools.partial(layer, x.to(device), *own) for own in moved for layer in layers]


def checked(layer: sprat.Moe, shape: Shape, x: torch.Tensor, routing: Routing) -> float:
    """The eager error against fp64. A graph must give the same bits."""
    rounding = layer.launch(len(x), shape.top_k).activations
    error = error_of(layer, shape.experts, x, routing, rounding)
    results: list[torch.Tensor] = []
    capture([lambda: results.append(layer(x, *routing))], torch.cuda.Stream()).replay()
    layer.check()
    if not torch.equal(*results) or error > (1e-2 if rounding == "wide" else 6e-2):
        sys.exit(f"WRONG: {layer} at {len(x)} tokens has an error of {error:.1e}")
    return error


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def decode(shape: Shape, options: argparse.Namespace) -> None:
    """The handover is the layer's time less what its CPU thread spent on the same calls."""
    print("on GPU  tokens  layer us   CPU half   GPU half  over slower  handover")
    for share in (0, 0.25, 0.75):
        on_gpu = int(share * shape.count)
        copies = range(math.ceil(options.footprint / ((shape.count - on_gpu) * shape.expert_bytes)))
        layers = [shape.hybrid(on_gpu, cpu_threads=options.threads) for _ in copies]
        cpu_halves = [shape.half(range(on_gpu, shape.count), "cpu") for _ in copies]
        gpu_halves = [shape.half(range(on_gpu), "cuda") for _ in copies if on_gpu]
        for tokens in (1, 16):
            x, routings = shape.inputs(tokens)
            whole = from_graph(calls_of(layers, x, routings))
            contenders: dict[str, Timed] = {
                "layer": whole,
                "cpu": on_cpu(calls_of(cpu_halves, x, routings, on_gpu)),
                "handover": functools.partial(handover, layers, calls_of(layers, x, routings)),
            }
            if gpu_halves:
                contenders["gpu"] = from_graph(calls_of(gpu_halves, x, routings))
            us = {"gpu": 0.0} | race(contenders, options.rounds)
            print(
                f"{share:>6.0%}{tokens:>8}{us['layer']:>10.1f}{us['cpu']:>11.1f}{us['gpu']:>11.1f}"
                f"{us['layer'] - max(us['cpu'], us['gpu']):>+13.1f}{us['handover']:>10.1f}",
                flush=True,
            )


def handover(layers: list[sprat.Moe], calls: list[Callable[[], object]]) -> float:
    graph = capture(calls, torch.cuda.Stream())
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for layer in layers:
        layer.rebalance(0)  # Starts counting anew.
    calls[0]()  # Wakes the threads.
    graph.replay()
    before = sum(layer.usage().cpu_seconds for layer in layers)
    torch.cuda._sleep(LAUNCH_CYCLES)  # type: ignore[no-untyped-call]
    start.record()
    graph.replay()
    end.record()
    on_the_cpu = sum(layer.usage().cpu_seconds for layer in layers) - before
    return float(start.elapsed_time(end) / 1e3 - on_the_cpu) / len(calls)


def prompts(shape: Shape, options: argparse.Namespace) -> None:
    """With every expert in host memory. The link is a pinned copy of as many bytes."""
    ways = {"layer": None, "streamed": 1, "on CPU": NEVER}
    layers = {
        way: shape.hybrid(0, cpu_threads=options.threads, stream_from_tokens=tokens)
        for way, tokens in ways.items()
    }
    cpu_alone = shape.half(range(shape.count), "cpu")
    pinned = torch.empty(shape.count * shape.expert_bytes, dtype=torch.uint8, pin_memory=True)
    landing = torch.empty_like(pinned, device="cuda")
    link = from_graph([lambda: landing.copy_(pinned, non_blocking=True)])
    print("tokens     chosen  layer us  streamed    on CPU CPU alone      link  layer / better")
    for tokens in options.prompts:
        x, routings = shape.inputs(tokens)
        contenders = {way: from_graph(calls_of([layers[way]], x, routings[:1])) for way in ways}
        contenders |= {"alone": on_cpu(calls_of([cpu_alone], x, routings[:1])), "link": link}
        us = race(contenders, min(options.rounds, 3))
        chosen = layers["layer"].launch(tokens, shape.top_k).kernel.partition(":")[0]
        times = "".join(f"{value:>10.0f}" for value in us.values())
        ratio = us["layer"] / min(us["alone"], us["link"])
        print(f"{tokens:>6}{chosen:>11}{times}{ratio:>16.2f}", flush=True)


def memory(shape: Shape, options: argparse.Namespace) -> None:
    print("on GPU  resident MB  less than with none  the GPU's experts")
    layers, taken = [shape.hybrid(shape.count - 1)], []  # The first starts threads and loads code.
    for share in (0, 0.25, 0.5, 0.75):
        on_gpu, before = int(share * shape.count), resident_bytes()
        layers.append(shape.hybrid(on_gpu))
        taken.append((resident_bytes() - before) / 1e6)
        moved = on_gpu * shape.expert_bytes / 1e6
        print(f"{share:>6.0%}{taken[-1]:>13.0f}{taken[0] - taken[-1]:>21.0f}{moved:>19.0f}")


def accuracy(shape: Shape, options: argparse.Namespace) -> None:
    inputs = [shape.inputs(tokens) for tokens in (1, 1024)]
    counts = [round(share * shape.count) for share in options.shares]
    worst = 0.0
    for on_gpu in counts:
        layer = shape.hybrid(on_gpu, stream_from_tokens=1024)
        worst = max(worst, *(checked(layer, shape, x, routings[0]) for x, routings in inputs))
    print(f"with {counts} on the GPU, at 1 token and streamed: worst error {worst:.1e}")


def replays(shape: Shape, options: argparse.Namespace) -> None:
    """Two inputs take turns, so an answer left over from the call before would show."""
    layer = shape.hybrid(shape.count - 1, cpu_threads=options.threads)
    ids = shape.count - 1 - torch.arange(shape.top_k, device="cuda")[None]
    weights, inputs = shape.random(1, shape.top_k), shape.random(2, 1, shape.hidden)
    expected = torch.stack([layer(x, ids, weights) for x in inputs])
    turn, changed = torch.zeros(2, 1, dtype=torch.long, device="cuda")

    def step() -> None:
        turn.bitwise_xor_(1)
        changed.add_((layer(inputs[turn][0], ids, weights) != expected[turn]).any())

    graph = capture([step], torch.cuda.Stream())
    for _ in range(options.replays):
        graph.replay()
    layer.check()
    print(f"{options.replays} replays, {changed.item()} with a changed bit")
    if changed.item():
        sys.exit(1)


def main() -> None:
    parts = {part.__name__: part for part in (memory, accuracy, decode, prompts, replays)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="128x8x2048x768", help="a list, as for moe.py")
    parser.add_argument("--scheme", default="int4-g128", help="a list")
    parser.add_argument("--parts", default=",".join(parts), help="a list, such as %(default)s")
    parser.add_argument("--prompts", default="256,1024,4096", help="a list of token counts")
    parser.add_argument(
        "--shares",
        type=float,
        nargs="+",
        default=[0, 0.02, 0.5, 0.98, 1],
        help="on the GPU, for accuracy",
    )
    parser.add_argument("--threads", type=int, default=max(torch.get_num_threads() - 1, 1))
    parser.add_argument("--rounds", type=int, default=7, help="samples per median")
    parser.add_argument("--replays", type=int, default=100_000)
    parser.add_argument("--footprint", type=int, default=FOOTPRINT, help="bytes to rotate over")
    options = parser.parse_args()
    options.prompts = [int(count) for count in options.prompts.split(",")]
    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    print(f"{sprat.kernel_path('cuda')} and {sprat.kernel_path()}, {options.threads} threads")
    for name, scheme in itertools.product(options.shape.split(","), options.scheme.split(",")):
        print(f"\n{scheme} {name}", flush=True)
        shape = Shape(name, scheme)
        for part in options.parts.split(","):
            parts[part](shape, options)


if __name__ == "__main__":
    main()
