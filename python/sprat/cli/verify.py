"""`sprat verify`."""

from __future__ import annotations

import argparse
import math
from pathlib import Path
from typing import TYPE_CHECKING

from sprat.cli import report, terminal
from sprat.cli.options import add_device_options, add_model_argument, add_trust_option, count
from sprat.errors import explained

if TYPE_CHECKING:
    from sprat.cli.perplexity import Perplexities
    from sprat.tools import Verification

#: Times the original's. Three bits raise the perplexity by less, and a broken model by far more.
_MOST_PERPLEXITY_RATIO = 5


def add_parser(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    summary = "scan a model for damage, and check its kernels against the reference"
    parser = commands.add_parser("verify", help=summary, description=summary)
    add_model_argument(parser)
    add_device_options(parser)
    parser.add_argument(
        "--against", metavar="ORIGINAL", help="also give each layer's error against this model"
    )
    parser.add_argument(
        "--top", type=count, default=10, metavar="N", help="list the N worst layers (default: 10)"
    )
    group = parser.add_argument_group("perplexity")
    group.add_argument(
        "--text", type=Path, metavar="FILE", help="also give the perplexities on this UTF-8 file"
    )
    group.add_argument(
        "--tokens", type=count, default=4096, metavar="N", help="use its first N (default: 4096)"
    )
    add_trust_option(group)
    report.add_json_option(parser)
    parser.set_defaults(command=_verify)


def _verify(options: argparse.Namespace) -> None:
    if options.text:
        with explained(f"{options.text}: cannot read the text"):
            text = options.text.read_text("utf-8-sig")
        # Ahead of the extension, which then shares torch's threads.
        from sprat.cli.perplexity import compare_perplexities
    from sprat import tools

    with terminal.progress_bar("Verifying") as progress:
        found = tools.verify(
            options.model,
            against=options.against,
            device=options.device,
            activations=options.activations,
            revision=options.revision,
            progress=progress,
        )
    perplexities = None
    if options.text and not found["faults"]:
        perplexities = compare_perplexities(options, text)
        ours, original = perplexities["model"], perplexities["original"]
        fault = f"{options.model}: its perplexity on {options.text} is {ours:.4g}"
        if not math.isfinite(ours):
            found["faults"].append(fault)
        elif original is not None and ours > _MOST_PERPLEXITY_RATIO * original:
            found["faults"].append(f"{fault}, {ours / original:.3g} times the original's")
    if options.json:
        report.as_json({**found, "perplexity": perplexities})
    else:
        _describe(options, found, perplexities)
    report.fail_on(found["faults"], f"{options.model} has faults")


def _describe(
    options: argparse.Namespace, found: Verification, perplexities: Perplexities | None
) -> None:
    report.heading(options.model, found["dialect"], found["tensors"], found["bytes"])
    if kernels := found["kernels"]:
        worst = kernels[0]
        report.line(
            f"Ran {report.plural(len(kernels), 'layer')} on {found['device']} against the fp64 "
            f"reference. The worst is {worst['name']} ({worst['kernel']}): an error of "
            f"{worst['error']:.1e}, with a bound of {worst['bound']:.0e}."
        )
    if weights := found["weights"]:
        shown = weights[: options.top]
        report.line(f"\nError against {options.against}, worst {len(shown)} of {len(weights)}:")
        rows = (
            [row["name"], row["scheme"], f"{row['error']:.2%}", f"{row['rescaled_error']:.2%}"]
            for row in shown
        )
        report.table(["Layer", "Scheme", "Error", "Rescaled"], rows, right={"Error", "Rescaled"})
    if perplexities:
        ours, original = perplexities["model"], perplexities["original"]
        comparison = ""
        if original is not None:
            comparison = f", against the original's {original:.3f} ({ours / original - 1:+.2%})"
        report.line(f"\nPerplexity on {perplexities['tokens']:,} tokens: {ours:.3f}{comparison}")
    if found["faults"]:
        report.bullets("Faults", found["faults"])
    else:
        report.line("\nNo faults.")
