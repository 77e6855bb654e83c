"""Load time and decoding speed of a whole model with random weights, against transformers in bf16.

On a GPU both decode with a static cache, by replaying a CUDA graph of one step. On the CPU,
llama.cpp decodes the same shapes if `llama-cpp-python` and `gguf` are installed.
"""

import argparse
import collections
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, StaticCache
from transformers.utils import logging

import ggml
import llama_cpp_model
import sprat

_FIELDS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "tie_word_embeddings"),
)
SHAPES = {
    "tiny": (512, 128, 256, 2, 4, 2, False),
    "smollm2-135m": (49152, 576, 1536, 30, 9, 3, True),
    "llama-3.2-1b": (128256, 2048, 8192, 16, 32, 8, True),
    "llama-3.1-8b": (128256, 4096, 14336, 32, 32, 8, False),
    "qwen3-30b-a3b": (151936, 2048, 6144, 48, 32, 4, False),
}
#: What a shape with experts adds.
_EXPERTS: dict[str, dict[str, Any]] = {
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    }
}
PROMPT_TOKENS = 16
_WARM_UP_STEPS = 2

#: Decodes that many tokens after the prompt, and returns the seconds that they took.
Decoder = Callable[[int], float]


def config_of(shape: str, layers: int | None) -> Any:
    sizes: dict[str, Any] = dict(zip(_FIELDS, SHAPES[shape], strict=True))
    sizes["num_hidden_layers"] = layers or sizes["num_hidden_layers"]
    return AutoConfig.for_model(**_EXPERTS.get(shape, {"model_type": "llama"}), **sizes)


def save_random_model(options: argparse.Namespace, folder: str) -> None:
    config = config_of(options.shape, options.layers)
    with torch.device(options.device):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def eager_decoder(model: Any) -> Decoder:
    def decode(count: int) -> float:
        output = model(torch.arange(PROMPT_TOKENS)[None], use_cache=True)
        start = time.perf_counter()
        for _ in range(count):
            token = output.logits[:, -1:].argmax(-1)
            output = model(token, past_key_values=output.past_key_values, use_cache=True)
        return time.perf_counter() - start

    return decode


def profile(model: Any, tokens: int) -> dict[str, float]:
    """Eager decoding's seconds per token, by part. A part's time leaves out that of those in it."""
    seconds: dict[str, float] = collections.defaultdict(float)
    entered: list[str] = []

    def timed(part: str, forward: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any, **keywords: Any) -> Any:
            entered.append(part)
            start = time.perf_counter()
            result = forward(*arguments, **keywords)
            elapsed = time.perf_counter() - start
            seconds[entered.pop()] += elapsed
            if entered:
                seconds[entered[-1]] -= elapsed
            elif "past_key_values" not in keywords:  # That was the prompt.
                seconds.clear()
            return result

        return run

    for name, module in model.named_modules():
        if part := part_of(name, module):
            module.forward = timed(part, module.forward)
    total = eager_decoder(model)(tokens)
    seconds["the rest"] += total - sum(seconds.values())
    return {part: spent / tokens for part, spent in seconds.items()}


def part_of(name: str, module: torch.nn.Module) -> str | None:
    if name == "lm_head":
        return "output head"
    if isinstance(module, (torch.nn.Linear, sprat.Linear)) or name.endswith(".experts"):
        return "layers"
    if name.endswith(".self_attn"):
        return "attention"
    if name.endswith("norm"):
        return "norms"
    return None if name else "the rest"


