"""`sprat serve`: gives transformers' server a sprat model in place of one that it loads."""

import argparse
import logging
import socket
from typing import Any

import transformers
from transformers import AutoProcessor, GenerationConfig
from transformers.cli.serve import Serve
from transformers.cli.serving import model_manager

from sprat.cli import terminal
from sprat.cli.generation import load_model, load_tokenizer
from sprat.cli.options import loader_for
from sprat.errors import Error, explained

#: The class that loads models. Older releases of transformers have no separate one.
_LOADER = "ModelLoader" if hasattr(model_manager, "ModelLoader") else "ModelManager"
if not hasattr(getattr(model_manager, _LOADER, None), "_load_model"):
    # The override below would never run, and the server would load the model without sprat.
    raise Error(
        f"sprat cannot serve with transformers {transformers.__version__}: "
        f"its {_LOADER} has no _load_model"
    )


class _SpratModels(getattr(model_manager, _LOADER)):  # type: ignore[misc]
    """Whatever a request names, this loads only the model of the command line."""

    options: argparse.Namespace

    def __init__(self, *arguments: Any, **settings: Any) -> None:
        self._options = self.options  # The instance may be sent to a process of its own.
        super().__init__(*arguments, **settings)

    def load_config(self, *request: Any) -> tuple[Any, GenerationConfig]:
        loader = loader_for(self._options)
        config, folder = loader.skeleton.config, loader.files.host_folder
        if (folder / "generation_config.json").exists():
            return config, GenerationConfig.from_pretrained(folder)
        return config, GenerationConfig.from_model_config(config)

    def load_processor(self, *request: Any, **settings: Any) -> Any:
        loader, trust = loader_for(self._options), self._options.trust_remote_code
        tokenizer = load_tokenizer(loader, trust)
        if not any(loader.files.folder.glob("*processor_config.json")):
            return tokenizer
        return AutoProcessor.from_pretrained(loader.files.host_folder, trust_remote_code=trust)  # type: ignore[no-untyped-call]

    _load_processor = load_processor

    def _load_model(self, *request: Any, **settings: Any) -> Any:
        terminal.take_over_messages()  # This may be a process of its own.
        try:
            return load_model(loader_for(self._options))
        except Error:
            logging.disable()  # The server would log a traceback before it passes the error on.
            raise


def serve(options: argparse.Namespace) -> None:
    # Finds a taken port now, and not after a model has loaded for minutes.
    with explained(f"cannot listen on {options.host}:{options.port}"):
        family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
        socket.create_server((options.host, options.port), family=family).close()
    _SpratModels.options = options
    setattr(model_manager, _LOADER, _SpratModels)
    with explained(f"cannot serve {options.model}"):
        try:
            Serve(options.model, host=options.host, port=options.port, log_level="warning")
        except RuntimeError as error:
            # This is how the model's process passes an error on.
            name, _, message = str(error).partition(": ")
            if name == Error.__name__:
                raise Error(message) from None
            raise
