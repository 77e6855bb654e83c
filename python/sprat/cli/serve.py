"""`sprat serve`: the flags. The work is in `serving`, which is slow to import."""

from __future__ import annotations

import argparse
from importlib.util import find_spec

from sprat.cli.options import add_model_options
from sprat.errors import Error

#: What transformers' server imports, and sprat's "serve" extra installs.
PACKAGES = ("fastapi", "openai", "uvicorn")


def add_parser(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    summary = "start transformers' OpenAI-compatible server on a model"
    parser = commands.add_parser("serve", help=summary, description=summary)
    add_model_options(parser)
    group = parser.add_argument_group("serving")
    group.add_argument(
        "--host",
        default="127.0.0.1",
        help="the address to listen on; the server asks for no key (default: 127.0.0.1)",
    )
    group.add_argument("--port", type=port, default=8000, help="(default: 8000)")
    parser.set_defaults(command=_serve)


def port(text: str) -> int:
    if not 0 <= int(text) < 2**16:
        raise argparse.ArgumentTypeError(f"found {text}, needed 0 to 65535")
    return int(text)


def missing_packages() -> list[str]:
    return [name for name in PACKAGES if find_spec(name) is None]


def _serve(options: argparse.Namespace) -> None:
    if missing := missing_packages():
        raise Error(f"the server needs more packages: pip install {' '.join(missing)}")
    from sprat.cli.serving import serve

    serve(options)
