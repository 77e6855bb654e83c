"""Streams, graphs and moves between devices. Collected only where there is a GPU."""

import gc

import pytest
import torch

import sprat
import tiny_models
from sprat.hosts.transformers import graphs
from support import moe_inputs, randn, random_experts, random_matrix, relative_error
from tiny_models import TOKENS


@pytest.fixture(params=["", "portable"], ids=["default", "portable"])
def gpu_path(request, monkeypatch):
    if request.param:
        monkeypatch.setenv("SPRAT_CUDA_KERNELS", request.param)


def make_chain(scheme, activations="auto"):
    weights = [sprat.quantize(random_matrix(512, 512, seed), scheme) for seed in range(3)]
    return torch.nn.Sequential(*(sprat.Linear(w, None, "cuda", activations) for w in weights))


def gpu_input(tokens, seed=0):
    return randn(tokens, 512, seed=seed, dtype=torch.bfloat16, device="cuda")


@pytest.mark.usefixtures("gpu_path")
@pytest.mark.parametrize("scheme", ["int4-g128", "w8a8", "fp8-block", "nvfp4"])
@pytest.mark.parametrize("tokens", [1, 64, 300])
def test_a_captured_graph_replays_on_new_input(scheme, tokens):
    chain, x = make_chain(scheme, "declared"), gpu_input(tokens)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = chain(x)
    for seed in (1, 2):
        x.copy_(gpu_input(tokens, seed))
        graph.replay()
        assert torch.equal(y, chain(x))


