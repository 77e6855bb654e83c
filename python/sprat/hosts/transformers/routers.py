"""Has a model's routers choose with `sprat.route`: one kernel, where theirs run up to twenty."""

import copy
import functools
from typing import Any

import torch
import torch.nn.functional as F
from transformers import PreTrainedModel

from sprat.router import route

#: Routers whose callers only hand the ids and weights to the experts, so that their types and
#: their order may change.
_KNOWN = frozenset(
    {
        *("MixtralTopKRouter", "GptOssTopKRouter", "Qwen2MoeTopKRouter", "Qwen3MoeTopKRouter"),
        *("Qwen3NextTopKRouter", "Qwen3_5MoeTopKRouter", "Qwen3VLMoeTextTopKRouter"),
        *("DeepseekV3TopkRouter", "DeepseekV32TopkRouter", "Glm4MoeTopkRouter"),
    }
)
_PROBE_TOKENS = 32


def install(model: PreTrainedModel) -> None:
    """A router stays the host's unless the two agree on a trial."""
    module: Any
    for module in model.modules():
        if type(module).__name__ in _KNOWN and _agrees(module):
            # A subclass, because transformers finds the routers' logits by their class.
            module.__class__ = _fused_class(module.__class__)


def _forward(router: Any, hidden_states: torch.Tensor) -> tuple[torch.Tensor, ...]:
    x = hidden_states.reshape(-1, hidden_states.shape[-1])
    renormalize = getattr(router, "norm_topk_prob", True)
    if (correction := getattr(router, "e_score_correction_bias", None)) is None:
        logits = F.linear(x, router.weight, getattr(router, "bias", None))
        ids, weights = route(logits, router.top_k, "softmax", renormalize)
    else:
        logits = F.linear(x.float(), router.weight.float())
        ids, weights = route(
            logits,
            router.top_k,
            "sigmoid",
            renormalize,
            correction_bias=correction,
            groups=router.num_group,
            top_groups=router.topk_group,
            scale=router.routed_scaling_factor,
        )
    return logits, weights, ids


@functools.cache
def _fused_class(host: type) -> type:
    return type(f"Sprat{host.__name__}", (host,), {"forward": _forward})


@torch.no_grad()
def _agrees(router: Any) -> bool:
    """With random parameters, since real ones may tie, and a tie may go either way."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    def by_id(outputs: tuple[torch.Tensor, ...]) -> torch.Tensor:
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
        found = by_id(_forward(probe, x))
        return torch.allclose(found, by_id(probe.forward(x)), rtol=1e-4, atol=1e-7)
    except (AttributeError, TypeError, ValueError, RuntimeError):
        return False  # Past sprat's limits, or changed by a release of transformers.
