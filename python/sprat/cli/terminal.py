"""All that a command prints. Text from a checkpoint or a model cannot control the terminal."""

import logging
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from sprat.errors import explained

#: Control characters but tab and newline, and the marks that reorder text.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def harmless(text: str) -> str:
    """`text` with its control characters spelled out."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def write(text: str) -> None:
    """A piece of the command's result."""
    encoding = sys.stdout.encoding
    with explained("cannot write the output"):
        try:
            print(harmless(text).encode(encoding, "replace").decode(encoding), end="", flush=True)
        except OSError:
            drop_output()
            raise


def drop_output() -> None:
    """After a failed write. Python would complain when it flushes the rest at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def note(text: str) -> None:
    """A line about the command's work."""
    print(harmless(text), file=sys.stderr, flush=True)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(f"sprat: {record.getMessage()}")


def take_over_messages() -> None:
    """Shows sprat's warnings, and silences the libraries', which quote checkpoints unescaped.

    Call it before those libraries are imported.
    """
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "critical")
    os.environ.setdefault("HF_HUB_VERBOSITY", "critical")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
    logging.getLogger("sprat").handlers = [_Notes()]


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """Gives a function of (done, total). The bar appears at its first call, on a terminal only."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    # FORCE_COLOR makes rich take a pipe for a terminal.
    visible = sys.stderr.isatty() and console.is_terminal
    bar = Progress(console=console, transient=True, disable=not visible)
    task = bar.add_task(title)
    with ExitStack() as shown:

        def update(done: int, total: int) -> None:
            if visible and not bar.live.is_started:
                shown.enter_context(bar)
            bar.update(task, completed=done, total=total)

        yield update
