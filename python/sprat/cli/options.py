"""The flags of every command that loads a model."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sprat.hosts.transformers import Loader


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"found {text}, needed 1 or more")
    return int(text)


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub id or a folder")
    parser.add_argument("--revision", help="a branch, tag or commit on the hub")


def add_device_options(group: argparse._ActionsContainer) -> None:
    group.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    group.add_argument(
        "--activations",
        choices=("auto", "wide", "declared", "int8"),
        default="auto",
        help="the precision of each layer's input (default: auto)",
    )


def add_trust_option(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--trust-remote-code", action="store_true", help="run Python code that the model ships"
    )


def add_model_options(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    group = parser.add_argument_group("loading")
    group.add_argument(
        "--quantize", metavar="SCHEME", help="quantize as it loads: int4-g128, w8a8, fp8, ..."
    )
    add_device_options(group)
    group.add_argument(
        "--kv-cache", choices=("fp8",), help="cache keys and values in FP8, to save memory"
    )
    group.add_argument(
        "--dtype",
        choices=("bfloat16", "float16", "float32"),
        help="the type of everything between the layers (default: the config's)",
    )
    add_trust_option(group)
    group = parser.add_argument_group("experts on both the GPU and the CPU")
    group.add_argument(
        "--gpu-experts",
        metavar="WHICH",
        help="of each layer: a count such as 32, ids such as 1,4,6, a mask such as true,false, or "
        "auto for as many as fit (default: all, or auto if they do not fit)",
    )
    group.add_argument(
        "--max-context", type=count, metavar="N", help="auto leaves room for N tokens"
    )
    group.add_argument(
        "--cpu-threads",
        type=count,
        metavar="N",
        help="for the CPU's experts (default: all but one)",
    )
    group.add_argument(
        "--max-deferred-experts-per-token",
        type=int,
        metavar="N",
        help="finish up to N of the CPU's a layer late: faster, but changes the output",
    )


def loader_for(options: argparse.Namespace) -> Loader:
    from sprat.devices import default_device
    from sprat.hosts.transformers import Loader

    return Loader(
        options.model,
        quantize=options.quantize,
        device=options.device or default_device(),
        activations=options.activations,
        gpu_experts=options.gpu_experts,
        max_context=options.max_context,
        cpu_threads=options.cpu_threads,
        max_deferred_experts_per_token=options.max_deferred_experts_per_token,
        kv_cache=options.kv_cache,
        dtype=options.dtype,
        revision=options.revision,
        trust_remote_code=options.trust_remote_code,
    )
