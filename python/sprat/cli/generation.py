"""`sprat run`: loads a model and streams its text."""

import argparse
import math
import time
from collections import Counter
from functools import partial
from typing import Any

import torch
from transformers import AutoTokenizer, LogitsProcessorList, PreTrainedModel, TextStreamer

from sprat.cli import terminal
from sprat.cli.options import loader_for
from sprat.devices import kernel_path
from sprat.errors import Error, explained
from sprat.hosts.transformers import LayerReport, Loader, graphs
from sprat.moe import Moe, rebalance


class _Streamer(TextStreamer):
    """Prints tokens as they come, and notes when each came."""

    def __init__(self, tokenizer: Any, skip_prompt: bool) -> None:
        super().__init__(tokenizer, skip_prompt=skip_prompt, skip_special_tokens=True)
        self.times: list[float] = []  #: The first is the prompt's.

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)  # type: ignore[no-untyped-call]

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        terminal.write(text + "\n" * stream_end)


def generate(options: argparse.Namespace) -> None:
    loader = loader_for(options)
    tokenizer = load_tokenizer(loader, options.trust_remote_code)
    is_chat = bool(tokenizer.chat_template) and not options.raw
    prompt = _encode(tokenizer, options.prompt, is_chat)
    new_tokens = int(min(options.max_tokens, _room_after(prompt, loader.skeleton)))
    loader.hybrid.max_context = max(options.max_context or 0, len(prompt) + new_tokens)
    loader.hybrid.max_prompt = len(prompt)
    model = load_model(loader)

    settings: dict[str, Any] = {
        "max_new_tokens": new_tokens,
        "num_beams": 1,
        "num_return_sequences": 1,
        "logits_processor": LogitsProcessorList([partial(_finite_scores, model)]),
    }
    if options.rebalance_every:
        settings["logits_processor"].append(
            partial(_rebalance, model, len(prompt), options.rebalance_every)
        )
    if options.temperature is not None:
        settings["do_sample"] = options.temperature > 0
        if options.temperature > 0:
            settings["temperature"] = options.temperature
    elif model.generation_config.temperature == 0:
        settings["do_sample"] = False
    if options.compile and loader.device.type == "cuda":
        settings["cache_implementation"] = "static"
    elif not options.kv_cache and graphs.can_replay(model, len(prompt) + new_tokens):
        settings["cache_implementation"] = "static"
        graphs.install(model)
    if options.seed is not None:
        torch.manual_seed(options.seed % 2**64)

    ids = torch.tensor([prompt], device=loader.device)
    streamer = _Streamer(tokenizer, skip_prompt=is_chat)
    # Inference mode spares every small operation its bookkeeping; compiled graphs have none.
    with explained("cannot generate"), torch.inference_mode(not options.compile):
        model.generate(ids, attention_mask=torch.ones_like(ids), streamer=streamer, **settings)
    terminal.note(_speed(len(prompt), streamer.times))


def _finite_scores(
    model: PreTrainedModel, _ids: torch.Tensor, scores: torch.Tensor
) -> torch.Tensor:
    """The likeliest of NaNs is a token too, which would be printed as the model's answer."""
    if not math.isfinite(best := scores.max().item()):
        for layer in _experts_in(model):
            layer.check()
        hint = "; float16 may have overflowed, so try --dtype bfloat16" * (
            model.dtype == torch.float16
        )
        raise Error(f"the model gave a score of {best} for the next token{hint}")
    return scores


def _rebalance(
    model: PreTrainedModel, prompt_tokens: int, period: int, ids: torch.Tensor, scores: torch.Tensor
) -> torch.Tensor:
    """Runs between two steps, and leaves the scores alone."""
    if (ids.shape[-1] - prompt_tokens) % period == 0:
        rebalance(model)
    return scores


def _experts_in(model: PreTrainedModel) -> list[Moe]:
    return [module for module in model.modules() if isinstance(module, Moe)]


def load_model(loader: Loader) -> Any:
    """With a progress bar, and then a line about its layers."""
    context = f"cannot load {loader.files.name}"
    with explained(context), terminal.progress_bar("Loading") as progress:
        model = loader.load(progress)
    terminal.note(_summary(model))
    return model


def load_tokenizer(loader: Loader, trust_remote_code: bool) -> Any:
    """Raises unless the model can write text."""
    if not loader.skeleton.can_generate():
        kind = type(loader.skeleton).__name__
        raise Error(f"{loader.files.name} is {kind}, which writes no text")
    missing = f"{loader.files.name}: found no tokenizer; needed tokenizer.json"
    has_one = any(loader.files.folder.glob("tokenizer*"))
    with explained(f"{loader.files.name}: cannot load the tokenizer" if has_one else missing):
        tokenizer: Any = AutoTokenizer.from_pretrained(
            loader.files.host_folder, trust_remote_code=trust_remote_code
        )
    # Without its files, transformers makes a tokenizer that knows only special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise Error(missing)
    return tokenizer


def _encode(tokenizer: Any, prompt: str, is_chat: bool) -> list[int]:
    with explained("cannot encode the prompt"):
        if is_chat:
            encoded = tokenizer.apply_chat_template(
                [{"role": "user", "content": prompt}], add_generation_prompt=True, return_dict=True
            )
        else:
            encoded = tokenizer(prompt)
    if not encoded["input_ids"]:
        raise Error("the prompt is empty")
    return list(encoded["input_ids"])


def _room_after(prompt: list[int], skeleton: PreTrainedModel) -> float:
    """How many more tokens the model's context holds."""
    config = skeleton.config.get_text_config()
    if max(prompt) >= (known := getattr(config, "vocab_size", float("inf"))):
        raise Error(f"the tokenizer gives the token {max(prompt)}, but the model knows {known}")
    context: float = getattr(config, "max_position_embeddings", None) or float("inf")
    if len(prompt) >= context:
        raise Error(f"the prompt has {len(prompt)} tokens, but the model's context is {context}")
    return context - len(prompt)


def _summary(model: Any) -> str:
    reports: Counter[LayerReport] = Counter(model.sprat_layers.values())
    layers = ", ".join(
        f"{count} {report.scheme} ({report.reason})" for report, count in reports.most_common()
    )
    size = f"{model.get_memory_footprint() / 1e6:,.0f} MB"
    experts = _experts_in(model)
    if model.device.type == "cuda" and (on_host := sum(layer.host_nbytes for layer in experts)):
        on_cpu = sum(layer.num_experts - len(layer.gpu_experts) for layer in experts)
        size += (
            f", and {on_cpu:,} of {sum(layer.num_experts for layer in experts):,} experts on the "
            f"CPU ({kernel_path()}), {on_host / 1e6:,.0f} MB"
        )
    return (
        f"{type(model).__name__} on {model.device} ({kernel_path(model.device)}), "
        f"{size}. Layers: {layers}.\n"
    )


def _speed(prompt_tokens: int, times: list[float]) -> str:
    start, first, *rest = times
    # The first token's time is the prompt's, so it counts only when there is no other.
    rate = len(rest) / (rest[-1] - first) if rest else 1 / (first - start)
    return (
        f"\n{len(rest) + 1} tokens at {rate:.1f} tokens/s, "
        f"after a prompt of {prompt_tokens} in {first - start:.2f} s."
    )
