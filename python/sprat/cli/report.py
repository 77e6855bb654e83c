"""The results of the commands that report, as text or as JSON."""

import argparse
import json
import math
import sys
from collections.abc import Collection, Iterable, Sequence

from sprat.cli import terminal
from sprat.errors import Error

#: A pipe gets whole rows, however long.
_PIPE_WIDTH = 100_000


def add_json_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def as_json(result: object) -> None:
    """In ASCII. JSON has no NaN or infinity, so those become null."""
    terminal.write(json.dumps(_finite(result), indent=2) + "\n")


def _finite(value: object) -> object:
    if isinstance(value, dict):
        return {key: _finite(member) for key, member in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _inline(text: str) -> str:
    """A name with a line break in it could pass for another row."""
    return terminal.harmless(text).replace("\n", "\\n").replace("\t", "\\t")


def line(text: str) -> None:
    """Only line breaks at its start are kept."""
    rest = text.lstrip("\n")
    terminal.write(text.removesuffix(rest) + _inline(rest) + "\n")


def heading(model: str, dialect: str, tensors: int, nbytes: int) -> None:
    facts = [{"none": "unquantized", "": "unknown format"}.get(dialect, dialect)]
    if tensors:
        facts += [plural(tensors, "tensor"), size(nbytes)]
    line(f"{model}: {', '.join(facts)}")


def bullets(title: str, items: Sequence[str]) -> None:
    line(f"\n{title}:")
    for item in items:
        line(f"- {_inline(item)}")


def table(columns: Sequence[str], rows: Iterable[Sequence[str]], right: Collection[str]) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    headers = [
        Column(name, justify="right" if name in right else "left", overflow="fold")
        for name in columns
    ]
    grid = Table(*headers, box=None, pad_edge=False)
    for row in rows:
        grid.add_row(*(Text(_inline(cell)) for cell in row))  # As text, so never as markup.
    console = Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH, color_system=None)
    with console.capture() as captured:
        console.print(grid)
    terminal.write("\n" + "".join(f"{row.rstrip()}\n" for row in captured.get().splitlines()))


def fail_on(faults: Sequence[str], verdict: str) -> None:
    """Ends the command with the status of an error, once the faults have been listed."""
    if faults:
        raise Error(
            f"{verdict}: {_inline(faults[0])}" + f"; and {len(faults) - 1} more" * (len(faults) > 1)
        )


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def size(nbytes: int) -> str:
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= factor:
            return f"{nbytes / factor:.{2 if nbytes < 10 * factor else 1}f} {unit}"
    return f"{nbytes} B"
