"""Hooks that sprat adds after SGLang has applied those of its plugins."""

from collections.abc import Callable, Mapping
from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry

from sprat.errors import Error


def apply_now(kind: Any, hooks: Mapping[str, Callable[..., Any]]) -> None:
    """Raises where SGLang would go on without one: it patches a target once, and logs failures."""
    for target, hook in hooks.items():
        if any(known is hook for _, known, _ in HookRegistry._hooks.get(target, ())):
            continue  # From an earlier call that raised.
        if target in HookRegistry._patched:
            raise Error(
                f"another plugin has already patched {target}, which sprat must hook; "
                "leave that plugin out of SGLANG_PLUGINS"
            )
        HookRegistry.register(target, hook, kind)
    HookRegistry.apply_hooks()
    for target in hooks:
        if target not in HookRegistry._patched:
            raise Error(f"SGLang could not apply sprat's hook to {target}")