@pytest.mark.usefixtures("gpu_path")
@pytest.mark.parametrize("scheme", ["int4-g128", "w8a8", "fp8-block", "w4afp8", "nvfp4"])
@pytest.mark.parametrize(("tokens", "real"), [(1, 1), (8, 3), (64, 8), (300, 200)])
def test_captured_experts_replay_with_new_routes_and_nan_padding(scheme, tokens, real):
    def block():
        return layer(x, *sprat.route(logits, top_k=2))

    layer = sprat.Moe(**random_experts(8, 512, 128, scheme), device="cuda", activations="declared")
    x, logits = gpu_input(tokens), randn(tokens, 8, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = block()
    for seed in (1, 2):
        x.copy_(gpu_input(tokens, seed))
        logits.copy_(randn(tokens, 8, seed=seed))
        x[real:], logits[real:] = 0, 0
        graph.replay()
        padded_with_zeros = y.clone()
        assert torch.equal(padded_with_zeros, block())
        x[real:], logits[real:] = torch.nan, torch.nan
        graph.replay()
        assert torch.equal(y[:real], padded_with_zeros[:real])


def test_experts_take_the_current_stream_and_only_their_own_device():
    layer = sprat.Moe(**random_experts(), device="cuda")
    source, ids, weights = moe_inputs(4, device="cuda")
    expected, x = layer(source, ids, weights), torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        y = layer(x.copy_(source), ids, weights)
    torch.cuda.synchronize()
    assert torch.equal(y, expected)
    with pytest.raises(sprat.Error, match=r"ids are int64 \[4, 2\] on cpu"):
        layer(x, ids.cpu(), weights)


def test_loaded_experts_move(saved):
    model = sprat.load(saved("gpt_oss"), quantize="int4-g32")
    layer = model.get_submodule("model.layers.0.mlp.experts")
    expected = layer(*moe_inputs(9))
    assert relative_error(layer.cuda()(*moe_inputs(9, device="cuda")), expected) <= 2e-2
    assert torch.equal(layer.cpu()(*moe_inputs(9)), expected)


@pytest.mark.usefixtures("gpu_path")
def test_runs_on_the_current_stream():
    chain, source = make_chain("int4-g128"), gpu_input(4)
    expected, x = chain(source), torch.zeros_like(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # Work on any other stream would overtake the copy.
        torch.cuda._sleep(20_000_000)
        y = chain(x.copy_(source))
    torch.cuda.synchronize()
    assert torch.equal(y, expected)


def test_packed_memory_is_torchs():
    gc.collect()
    before = torch.cuda.memory_allocated()
    layer = make_chain("int4-g128")[0]
    assert all(buffer.is_cuda for buffer in layer.buffers())
    assert torch.cuda.memory_allocated() - before >= layer.nbytes >= 512 * 256


def test_input_on_another_device():
    with pytest.raises(sprat.Error, match=r"on cpu, needed .* on cuda:0"):
        make_chain("w8a8")(randn(2, 512))
    with pytest.raises(sprat.Error, match=r"on cuda:0, needed .* on cpu"):
        sprat.Linear(torch.ones(8, 512))(gpu_input(2))


def test_a_loaded_model_moves_and_a_bare_layer_refuses(saved):
    model = sprat.load(saved("tied"), quantize="int4-g32")
    expected = model(TOKENS).logits
    assert relative_error(model.cuda()(TOKENS.cuda()).logits, expected) <= 2e-2
    assert torch.equal(model.cpu()(TOKENS).logits, expected)
    with pytest.raises(sprat.Error, match="cannot move from cuda:0 to cpu"):
        make_chain("w8a8").cpu()


def test_the_portable_path_says_once_that_it_is_weight_only(saved, monkeypatch, caplog):
    monkeypatch.setenv("SPRAT_CUDA_KERNELS", "portable")
    sprat.load(saved("llama"), quantize="int4-g32", device="cuda")
    assert "weight-only" not in caplog.text
    sprat.load(saved("llama"), quantize="fp8", device="cuda")
    assert caplog.text.count("weight-only") == 1


@pytest.mark.slow
@pytest.mark.usefixtures("gpu_path")
def test_compiles_into_cuda_graphs():
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    compiled = torch.compile(lambda chain, x: chain(x), mode="reduce-overhead", fullgraph=True)
    # A graph is warmed up, recorded and replayed; the second chain must not replay the first's.
    for chain in [make_chain("int4-g128"), make_chain("w8a8")]:
        for seed in range(4):
            x = gpu_input(2, seed)
            assert torch.equal(compiled(chain, x), chain(x))
    assert counters["inductor"]["cudagraph_skips"] == 0


@pytest.mark.slow
def test_generates_with_a_static_cache_and_graphs(tmp_path):
    # One dense layer and one of experts. A token takes them all, so that no near tie can flip.
    dense = tiny_models.build("qwen3_moe", mlp_only_layers=[0], num_experts_per_tok=6)
    dense.save_pretrained(tmp_path)
    model = sprat.load(tmp_path, quantize="int4-g32", device="cuda")
    result = model.generate(
        TOKENS.cuda(),
        max_new_tokens=6,
        cache_implementation="static",
        output_logits=True,
        return_dict_in_generate=True,
    )
    expected = model(result.sequences[:, :-1]).logits[:, -6:]
    assert relative_error(torch.stack(result.logits, 1), expected) <= 2e-2


def test_fp8_store_and_load_replay_in_a_graph():
    def round_trip():
        return sprat.kv_cache.load(sprat.kv_cache.store(states, scales), scales)

    states = randn(1, 2, 5, 64, dtype=torch.bfloat16, device="cuda")
    scales = torch.tensor([0.1, 0.7], device="cuda")
    round_trip()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        widened = round_trip()
    states.mul_(3)
    graph.replay()
    assert torch.equal(widened, round_trip())


def test_running_out_of_memory_is_an_error_that_leaves_the_process_usable():
    weight, x = sprat.quantize(random_matrix(65536, 512), "int8-g32"), gpu_input(3)
    expected = sprat.Linear(weight, device="cuda")(x)
    gc.collect()
    torch.cuda.empty_cache()
    # A cap, and not a full GPU, so that other processes go on.
    torch.cuda.set_per_process_memory_fraction(1e-6)
    try:
        with pytest.raises(sprat.Error, match="out of memory on cuda"):
            _ = [sprat.Linear(weight, device="cuda") for _ in range(64)]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.equal(sprat.Linear(weight, device="cuda")(x), expected)


@pytest.mark.parametrize(
    ("kind", "changes", "options", "is_replayed"),
    [
        ("llama", {}, {}, True),
        ("gpt2", {}, {}, True),
        ("qwen3_moe", {}, {"gpu_experts": 2}, True),
        ("deepseek_v3", {}, {}, True),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, {}, False),
    ],
)
def test_replayed_steps_give_the_logits_of_eager_ones(
    tmp_path, kind, changes, options, is_replayed
):
    tiny_models.build(kind, **changes).save_pretrained(tmp_path)
    model = sprat.load(tmp_path, device="cuda", **options)
    settings = {"max_new_tokens": 12, "do_sample": False, "cache_implementation": "static"}
    settings |= {"output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(tiny_models.TOKENS.cuda(), disable_compile=True, **settings)
    assert graphs.can_replay(model, 32)
    graphs.install(model)
    calls = []
    model.register_forward_hook(lambda *_: calls.append(None))
    with torch.inference_mode():
        vars(model).pop("_cache", None)
        found = model.generate(tiny_models.TOKENS.cuda(), **settings)
    assert torch.equal(torch.cat(found.logits), torch.cat(expected.logits))
    assert len(calls) == (3 if is_replayed else 12)


@pytest.mark.parametrize("kind", ["gpt_oss", "mamba"])
def test_caches_that_count_in_python_are_not_replayed(saved, kind):
    assert not graphs.can_replay(sprat.load(saved(kind), device="cuda"), 32)
