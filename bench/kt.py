"""kt-kernel's mixtures of experts, through its extension module, which needs no GPU."""

import contextlib
import functools
import importlib
import importlib.util
import math
import os
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from timing import Call, CallsInTurn

#: Its threads, and OpenMP's, spin for less than this before they sleep.
_SPIN_SECONDS = 0.06
#: That of the checkpoints that RAWINT4 was written for. It can crash on others.
_GROUP = 32


def is_installed() -> bool:
    return importlib.util.find_spec("kt_kernel") is not None


def methods_for(scheme: str) -> list[str]:
    """AMXINT4 and AMXINT8 have a scale for each row. RAWINT4 has one for each `_GROUP` weights."""
    if not is_installed():
        return []
    if scheme.startswith("int4-"):
        return ["AMXINT4", "RAWINT4"]
    return ["AMXINT8"] if scheme == "w8a8" else []


def _extension() -> Any:
    return importlib.import_module("kt_kernel").kt_kernel_ext


def _workers() -> int:
    """It pins them to the first cores, and the caller spins beside them on one more."""
    return max(torch.get_num_threads() - 1, 1)


@functools.cache
def _pool() -> Any:
    config = _extension().WorkerPoolConfig()
    config.subpool_count, config.subpool_numa_map = 1, [0]
    config.subpool_thread_count = [_workers()]
    return _extension().CPUInfer(config)


@contextlib.contextmanager
def _turn(warm_up: Call) -> Iterator[None]:
    cores = os.sched_getaffinity(0)
    time.sleep(_SPIN_SECONDS)
    os.sched_setaffinity(0, {torch.get_num_threads() - 1})
    try:
        warm_up()
        yield
    finally:
        os.sched_setaffinity(0, cores)
        time.sleep(_SPIN_SECONDS)


def _as_int4(matrices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes and scales as compressed-tensors stores them."""
    groups = matrices.unflatten(-1, (-1, _GROUP))
    scales = groups.abs().amax(-1, keepdim=True) / 7
    codes = ((groups / scales).round() + 8).to(torch.uint8).flatten(-2)
    return codes[..., ::2] | codes[..., 1::2] << 4, scales


class Layer:
    """`stacks` are gate, up and down in bfloat16, and the layer's experts repeat theirs."""

    def __init__(
        self, method: str, stacks: Sequence[torch.Tensor], shape: tuple[int, int, int]
    ) -> None:
        """`shape` is experts, top-k and the most tokens."""
        experts, top_k, tokens = shape
        kernels, (distinct, intermediate, hidden) = _extension().moe, stacks[0].shape
        self._on_gpu = torch.zeros(experts, dtype=torch.bool)
        config = kernels.MOEConfig(experts, top_k, hidden, intermediate, self._on_gpu.data_ptr())
        config.pool, config.max_len = _pool().backend_, math.ceil(tokens / 32) * 32  # Whole tiles.
        slots, alive = torch.arange(experts), []
        for role, stack in zip(("gate", "up", "down"), stacks, strict=True):
            if method != "RAWINT4":
                alive.append(stack[slots % distinct])
                setattr(config, f"{role}_proj", alive[-1].data_ptr())
                continue
            for name, tensor in zip(("projs", "scales"), _as_int4(stack), strict=True):
                alive.append(tensor)
                addresses = [tensor[slot % distinct].data_ptr() for slot in range(experts)]
                setattr(config, f"{role}_{name}", [addresses])
            config.quant_config.bits, config.quant_config.group_size = 4, _GROUP
        name = {"AMXINT4": "AMXInt4", "AMXINT8": "AMXInt8", "RAWINT4": "AMXInt4_KGroup"}[method]
        if not hasattr(kernels, f"{name}_MOE"):
            raise ValueError("this CPU lacks its kernels")
        self._native = getattr(kernels, f"{name}_MOE")(config)
        _pool().submit(self._native.load_weights_task(slots.data_ptr()))
        _pool().sync()

    def forward(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, y: torch.Tensor
    ) -> Call:
        """The call that writes the layer's output to `y`."""
        tensors = torch.tensor([len(x)], dtype=torch.int32), ids.long(), weights.float(), x, y
        count, *others = (tensor.data_ptr() for tensor in tensors)
        arguments = count, ids.shape[1], *others, False
        return lambda _alive=tensors: self._native.forward(*arguments)  # type: ignore[misc]


def calls(
    layers: Sequence[Layer], x: torch.Tensor, routings: Sequence[tuple[torch.Tensor, torch.Tensor]]
) -> CallsInTurn:
    y = torch.empty_like(x)
    listed = [layer.forward(x, *routing, y) for routing in routings for layer in layers]
    wake = layers[0].forward(x[:1], routings[0][0][:1], routings[0][1][:1], y)
    return CallsInTurn(listed, functools.partial(_turn, wake))
