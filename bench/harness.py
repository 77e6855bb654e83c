"""What the layers' benchmarks share: their options, their table and their exit status."""

import argparse
import csv
import json
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file

import ggml
import humming_peer
import kt
import marlin_peer
import sprat
from gpu_peer import Int4, int4_of
from timing import CpuTimer, CudaTimer, Timing

SCHEMES = "int4-g128,w8a8,fp8,fp8-weight-only,fp8-block,w4afp8,nvfp4,mxfp4,bf16"
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
#: For each device, whether each library of peers is installed.
LIBRARIES = {
    "cpu": {"torch": True, "ggml": ggml.is_installed(), "kt-kernel": kt.is_installed()},
    "cuda": {
        "torch": True,
        **dict.fromkeys(humming_peer.LIBRARIES, humming_peer.is_installed()),
        "marlin": marlin_peer.is_installed(),
    },
}

Timer = CpuTimer | CudaTimer


class Case(NamedTuple):
    """What one row runs."""

    scheme: str
    weight: sprat.Weight  #: One of the layer's.
    shape: str
    tokens: int
    device: str
    asked: str  #: The activations, as asked
    chosen: str  #: and as run.
    kernel: str

    @property
    def is_8bit(self) -> bool:
        """The limit is that of the narrowest input that the row allows, whichever sprat chooses."""
        declared = "none" if self.asked == "wide" else self.weight.declared_activations
        if self.device == "cuda":
            return declared.startswith(("int8", "e4m3"))
        return declared.startswith("int8") or self.chosen == "int8"

    @property
    def rounding(self) -> str:
        """The activations of the reference."""
        return "declared" if self.chosen == "declared" else "wide"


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


_HEADER = (
    f"{'scheme':<19}{'shape':>17}{'tokens':>7}  {'activations':<14}{'sprat us':>10}{'foreign':>9}"
    f"  {'best peer':<16}{'peer us':>10}{'speedup':>8}{'limit us':>10}{'share':>6}{'error':>9}"
    "  all peers"
)


def weight_in(scheme: str, matrix: torch.Tensor, seed: int = 0) -> sprat.Weight:
    """Weights of one width and `seed` have the same act-order, as a gate and its up do."""
    if scheme in DTYPES:
        return sprat.Weight.plain(matrix.to(DTYPES[scheme]))
    int4 = int4_of(scheme)
    if int4 and (int4.has_zeros or int4.has_order):
        return _random_gptq(int4, matrix, seed)
    return sprat.quantize(matrix, scheme)


