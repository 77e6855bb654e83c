"""The one exception of sprat."""

from collections.abc import Iterator
from contextlib import contextmanager


class Error(RuntimeError):
    """Every failure in sprat. It names the file or tensor, what was found and what was needed."""

    __module__ = "sprat"


class HostMemoryError(Error, MemoryError):
    """What the extension raises for an allocation that fails."""


@contextmanager
def explained(context: str) -> Iterator[None]:
    """Turns another library's complaint about a user's files into an `Error`."""
    try:
        yield
    except (Error, BrokenPipeError):
        raise
    except Exception as cause:
        raise Error(f"{context}: {str(cause).strip() or type(cause).__name__}") from cause
