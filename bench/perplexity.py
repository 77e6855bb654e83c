"""A model's perplexity through sprat, against transformers on the same dequantized weights."""

import argparse
import copy
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer

import sprat
from sprat.cli.options import add_model_options, loader_for
from sprat.cli.perplexity import WINDOW, perplexity, windows_of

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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_options(parser)
    parser.add_argument("text", type=Path, metavar="TEXT", help="a UTF-8 file")
    parser.add_argument("--tokens", type=int, default=4096, help="how much of it to use")
    parser.add_argument("--window", type=int, default=WINDOW, help="tokens per forward pass")
    options = parser.parse_args()

    loader = loader_for(options)
    tokenizer: Any = AutoTokenizer.from_pretrained(
        loader.files.folder, trust_remote_code=options.trust_remote_code
    )
    windows = windows_of(tokenizer, options.text.read_text("utf-8"), options.tokens, options.window)

    model = loader.load()
    ours, theirs = perplexity(model, windows), perplexity(dense_twin(model), windows)
    tokens = sum(window.numel() for window in windows)
    print(
        f"{tokens} tokens: sprat {ours:.4f}, transformers in float32 {theirs:.4f}, "
        f"difference {ours / theirs - 1:+.3%}"
    )
    return 0 if abs(ours / theirs - 1) <= TOLERANCE else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (sprat.Error, OSError, UnicodeDecodeError) as error:
        sys.exit(f"error: {error}")
