"""A model's perplexity through sprat, against transformers on the same dequantized weights."""

import argparse
import copy
import math
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

import sprat
from sprat.cli.options import add_model_options, loader_for

TOLERANCE = 0.005


def dense_twin(model: Any) -> Any:
    """The model in float32, with torch's own layer in place of each of sprat's."""
    twin = copy.deepcopy(model).float()
    for path, layer in list(twin.named_modules()):
        if isinstance(layer, sprat.Linear):
            dense = torch.nn.Linear(layer.in_features, layer.out_features, False, device="meta")
            dense.weight = torch.nn.Parameter(layer.weight.clone())
            if layer.bias is not None:
                dense.bias = torch.nn.Parameter(layer.bias.clone())
            twin.set_submodule(path, dense)
    return twin


@torch.inference_mode()
def perplexity(model: Any, windows: list[torch.Tensor]) -> float:
    loss = sum(float(model(ids, labels=ids).loss) * (ids.numel() - 1) for ids in windows)
    return math.exp(loss / sum(ids.numel() - 1 for ids in windows))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_options(parser)
    parser.add_argument("text", type=Path, metavar="TEXT", help="a UTF-8 file")
    parser.add_argument("--tokens", type=int, default=4096, help="how much of it to use")
    parser.add_argument("--window", type=int, default=512, help="tokens per forward pass")
    options = parser.parse_args()

    loader = loader_for(options)
    tokenizer: Any = AutoTokenizer.from_pretrained(
        loader.files.folder, trust_remote_code=options.trust_remote_code
    )
    ids = tokenizer(options.text.read_text("utf-8"), return_tensors="pt", verbose=False).input_ids
    ids = ids[:, : options.tokens].to(loader.device)
    windows = [window for window in ids.split(options.window, 1) if window.numel() > 1]
    if not windows:
        parser.error(f"{options.text} has fewer than two tokens")

    model = loader.load()
    ours, theirs = perplexity(model, windows), perplexity(dense_twin(model), windows)
    print(
        f"{ids.numel()} tokens: sprat {ours:.4f}, transformers in float32 {theirs:.4f}, "
        f"difference {ours / theirs - 1:+.3%}"
    )
    return 0 if abs(ours / theirs - 1) <= TOLERANCE else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (sprat.Error, OSError, UnicodeDecodeError) as error:
        sys.exit(f"error: {error}")
