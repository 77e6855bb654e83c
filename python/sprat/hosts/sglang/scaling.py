"""Applies the routed scaling factor exactly once.

SGLang leaves it to the experts' method on a GPU. On a CPU and under the --kt-* flags, some models
apply it themselves and others forget to. So sprat takes it from all of them, on every device.
"""

from typing import Any

import torch


def apply_once(model: torch.nn.Module) -> None:
    """Call it on a model that has just been built."""
    for block in model.modules():
        for experts in block.children():
            config = getattr(experts, "moe_runner_config", None)
            if config is not None and config.routed_scaling_factor not in (None, 1):
                _take_over(block, experts, config)


def _take_over(block: Any, experts: Any, config: Any) -> None:
    factor = config.routed_scaling_factor
    if hasattr(block, "routed_scaling_factor"):
        block.routed_scaling_factor = 1.0
    if experts.should_fuse_routed_scaling_factor_in_topk:
        return  # It is inside the routing weights.
    config.routed_scaling_factor = None
    unscaled = experts.quant_method.apply

    def apply(layer: Any, dispatch_output: Any) -> Any:
        result = unscaled(layer, dispatch_output)
        result.hidden_states.mul_(factor)
        return result

    experts.quant_method.apply = apply
