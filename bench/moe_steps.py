# mypy: ignore-errors
"""The steps around a peer's products of experts, each one Triton kernel with dependent launch."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def _gated(
    gate_up, y, WIDTH: tl.constexpr, COUNT: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gates = gate_up + at // WIDTH * (2 * WIDTH) + at % WIDTH
    gate = tl.load(gates, at < COUNT).to(tl.float32)
    up = tl.load(gates + WIDTH, at < COUNT).to(tl.float32)
    tl.store(y + at, gate * tl.sigmoid(gate) * up, at < COUNT)


@triton.jit
def _weighted_sum(
    rows,
    weights,
    places,
    y,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for slot in tl.static_range(TOP_K):
        route = token * TOP_K + slot
        row = route if places is None else tl.load(places + route).to(tl.int64)
        values = tl.load(rows + row * WIDTH + columns, columns < WIDTH)
        total += values.to(tl.float32) * tl.load(weights + route)
    tl.store(y + token * WIDTH + columns, total, columns < WIDTH)


def _launch_options(tensor: torch.Tensor) -> dict[str, int]:
    overlaps = torch.cuda.get_device_capability(tensor.device) >= (9, 0)
    return {"BLOCK": 1024, "PDL": overlaps, "launch_pdl": overlaps}


def gated(gate_up: torch.Tensor) -> torch.Tensor:
    """SiLU of each row's first half, times its second."""
    y = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
    options = _launch_options(y)
    _gated[(triton.cdiv(y.numel(), options["BLOCK"]),)](
        gate_up, y, y.shape[1], y.numel(), **options
    )
    return y


def weighted_sum(
    rows: torch.Tensor, weights: torch.Tensor, places: torch.Tensor | None = None
) -> torch.Tensor:
    """`places` has each route's row, if the rows are not in the routes' order."""
    (tokens, top_k), width = weights.shape, rows.shape[1]
    y, options = rows.new_empty(tokens, width), _launch_options(rows)
    grid = tokens, triton.cdiv(width, options["BLOCK"])
    _weighted_sum[grid](rows, weights, places, y, width, top_k, **options)
    return y
