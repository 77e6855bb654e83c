"""How far deferred experts move a trained model's predictions, with all experts on the CPU."""

import argparse
import itertools
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, DynamicCache

import sprat
from sprat.cli.options import add_model_options, loader_for
from sprat.cli.perplexity import WINDOW, windows_of

#: The longest call that defers. Each token in it gets what it would get alone.
STEP = 32
#: Each window starts with a prompt, which is too long to defer and is not scored.
PROMPT = 64


def log_probabilities(model: Any, window: torch.Tensor) -> torch.Tensor:
    cache = DynamicCache(config=model.config)
    ids = window.to(model.device)
    model(ids[:, :PROMPT], past_key_values=cache)
    steps = ids[:, PROMPT:].split(STEP, 1)
    logits = [model(step, past_key_values=cache).logits[0] for step in steps]
    return torch.cat(logits)[:-1].float().log_softmax(-1).cpu()


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_model_options(parser)
    parser.add_argument("text", type=Path, metavar="TEXT", help="a UTF-8 file")
    parser.add_argument("--tokens", type=int, default=2048, help="how much of it to use")
    parser.add_argument("--deferred", type=int, nargs="+", default=[1, 2, 4])
    parser.set_defaults(gpu_experts="0")
    options = parser.parse_args()

    loader = loader_for(options)
    tokenizer: Any = AutoTokenizer.from_pretrained(loader.files.folder)
    windows = windows_of(tokenizer, options.text.read_text("utf-8"), options.tokens, WINDOW)
    windows = [window for window in windows if window.numel() > PROMPT + 1]
    targets = torch.cat([window[0, PROMPT + 1 :] for window in windows])
    model = loader.load()
    layers = [module for module in model.modules() if isinstance(module, sprat.Moe)]

    print("deferred  perplexity  KL divergence  same best token")
    for count in (0, *options.deferred):
        for layer, following in itertools.pairwise(layers):
            layer.defer_to(following, count)
        found = torch.cat([log_probabilities(model, window) for window in windows])
        if count == 0:
            exact = found
        perplexity = torch.nn.functional.nll_loss(found, targets).exp()
        divergence = (exact.exp() * (exact - found)).sum(-1).mean()
        same = (found.argmax(-1) == exact.argmax(-1)).float().mean()
        print(f"{count:>8}{perplexity:>12.3f}{divergence:>15.4f}{same:>17.1%}", flush=True)


if __name__ == "__main__":
    main()
