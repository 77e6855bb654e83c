"""Cuts full producer-packed checkpoints down to those in tests/data/checkpoints.

Usage: python tests/data/trim.py FOLDER_OF_CHECKPOINTS
"""

import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

Tensors = dict[str, torch.Tensor]

WHOLE = {"gptq-4bit-g32-actorder-asym", "awq-gemm-g128", "ct-w8a8-int8-dynamic"}

# The rows to keep of each module whose name ends this way.
USUAL_ROWS = {"mlp.down_proj": 16, "experts.1.down_proj": 16, "k_proj": 8}
SPECIAL_ROWS = {
    "ct-fp8-block-ragged": {"k_proj": 136},
    "ct-mixed-precision": {"down_proj": 8, "gate_proj": 8, "k_proj": 8},
    "gptq-3bit-g64-asym": {"k_proj": 32},
    "gptq-3bit-gptqmodel4-zeros": {"k_proj": 32},
    "gptq-marlin-g128": {"down_proj": 64},
    "gptqv2-dynamic-lmhead": {"down_proj": 8, "gate_proj": 16, "lm_head": 8},
    "modelopt-fp8-kv": {"k_proj": 8, "v_proj": 8},
    "mxfp4-gpt-oss": {"gate_proj": 4, "up_proj": 4, "down_proj": 4},
}
# These have one entry per input.
PER_INPUT = {"g_idx", "weight_g_idx", "pre_quant_scale"}


def first_rows(tensor: torch.Tensor, axis: int, kept: int, rows: int) -> torch.Tensor:
    """The part of an axis that holds the first `kept` of `rows` rows, however it packs them."""
    return tensor.narrow(axis, 0, -(-tensor.shape[axis] * kept // rows)).contiguous()


def trim_tensor(
    folder: str, suffix: str, tensor: torch.Tensor, kept: int, rows: int
) -> torch.Tensor:
    if suffix == "weight_shape":
        return torch.tensor([kept, int(tensor[1])])
    if suffix in PER_INPUT or tensor.numel() == 1:
        return tensor
    rows_last = suffix in {"qweight", "qzeros", "scales", "B", "s"} and "gemv" not in folder
    return first_rows(tensor, 1 if rows_last else 0, kept, rows)


def trim(folder: str, stored: Tensors, expected: Tensors) -> tuple[Tensors, Tensors]:
    kept_stored: Tensors = {}
    kept_expected: Tensors = {}
    for name, weight in expected.items():
        module = name.removesuffix(".weight")
        wanted = SPECIAL_ROWS.get(folder, USUAL_ROWS)
        kept = next((count for end, count in wanted.items() if module.endswith(end)), 0)
        if kept == 0:
            continue
        kept_expected[name] = weight[:kept].contiguous()
        parent, _, projection = module.rpartition(".")
        stack = parent.rpartition(".")[0] + "." + projection.replace("up_proj", "gate_up_proj")
        for key, tensor in stored.items():
            owner, _, suffix = key.rpartition(".")
            if owner == module:
                kept_stored[key] = trim_tensor(folder, suffix, tensor, kept, len(weight))
            elif key == f"{parent}.w2.input_scale":
                kept_stored[key] = tensor
            elif key.startswith(stack + "_"):
                kept_stored[key] = first_rows(tensor, 1, kept, len(weight))
    return kept_stored, kept_expected


def main(sources: Path) -> None:
    for source in sorted(path for path in sources.iterdir() if path.is_dir()):
        target = Path(__file__).parent / "checkpoints" / source.name
        target.mkdir(parents=True, exist_ok=True)
        for file in source.iterdir():
            shutil.copyfile(file, target / file.name)
        if source.name not in WHOLE:
            files = [target / "model.safetensors", target / "expected.safetensors"]
            originals = [load_file(source / file.name) for file in files]
            for file, tensors in zip(files, trim(source.name, *originals), strict=True):
                save_file(tensors, file)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
