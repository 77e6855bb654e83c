"""What the tests share: kernel paths, checkpoints, inputs and the numerical contract."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import sprat
from sprat import reference

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "tests/data/checkpoints"
SHARED = Path(os.environ.get("SPRAT_SHARED", ROOT.parent / "shared")) / "checkpoints"

SCHEMES = [
    *("int2-g16", "int3-g64", "int4-g32", "int4-g128", "int8-g48", "w8a8", "w4afp8"),
    *("fp8", "fp8-weight-only", "fp8-g128", "fp8-block", "nvfp4", "mxfp4"),
]
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
DEVICES = ["cpu", "cuda"] if sprat.default_device().type == "cuda" else ["cpu"]


def kernel_paths():
    """(device, environment) for each path that this machine has, by the path's name."""
    caps = ("scalar", "neon", "neon_dot", "avx2", "avx_vnni", "avx512")
    choices = [("cpu", {"SPRAT_ISA": isa}) for isa in caps]
    choices.append(("cpu", {}))
    if "cuda" in DEVICES:
        choices += [("cuda", {}), ("cuda", {"SPRAT_CUDA_KERNELS": "portable"})]
    paths = {}
    for device, environment in choices:
        with mock.patch.dict(os.environ, environment):
            paths.setdefault(sprat.kernel_path(device), (device, environment))
    return paths


def checkpoint_folders(keep=lambda folder: True):
    """Parameters for the producers' checkpoints: the repository's, and any larger set."""
    return [
        pytest.param(key.parent, id=f"{label}-{key.parent.name}")
        for label, root in (("data", DATA), ("shared", SHARED))
        for key in sorted(root.glob("*/expected.safetensors"))
        if keep(key.parent)
    ]


def is_whole(folder):
    """Most of the repository's checkpoints are cut down to a few modules."""
    return "model.norm.weight" in safe_open(folder / "model.safetensors", "pt").keys()  # noqa: SIM118


def has_experts(folder):
    return any("experts" in key for key in json.loads((folder / "config.json").read_text()))


def edited_copy(source, target, tensors=None, config=None):
    """Copies a checkpoint. `tensors` and `config` change those dictionaries in place."""
    shutil.copytree(source, target, copy_function=shutil.copyfile)
    target.chmod(0o755)
    if tensors:
        stored = load_file(source / "model.safetensors")
        tensors(stored)
        save_file(stored, target / "model.safetensors")
    if config:
        settings = json.loads((source / "config.json").read_text())
        config(settings)
        (target / "config.json").write_text(json.dumps(settings))
    return target


def randn(*shape, seed=0, dtype=torch.float32, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def random_matrix(rows, columns, seed=1):
    """Magnitudes differ by row and by 16 columns, so a misplaced scale shows."""
    spread = randn(rows, -(-columns // 16), seed=seed + 1).mul(0.5).exp()
    return 0.05 * randn(rows, columns, seed=seed) * spread.repeat_interleave(16, 1)[:, :columns]


def relative_error(found, expected):
    found, expected = found.detach().cpu().double(), expected.detach().cpu().double()
    assert found.shape == expected.shape
    return ((found - expected).norm() / expected.norm()).item()


def assert_meets_contract(layer, parts, x, bias=None):
    """Each part is within the bound of the fp64 product, at the precision the layer reports."""
    y = layer(x)
    assert (y.dtype, y.device) == (x.dtype, x.device)
    launches = layer.launches(x[..., 0].numel(), x.dtype)
    first = 0
    for part in parts:
        rows = slice(first, first + part.shape[0])
        (mode,) = [launch.activations for launch in launches if first in launch.outputs]
        expected = reference.linear(part, x, "declared" if mode == "declared" else "wide")
        if bias is not None:
            expected += bias[rows].double()
        assert relative_error(y[..., rows], expected) <= (2e-2 if mode == "int8" else 5e-3)
        first = rows.stop


def random_experts(count=4, hidden=128, intermediate=96, scheme="int4-g32", biased=False, seed=0):
    """Keyword arguments of `Moe`. Without a scheme the weights are plain tensors."""
    shapes = {"gate": (intermediate, hidden), "up": (intermediate, hidden)}
    experts = {}
    for number, (role, shape) in enumerate((shapes | {"down": (hidden, intermediate)}).items()):
        seeds = [seed + 1000 * number + 2 * expert for expert in range(count)]
        matrices = [2 * random_matrix(*shape, seed) for seed in seeds]
        experts[role] = [sprat.quantize(m, scheme) if scheme else m for m in matrices]
        if biased:
            experts[f"{role}_bias"] = randn(count, shape[0], seed=seeds[0])
    return experts


def moe_inputs(tokens, count=4, hidden=128, top_k=2, seed=0, dtype=torch.bfloat16, device="cpu"):
    """x, ids and weights."""
    weights, ids = randn(tokens, count, seed=seed + 1).softmax(-1).topk(top_k)
    x = randn(tokens, hidden, seed=seed, dtype=dtype, device=device)
    return x, ids.to(device), weights.to(device)


def assert_moe_meets_contract(layer, experts, x, ids, weights):
    """Within the bound of the fp64 layer, at the precision that the layer reports."""
    y = layer(x, ids, weights)
    assert (y.dtype, y.device) == (x.dtype, x.device)
    mode = layer.launch(x[..., 0].numel(), ids.shape[-1], x.dtype).activations
    rounding = "declared" if mode == "declared" else "wide"
    expected = reference.moe(x, ids, weights, **experts, activations=rounding)
    is_fp4 = mode == "declared" and "nvfp4" in layer.schemes
    assert relative_error(y, expected) <= (1e-2 if mode == "wide" else 6e-2 if is_fp4 else 3e-2)


def run_python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, env=os.environ | environment, check=False
    )
