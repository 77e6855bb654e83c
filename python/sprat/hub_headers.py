"""Reads the headers of safetensors files on the hub, without the tensors behind them."""

from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers

from sprat.errors import Error

#: A file's first bytes, and its size.
Head = tuple[bytes, int]

_LENGTH_BYTES = 8
#: Holds most headers whole, and what tells a Git LFS pointer or a web page.
_FIRST_BYTES = 1 << 16
#: As the reader's limits, for one header and for all.
_MOST_BYTES = 100_000_000
_MOST_BYTES_IN_ALL = 256_000_000
_CONNECTIONS = 8


def list_files(repository: str, snapshot: Path) -> list[str]:
    """A snapshot's folder is named for its commit."""
    names = huggingface_hub.list_repo_files(repository, revision=snapshot.name)
    return [name for name in names if "/" not in name]


def fetch_headers(repository: str, snapshot: Path, names: list[str]) -> dict[str, Head]:
    """Leaves out files that do not exist. Those in the cache already are read there."""
    lengths: list[int] = []

    def read(name: str, count: int) -> Head | None:
        if (cached := snapshot / name).exists():
            with cached.open("rb") as file:
                return file.read(count), cached.stat().st_size
        return _fetch(hf_hub_url(repository, name, revision=snapshot.name), count)

    def header(name: str) -> Head | None:
        if (head := read(name, _FIRST_BYTES)) is None:
            return None
        length = int.from_bytes(head[0][:_LENGTH_BYTES], "little")
        if length > _MOST_BYTES:
            return head
        lengths.append(length)
        if sum(lengths) > _MOST_BYTES_IN_ALL:
            raise Error(
                f"{repository}: the headers of its shards are over the limit of "
                f"{_MOST_BYTES_IN_ALL} bytes in all"
            )
        needed = _LENGTH_BYTES + length
        return (
            (head[0][: max(needed, 64)], head[1]) if needed <= _FIRST_BYTES else read(name, needed)
        )

    with ThreadPoolExecutor(_CONNECTIONS) as pool:
        heads = zip(names, pool.map(header, names), strict=True)
        return {name: head for name, head in heads if head is not None}


def _fetch(url: str, count: int) -> Head | None:
    """As a stream, which is left after `count` bytes even if the server ignores the range."""
    headers = build_hf_headers() | {"Range": f"bytes=0-{count - 1}", "Accept-Encoding": "identity"}
    timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
    with get_session().stream("GET", url, headers=headers, timeout=timeout) as response:
        if response.status_code == HTTPStatus.NOT_FOUND:
            return None
        if response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return b"", 0
        response.raise_for_status()
        size = response.headers.get("Content-Range", "").rpartition("/")[2]
        content = bytearray()
        for chunk in response.iter_bytes():
            content += chunk
            if len(content) >= count:
                break
        return bytes(content[:count]), int(size or response.headers["Content-Length"])
