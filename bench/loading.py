"""How fast `sprat.load` reads a quantized checkpoint from the page cache, with random weights."""

import argparse
import cProfile
import json
import pstats
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM
from transformers.utils import logging

import sprat
from model import SHAPES, config_of

GROUP = 128
FORMATS: dict[str, dict[str, object]] = {
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": True},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"},
    "fp8": {"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]},
}


def stored_matrix(form: str, rows: int, columns: int) -> dict[str, torch.Tensor]:
    def words(*shape: int) -> torch.Tensor:
        return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)

    if form == "fp8":
        return {
            "weight": torch.randn(rows, columns).to(torch.float8_e4m3fn),
            "weight_scale_inv": torch.rand(-(-rows // GROUP), -(-columns // GROUP)) / 50,
        }
    groups = columns // GROUP
    scales = (torch.rand(groups, rows) / 500 + 1e-3).half()
    if form == "awq":
        return {
            "qweight": words(columns, rows // 8),
            "qzeros": words(groups, rows // 8),
            "scales": scales,
        }
    return {
        "qweight": words(columns // 8, rows),
        "qzeros": torch.full((groups, rows // 8), 0x77777777, dtype=torch.int32),
        "scales": scales,
        "g_idx": torch.arange(columns, dtype=torch.int32) // GROUP,
    }


def stored_tensors(form: str, name: str, shape: torch.Size) -> Iterator[tuple[str, torch.Tensor]]:
    """What a checkpoint has for one of the model's parameters."""
    module, _, leaf = name.rpartition(".")
    if len(shape) == 3:  # A stack of experts, which is stored one by one.
        roles = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
        matrices = {
            f"{module}.{expert}.{role}": (shape[1] // len(roles), shape[2])
            for expert in range(shape[0])
            for role in roles
        }
    elif module.endswith("_proj"):
        matrices = {module: (shape[0], shape[1])}
    else:
        matrices = {}
        yield name, torch.randn(shape, dtype=torch.bfloat16).cpu()
    for matrix, (rows, columns) in matrices.items():
        for part, tensor in stored_matrix(form, rows, columns).items():
            yield f"{matrix}.{part}", tensor.cpu()


def save_checkpoint(options: argparse.Namespace, form: str, folder: Path) -> int:
    """Returns its size."""
    config = config_of(options.shape, options.layers)
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config)
    with torch.device(options.device):
        tensors = {
            stored: tensor
            for name, parameter in skeleton.named_parameters()
            for stored, tensor in stored_tensors(form, name, parameter.shape)
        }
    save_file(tensors, folder / "model.safetensors")
    extra = {"dtype": "bfloat16", "quantization_config": FORMATS[form]}
    (folder / "config.json").write_text(json.dumps(config.to_diff_dict() | extra))
    return (folder / "model.safetensors").stat().st_size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.2-1b")
    parser.add_argument("--layers", type=int, help="fewer than the shape has, for a quick run")
    parser.add_argument("--format", default=",".join(FORMATS), help="a list")
    parser.add_argument("--device", choices=("cpu", "cuda"), default=sprat.default_device().type)
    parser.add_argument("--rounds", type=int, default=3, help="the first also starts the process")
    parser.add_argument("--profile", action="store_true", help="one more round, by function")
    options = parser.parse_args()
    logging.disable_progress_bar()

    def load(folder: str) -> float:
        start = time.perf_counter()
        model = sprat.load(folder, device=options.device)
        if options.device == "cuda":
            torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        del model
        return seconds

    for form in options.format.split(","):
        with tempfile.TemporaryDirectory() as folder:
            size = save_checkpoint(options, form, Path(folder))
            rates = " ".join(f"{size / load(folder) / 1e9:.2f}" for _ in range(options.rounds))
            print(f"{options.shape} {form}: {size / 1e9:.2f} GB at {rates} GB/s", flush=True)
            if options.profile:
                profile = cProfile.Profile()
                profile.runcall(load, folder)
                pstats.Stats(profile).sort_stats("tottime").print_stats(8)


if __name__ == "__main__":
    main()
