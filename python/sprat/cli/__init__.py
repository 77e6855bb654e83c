"""The `sprat` command. Each subcommand is a module with `add_parser`."""

import argparse
from collections.abc import Sequence

import sprat
from sprat.cli import doctor, inspect, quantize, run, serve, terminal, verify

_COMMANDS = (run, serve, inspect, verify, quantize, doctor)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sprat", description=sprat.__doc__)
    parser.add_argument("--version", action="version", version=f"sprat {sprat.__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.add_parser(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = make_parser().parse_args(arguments)
    terminal.take_over_messages()
    try:
        options.command(options)
    except (sprat.Error, MemoryError) as error:
        terminal.note(f"sprat: error: {str(error) or 'out of memory'}")
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        terminal.drop_output()  # The reader has left.
        return 141
    return 0
