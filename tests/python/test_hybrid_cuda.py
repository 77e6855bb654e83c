"""Experts on both a GPU and the CPU, under torch and transformers."""

import logging
import time

import pytest
import torch

import sprat
import tiny_models
from sprat import placement, reference
from sprat.cli import main
from sprat.hosts.ktransformers import KTMoEWrapper
from support import (
    assert_moe_meets_contract,
    checkpoint_folders,
    has_experts,
    is_whole,
    moe_inputs,
    random_experts,
    relative_error,
)
from tiny_models import TOKENS


def captured(layer, *inputs):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(*inputs)
    return graph, y


@pytest.mark.parametrize("folder", checkpoint_folders(lambda f: has_experts(f) and is_whole(f)))
def test_published_experts_match_wherever_they_are(folder):
    checkpoint = sprat.Checkpoint(folder)
    prefix = checkpoint.expert_layers[0]
    experts = checkpoint.experts(prefix)
    count, hidden = len(experts["up"]), experts["up"][0].shape[1]
    for on_gpu in (0, 1, {count - 1, 1}, count):
        layer = checkpoint.moe(prefix, "cuda", gpu_experts=on_gpu, stream_from_tokens=65)
        for tokens in (64, 65):
            inputs = moe_inputs(tokens, count, hidden, device="cuda")
            assert_moe_meets_contract(layer, experts, *inputs)
            graph, y = captured(layer, *inputs)
            graph.replay()
            assert torch.equal(y, layer(*inputs))


def test_a_graph_outlives_a_rebalance():
    experts = random_experts(8)
    layer = sprat.Moe(**experts, device="cuda", gpu_experts=2, stream_from_tokens=999)
    x, ids, weights = moe_inputs(64, 2, device="cuda")
    inputs = x, ids + 5, weights
    graph, y = captured(layer, *inputs)
    graph.replay()
    assert layer.usage().routes == [0, 0, 0, 0, 0, 64, 64, 0]
    assert sprat.rebalance(torch.nn.Sequential(layer)) == 2
    assert layer.gpu_experts == [5, 6]
    y.zero_()
    graph.replay()
    layer.check()
    assert relative_error(y, reference.moe(*inputs, **experts)) <= 1e-2


def test_ranks_place_their_own_experts():
    experts = random_experts(8)
    x, ids, weights = moe_inputs(64, 8, device="cuda")
    total = 0
    for first in (0, 4):
        layer = sprat.Moe(**experts, experts=range(first, first + 4), device="cuda", gpu_experts=1)
        assert layer.gpu_experts == [0]
        total += layer(x, ids - first, weights).float()
    assert relative_error(total, reference.moe(x, ids, weights, **experts)) <= 1e-2


def test_idle_threads_sleep():
    layer = sprat.Moe(**random_experts(), device="cuda", gpu_experts=0, cpu_threads=4)
    layer(*moe_inputs(1, device="cuda"))
    layer.check()
    time.sleep(0.3)
    start = time.process_time()
    time.sleep(1)
    assert time.process_time() - start < 0.3  # One thread that spun would take 1.


@pytest.mark.slow
def test_a_compiled_layer_gives_the_same_bits():
    layer = sprat.Moe(**random_experts(), device="cuda", gpu_experts=[2])
    compiled = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    for seed in range(4):
        inputs = moe_inputs(2, seed=seed, device="cuda")
        assert torch.equal(compiled(*inputs), layer(*inputs))


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss", "deepseek_v3"])
def test_a_model_computes_the_same_in_any_placement(saved, kind):
    options = {"device": "cuda", "quantize": "int4-g32", "dtype": torch.float32}
    expected = sprat.load(saved(kind), **options)
    model = sprat.load(saved(kind), gpu_experts=[1, 2], **options)
    assert all(tensor.is_cuda for tensor in (*model.parameters(), *model.buffers()))
    path = "model.layers.1.mlp.experts"
    layer, twin = model.get_submodule(path), expected.get_submodule(path)
    assert (layer.gpu_experts, twin.host_nbytes) == ([1, 2], 0)
    errors = []
    layer.register_forward_hook(lambda _, args, y: errors.append(relative_error(y, twin(*args))))
    model(TOKENS.cuda())
    assert errors[0] <= 1e-2


def test_a_model_that_does_not_fit_says_so_and_runs(tmp_path, monkeypatch, caplog):
    sizes = {"hidden_size": 512, "moe_intermediate_size": 1024, "num_experts": 32}
    tiny_models.build("qwen3_moe", **sizes).bfloat16().save_pretrained(tmp_path)
    monkeypatch.setattr(placement, "free_bytes", lambda device: 530 << 20)
    with caplog.at_level(logging.WARNING, "sprat"):
        model = sprat.load(tmp_path, device="cuda")
    count = len(model.model.layers[0].mlp.experts.gpu_experts)
    assert 0 < count < 32
    assert f"too large for cuda:0, so {count} of each layer's 32 experts" in caplog.text
    assert model(TOKENS.cuda()).logits.isfinite().all()
    with pytest.raises(sprat.Error, match="even with every expert on the CPU"):
        sprat.load(tmp_path, device="cuda", max_context=10**6)


def test_the_command_places_and_rebalances(tmp_path, capsys):
    tiny_models.build("mixtral").save_pretrained(tmp_path)
    tiny_models.save_tokenizer(tmp_path, [f"w{number}" for number in range(160)])
    flags = ["--gpu-experts", "1", "--rebalance-every", "8", "--max-tokens", "20"]
    assert main(["run", str(tmp_path), "w1 w2", *flags]) == 0
    assert "6 of 8 experts on the CPU" in capsys.readouterr().err


def test_the_kt_wrapper_is_captured_on_the_stream_that_it_is_given():
    experts = random_experts(scheme=None)
    wrapper = KTMoEWrapper(0, 4, 2, 128, 96, num_gpu_experts=1, method="BF16")
    wrapper.load_weights_from_tensors(*experts.values())
    x, ids, weights = moe_inputs(3, device="cuda")
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        side.wait_stream(torch.cuda.current_stream())
        wrapper.submit_forward(x, ids, weights, side.cuda_stream)
        y = wrapper.sync_forward(x, side.cuda_stream)
        torch.cuda.current_stream().wait_stream(side)
    for _ in range(2):
        x.neg_()
        graph.replay()
        expected = reference.moe(x, ids.where(ids > 0, -1), weights, **experts)
        assert relative_error(y, expected) <= 1e-2
