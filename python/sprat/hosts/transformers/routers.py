"""Has a model's routers choose with `sprat.route`: one kernel, where theirs run up to twenty."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from sprat.router import route

_PROBE_TOKENS = 32

#: The logits, the weights and the ids.
Choice = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def _softmax(router: Any, hidden_states: torch.Tensor) -> Choice:
    x = hidden_states.reshape(-1, hidden_states.shape[-1])
    logits = F.linear(x, router.weight, getattr(router, "bias", None))
    ids, weights = route(logits, router.top_k, "softmax", getattr(router, "norm_topk_prob", True))
    return logits, weights, ids


def _grouped_sigmoid(router: Any, hidden_states: torch.Tensor) -> Choice:
    x = hidden_states.reshape(-1, hidden_states.shape[-1])
    logits = F.linear(x.float(), router.weight.float())
    ids, weights = route(
        logits,
        router.top_k,
        "sigmoid",
        router.norm_topk_prob,
        correction_bias=router.e_score_correction_bias,
        groups=router.num_group,
        top_groups=router.topk_group,
        scale=router.routed_scaling_factor,
    )
    return logits, weights, ids


#: Routers whose callers only hand the ids and weights to the experts, so that their types and
#: their order may change.
_FORWARDS = {
    "DeepseekV3TopkRouter": _grouped_sigmoid,
    "DeepseekV32TopkRouter": _grouped_sigmoid,
    "Glm4MoeTopkRouter": _grouped_sigmoid,
    "GptOssTopKRouter": _softmax,
    "MixtralTopKRouter": _softmax,
    "Qwen2MoeTopKRouter": _softmax,
    "Qwen3MoeTopKRouter": _softmax,
    "Qwen3NextTopKRouter": _softmax,
    "Qwen3_5MoeTopKRouter": _softmax,
    "Qwen3VLMoeTextTopKRouter": _softmax,
}


def install(model: torch.nn.Module, device: torch.device) -> None:
    """A router stays the host's unless sprat's is faster on `device` and agrees on a trial."""
    module: Any
    for module in model.modules():
        forward = _FORWARDS.get(type(module).__name__)
        # On a CPU, where nothing is launched, torch's softmax and top-k are as fast.
        if forward is _softmax and device.type == "cpu":
            continue
        if forward is not None and _agrees(module, forward):
            # A subclass, because transformers finds the routers' logits by their class.
            module.__class__ = _fused_class(module.__class__)


@functools.cache
def _fused_class(host: type) -> type:
    return type(f"Sprat{host.__name__}", (host,), {"forward": _FORWARDS[host.__name__]})


@torch.no_grad()
def _agrees(router: Any, forward: Callable[[Any, torch.Tensor], Choice]) -> bool:
    """With random parameters, since real ones may tie, and a tie may go either way."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    def by_id(outputs: Choice) -> torch.Tensor:
        logits, weights, ids = outputs
        return torch.cat([logits, torch.zeros_like(logits).scatter(1, ids.long(), weights)])

    probe, hidden = copy.copy(router), 16
    probe.hidden_dim = hidden
    for group in ("_parameters", "_buffers"):
        shapes = {name: tensor.shape for name, tensor in getattr(router, group).items()}
        vars(probe)[group] = {
            name: random(shape[0], *[hidden] * (len(shape) - 1)) / 4
            for name, shape in shapes.items()
        }
    x = random(_PROBE_TOKENS, hidden)
    try:
        found = by_id(forward(probe, x))
        return torch.allclose(found, by_id(probe.forward(x)), rtol=1e-4, atol=1e-7)
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return False  # Past sprat's limits, or changed by a release of transformers.
