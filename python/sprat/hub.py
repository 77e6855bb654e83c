"""Finds a model's files: a folder, or a download from the Hugging Face Hub."""

import json
import os
from pathlib import Path
from typing import Any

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
        patterns = [*_DESCRIPTION, *(["*.py"] if with_code else [])]
        self.folder = self._download(patterns, revision, with_bar=False)

    def fetch_weights(self) -> Path:
        """Downloads the safetensors files that a reader opens, and returns their folder."""
        if self._is_local:
            return self.folder
        names = {_SINGLE}
        if (index := self.folder / _INDEX).exists():
            with explained(f"{index}: damaged index"):
                names = set(map(str, json.loads(index.read_bytes())["weight_map"].values()))
        if missing := sorted(name for name in names if not (self.folder / name).exists()):
            # A snapshot is named for its commit, so the weights match the config.
            self._download(missing, revision=self.folder.name, with_bar=True)
        return self.folder

    def _download(self, patterns: list[str], revision: str | None, with_bar: bool) -> Path:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils.tqdm import tqdm

        class Silent(tqdm):
            def __init__(self, *arguments: Any, **options: Any) -> None:
                super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]

        with explained(f"{self.name} is not a folder, and cannot be fetched from the hub"):
            folder = snapshot_download(
                self.name,
                revision=revision,
                allow_patterns=patterns,
                ignore_patterns="*/*",
                tqdm_class=None if with_bar else Silent,
            )
        return Path(folder)
