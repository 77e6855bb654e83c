"""Where layers can run."""

import mmap

import torch

from sprat import _core
from sprat.errors import Error, explained

DeviceLike = torch.device | str | int
_HUGE_PAGE = 2 << 20


def default_device() -> torch.device:
    """The current GPU if both sprat and torch can use it, otherwise the CPU."""
    usable = _core.cuda_device_count() > 0 and torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if usable else torch.device("cpu")


def kernel_path(device: DeviceLike = "cpu") -> str:
    """The kernels that layers built now on `device` use, such as "avx512" or "hopper"."""
    return _core.kernel_path(index_of(resolve(device)))


def resolve(device: DeviceLike) -> torch.device:
    """`device` as its tensors report it. Raises unless sprat can run there."""
    try:
        device = torch.device(device)
    except (RuntimeError, TypeError) as cause:  # torch's message lists devices that sprat lacks.
        raise Error(f"unknown device {device!r}; use cpu, cuda or cuda:N") from cause
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise Error(f"cannot run on {device}; needed cpu or cuda")
    if not torch.cuda.is_available():
        raise Error(f"cannot run on {device}: torch finds no GPU")
    index = torch.cuda.current_device() if device.index is None else device.index
    _core.kernel_path(index)
    return torch.device("cuda", index)


def index_of(device: torch.device) -> int:
    """The extension's number for a resolved device."""
    return device.index if device.type == "cuda" else -1


def current_stream(index: int) -> int:
    """The handle of torch's current stream. The public route to it costs more than a launch."""
    return torch._C._cuda_getCurrentRawStream(index) if index >= 0 else 0


def empty_bytes(nbytes: int, index: int) -> torch.Tensor:
    """Memory for packed weights. On the CPU it starts on a huge page, if it can fill one."""
    device = torch.device("cuda", index) if index >= 0 else torch.device("cpu")
    with explained(f"out of memory on {device}: needed {nbytes} bytes more"):
        return _empty_bytes(nbytes, device)


def _empty_bytes(nbytes: int, device: torch.device) -> torch.Tensor:
    if device.type != "cpu" or nbytes < _HUGE_PAGE:
        return torch.empty(nbytes, dtype=torch.uint8, device=device)
    # The slack is never touched, so it never becomes resident.
    pages = mmap.mmap(-1, nbytes + _HUGE_PAGE, mmap.MAP_PRIVATE)
    slack = -torch.frombuffer(pages, dtype=torch.uint8).data_ptr() % _HUGE_PAGE
    return torch.frombuffer(pages, dtype=torch.uint8, count=nbytes, offset=slack)
