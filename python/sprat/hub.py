"""Finds a model's files: a folder, or a download from the Hugging Face Hub."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from sprat.errors import Error, explained

_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
#: Configs and tokenizers.
_DESCRIPTION = ("*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken")


class ModelFiles:
    """A model whose small files are in `folder`. Weights are downloaded only on request."""

    def __init__(
        self, model: str | os.PathLike[str], revision: str | None = None, with_code: bool = False
    ) -> None:
        self.name = os.fspath(model)
        self.folder = Path(model).expanduser()
        self._is_local = self.folder.is_dir()
        if self._is_local:
            return
        if self.folder.exists():
            raise Error(f"{self.name}: found a file, needed the folder that holds config.json")
        if not isinstance(model, str) or model.startswith((".", "/", "~")) or model.count("/") > 1:
            raise Error(f"{self.name}: no such folder")
        self.folder = self._download([*_DESCRIPTION, *(["*.py"] if with_code else [])], revision)

    def fetch_weights(self) -> Path:
        """Downloads the safetensors files that a reader opens, and returns their folder."""
        if self._is_local:
            return self.folder
        # A snapshot is named for its commit, so the weights match the config.
        commit = self.folder.name
        if (index := self.folder / _INDEX).exists():
            with explained(f"{index}: damaged index"):
                shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            return self._download(shards, commit)
        return self._download([_SINGLE], commit)

    def _download(self, patterns: Sequence[str], revision: str | None) -> Path:
        from huggingface_hub import snapshot_download

        with explained(f"{self.name} is not a folder, and cannot be fetched from the hub"):
            folder = snapshot_download(
                self.name, revision=revision, allow_patterns=list(patterns), ignore_patterns="*/*"
            )
        return Path(folder)
