"""The options of hybrid layers, and deferred experts. test_hybrid_cuda.py has what needs a GPU."""

import copy

import numpy as np
import pytest
import torch
import transformers

import sprat
import tiny_models
from sprat import placement, reference
from sprat.cli import main
from sprat.hosts.transformers import memory
from sprat.hosts.transformers.host_experts import find_experts
from sprat.hosts.transformers.hybrid import HybridPlan
from support import moe_inputs, random_experts, relative_error
from tiny_models import TOKENS


@pytest.mark.parametrize(
    ("given", "ids"),
    [
        (0, []),
        (2, [0, 1]),
        (99, [0, 1, 2, 3]),
        (np.int64(1), [0]),
        ([3, 1], [1, 3]),
        ([], []),
        (range(1, 3), [1, 2]),
        (torch.tensor([2]), [2]),
        (list(torch.tensor([3, 0])), [0, 3]),
        ([False, True, True, False], [1, 2]),
        (torch.tensor([True, False, False, True]), [0, 3]),
        (np.array([False, False, True, False]), [2]),
        (" 2 ", [0, 1]),
        ("3, 1", [1, 3]),
        ("[3]", [3]),
        ("True,false,false,true", [0, 3]),
    ],
)
def test_a_count_ids_or_a_mask_name_the_experts(given, ids):
    assert placement.ids_of(placement.checked(given), 4) == ids


@pytest.mark.parametrize(
    ("given", "message"),
    [
        *((bad, "needed a count") for bad in (-1, True, 0.5, "half", "", "1.5", [1, True], [[1]])),
        ([4], "lists 4, needed numbers from 0 to 3"),
        (torch.tensor([0, 0, 1, 1], dtype=torch.uint8), "a mask needs truth values"),
        ([True, False], "a mask of 2, needed one of 4"),
        (1, "the device is the CPU"),
    ],
)
def test_other_placements_are_refused(given, message):
    with pytest.raises(sprat.Error, match=message):
        sprat.Moe(**random_experts(), gpu_experts=given)


@pytest.mark.parametrize("gpu_experts", [0, "auto", None])
def test_a_cpu_layer_has_nothing_to_place(gpu_experts):
    layer = copy.deepcopy(sprat.Moe(**random_experts(), gpu_experts=gpu_experts))
    inputs = moe_inputs(3)
    assert torch.equal(layer.submit(*inputs).result(), layer(*inputs))
    assert (layer.gpu_experts, layer.host_nbytes, layer.rebalance()) == ([], layer.nbytes, 0)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("mixtral", {"gpu_experts": 2}, "the device is cpu"),
        ("mixtral", {"gpu_experts": {"model.layers.0.mlp.experts": 0}}, "lacks model.layers.1"),
        ("mixtral", {"max_context": 0}, "max_context is 0"),
        ("mixtral", {"max_deferred_experts_per_token": -1}, "needed 0 or more"),
        ("llama", {"gpu_experts": 2}, "no layers of fused experts"),
        ("llama", {"max_deferred_experts_per_token": 1}, "no fused experts"),
    ],
)
def test_load_refuses_what_it_cannot_honour(saved, kind, options, message):
    with pytest.raises(sprat.Error, match=message):
        sprat.load(saved(kind), **options)


def test_the_command_refuses_a_bad_placement(saved, capsys):
    assert main(["run", str(saved("mixtral")), "hello", "--gpu-experts", "most"]) == 1
    assert "gpu_experts is 'most', needed a count" in capsys.readouterr().err


def test_a_deferred_route_joins_the_next_layer(device):
    experts = [random_experts(seed=seed) for seed in (0, 50)]
    first, second = (sprat.Moe(**e, device=device, gpu_experts=0) for e in experts)
    first.defer_to(second, 1)
    x, ids, weights = moe_inputs(5, device=device)  # The heavier route comes first.
    heavy, light = (reference.moe(x, ids[:, [j]], weights[:, [j]], **experts[0]) for j in (0, 1))
    assert relative_error(first(x, ids, weights), heavy) <= 1e-2
    expected = reference.moe(x, ids, weights, **experts[1]) + light
    assert relative_error(second(x, ids, weights), expected) <= 1e-2


def test_a_model_defers_in_every_layer_but_the_last(device, tmp_path):
    tiny_models.build("qwen3_moe", num_hidden_layers=3).save_pretrained(tmp_path)
    options = {"device": device, "gpu_experts": 0, "dtype": torch.float32}
    exact = sprat.load(tmp_path, **options)
    model = sprat.load(tmp_path, max_deferred_experts_per_token=2, **options)
    calls = []
    for block in model.model.layers:
        block.mlp.experts.register_forward_hook(lambda _, args, y: calls.append((args, y.clone())))
    model(TOKENS.to(device))
    own = [b.mlp.experts(*args) for b, (args, _) in zip(exact.model.layers, calls, strict=True)]
    assert not calls[0][1].any()
    assert relative_error(calls[1][1], own[0]) <= 1e-5
    assert relative_error(calls[2][1], own[1] + own[2]) <= 1e-5


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize("kind", tiny_models.MOE_CONFIGS)
def test_the_cache_estimate_is_what_the_model_caches(kind):
    model = tiny_models.build(kind)
    cache = transformers.DynamicCache(config=model.config)
    model(TOKENS, past_key_values=cache)
    layers = [layer.keys.numel() + layer.values.numel() for layer in cache.layers]
    assert memory.cached_values(model, 9, 9) == sum(layers) + max(layers)


def test_eager_attention_gets_room_for_its_scores():
    model = tiny_models.build("gpt_oss")
    assert memory.activation_values(model, 4096) > 3 * model.config.num_attention_heads * 4096**2


@pytest.mark.parametrize("model_type", ["gemma4_text", "deepseek_v4", "nemotron_h"])
def test_unusual_architectures_are_estimated_and_cannot_defer(model_type):
    changes = {
        "gemma4_text": {
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 64,
        },
        "nemotron_h": {"moe_latent_size": 64},
    }
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(model_type, **changes.get(model_type, {}))
        skeleton = transformers.AutoModelForCausalLM.from_config(config)
    assert memory.cached_values(skeleton, 100, 200) > 0
    assert memory.activation_values(skeleton, 100) > 0
    with pytest.raises(sprat.Error, match="cannot defer experts"):
        HybridPlan(skeleton, find_experts(skeleton), torch.device("cpu"), None, None, None, 1)
