"""Chooses each token's experts from a router's logits."""

import torch
from torch.utils.dlpack import to_dlpack

from sprat import _core, ops
from sprat.devices import current_stream
from sprat.errors import Error
from sprat.tensors import FLOAT_TYPES, describe

Routing = tuple[torch.Tensor, torch.Tensor]


def route(
    logits: torch.Tensor,
    top_k: int,
    scoring: str = "softmax",
    renormalize: bool = True,
    *,
    correction_bias: torch.Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    group_score_terms: int = 2,
    scale: float = 1.0,
) -> Routing:
    """The int32 ids and float32 weights [..., top_k] for logits [..., experts], best first.

    `scoring` is "softmax", "sigmoid" or "sqrtsoftplus". `correction_bias` is added to the scores
    to choose the experts, and is no part of their weights. The experts are cut into `groups`, and
    chosen only from the best `top_groups`; a group scores the sum of its best `group_score_terms`.
    `renormalize` divides a token's weights by their sum, and `scale` multiplies them last.
    """
    if not (isinstance(logits, torch.Tensor) and logits.ndim and logits.dtype in FLOAT_TYPES):
        raise Error(
            f"router: the logits are {describe(logits)}, "
            "needed [..., experts] of float32, float16 or bfloat16"
        )
    most = min(logits.shape[-1], _core.MOST_ROUTES)
    if not (isinstance(top_k, int) and 1 <= top_k <= most):
        raise Error(f"router: top_k is {top_k!r}, needed a whole number from 1 to {most}")
    if (bias := correction_bias) is not None:
        if not (
            isinstance(bias, torch.Tensor)
            and bias.shape == logits.shape[-1:]
            and bias.is_floating_point()
            and bias.device == logits.device
        ):
            raise Error(
                f"router: the correction bias is {describe(bias)}, "
                f"needed [{logits.shape[-1]}] of a floating-point type on {logits.device}"
            )
        bias = (bias.detach() if bias.requires_grad else bias).float().resolve_neg().contiguous()
    options = (scoring, groups, top_groups, group_score_terms, bool(renormalize), scale)
    if ops.needs_dispatcher(logits):
        ids, weights = torch.ops.sprat.route(logits.detach(), bias, top_k, *options)
        return ids, ops.without_backward(weights, logits)
    return _run(logits, bias, top_k, *options)


def _outputs(logits: torch.Tensor, bias: torch.Tensor | None, top_k: int, *_: object) -> Routing:
    *leading, _experts = logits.shape
    return (
        logits.new_empty(*leading, top_k, dtype=torch.int32),
        logits.new_empty(*leading, top_k, dtype=torch.float32),
    )


def _run(logits: torch.Tensor, bias: torch.Tensor | None, top_k: int, *options: object) -> Routing:
    ids, weights = _outputs(logits, bias, top_k)
    try:
        _core.route(
            ops.as_rows(logits),
            None if bias is None else to_dlpack(bias),
            to_dlpack(ids),
            to_dlpack(weights),
            current_stream(logits.get_device()),
            *options,
        )
    except TypeError:
        raise Error(
            f"router: found the options {options}, needed the name of a scoring, three whole "
            "numbers for the groups, a truth value and a scale"
        ) from None
    return ids, weights


ops.define(
    "route(Tensor logits, Tensor? correction_bias, int top_k, str scoring, int groups, "
    "int top_groups, int group_score_terms, bool renormalize, float scale) -> (Tensor, Tensor)",
    _run,
    _outputs,
)
