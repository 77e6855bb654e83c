"""Perplexity on a text, for `sprat verify --text`."""

import argparse
from collections.abc import Callable
from typing import Any, TypedDict

import torch

from sprat.cli import terminal
from sprat.cli.generation import load_tokenizer
from sprat.devices import default_device
from sprat.errors import Error, explained
from sprat.hosts.transformers import Loader

WINDOW = 512
#: No token is longer, so the rest of a large file need not be encoded.
_MOST_CHARACTERS_PER_TOKEN = 256


class Perplexities(TypedDict):
    tokens: int
    model: float
    original: float | None


def windows_of(tokenizer: Any, text: str, tokens: int, window: int) -> list[torch.Tensor]:
    """The text's first `tokens`, cut into inputs of at most `window`."""
    head = text[: tokens * _MOST_CHARACTERS_PER_TOKEN]
    ids = tokenizer(head, return_tensors="pt", verbose=False).input_ids[:, :tokens]
    if ids.numel() < 2:
        raise Error(f"found {ids.numel()} tokens of text, needed 2 or more")
    return [part for part in ids.split(window, 1) if part.numel() > 1]


@torch.inference_mode()
def perplexity(
    model: Any, windows: list[torch.Tensor], progress: Callable[[int, int], None] | None = None
) -> float:
    loss = 0.0
    for done, window in enumerate(windows):
        if progress:
            progress(done, len(windows))
        ids = window.to(model.device)
        loss += float(model(ids, labels=ids).loss) * (ids.numel() - 1)
    mean = loss / sum(window.numel() - 1 for window in windows)
    return torch.tensor(mean, dtype=torch.float64).exp().item()  # Infinite, where math would raise.


def compare_perplexities(options: argparse.Namespace, text: str) -> Perplexities:
    """Both models read the same tokens, and only one is in memory at a time."""
    shared: dict[str, Any] = {
        "device": options.device or default_device(),
        "trust_remote_code": options.trust_remote_code,
    }
    loader = Loader(
        options.model, activations=options.activations, revision=options.revision, **shared
    )
    context = getattr(loader.skeleton.config.get_text_config(), "max_position_embeddings", None)
    tokenizer = load_tokenizer(loader, options.trust_remote_code)
    windows = windows_of(tokenizer, text, options.tokens, min(WINDOW, context or WINDOW))

    def measure(loader: Loader) -> float:
        with explained(f"cannot run {loader.files.name}"):
            with terminal.progress_bar("Loading") as progress:
                model = loader.load(progress)
            with terminal.progress_bar("Reading the text") as progress:
                return perplexity(model, windows, progress)

    return {
        "tokens": sum(window.numel() for window in windows),
        "model": measure(loader),
        "original": measure(Loader(options.against, **shared)) if options.against else None,
    }
