"""Runs quantized language models straight from the published checkpoint, on CPU and GPU."""

from importlib import import_module
from typing import TYPE_CHECKING

from sprat.errors import Error

if TYPE_CHECKING:
    from sprat import kv_cache, layouts
    from sprat.checkpoint import Checkpoint
    from sprat.devices import default_device, kernel_path
    from sprat.hosts.transformers import load
    from sprat.linear import Launch, Linear
    from sprat.weight import Weight, quantize

__version__ = "0.1.0"
__all__ = [
    "Checkpoint",
    "Error",
    "Launch",
    "Linear",
    "Weight",
    "default_device",
    "kernel_path",
    "kv_cache",
    "layouts",
    "load",
    "quantize",
]

# torch and transformers take seconds to import, so each name is imported when first used. Every
# module imports torch before the extension, which then shares torch's OpenMP runtime.
_HOMES = {
    "Checkpoint": "checkpoint",
    "Launch": "linear",
    "Linear": "linear",
    "Weight": "weight",
    "default_device": "devices",
    "kernel_path": "devices",
    "load": "hosts.transformers",
    "quantize": "weight",
}
_SUBMODULES = ("kv_cache", "layouts")


def __getattr__(name: str) -> object:
    if name in _SUBMODULES:
        return import_module(f"sprat.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'sprat' has no attribute '{name}'")
    value = globals()[name] = getattr(import_module(f"sprat.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
