"""`sprat quantize`."""

from __future__ import annotations

import argparse
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from sprat.cli import report, terminal
from sprat.cli.options import add_model_argument, count


def add_parser(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    summary = "write a model as a compressed-tensors checkpoint, or dequantize one"
    parser = commands.add_parser("quantize", help=summary, description=summary)
    add_model_argument(parser)
    parser.add_argument("out", metavar="OUT", help="a folder that does not exist yet")
    parser.add_argument(
        "--scheme", required=True, help="int4-g128, w8a8, fp8, nvfp4, ...; bf16 dequantizes"
    )
    parser.add_argument(
        "--override",
        type=override,
        action="append",
        default=[],
        metavar="PATTERN=SCHEME",
        help="another scheme for some modules, as in '*.down_proj=fp8'; the first match wins",
    )
    parser.add_argument(
        "--shard-mb", type=count, default=5000, metavar="N", help="a file's size (default: 5000)"
    )
    report.add_json_option(parser)
    parser.set_defaults(command=_quantize)


def override(text: str) -> tuple[str, str]:
    pattern, _, scheme = text.rpartition("=")
    if not pattern or not scheme:
        raise argparse.ArgumentTypeError(f"found {text!r}, needed PATTERN=SCHEME")
    return pattern, scheme


@contextmanager
def _cleaning_up_when_ended() -> Iterator[None]:
    """These signals would end the process at once, and leave the unfinished files on the disk."""
    with ExitStack() as restored:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:  # Not under nohup.
                signal.signal(number, lambda received, _: sys.exit(128 + received))
                restored.callback(signal.signal, number, signal.SIG_DFL)
        yield


def _quantize(options: argparse.Namespace) -> None:
    from sprat import tools

    with _cleaning_up_when_ended(), terminal.progress_bar("Writing") as progress:
        done = tools.quantize_model(
            options.model,
            options.out,
            options.scheme,
            overrides=options.override,
            shard_bytes=options.shard_mb * 10**6,
            revision=options.revision,
            progress=progress,
        )
    for warning in done["warnings"]:
        terminal.note(f"sprat: warning: {warning}")
    if options.json:
        report.as_json(done)
        return
    report.line(
        f"Wrote {options.out}: {report.size(done['output_bytes'])} of tensors from "
        f"{report.size(done['input_bytes'])}, in {report.plural(len(done['files']), 'file')}"
    )
    rows = ([f"{row['matrices']:,}", row["scheme"], row["reason"]] for row in done["schemes"])
    report.table(["Matrices", "Scheme", "Why"], rows, right={"Matrices"})
