"""`sprat inspect`."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from sprat.cli import report
from sprat.cli.options import add_device_options, add_model_argument, count

if TYPE_CHECKING:
    from sprat.tools import Inspection, KernelChoice, LayerGroup


def add_parser(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    summary = "list a model's layers, kernels and memory, from its headers alone"
    parser = commands.add_parser("inspect", help=summary, description=summary)
    add_model_argument(parser)
    add_device_options(parser)
    for flag, kind in (("--tp", "tensor"), ("--ep", "expert")):
        parser.add_argument(
            flag, type=count, default=1, metavar="N", help=f"{kind} parallel size (default: 1)"
        )
    report.add_json_option(parser)
    parser.set_defaults(command=_inspect)


def _inspect(options: argparse.Namespace) -> None:
    from sprat import tools

    found = tools.inspect(
        options.model,
        device=options.device,
        activations=options.activations,
        tp=options.tp,
        ep=options.ep,
        revision=options.revision,
    )
    if options.json:
        report.as_json(found)
    else:
        _describe(options.model, found)
    report.fail_on(found["refusals"], f"sprat would refuse {options.model}")


def _describe(model: str, found: Inspection) -> None:
    report.heading(model, found["dialect"], found["tensors"], found["bytes"])
    if found["layers"]:
        tokens = next((group["kernels"] for group in found["layers"] if group["kernels"]), [])
        columns = ["Layers", "Count", "Scheme", "Activations", "Shape", "Bytes"]
        columns += [f"Kernel for {report.plural(choice['tokens'], 'token')}" for choice in tokens]
        report.table(columns, map(_row, found["layers"]), right={"Count", "Shape", "Bytes"})
    if found["refusals"]:
        report.bullets("Refused", found["refusals"])
        return
    memory = found["memory_per_rank"]
    place = "" if found["ranks"] == 1 else f" for each of {found['ranks']} ranks"
    parts = [
        (memory["experts"], "of experts"),
        (memory["linear"], "of linear layers"),
        (memory["other"], "of embeddings and the rest"),
    ]
    report.line(
        f"\nWeights on {found['device']}{place}: {report.size(memory['total'])}, with "
        + ", ".join(f"{report.size(nbytes)} {what}" for nbytes, what in parts if nbytes)
        if memory["total"]
        else "\nIt has no weights."
    )


def _row(group: LayerGroup) -> list[str]:
    return [
        group["pattern"],
        f"{group['count']:,}",
        group["scheme"],
        group["declared_activations"],
        "x".join(map(str, group["shape"])),
        report.size(group["bytes"]),
        *map(_kernel, group["kernels"]),
    ]


def _kernel(choice: KernelChoice) -> str:
    mode = choice["activations"]
    return choice["kernel"] + ("" if mode == "wide" else f" ({mode})")
