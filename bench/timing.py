"""How products are timed, and what the machine could do at best, on the CPU and on a GPU."""

import contextlib
import itertools
import math
import mmap
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from sprat import _core

Call = Callable[[], object]
#: The same product on each of several copies of its weights, so that none stays in a cache.
Calls = Sequence[Call]


class CallsInTurn(list[Call]):
    """Those of a peer with threads of its own, which is timed inside `turn()`."""

    def __init__(
        self, calls: Calls, turn: Callable[[], contextlib.AbstractContextManager[None]]
    ) -> None:
        super().__init__(calls)
        self.turn = turn


def turn_of(calls: Calls) -> contextlib.AbstractContextManager[None]:
    return calls.turn() if isinstance(calls, CallsInTurn) else contextlib.nullcontext()


class Work(NamedTuple):
    """What one product must do."""

    nbytes: int
    operations: int
    is_8bit: bool


class Timing(NamedTuple):
    """Medians, in seconds per call."""

    seconds: dict[str, float]  #: By contender.
    limit: float
    share: float  #: The limit over sprat's time.
    after_foreign: float | None = None  #: sprat's time with another kernel between its calls.


class CpuTimer:
    """Times calls as a user makes them, with the drifting limits measured beside every sample."""

    footprint = 512 << 20
    _SAMPLE_SECONDS = 0.02

    def __init__(self, rounds: int) -> None:
        self._rounds = rounds
        # In huge pages, like packed weights: small ones would lower the limit.
        pages = mmap.mmap(-1, self.footprint, mmap.MAP_PRIVATE)
        pages.madvise(mmap.MADV_HUGEPAGE)
        self._memory = torch.frombuffer(pages, dtype=torch.uint8).fill_(1)

    def describe(self) -> str:
        return (
            f"{torch.get_num_threads()} threads, {self._bandwidth() / 1e9:.0f} GB/s, "
            f"{_core.cpu_int8_peak() / 1e9:.0f} GOP/s int8, "
            f"{_core.cpu_float_peak() / 1e9:.0f} float"
        )

    def time(self, contenders: dict[str, Calls], work: Work) -> Timing:
        cycles = {name: itertools.cycle(calls) for name, calls in contenders.items()}
        samples: dict[str, list[float]] = {name: [] for name in contenders}
        limits = []
        for name, cycle in cycles.items():
            with turn_of(contenders[name]):
                next(cycle)()
        for _ in range(self._rounds):
            peak = _core.cpu_int8_peak()
            if not work.is_8bit:  # int16 products have half that rate, and may beat floats.
                peak = max(peak / 2, _core.cpu_float_peak())
            limits.append(max(work.nbytes / self._bandwidth(), work.operations / peak))
            for name, cycle in cycles.items():
                with turn_of(contenders[name]):
                    samples[name].append(self._sample(cycle))
        shares = [limit / ours for limit, ours in zip(limits, samples["sprat"], strict=True)]
        return Timing(_medians(samples), statistics.median(limits), statistics.median(shares))

    def _sample(self, calls: Iterator[Call]) -> float:
        count, start = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - start) < self._SAMPLE_SECONDS:
            next(calls)()
            count += 1
        return elapsed / count

    def _bandwidth(self) -> float:
        return _core.cpu_read_bandwidth(torch.utils.dlpack.to_dlpack(self._memory))


class CudaTimer:
    """Replays one CUDA graph per contender, each a chain of calls over all of its copies."""

    footprint = 300_000_000
    #: A chain lasts about this long, which hides the graph's own launch.
    _CHAIN_SECONDS = 5e-4

    def __init__(self, rounds: int) -> None:
        self._rounds = rounds
        self._stream = torch.cuda.Stream()
        self._small = torch.ones(256, dtype=torch.bfloat16, device="cuda")
        self._launch = self._alone([self._foreign] * 200)

        memory = torch.rand(1 << 28, device="cuda")
        self._bandwidth = memory.nbytes / self._alone([memory.sum] * 4)

        size = 8192
        a, b = torch.randn(2, size, size, dtype=torch.bfloat16, device="cuda")
        self._bf16_peak = 2 * size**3 / self._alone([lambda: a @ b.T] * 2)
        a8, b8 = (a * 30).to(torch.int8), (b * 30).to(torch.int8)
        seconds = self._alone([lambda: torch._int_mm(a8, b8.T)] * 2)
        if torch.cuda.get_device_capability() >= (8, 9):
            c8, d8 = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn)
            one = torch.ones((), device="cuda")

            def fp8() -> object:
                return torch._scaled_mm(c8, d8.T, one, one, out_dtype=a.dtype, use_fast_accum=True)

            seconds = min(seconds, self._alone([fp8] * 2))
        self._8bit_peak = 2 * size**3 / seconds

    def describe(self) -> str:
        return (
            f"{torch.cuda.get_device_name()}, {self._bandwidth / 1e12:.2f} TB/s, "
            f"{self._bf16_peak / 1e12:.0f} TFLOP/s bf16, {self._8bit_peak / 1e12:.0f} 8-bit, "
            f"{self._launch * 1e6:.2f} us a launch"
        )

    def time(self, contenders: dict[str, Calls], work: Work) -> Timing:
        peak = self._8bit_peak if work.is_8bit else self._bf16_peak
        limit = max(work.nbytes / self._bandwidth, work.operations / peak, self._launch)
        length = min(200, self._CHAIN_SECONDS / limit)
        chains = {
            name: [*calls] * math.ceil(length / len(calls)) for name, calls in contenders.items()
        }
        # A host runs other kernels between layers, which keeps launches from overlapping.
        chains["foreign"] = [self._after_foreign(call) for call in chains["sprat"]]
        seconds = self._race(chains)
        after_foreign = seconds.pop("foreign") - self._launch
        return Timing(seconds, limit, limit / seconds["sprat"], after_foreign)

    def _foreign(self) -> object:
        return self._small.mul_(1)

    def _after_foreign(self, call: Call) -> Call:
        return lambda: (self._foreign(), call())

    def _alone(self, calls: Calls) -> float:
        return self._race({"": calls})[""]

    def _race(self, chains: Mapping[str, Calls]) -> dict[str, float]:
        graphs = {name: capture(calls, self._stream) for name, calls in chains.items()}
        samples: dict[str, list[float]] = {name: [] for name in chains}
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(self._rounds):
            for name, graph in graphs.items():
                graph.replay()  # Keeps the GPU busy while the timed replay is queued.
                start.record()
                graph.replay()
                end.record()
                end.synchronize()
                elapsed = start.elapsed_time(end) / 1e3
                samples[name].append(elapsed / len(chains[name]))
                time.sleep(2 * elapsed)  # Idle half the time, to stay under the power cap.
        del graph, graphs
        torch.cuda.empty_cache()  # Nothing else can reuse the graphs' pools.
        return _medians(samples)


def capture(calls: Calls, stream: torch.cuda.Stream) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        calls[0]()  # Libraries set themselves up at their first call on a stream.
        stream.synchronize()
        graph.capture_begin()
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
    return graph


def _medians(samples: dict[str, list[float]]) -> dict[str, float]:
    return {name: statistics.median(values) for name, values in samples.items()}