def _random_gptq(int4: Int4, like: torch.Tensor, seed: int) -> sprat.Weight:
    """Through a checkpoint, since `sprat.quantize` makes neither zero points nor act-order."""
    rows, columns = like.shape
    groups = -(-columns // int4.group)

    def words(*shape: int) -> torch.Tensor:
        return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)

    shuffled = torch.randperm(columns, generator=torch.Generator().manual_seed(seed))
    tensors = {
        "qweight": words(columns // 8, rows),
        # Stored less one: 8 throughout, or 7 and 8.
        "qzeros": 0x77777777 - (words(groups, rows // 8) & 0x11111111) * int4.has_zeros,
        "scales": ((torch.rand(groups, rows) + 0.5) * like[0].float().std() / 4.6).half(),
        "g_idx": (shuffled if int4.has_order else torch.arange(columns)).int() // int4.group,
    }
    config = {"quant_method": "gptq", "bits": 4, "group_size": int4.group}
    config |= {"sym": not int4.has_zeros, "desc_act": int4.has_order}
    with tempfile.TemporaryDirectory() as folder:  # The mapping outlives the files.
        Path(folder, "config.json").write_text(json.dumps({"quantization_config": config}))
        stored = {f"layer.{name}": tensor for name, tensor in tensors.items()}
        save_file(stored, Path(folder, "model.safetensors"))
        return sprat.Weight(sprat.Checkpoint(folder).weight("layer").native)


def row_of(case: Case, timing: Timing, error: float, bound: float) -> Row:
    micros = {name: seconds * 1e6 for name, seconds in timing.seconds.items()}
    ours = micros.pop("sprat")
    best = min(micros, key=micros.__getitem__, default="none")
    theirs = micros.get(best, float("nan"))
    return Row(
        scheme=case.scheme,
        shape=case.shape,
        tokens=case.tokens,
        activations=case.asked if case.asked == case.chosen else f"{case.asked}:{case.chosen}",
        sprat_us=ours,
        after_foreign_us=timing.after_foreign and timing.after_foreign * 1e6,
        peer=best,
        peer_us=theirs,
        speedup=theirs / ours,
        limit_us=timing.limit * 1e6,
        share=timing.share,
        error=error,
        is_right=error <= bound,
        kernel=case.kernel,
        all_peers_us=" ".join(f"{name}={value:.1f}" for name, value in micros.items()),
    )


def _line(row: Row) -> str:
    foreign = "-" if row.after_foreign_us is None else f"{row.after_foreign_us:.1f}"
    return (
        f"{row.scheme:<19}{row.shape:>17}{row.tokens:>7}  {row.activations:<14}"
        f"{row.sprat_us:>10.1f}{foreign:>9}  {row.peer:<16}{row.peer_us:>10.1f}"
        f"{row.speedup:>7.2f}x{row.limit_us:>10.1f}{row.share:>6.0%}{row.error:>9.1e}"
        f"{'' if row.is_right else ' WRONG'}  {row.all_peers_us}"
    )


def run(
    rows_of: Callable[[argparse.Namespace, Timer], Iterator[Row]],
    description: str | None,
    shape: tuple[str, str],
    tokens: dict[str, str],
    choices: dict[str, tuple[str, ...]] | None = None,
) -> None:
    """`shape` is the form of a shape and the default one. `tokens` has each device's default.

    `choices` has the layer's own options, each with its default first.
    """
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", choices=tokens, default=sprat.default_device().type)
    parser.add_argument(
        "--scheme",
        default=SCHEMES,
        help="a list, such as %(default)s; int4 can end in -zeros, -actorder or both",
    )
    parser.add_argument("--dtype", choices=DTYPES, default="bf16", help="of inputs and outputs")
    for option, values in (choices or {}).items():
        parser.add_argument(option, choices=values, default=values[0])
    parser.add_argument("--shape", default=shape[1], help=f"a list of {shape[0]}")
    parser.add_argument("--tokens", help=f"a list; by default {tokens}")
    parser.add_argument("--activations", default="auto", help="a list of auto,wide,declared,int8")
    known = ",".join(LIBRARIES["cpu"] | LIBRARIES["cuda"])
    parser.add_argument("--peers", help=f"a list of {known}, or none; by default all installed")
    parser.add_argument("--rounds", type=int, default=7, help="samples per median")
    parser.add_argument("--footprint", type=int, metavar="MB", help="of weights to rotate over")
    parser.add_argument("--csv", type=Path, help="also write the rows to this file")
    options = parser.parse_args()
    form = "x".join([r"[1-9]\d*"] * len(shape[0].split(" x ")))
    if not all(re.fullmatch(form, listed) for listed in options.shape.split(",")):
        parser.error(f"--shape is {options.shape}, needed {shape[0]}, such as {shape[1]}")
    options.tokens = [int(count) for count in (options.tokens or tokens[options.device]).split(",")]
    options.dtype = DTYPES[options.dtype]
    usable = [name for name, is_there in LIBRARIES[options.device].items() if is_there]
    options.peers = options.peers.split(",") if options.peers else usable
    if not set(options.peers) <= {"none", *usable}:
        parser.error(
            f"--peers is {','.join(options.peers)}, needed none or some of {','.join(usable)}"
        )

    torch.manual_seed(0)
    rows = []
    try:
        path = sprat.kernel_path(options.device)
        timer = (CudaTimer if options.device == "cuda" else CpuTimer)(options.rounds)
        print(f"{path} kernels, {timer.describe()}, torch {torch.__version__}")
        print(f"peers: {', '.join(options.peers)}")
        print(_HEADER, flush=True)
        for row in rows_of(options, timer):
            print(_line(row), flush=True)
            rows.append(row)
            if options.csv:  # After every row, so that a run cut short keeps its rows.
                with options.csv.open("w", newline="") as file:
                    csv.writer(file).writerows([Row._fields, *rows])
    except sprat.Error as error:
        sys.exit(f"error: {error}")
    sys.exit(0 if all(row.is_right for row in rows) else 1)
