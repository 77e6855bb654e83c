"""The ranks of a layer of experts add up to the whole layer."""

import itertools
import json

import pytest
import torch

import sprat
from support import ROOT, moe_inputs, random_experts, relative_error, run_python

EXPERTS = "model.layers.0.mlp.experts"


@pytest.mark.parametrize("scheme", ["int4-g32", "fp8-block", "nvfp4", "mxfp4", None])
def test_any_cut_of_the_width_counts_the_down_bias_once(device, scheme):
    experts = random_experts(scheme=scheme, biased=True) | {"device": device, "activations": "wide"}
    inputs = moe_inputs(20, dtype=torch.float32, device=device)
    cuts = [slice(*bounds) for bounds in itertools.pairwise([None, 7, 40, None])]
    ranks = [sprat.Moe(**experts, intermediate=cut) for cut in cuts]
    assert [rank.intermediate_features for rank in ranks] == [7, 33, 56]
    whole = sprat.Moe(**experts)(*inputs)
    assert relative_error(sum(rank(*inputs) for rank in ranks), whole) <= 1e-2


def test_any_subsets_of_the_experts_take_local_ids(device):
    experts = random_experts(6, biased=True) | {"device": device, "activations": "wide"}
    x, ids, weights = moe_inputs(20, 6, top_k=3, dtype=torch.float32, device=device)
    total = 0
    for subset in ([4, 0, 3], range(1, 3), torch.tensor([5])):
        local = torch.full((6,), -1)
        local[torch.as_tensor(subset)] = torch.arange(len(subset))
        total += sprat.Moe(**experts, experts=subset)(x, local.to(device)[ids], weights)
    assert relative_error(total, sprat.Moe(**experts)(x, ids, weights)) <= 1e-2


@pytest.mark.slow
def test_two_processes_give_the_result_of_one(saved, tmp_path):
    result = run_python(
        ROOT / "tests/python/two_ranks.py",
        *(saved("gpt_oss"), EXPERTS, tmp_path / "store"),
        GLOO_SOCKET_IFNAME="lo",
    )
    assert result.returncode == 0, result.stderr
    errors = json.loads(result.stdout.splitlines()[-1])
    assert {name.split()[0] for name in errors} == {"tensor", "expert"}
    assert max(errors.values()) <= 1e-2
