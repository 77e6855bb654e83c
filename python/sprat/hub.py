"""Finds a model's files: a folder, or a download from the Hugging Face Hub."""

import codecs
import fnmatch
import glob
import os
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sprat import _core
from sprat.errors import Error, explained

_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_AUTO_GPTQ = "gptq_model-*.safetensors"
#: config.json, the dialects' side files and the index.
_CONFIGS = ("*config.json", _INDEX)


def expanded(path: str | os.PathLike[str]) -> Path:
    """With a home folder in place of its `~` or `~user`."""
    with explained(os.fspath(path)):
        return Path(path).expanduser()


class ModelFiles:
    """A model whose small files are in `folder`. Weights are downloaded only on request."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        revision: str | None = None,
        with_code: bool = False,
        only_configs: bool = False,
    ) -> None:
        if not isinstance(model, (str, os.PathLike)) or model == "":
            raise Error(f"the model is {model!r}, needed a folder or a hub id")
        self.name = os.fspath(model)
        self.folder = expanded(model)
        with explained(f"{self.name}: cannot look for the folder"):
            self.is_local = self.folder.is_dir()
        if self.is_local:
            return
        if self.folder.exists():
            raise Error(f"{self.name}: found a file, needed the folder that holds config.json")
        if not isinstance(model, str) or model.startswith((".", "/", "~")) or model.count("/") > 1:
            raise Error(f"{self.name}: no such folder")
        patterns = list(_CONFIGS) if only_configs else _core.companion_patterns(not with_code)
        nested = [pattern for pattern in patterns if "/" in pattern]
        flat = [pattern for pattern in patterns if pattern not in nested]
        self.folder = self._download(flat, revision, with_bar=False)
        if nested:
            self._download(nested, self.folder.name, with_bar=False, depth=1)

    @cached_property
    def host_folder(self) -> Path:
        """`folder` without byte order marks, which transformers refuses or puts in the prompt."""
        with explained(f"{self.folder}: cannot read the configs"):
            texts = [*self.folder.glob("*.json"), *self.folder.glob("*.jinja")]
            if not (marked := set(filter(_has_mark, texts))):
                return self.folder
            self._mirror = TemporaryDirectory(prefix="sprat-")
            mirror = Path(self._mirror.name)
            for file in self.folder.iterdir():
                if file in marked:
                    (mirror / file.name).write_bytes(file.read_bytes()[len(codecs.BOM_UTF8) :])
                else:
                    (mirror / file.name).symlink_to(file.absolute())
        return mirror

    def fetch_weights(self) -> Path:
        """Downloads the safetensors files that a reader opens, and returns their folder."""
        if self.is_local:
            return self.folder
        names = _core.shards_of(self.folder) or [_SINGLE]
        if missing := [glob.escape(name) for name in names if not (self.folder / name).exists()]:
            # A snapshot is named for its commit, so the weights match the config.
            self._download(missing, revision=self.folder.name, with_bar=True)
        if not any(self.folder.glob("*.safetensors")):
            self._download([_AUTO_GPTQ], revision=self.folder.name, with_bar=True)
        return self.folder

    def fetch_heads(self) -> dict[str, tuple[bytes, int]]:
        """Of a hub model: each config whole and each shard's header, with the file's size."""
        from sprat.hub_headers import fetch_headers, list_files

        def headers(names: list[str]) -> dict[str, tuple[bytes, int]]:
            return fetch_headers(self.name, self.folder, names)

        with explained(f"{self.name}: cannot fetch the headers from the hub"):
            configs = {
                file.name: file.read_bytes()
                for pattern in _CONFIGS
                for file in self.folder.glob(pattern)
            }
            heads = {name: (content, len(content)) for name, content in configs.items()}
            if _INDEX in heads:
                try:
                    shards = _core.shards_of(self.folder)
                except Error:
                    return heads  # The reader reports a damaged index in its turn.
                return heads | headers(shards)
            if single := headers([_SINGLE]):
                return heads | single
            # The reader knows what else will do, and what to say of the rest.
            names = list_files(self.name, self.folder)
            weights = [name for name in names if not name.endswith(".json")]
            return (
                dict.fromkeys(weights, (b"", 0))
                | heads
                | headers(fnmatch.filter(names, _AUTO_GPTQ))
            )

    def _download(
        self, patterns: list[str], revision: str | None, with_bar: bool, depth: int = 0
    ) -> Path:
        """`depth` is how many folders deep to look, since the hub's `*` also matches a slash."""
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
                ignore_patterns="*/" * depth + "*/*",
                tqdm_class=None if with_bar else Silent,
            )
        return Path(folder)


def _has_mark(path: Path) -> bool:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False  # Whoever needs the file reports that.
    with path.open("rb") as file:
        return file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
