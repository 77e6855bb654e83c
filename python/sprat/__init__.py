"""Runs quantized language models straight from the published checkpoint, on CPU and GPU."""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING

from sprat.errors import Error

if TYPE_CHECKING:
    from sprat import kv_cache, layouts, placement, reference, tools
    from sprat.activation import Activation
    from sprat.checkpoint import Checkpoint
    from sprat.devices import default_device, kernel_path
    from sprat.hosts.transformers import load
    from sprat.linear import Launch, Linear
    from sprat.moe import HybridUsage, Moe, MoeLaunch, rebalance
    from sprat.router import route
    from sprat.weight import Weight, quantize

__version__ = "0.1.0"
__all__ = [
    "Activation",
    "Checkpoint",
    "Error",
    "HybridUsage",
    "Launch",
    "Linear",
    "Moe",
    "MoeLaunch",
    "Weight",
    "default_device",
    "kernel_path",
    "kv_cache",
    "layouts",
    "load",
    "placement",
    "quantize",
    "rebalance",
    "reference",
    "route",
    "tools",
]

# torch and transformers take seconds to import, so each name is imported when first used. Every
# module that uses torch imports it before the extension, which then shares torch's OpenMP runtime.
_HOMES = {
    "Activation": "activation",
    "Checkpoint": "checkpoint",
    "HybridUsage": "moe",
    "Launch": "linear",
    "Linear": "linear",
    "Moe": "moe",
    "MoeLaunch": "moe",
    "Weight": "weight",
    "default_device": "devices",
    "kernel_path": "devices",
    "load": "hosts.transformers",
    "quantize": "weight",
    "rebalance": "moe",
    "route": "router",
}
_SUBMODULES = ("kv_cache", "layouts", "placement", "reference", "tools")

# A fork leaves torch's OpenMP threads behind. The extension sees the forks after it is loaded, and
# reads this to learn of an earlier one.
_forked_with_torch = False


def _note_fork() -> None:
    global _forked_with_torch  # noqa: PLW0603
    _forked_with_torch = "torch" in sys.modules


os.register_at_fork(after_in_child=_note_fork)


def __getattr__(name: str) -> object:
    if name in _SUBMODULES:
        return import_module(f"sprat.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'sprat' has no attribute '{name}'")
    value = globals()[name] = getattr(import_module(f"sprat.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
