"""The SGLang plugin.

SGLang calls `register` in each of its processes, whether or not sprat is wanted. So this module
imports neither torch nor the extension, and nothing more is hooked until a model needs sprat.
"""

import functools
from collections.abc import Callable
from typing import Any

from sprat.errors import Error

METHOD = "sprat"
#: The releases of SGLang that the adapter is written for.
SUPPORTED = ">=1.0.1,<1.1"

_MODEL_CONFIG = "sglang.srt.configs.model_config.ModelConfig"


@functools.cache
def register() -> None:
    """The entry point."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType
    from sglang.srt.server_args import add_quantization_method_choices

    add_quantization_method_choices([METHOD])
    HookRegistry.register(f"{_MODEL_CONFIG}._verify_quantization", _choose, HookType.AROUND)
    HookRegistry.register(f"{_MODEL_CONFIG}.from_server_args", _notice_kt_flags, HookType.AFTER)


def check_version() -> None:
    from packaging.specifiers import SpecifierSet
    from sglang.version import __version__

    if not SpecifierSet(SUPPORTED).contains(__version__, prereleases=True):
        raise Error(f"found SGLang {__version__}, but sprat supports sglang{SUPPORTED}")


def check_registration() -> None:
    """Loads the plugins as SGLang does, and raises where it would only log a failure."""
    check_version()
    from sglang.srt.plugins import load_plugins
    from sglang.srt.plugins.hook_registry import HookRegistry

    load_plugins()
    if not register.cache_info().misses:
        raise Error(
            "SGLang does not load sprat's plugin; install sprat with pip in SGLang's environment, "
            "and name it in SGLANG_PLUGINS if that is set"
        )
    register()
    activate()
    _activate_kt_flags()
    for target, hooks in HookRegistry._hooks.items():
        is_ours = any(hook.__module__.startswith(__name__) for _, hook, _ in hooks)
        if is_ours and target not in HookRegistry._patched:
            raise Error(f"this SGLang has no {target}, which sprat hooks")


@functools.cache
def activate() -> None:
    """Lets this process load a model whose quantization is "sprat"."""
    check_version()
    from sprat.hosts.sglang import loader

    loader.install()


def _activate_kt_flags() -> None:
    check_version()
    from sprat.hosts.sglang import ktransformers

    ktransformers.install()


def _choose(verify: Callable[..., Any], config: Any, /, *arguments: Any, **options: Any) -> Any:
    """sprat takes a model when it is asked to, or when SGLang has given up on the format.

    This and `_notice_kt_flags` run for every model on any release, so they take any arguments.
    """
    asked = config.quantization and config.quantization.lower()
    if asked == METHOD:
        check_version()
        if _is_plain_draft(config):
            config.quantization = asked = None
    if asked != METHOD:
        try:
            return verify(config, *arguments, **options)
        except ValueError:
            if not _is_left_to_sprat(config, asked):
                raise
    config.quantization = METHOD
    activate()
    return None


def _is_plain_draft(config: Any) -> bool:
    """Such a draft only inherited the flag. It may be in files that sprat does not read."""
    is_inherited = config.is_draft_model and not config.is_draft_quantization_explicit
    return bool(is_inherited and config._parse_quant_hf_config() is None)


def _is_left_to_sprat(config: Any, asked: str | None) -> bool:
    from sglang.srt.layers.quantization import QUANTIZATION_METHODS

    declared = str((config._parse_quant_hf_config() or {}).get("quant_method", "")).lower()
    if config.quantization in QUANTIZATION_METHODS or asked not in (None, declared):
        return False
    import torch  # noqa: F401 (the extension comes after it)

    from sprat import _core
    from sprat.hub import ModelFiles

    try:
        folder = ModelFiles(config.model_path, config.revision, only_configs=True).folder
        return _core.Checkpoint.dialect_of(folder) != "none"
    except Error:
        return False


def _notice_kt_flags(config: Any, /, server_args: Any = None, *others: Any, **options: Any) -> None:
    from importlib.util import find_spec

    if getattr(server_args, "kt_weight_path", None) is None:
        return
    if config.quantization == METHOD or find_spec("kt_kernel") is None:
        _activate_kt_flags()
