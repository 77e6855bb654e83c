"""`sprat.route` against transformers' routers."""

import importlib

import pytest
import torch
import transformers

import sprat
from support import DTYPES, randn

EXPERTS = 32
_SIGMOID = {"scoring": "sigmoid", "scale": 2.5}
_DEEPSEEK = {"n_routed_experts": EXPERTS, "routed_scaling_factor": 2.5}
_GROUPS = {"n_group": 8, "topk_group": 3}
#: The model type, its router, that router's config, and the same choice in sprat's terms.
ROUTERS = [
    ("mixtral", "MixtralTopKRouter", {"num_local_experts": EXPERTS}, {}),
    ("gpt_oss", "GptOssTopKRouter", {"num_local_experts": EXPERTS}, {}),
    ("qwen2_moe", "Qwen2MoeTopKRouter", {"num_experts": EXPERTS}, {"renormalize": False}),
    ("qwen3_moe", "Qwen3MoeTopKRouter", {"num_experts": EXPERTS, "norm_topk_prob": True}, {}),
    (
        "deepseek_v2",
        "DeepseekV2TopkRouter",
        _DEEPSEEK | _GROUPS | {"topk_method": "group_limited_greedy"},
        {"renormalize": False, "scale": 2.5, "groups": 8, "top_groups": 3, "group_score_terms": 1},
    ),
    (
        "deepseek_v3",
        "DeepseekV3TopkRouter",
        _DEEPSEEK | _GROUPS,
        _SIGMOID | {"groups": 8, "top_groups": 3},
    ),
    ("deepseek_v4", "DeepseekV4TopKRouter", _DEEPSEEK, {"scoring": "sqrtsoftplus", "scale": 2.5}),
]


def by_expert(ids, weights):
    return torch.zeros(len(ids), EXPERTS).scatter(1, ids.cpu().long(), weights.cpu())


@pytest.mark.parametrize(
    ("kind", "name", "settings", "options"), ROUTERS, ids=[r[0] for r in ROUTERS]
)
@torch.no_grad()
def test_chooses_as_transformers_does(device, kind, name, settings, options):
    config = transformers.AutoConfig.for_model(
        kind, hidden_size=64, num_experts_per_tok=6, **settings
    )
    router = getattr(importlib.import_module(f"transformers.models.{kind}.modeling_{kind}"), name)
    router = router(config)
    for seed, tensor in enumerate(router.state_dict().values(), 1):
        tensor.copy_(randn(*tensor.shape, seed=seed) / 4)
    logits, weights, ids = router(randn(50, 64))
    bias = getattr(router, "e_score_correction_bias", None)
    bias = None if bias is None else bias.to(device)
    found = sprat.route(logits.to(device), top_k=6, correction_bias=bias, **options)
    torch.testing.assert_close(by_expert(*found), by_expert(ids, weights))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_types_strides_and_leading_axes(device, dtype):
    logits = randn(EXPERTS, 3, 2, dtype=dtype, device=device).permute(2, 1, 0)
    ids, weights = sprat.route(logits, top_k=4, renormalize=False)
    best = logits.float().softmax(-1).sort(descending=True, stable=True)
    assert ids.dtype == torch.int32
    assert torch.equal(ids.long(), best.indices[..., :4])
    torch.testing.assert_close(weights, best.values[..., :4])
    assert sprat.route(logits[:0], top_k=4)[0].shape == (0, 3, 4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"logits": torch.ones(2, 8, dtype=torch.int32)}, "the logits are int32"),
        ({"top_k": 9}, "top_k is 9, needed a whole number from 1 to 8"),
        ({"top_k": 2.0}, "top_k is 2.0"),
        ({"scoring": "tanh"}, "unknown scoring"),
        ({"correction_bias": torch.ones(7)}, r"the correction bias is float32 \[7\]"),
        ({"groups": 3}, "cannot cut 8 experts"),
        ({"groups": 4, "top_k": 3}, "cannot choose 3 of 2"),
        ({"groups": None}, "whole numbers for the groups"),
        ({"scale": torch.inf}, "a finite number"),
    ],
)
def test_wrong_arguments(changes, message):
    with pytest.raises(sprat.Error, match=message):
        sprat.route(**{"logits": torch.ones(2, 8), "top_k": 2} | changes)
