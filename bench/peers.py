"""Other libraries' kernels for the same product, on weights of the same size.

torch's 8-bit peers get their input already quantized, and `_int_mm` leaves its result unscaled.
sprat's time includes both steps.
"""

import contextlib
import functools
import math
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F

import ggml
import humming_peer
import marlin_peer
from gpu_peer import int4_of
from timing import Calls, turn_of

_FP8 = torch.float8_e4m3fn
_FP8_INPUT_SCHEMES = ("fp8", "fp8-g128", "fp8-block", "w4afp8")
_INT4PACK_GROUPS = (32, 64, 128, 256)


def copies_needed(nbytes: int, footprint: int) -> int:
    """Enough to fill the footprint, and more than overlapping launches can have in flight."""
    return max(3, math.ceil(footprint / nbytes))


def code_bits(scheme: str) -> int:
    """For the schemes that Humming or Marlin runs."""
    return 8 if scheme.startswith(("w8", "fp8")) else 4


def working(makers: Mapping[str, Callable[[], Calls]]) -> dict[str, Calls]:
    """Tries each peer once. One that fails, or waits for the GPU as no graph may, is reported."""
    peers = {}
    for name, make in makers.items():
        try:
            calls = make()
            with turn_of(calls):
                calls[0]()
                with _without_waiting():  # Only now: a library may wait while it sets itself up.
                    calls[0]()
        except Exception as refusal:
            reason = f"{type(refusal).__name__}: {refusal}".splitlines()[0]
            print(f"{name} is left out: {reason}", file=sys.stderr)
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

    def __init__(self, matrix: torch.Tensor, footprint: int, libraries: Collection[str]) -> None:
        self._matrix = matrix
        self._libraries = libraries
        self._footprint = footprint
        self._weights: dict[str, list[Any]] = {}

    def for_row(self, scheme: str, x: torch.Tensor) -> dict[str, Calls]:
        """The peers that fit the scheme and take this input."""
        # int4pack is a few-token kernel: on a GPU it is far behind bf16 by 64.
        group = 0 if x.is_cuda and len(x) > 64 else _int4_group(scheme)
        candidates: list[tuple[str, bool, Callable[[torch.Tensor], Calls]]] = [
            ("bf16" if x.dtype == torch.bfloat16 else "fp16", True, self._plain),
            ("int4pack", group in _INT4PACK_GROUPS, functools.partial(self._int4pack, group=group)),
            ("_int_mm", scheme == "w8a8" and not (x.is_cuda and len(x) <= 16), self._int_mm),
            ("_scaled_mm", scheme in _FP8_INPUT_SCHEMES and x.is_cuda, self._scaled_mm),
            ("oneDNN", scheme == "w8a8" and not x.is_cuda, self._onednn),
        ]
        if "torch" not in self._libraries:
            candidates.clear()
        if "ggml" in self._libraries and (kind := ggml.type_for(scheme)):
            candidates.append((f"ggml-{kind}", True, functools.partial(self._ggml, kind=kind)))
        makers: dict[str, Callable[[], Calls]] = {
            name: functools.partial(make, x) for name, fits, make in candidates if fits
        }
        return working(makers | self.on_gpu(scheme, x))

    def on_gpu(self, scheme: str, x: torch.Tensor) -> dict[str, Callable[[], Calls]]:
        """What makes the calls of each library that compiles its own GPU kernels."""

        def matrices(peer: Any) -> Any:
            key = f"{peer.__name__} {scheme}"
            if key not in self._weights:
                nbytes = self._matrix.numel() * code_bits(scheme) // 8
                copies = copies_needed(nbytes, self._footprint)
                self._weights[key] = [peer.Matrices(scheme, self._matrix.shape, x, copies)]
            return self._weights[key][0]

        def humming(library: str) -> Calls:
            return humming_peer.linear(matrices(humming_peer), x, library)

        makers: dict[str, Callable[[], Calls]] = {
            library: functools.partial(humming, library)
            for library in humming_peer.LIBRARIES
            if library in self._libraries and humming_peer.runs(scheme)
        }
        if "marlin" in self._libraries and marlin_peer.runs(scheme):
            makers["marlin"] = lambda: marlin_peer.linear(matrices(marlin_peer), x)
        return makers

    def _plain(self, x: torch.Tensor) -> Calls:
        return self._calls("plain", lambda: (self._matrix,), lambda w: F.linear(x, w))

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

    def _onednn(self, x: torch.Tensor) -> Calls:
        """On weights that it has packed, which is how torch compiles a quantized model."""
        x8, codes = (_as_int8(x).int() + 128).to(torch.uint8), _as_int8(self._matrix)
        scales, zeros = torch.ones(len(codes)), torch.zeros(len(codes), dtype=torch.long)
        weights = self._copies(
            "oneDNN", codes.nbytes, lambda: torch.ops.onednn.qlinear_prepack(codes, None)
        )
        after: Any = scales, zeros, None, 1.0, 0, x.dtype, "none", [], ""
        product = torch.ops.onednn.qlinear_pointwise.default
        return [functools.partial(product, x8, 1.0, 128, w, *after) for w in weights]

    def _ggml(self, x: torch.Tensor, kind: str) -> Calls:
        codes = ggml.quantize(self._matrix, kind)
        weights = self._copies(kind, codes.nbytes, lambda: ggml.Matrices(codes, kind, x.shape[1]))
        return [ggml.linear(weight, x) for weight in weights]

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
            nbytes = sum(tensor.nbytes for tensor in tensors)
            self._copies(key, nbytes, lambda: tuple(tensor.clone() for tensor in tensors))
        return [functools.partial(product, *tensors) for tensors in self._weights[key]]

    def _copies(self, key: str, nbytes: int, make: Callable[[], object]) -> list[Any]:
        if key not in self._weights:
            self._weights[key] = [make() for _ in range(copies_needed(nbytes, self._footprint))]
        return self._weights[key]


def _int4_group(scheme: str) -> int:
    int4 = int4_of("int4-g128" if scheme == "w4afp8" else scheme)
    return int4.group if int4 else 0


def _as_int8(values: torch.Tensor) -> torch.Tensor:
    return (values * (127 / values.abs().max())).clamp(-127, 127).to(torch.int8)
