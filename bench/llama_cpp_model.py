"""llama.cpp decoding a Llama-shaped model with random weights."""

import importlib
import time
import weakref
from pathlib import Path
from typing import Any

import torch

import ggml


def save(config: Any, path: Path, head: str) -> None:
    """Layers in Q4_0. The embeddings and the output head are of the type `head`."""
    gguf = importlib.import_module("gguf")
    hidden, intermediate = config.hidden_size, config.intermediate_size
    keys = config.num_key_value_heads * config.head_dim
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(intermediate)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    def add_matrix(name: str, rows: int, columns: int, kind: str) -> None:
        # A few distinct rows are quicker to quantize, and no faster to multiply.
        codes = ggml.quantize(torch.randn(251, columns) * config.initializer_range, kind)
        codes = codes[torch.arange(rows) % len(codes)]
        writer.add_tensor(f"{name}.weight", codes.numpy(), raw_dtype=ggml.type_number(kind))

    def add_norm(name: str) -> None:
        writer.add_tensor(f"{name}.weight", torch.ones(hidden).numpy())

    for name in ["token_embd"] if config.tie_word_embeddings else ["token_embd", "output"]:
        add_matrix(name, config.vocab_size, hidden, head)
    add_norm("output_norm")
    heights = {"attn_q": hidden, "attn_k": keys, "attn_v": keys, "attn_output": hidden}
    heights |= {"ffn_gate": intermediate, "ffn_up": intermediate}
    for layer in range(config.num_hidden_layers):
        for name, rows in heights.items():
            add_matrix(f"blk.{layer}.{name}", rows, hidden, "q4_0")
        add_matrix(f"blk.{layer}.ffn_down", hidden, intermediate, "q4_0")
        add_norm(f"blk.{layer}.attn_norm")
        add_norm(f"blk.{layer}.ffn_norm")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Decoder:
    """Greedy decoding through llama.cpp's C interface."""

    def __init__(self, path: Path, prompt_tokens: int, most_tokens: int) -> None:
        self._llama = llama = importlib.import_module("llama_cpp")
        self._prompt = list(range(prompt_tokens))
        llama.llama_backend_init()
        model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
        options = llama.llama_context_default_params()
        options.n_ctx = prompt_tokens + most_tokens
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        self._context = llama.llama_init_from_model(model, options)
        self._sampler = llama.llama_sampler_init_greedy()
        self.nbytes: int = llama.llama_model_size(model)
        weakref.finalize(self, llama.llama_model_free, model)
        weakref.finalize(self, llama.llama_free, self._context)

    def __call__(self, count: int) -> float:
        self._llama.llama_memory_clear(self._llama.llama_get_memory(self._context), False)
        self._feed(self._prompt)
        start = time.perf_counter()
        for _ in range(count):
            self._feed([self._llama.llama_sampler_sample(self._sampler, self._context, -1)])
        return time.perf_counter() - start

    def _feed(self, tokens: list[int]) -> None:
        array = (self._llama.llama_token * len(tokens))(*tokens)
        batch = self._llama.llama_batch_get_one(array, len(tokens))
        if status := self._llama.llama_decode(self._context, batch):
            raise RuntimeError(f"llama.cpp failed to decode, with status {status}")