class GraphDecoder:
    """Holds every tensor that the captured step touches, since a graph keeps only addresses."""

    def __init__(self, model: Any, most_tokens: int, compiled: bool) -> None:
        length = PROMPT_TOKENS + max(most_tokens, _WARM_UP_STEPS)
        self._model = model
        self._cache = StaticCache(config=model.config, max_cache_len=length)
        self._slots = torch.arange(length, device=model.device)
        self._token = torch.zeros(1, 1, dtype=torch.long, device=model.device)
        self._position = torch.zeros_like(self._token)
        self._forward = torch.compile(model, fullgraph=True) if compiled else model

        self._prefill()
        self._graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_STEPS):
                self._step()
        with torch.cuda.graph(self._graph, stream=stream):
            self._step()

    def __call__(self, count: int) -> float:
        self._prefill()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            self._graph.replay()
        torch.cuda.synchronize()
        return time.perf_counter() - start

    def _prefill(self) -> None:
        self._cache.reset()
        output = self._model(self._slots[None, :PROMPT_TOKENS], past_key_values=self._cache)
        self._token.copy_(output.logits[:, -1:].argmax(-1))
        self._position.fill_(PROMPT_TOKENS)

    def _step(self) -> None:
        output = self._forward(
            self._token,
            attention_mask=(self._slots <= self._position)[None, None],
            position_ids=self._position,
            past_key_values=self._cache,
        )
        self._token.copy_(output.logits.argmax(-1))
        self._position.add_(1)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="smollm2-135m")
    parser.add_argument("--layers", type=int, help="fewer than the shape has, for a quick run")
    parser.add_argument("--scheme", default="int4-g128", help="a list, quantized at load")
    parser.add_argument("--device", choices=("cpu", "cuda"), default=sprat.default_device().type)
    parser.add_argument("--tokens", type=int, default=32, help="decoded per round")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--compile", action="store_true", help="on a GPU, also fuse small kernels")
    options = parser.parse_args()
    logging.disable_progress_bar()
    load = sprat.load  # Imported before the clock starts.

    models: dict[str, Any] = {}
    decoders: dict[str, Decoder] = {}
    load_seconds, sizes = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        save_random_model(options, folder)
        for scheme in [None, *options.scheme.split(",")]:
            name, start = f"sprat {scheme}" if scheme else "transformers bf16", time.perf_counter()
            if scheme:
                models[name] = load(folder, quantize=scheme, device=options.device)
            else:
                dense: Any = AutoModelForCausalLM.from_pretrained(folder)
                models[name] = dense.to(options.device)
            load_seconds[name] = time.perf_counter() - start
            sizes[name] = models[name].get_memory_footprint()
        if options.device == "cpu" and options.shape not in _EXPERTS and ggml.is_installed():
            config = AutoConfig.from_pretrained(folder)
            # Its quantizer's choice for the head, and then the type that sprat keeps.
            for head in ("q8_0" if config.hidden_size % 256 else "q6_k", "bf16"):
                name, path = f"llama.cpp, {head} head", Path(folder, f"{head}.gguf")
                llama_cpp_model.save(config, path, head)
                start = time.perf_counter()
                decoders[name] = peer = llama_cpp_model.Decoder(path, PROMPT_TOKENS, options.tokens)
                load_seconds[name], sizes[name] = time.perf_counter() - start, peer.nbytes

    decoders |= {
        name: GraphDecoder(model, options.tokens, options.compile)
        if options.device == "cuda"
        else eager_decoder(model)
        for name, model in models.items()
    }
    rounds = [
        {name: options.tokens / decode(options.tokens) for name, decode in decoders.items()}
        for _ in range(options.rounds)
    ]
    print(f"{options.shape} on {options.device} ({sprat.kernel_path(options.device)} kernels)")
    print(f"{'':<24}{'MB':>8}{'load s':>8}{'tokens/s':>10}")
    for name, size in sizes.items():
        rate = statistics.median(rates[name] for rates in rounds)
        print(f"{name:<24}{size / 1e6:>8.0f}{load_seconds[name]:>8.2f}{rate:>10.1f}")
    if options.device == "cpu":
        print("ms per token:")
        for name, model in models.items():
            parts = sorted(profile(model, options.tokens).items())
            print(f"{name:<24}", ", ".join(f"{part} {spent * 1e3:.1f}" for part, spent in parts))


if __name__ == "__main__":
    main()
