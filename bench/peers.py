"""torch's kernels for the same product, on random weights of the same size.

The 8-bit peers get their input already quantized, and `_int_mm` leaves its result unscaled. sprat's
time includes both steps.
"""

import contextlib
import functools
import math
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping

import torch
import torch.nn.functional as F

from timing import Calls

_FP8 = torch.float8_e4m3fn
_FP8_INPUT_SCHEMES = ("fp8", "fp8-g128", "fp8-block", "w4afp8")
_INT4PACK_GROUPS = (32, 64, 128, 256)


def copies_needed(nbytes: int, footprint: int) -> int:
    """Enough to fill the footprint, and more than overlapping launches can have in flight."""
    return max(3, math.ceil(footprint / nbytes))


def working(makers: Mapping[str, Callable[[], Calls]]) -> dict[str, Calls]:
    """Tries each peer once. One that fails, or waits for the GPU as no graph may, is reported."""
    peers = {}
    for name, make in makers.items():
        try:
            calls = make()
            calls[0]()
            with _without_waiting():  # Only now, since a library may wait while it sets itself up.
                calls[0]()
        except (RuntimeError, ValueError) as refusal:
            print(f"{name} is left out: {str(refusal).splitlines()[0]}", file=sys.stderr)
        else:
            peers[name] = calls
    return peers


@contextlib.contextmanager
def _without_waiting() -> Iterator[None]:
    if not torch.cuda.is_initialized():
        yield
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch calls the mode a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


class Peers:
    """The peers for one shape. Each one's weights are made once, when it is first asked for."""

    def __init__(self, matrix: torch.Tensor, footprint: int) -> None:
        self._matrix = matrix
        self._footprint = footprint
        self._weights: dict[str, list[tuple[torch.Tensor, ...]]] = {}

    def for_row(self, scheme: str, x: torch.Tensor) -> dict[str, Calls]:
        """The peers that fit the scheme and take this input."""
        # int4pack is a few-token kernel: on a GPU it is far behind bf16 by 64.
        group = 0 if x.is_cuda and len(x) > 64 else _int4_group(scheme)
        candidates: list[tuple[str, bool, Callable[[torch.Tensor], Calls]]] = [
            ("bf16", True, self._bf16),
            ("int4pack", group in _INT4PACK_GROUPS, functools.partial(self._int4pack, group=group)),
            ("_int_mm", scheme == "w8a8" and not (x.is_cuda and len(x) <= 16), self._int_mm),
            ("_scaled_mm", scheme in _FP8_INPUT_SCHEMES and x.is_cuda, self._scaled_mm),
        ]
        return working(
            {name: functools.partial(make, x) for name, fits, make in candidates if fits}
        )

    def _bf16(self, x: torch.Tensor) -> Calls:
        return self._calls("bf16", lambda: (self._matrix,), lambda w: F.linear(x, w))

    def _int4pack(self, x: torch.Tensor, group: int) -> Calls:
        rows, columns = self._matrix.shape

        def pack() -> tuple[torch.Tensor, ...]:
            scales = torch.rand(columns // group, rows, 2, dtype=x.dtype, device=x.device)
            if x.is_cuda:
                pairs = torch.randint(256, (rows, columns // 2), dtype=torch.uint8, device=x.device)
                inner_tiles = math.gcd(columns // 16, 8)
                return torch._convert_weight_to_int4pack(pairs, inner_tiles), scales
            codes = torch.randint(16, (rows, columns), dtype=torch.int32)
            return torch._convert_weight_to_int4pack_for_cpu(codes, 1), scales

        product = torch._weight_int4pack_mm if x.is_cuda else torch._weight_int4pack_mm_for_cpu
        return self._calls(f"int4-g{group}", pack, lambda w, s: product(x, w, group, s))

    def _int_mm(self, x: torch.Tensor) -> Calls:
        x8 = _as_int8(x)
        return self._calls(
            "int8", lambda: (_as_int8(self._matrix),), lambda w: torch._int_mm(x8, w.T)
        )

    def _scaled_mm(self, x: torch.Tensor) -> Calls:
        x8 = x.to(_FP8)
        token_scales = torch.ones(len(x), 1, device=x.device)
        row_scales = torch.ones(1, len(self._matrix), device=x.device)
        return self._calls(
            "fp8",
            lambda: (self._matrix.to(_FP8),),
            lambda w: torch._scaled_mm(x8, w.T, token_scales, row_scales, out_dtype=x.dtype),
        )

    def _calls(
        self, key: str, make: Callable[[], tuple[torch.Tensor, ...]], product: Callable[..., object]
    ) -> Calls:
        if key not in self._weights:
            tensors = make()
            count = copies_needed(sum(tensor.nbytes for tensor in tensors), self._footprint)
            self._weights[key] = [tuple(t.clone() for t in tensors) for _ in range(count)]
        return [functools.partial(product, *tensors) for tensors in self._weights[key]]


def _int4_group(scheme: str) -> int:
    match = re.fullmatch(r"int4-g(\d+)", "int4-g128" if scheme == "w4afp8" else scheme)
    return int(match[1]) if match else 0


def _as_int8(values: torch.Tensor) -> torch.Tensor:
    return (values * (127 / values.abs().max())).clamp(-127, 127).to(torch.int8)
