"""`sprat run`: the flags. The work is in `generation`, which is slow to import."""

from __future__ import annotations

import argparse
import math

from sprat.cli.options import add_model_options, count


def add_parser(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    summary = "stream a model's answer to a prompt"
    parser = commands.add_parser("run", help=summary, description=summary)
    add_model_options(parser)
    parser.add_argument("prompt", metavar="PROMPT", help="a question, or text to continue")
    group = parser.add_argument_group("generating")
    group.add_argument(
        "--max-tokens", type=count, default=256, metavar="N", help="stop after N (default: 256)"
    )
    group.add_argument(
        "--temperature",
        type=temperature,
        metavar="T",
        help="0 takes the likeliest token (default: the model's own setting)",
    )
    group.add_argument("--seed", type=int, metavar="N", help="make sampling repeatable")
    group.add_argument("--raw", action="store_true", help="do not apply the chat template")
    group.add_argument(
        "--compile",
        action="store_true",
        help="on a GPU, also compile the decoding step: slow to start, then faster",
    )
    group.add_argument(
        "--rebalance-every",
        type=count,
        metavar="N",
        help="move the busiest experts to the GPU after the prompt, and then every N tokens",
    )
    parser.set_defaults(command=_run)


def temperature(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"found {text}, needed 0 or more")
    return float(text)


def _run(options: argparse.Namespace) -> None:
    from sprat.cli.generation import generate

    generate(options)
