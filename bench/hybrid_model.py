"""A whole INT4 model with random weights, with some of its experts on the GPU.

It writes a compressed-tensors checkpoint, and decodes from a CUDA graph as model.py does. With
--cap, it instead answers a long prompt with all but that much of the GPU's memory taken away.
"""

import argparse
import functools
import itertools
import json
import logging
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import sprat
from model import SHAPES, GraphDecoder, config_of
from sprat.hosts.transformers import graphs

GROUP = 128
QUANTIZATION = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "ignore": ["lm_head", "re:.*mlp.gate$"],
    "config_groups": {
        "all": {
            "targets": ["Linear"],
            "weights": {"num_bits": 4, "type": "int", "symmetric": True}
            | {"strategy": "group", "group_size": GROUP},
        }
    },
}


def random_module(name: str, rows: int, columns: int) -> dict[str, torch.Tensor]:
    codes = torch.empty(rows, columns // 16, dtype=torch.int64, device="cuda").random_(
        -(2**63), None
    )
    # Signs that differ keep the codes' mean of -0.5 from adding up.
    scales = torch.randn(rows, columns // GROUP, device="cuda") / (5 * columns**0.5)
    return {
        f"{name}.weight_packed": codes.view(torch.int32).cpu(),
        f"{name}.weight_scale": scales.bfloat16().cpu(),
        f"{name}.weight_shape": torch.tensor([rows, columns]),
    }


def random_tensors(name: str, shape: torch.Size) -> dict[str, torch.Tensor]:
    """What is stored for one of transformers' parameters."""
    module, _, leaf = name.rpartition(".")
    if len(shape) == 3:
        roles = ["down_proj"] if leaf == "down_proj" else ["gate_proj", "up_proj"]
        tensors: dict[str, torch.Tensor] = {}
        for expert, role in itertools.product(range(shape[0]), roles):
            tensors |= random_module(f"{module}.{expert}.{role}", shape[1] // len(roles), shape[2])
        return tensors
    if module.endswith("_proj"):
        return random_module(module, *shape)
    if len(shape) == 1:
        return {name: torch.ones(shape, dtype=torch.bfloat16)}
    deviation = 1 if "embed" in name else shape[1] ** -0.5
    return {name: (deviation * torch.randn(shape, device="cuda")).bfloat16().cpu()}


def save_random_checkpoint(config: Any, folder: Path) -> None:
    """A file for each layer. The layers have the same weights, but for their routers."""
    with torch.device("meta"):
        shapes = {
            k: v.shape for k, v in AutoModelForCausalLM.from_config(config).state_dict().items()
        }

    def tensors_of(names: list[str]) -> dict[str, torch.Tensor]:
        return {k: v for name in names for k, v in random_tensors(name, shapes[name]).items()}

    files = [tensors_of([name for name in shapes if ".layers." not in name])]
    first = tensors_of([name for name in shapes if ".layers.0." in name])
    for layer in range(config.num_hidden_layers):
        files.append({k.replace(".layers.0.", f".layers.{layer}."): v for k, v in first.items()})
        files[-1] |= tensors_of([f"model.layers.{layer}.mlp.gate.weight"])
    names = [f"model-{number}.safetensors" for number in range(len(files))]
    with ThreadPoolExecutor() as pool:
        list(pool.map(save_file, files, [folder / name for name in names]))
    weight_map = {key: name for name, tensors in zip(names, files, strict=True) for key in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    config.quantization_config, config.dtype = QUANTIZATION, torch.bfloat16
    config.save_pretrained(folder)


def tokens_per_second(decoder: GraphDecoder, tokens: int) -> float:
    return tokens / statistics.median(decoder(tokens) for _ in range(3))


def decode_in_bf16(options: argparse.Namespace) -> None:
    """The model is made on the GPU, since its files would take minutes to write."""
    config = config_of(options.shape, options.layers)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    rate = tokens_per_second(GraphDecoder(model, options.tokens, options.compile), options.tokens)
    print(f"transformers, bf16: {model.get_memory_footprint() / 1e6:.0f} MB, {rate:.1f} tokens/s")


def decode(folder: Path, count: int, options: argparse.Namespace) -> None:
    start = time.perf_counter()
    model: Any = sprat.load(folder, device="cuda", gpu_experts=count, cpu_threads=options.threads)
    seconds = time.perf_counter() - start
    layers = [module for module in model.modules() if isinstance(module, sprat.Moe)]
    share, on_host = count / layers[0].num_experts, sum(layer.host_nbytes for layer in layers)
    on_gpu = model.get_memory_footprint()
    row = f"{share:>6.0%}{on_gpu / 1e6:>8.0f}{on_host / 1e6:>9.0f}{seconds:>8.1f}"
    decoder = GraphDecoder(model, options.tokens, options.compile)

    def rate(deferred: int) -> str:
        for layer, following in itertools.pairwise(layers):
            layer.defer_to(following, deferred)
        return f"{tokens_per_second(decoder, options.tokens):>12.1f}"

    is_hybrid = count < layers[0].num_experts
    print(row + "".join(map(rate, options.deferred if is_hybrid else [0])), flush=True)


def answer_under_cap(folder: Path, options: argparse.Namespace) -> None:
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    # The cap covers all that the process has on the GPU, CUDA's own context too.
    ballast = torch.empty(total - int(options.cap * 1e9), dtype=torch.uint8, device="cuda")
    print(f"{options.cap} GB, of which CUDA has taken {(total - free) / 1e9:.2f}")
    context = options.prompt + options.tokens
    model: Any = sprat.load(folder, device="cuda", max_context=context, cpu_threads=options.threads)
    graphs.install(model)  # As `sprat run` does.
    prompt = torch.randint(model.config.vocab_size, (1, options.prompt), device="cuda")
    generate = functools.partial(
        model.generate,
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        cache_implementation="static",
    )
    times: list[float] = []

    def note(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        assert scores.isfinite().all()
        times.append(time.perf_counter())
        return scores

    for _ in range(2):  # The first run also sets libraries up.
        times[:] = [time.perf_counter()]
        generate(max_new_tokens=options.tokens, logits_processor=[note])
    peak = total - free + torch.cuda.max_memory_reserved() - ballast.nbytes
    step = statistics.median(after - before for before, after in itertools.pairwise(times[1:]))
    print(
        f"{options.prompt} tokens of prompt in {times[1] - times[0]:.2f} s, "
        f"then {1 / step:.1f} tokens/s; peak {peak / 1e9:.2f} GB"
    )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shape", choices=[s for s in SHAPES if "a3b" in s], default="qwen3-30b-a3b"
    )
    parser.add_argument("--layers", type=int, help="fewer than the shape has, for a quick run")
    parser.add_argument("--folder", type=Path, help="keeps the checkpoint here for the next run")
    parser.add_argument("--gpu-experts", type=int, nargs="+", default=[0, 32, 128])
    parser.add_argument("--deferred", type=int, nargs="+", default=[0, 2, 4])
    parser.add_argument("--threads", type=int, help="for the CPU's experts")
    parser.add_argument("--tokens", type=int, default=32, help="decoded per round")
    parser.add_argument("--compile", action="store_true", help="also fuse small kernels")
    parser.add_argument("--bf16", action="store_true", help="first time transformers alone")
    parser.add_argument("--cap", type=float, metavar="GB")
    parser.add_argument("--prompt", type=int, default=8000, help="tokens, with --cap")
    options = parser.parse_args()
    logging.basicConfig()
    torch.manual_seed(0)
    print(f"{options.shape}, {sprat.kernel_path('cuda')} and {sprat.kernel_path()} kernels")
    if options.bf16:
        decode_in_bf16(options)
        torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.folder or Path(temporary)
        if not (folder / "config.json").exists():
            folder.mkdir(exist_ok=True)
            save_random_checkpoint(config_of(options.shape, options.layers), folder)
        if options.cap:
            answer_under_cap(folder, options)
            return
        rates = "".join(f"{f'deferring {count}':>12}" for count in options.deferred)
        print(f"on GPU  GPU MB  host MB  load s{rates}  (tokens/s)")
        for count in options.gpu_experts:
            decode(folder, count, options)


if __name__ == "__main__":
    main()
