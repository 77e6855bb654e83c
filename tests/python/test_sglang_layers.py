"""The adapter on SGLang's layers: each rank's shard, and what model code may do to a layer."""

import sys
from collections import defaultdict
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import sprat
from sglang_layers import (
    EXPERTS,
    InMemory,
    become_rank,
    experts_layer,
    load,
    on_disk,
    run_experts,
    run_linear,
)
from sprat import reference
from support import DATA, DEVICES, moe_inputs, randn, random_experts, random_matrix, relative_error

# isort: split
from sglang.srt.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    QKVParallelLinear,
    RowParallelLinear,
)
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.plugins.hook_registry import HookRegistry, HookType

from sprat.hosts.sglang import hooks

SIZES = [2, 4, 8]
FP8 = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"}}
ATTENTION = "model.layers.0.self_attn"


@pytest.fixture(autouse=True)
def single_rank():
    become_rank()


def quantized(rows, columns, scheme, seed=1):
    return sprat.quantize(random_matrix(rows, columns, seed), scheme)


def fp8_module(name, rows, columns, seed=0, scale=0.01):
    codes = (20 * randn(rows, columns, seed=seed)).to(torch.float8_e4m3fn)
    return {f"{name}.weight": codes, f"{name}.weight_scale": torch.tensor(scale)}


def product(x, weight):
    return x.double() @ weight.as_applied().double().T


def each_rank(checkpoint, layers, tp, **sizes):
    for rank in range(tp):
        become_rank(rank, tp, **sizes)
        yield load(checkpoint, layers)


def assert_divides(weight, tp):
    """As a column-parallel layer and as a row-parallel one."""
    rows, columns = weight.shape
    layers = {
        "column": partial(ColumnParallelLinear, columns, rows, bias=False),
        "row": partial(RowParallelLinear, columns, rows, bias=False),
    }
    x = randn(5, columns)
    models = list(each_rank(InMemory(column=weight, row=weight), layers, tp))
    joined = torch.cat([run_linear(model.column, x) for model in models], 1)
    summed = sum(run_linear(m.row, part) for m, part in zip(models, x.chunk(tp, 1), strict=True))
    assert relative_error(joined, product(x, weight)) <= 5e-3
    assert relative_error(summed, product(x, weight)) <= 5e-3
    for model in models:
        assert model.row.quant_method.shard.layer.schemes == (weight.scheme,)


@pytest.mark.parametrize("tp", SIZES)
@pytest.mark.parametrize(
    ("scheme", "rows", "columns"),
    [
        ("int4-g128", 256, 384),
        ("int4-g128", 16, 29568),
        ("int4-g32", 48, 256),
        ("nvfp4", 4304, 1152),
        ("fp8-block", 576, 256),
    ],
)
def test_shards_cut_through_groups_and_odd_widths(scheme, rows, columns, tp):
    assert_divides(quantized(rows, columns, scheme), tp)


@pytest.mark.parametrize("tp", SIZES)
@pytest.mark.parametrize("folder", ["awq-gemm-g128", "gptq-4bit-g32-actorder-asym"])
def test_shards_of_a_producers_weight(folder, tp):
    assert_divides(sprat.Checkpoint(DATA / folder).weight("model.layers.0.mlp.down_proj"), tp)


@pytest.mark.parametrize("tp", SIZES)
@pytest.mark.parametrize("width", [1152, 768, 512])
def test_ranks_of_an_mlp_may_share_a_block_of_scales(width, tp):
    gate, up = (quantized(width, 256, "fp8-block", seed) for seed in (1, 3))
    down = quantized(256, width, "fp8-block", 5)
    layers = {
        "gate_up_proj": partial(MergedColumnParallelLinear, 256, [width, width], bias=False),
        "down_proj": partial(RowParallelLinear, width, 256, bias=False),
    }
    x, total = randn(5, 256), 0
    for model in each_rank(InMemory(gate_proj=gate, up_proj=up, down_proj=down), layers, tp):
        first, second = run_linear(model.gate_up_proj, x).chunk(2, 1)
        total += run_linear(model.down_proj, first * second)
    assert relative_error(total, product(product(x, gate) * product(x, up), down)) <= 1e-2


@pytest.mark.parametrize(("tp", "dp"), [(1, 1), (2, 1), (4, 1), (8, 1), (8, 2), (4, 4)])
def test_heads_follow_attentions_ranks_and_kv_heads_are_replicated(tp, dp):
    formats = {"q": (256, "fp8"), "k": (64, "int4-g32"), "v": (64, "nvfp4"), "g": (256, "mxfp4")}
    stored = {f"{k}_proj": quantized(n, 128, s, ord(k)) for k, (n, s) in formats.items()}
    options = {"bias": False, "parallel_group": "attn_tp"}
    x, ranks = randn(3, 128), tp // dp
    q, k, v, g = (product(x, weight) for weight in stored.values())
    fused = {
        "fused_qkvg_proj": partial(MergedColumnParallelLinear, 128, [256, 64, 64, 256], **options)
    }
    split = {
        "qkv_proj": partial(QKVParallelLinear, 128, 32, 8, 2, **options),
        "g_proj": partial(ColumnParallelLinear, 128, 256, **options),
    }
    for rank, model in enumerate(each_rank(InMemory(**stored), fused, tp, dp=dp)):
        expected = torch.cat([whole.chunk(ranks, 1)[rank % ranks] for whole in (q, k, v, g)], 1)
        assert relative_error(run_linear(model.fused_qkvg_proj, x), expected) <= 5e-3
    for rank, model in enumerate(each_rank(InMemory(**stored), split, tp, dp=dp)):
        own, kv_parts = rank % ranks, min(ranks, 2)
        kv = [whole.chunk(kv_parts, 1)[own * kv_parts // ranks] for whole in (k, v)]
        expected = torch.cat([q.chunk(ranks, 1)[own], *kv], 1)
        assert relative_error(run_linear(model.qkv_proj, x), expected) <= 5e-3
        assert relative_error(run_linear(model.g_proj, x), g.chunk(ranks, 1)[own]) <= 5e-3


def assert_experts_add_up(checkpoint, tp, ep=1, activation="silu", **options):
    experts = {**checkpoint.experts(EXPERTS), "activation": activation}
    hidden, width = experts["down"][0].shape
    x, ids, weights = moe_inputs(6, len(experts["up"]), hidden)
    layers = experts_layer(len(experts["up"]), hidden, width, **options)
    parts = [run_experts(m, x, ids, weights) for m in each_rank(checkpoint, layers, tp, ep=ep)]
    assert {part.dtype for part in parts} == {torch.bfloat16}
    total = sum(part.double() for part in parts)
    assert relative_error(total, reference.moe(x, ids, weights, **experts)) <= 1e-2


@pytest.mark.parametrize("tp", SIZES)
@pytest.mark.parametrize("width", [1856, 192])
def test_experts_cut_through_groups(width, tp):
    assert_experts_add_up(InMemory(random_experts(4, 256, width, "nvfp4")), tp)


@pytest.mark.parametrize("tp", SIZES)
def test_experts_in_act_order(tp, tmp_path):
    tensors, generator = {}, torch.Generator().manual_seed(0)
    words = partial(torch.randint, -(2**31), 2**31, dtype=torch.int32, generator=generator)
    for expert in range(4):
        for role, (n, k) in {"gate": (512, 256), "up": (512, 256), "down": (256, 512)}.items():
            module = {
                "qweight": words((k // 8, n)),
                "qzeros": words((k // 128, n // 8)) & 0x11111111 | 0x66666666,
                "scales": (0.005 + 0.02 * torch.rand(k // 128, n, generator=generator)).half(),
                "g_idx": (torch.randperm(k, generator=generator) // 128).int(),
            }
            tensors |= {f"{EXPERTS}.{expert}.{role}_proj.{key}": t for key, t in module.items()}
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True}
    checkpoint = on_disk(tmp_path, tensors, quantization_config=settings, hidden_act="silu")
    assert_experts_add_up(checkpoint, tp)


@pytest.fixture(scope="module")
def biased_experts():
    first = random_experts(1, 2880, 2880, "mxfp4")
    matrices = [first[role][0] for role in ("gate", "up", "down")]
    experts = {}
    for number, role in enumerate(("gate", "up", "down")):
        experts[role] = [matrices[(number + expert) % 3] for expert in range(4)]
        experts[f"{role}_bias"] = 20 * randn(4, 2880, seed=number)
    return InMemory(experts)


@pytest.mark.parametrize(("tp", "ep"), [(2, 2), (4, 1), (8, 2)])
def test_the_down_bias_of_experts_is_added_once(biased_experts, tp, ep):
    options = {"with_bias": True, "gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0}
    assert_experts_add_up(biased_experts, tp, ep, "gpt_oss", **options)


@pytest.mark.parametrize("ep", SIZES)
def test_each_rank_packs_only_its_experts(ep):
    checkpoint = InMemory(random_experts(8))
    assert_experts_add_up(checkpoint, ep, ep)
    model = load(checkpoint, experts_layer(8, 128, 96))
    assert model.get_submodule(EXPERTS).quant_method.moe.num_experts == 8 // ep


@pytest.mark.parametrize("scaled_by", ["experts", "model", "router"])
def test_routed_scaling_is_applied_once(scaled_by):
    class Block(torch.nn.Module):
        routed_scaling_factor = 2.5

        def add_module(self, name, module):
            module.should_fuse_routed_scaling_factor_in_topk = scaled_by == "router"
            super().add_module(name, module)

    experts, (x, ids, weights) = random_experts(), moe_inputs(6)
    model = load(InMemory(experts), experts_layer(4, 128, 96, routed_scaling_factor=2.5), Block)
    y = run_experts(model, x, ids, weights * (2.5 if scaled_by == "router" else 1))
    if scaled_by == "model":
        y *= model.mlp.routed_scaling_factor
    assert relative_error(y, 2.5 * reference.moe(x, ids, weights, **experts)) <= 1e-2


if "cuda" in DEVICES:

    @pytest.mark.parametrize("gpu_experts", [None, 0, 1, [1, 4, 6], "auto"])
    @pytest.mark.parametrize(("tp", "ep"), [(1, 1), (2, 1), (2, 2)])
    def test_scaled_experts_replay_in_a_graph_wherever_they_are(tp, ep, gpu_experts):
        experts, total, host_bytes = random_experts(8, 256, 1024), 0, 0
        layers = experts_layer(8, 256, 1024, routed_scaling_factor=2.5)
        inputs = moe_inputs(4, 8, 256, seed=7, device="cuda")
        for rank in range(tp):
            become_rank(rank, tp, ep)
            model = load(InMemory(experts), layers, device="cuda", gpu_experts=gpu_experts)
            static, graph = moe_inputs(4, 8, 256, device="cuda"), torch.cuda.CUDAGraph()
            run_experts(model, *static)
            with torch.cuda.graph(graph):
                y = run_experts(model, *static)
            for target, values in zip(static, inputs, strict=True):
                target.copy_(values)
            graph.replay()
            total += y.double()
            host_bytes += model.get_submodule(EXPERTS).quant_method.moe.host_nbytes
        assert relative_error(total, 2.5 * reference.moe(*inputs, **experts)) <= 1e-2
        if gpu_experts == 0:
            whole = sprat.Moe(**experts, device="cuda", gpu_experts=0)
            assert host_bytes == pytest.approx(whole.host_nbytes, rel=0.1)
        assert bool(host_bytes) == (gpu_experts not in (None, "auto"))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"swiglu_limit": 0.5}, sprat.Activation("silu", 0.5)),
        ({"gemm1_alpha": 1.2, "gemm1_clamp_limit": 2, "gemm1_beta": 1.0}, ("gpt_oss", 2, 1.2)),
        ({"activation": "situ", "gemm1_alpha": 2, "gemm1_clamp_limit": 3}, ("situ", 0, 1, 2, 3)),
        ({"activation": "situ"}, ("situ", 0, 1, 4, 0)),
        ({"activation": "gelu_tanh"}, ("gelu_tanh",)),
        ({"activation": "relu2", "is_gated": False}, ("relu2",)),
        ({"apply_router_weight_on_input": True}, ("silu",)),
    ],
)
def test_experts_compute_the_models_function(options, expected):
    experts, (x, ids, weights) = random_experts(), moe_inputs(6)
    if not options.get("is_gated", True):
        experts["gate"] = None
    y = run_experts(load(InMemory(experts), experts_layer(4, 128, 96, **options)), x, ids, weights)
    experts["weight_on_input"] = options.get("apply_router_weight_on_input", False)
    truth = reference.moe(x, ids, weights, **experts, activation=sprat.Activation(*expected))
    assert relative_error(y, truth) <= 1e-2


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        ((4, 128, 96), {"activation": "mish"}, "no activation 'mish'"),
        ((4, 128, 96), {"no_combine": True, "inplace": False}, "no_combine=True"),
        ((4, 128, 96), {"gemm1_clamp_limit": 7.0}, "gemm1_clamp_limit=7.0"),
        ((4, 128, 96), {"is_gated": False}, "is_gated=False"),
        ((5, 128, 96), {"num_fused_shared_experts": 1}, "--disable-shared-experts-fusion"),
        ((4, 128, 96), {"with_bias": True}, "bias is missing"),
        ((2, 128, 96), {}, "found 4 experts, needed 2"),
        ((4, 128, 128), {}, r"found the shape \[128, 96\], needed \[128, 128\]"),
    ],
)
def test_other_experts_are_refused_by_name(sizes, options, message):
    with pytest.raises(sprat.Error, match=message):
        load(InMemory(random_experts()), experts_layer(*sizes, **options))


def test_an_unknown_tensor_among_experts_that_run_is_an_error(tmp_path):
    tensors = {f"{EXPERTS}.0.{role}_proj.weight": randn(8, 8) for role in ("gate", "up", "down")}
    checkpoint = on_disk(tmp_path, tensors | {f"{EXPERTS}.0.turn": randn(8)}, hidden_act="silu")
    with pytest.raises(sprat.Error, match=r"0\.turn: unknown tensor"):
        load(checkpoint, experts_layer(1, 8, 8))


def test_missing_experts_are_named():
    with pytest.raises(sprat.Error, match=f"experts of {EXPERTS} are missing"):
        load(InMemory(), experts_layer(4, 128, 96))


@pytest.mark.parametrize("name", ["kv_b_proj", "q_b_proj", "f_a_proj", "f_b_proj", "b_proj"])
def test_matrices_that_models_read_are_dense(name):
    weight = quantized(768, 128, "int4-g32")
    become_rank(1, 2)
    model = load(InMemory(**{name: weight}), {name: partial(ColumnParallelLinear, 128, 768, False)})
    matrix = model.get_submodule(name).weight.data
    assert type(matrix) is torch.Tensor
    assert torch.equal(matrix, weight.dequantize()[384:])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_packed_layer_shows_the_activation_type_and_the_logical_matrix(dtype):
    weight = quantized(256, 512, "fp8")
    become_rank(1, 2)
    torch.set_default_dtype(dtype)
    try:
        model = load(
            InMemory(o_proj=weight), {"o_proj": partial(RowParallelLinear, 512, 256, False)}
        )
    finally:
        torch.set_default_dtype(torch.float32)
    matrix, expected = model.o_proj.weight, weight.dequantize()[:, 256:].to(dtype)
    assert (matrix.dtype, matrix.shape, list(model.parameters())) == (dtype, (256, 256), [])
    with torch.inference_mode():
        assert torch.equal(matrix.data.t().contiguous(), expected.t())
    with pytest.raises(sprat.Error, match=r"o_proj: .* cannot change"):
        matrix.data.copy_(expected)
    with pytest.raises(sprat.Error, match=r"o_proj: .* kernel of its own"):
        matrix.data_ptr()


def test_inputs_may_be_strided_or_empty():
    layers = {"layer": partial(ColumnParallelLinear, 512, 256, False)}
    layer = load(InMemory(layer=quantized(256, 512, "int4-g128")), layers).layer
    x = randn(7, 576)[:, :512]
    assert torch.equal(run_linear(layer, x), run_linear(layer, x.contiguous()))
    assert run_linear(layer, x[:0]).shape == (0, 256)
    model = load(InMemory(random_experts()), experts_layer(4, 128, 96))
    assert run_experts(model, *(t[:0] for t in moe_inputs(2))).shape == (0, 128)


def attention_tensors():
    tensors = fp8_module(f"{ATTENTION}.q_proj", 128, 64) | fp8_module("mtp.fc", 8, 8)
    tensors |= fp8_module(f"{ATTENTION}.k_proj", 64, 64, seed=1, scale=0.1)
    tensors[f"{ATTENTION}.v_proj.weight"] = randn(64, 64, dtype=torch.bfloat16)
    tensors["visual.proj.weight"] = randn(4, 4)
    tensors |= fp8_module("mtp.layers.0.mlp.experts.1.up_proj", 8, 8)  # Its peers are missing.
    tensors["mtp.layers.0.mlp.experts.1.rotation"] = randn(4)
    for name, rows in {"q": 128, "k": 64, "v": 64}.items():
        tensors[f"{ATTENTION}.{name}_proj.bias"] = randn(rows, seed=ord(name))
    return tensors


def attention_layers(bias=True):
    return {f"{ATTENTION}.qkv_proj": partial(QKVParallelLinear, 64, 32, 4, 2, bias=bias)}


def test_parts_keep_their_formats_and_biases_and_unused_tensors_are_no_error(tmp_path):
    tensors, x = attention_tensors(), randn(3, 64)
    layer = load(on_disk(tmp_path, tensors, **FP8), attention_layers()).get_submodule(
        f"{ATTENTION}.qkv_proj"
    )
    parts = run_linear(layer, x).split([128, 64, 64], 1)
    for name, found, scale in zip("qkv", parts, (0.01, 0.1, 1), strict=True):
        matrix, bias = (tensors[f"{ATTENTION}.{name}_proj.{leaf}"] for leaf in ("weight", "bias"))
        assert relative_error(found, x @ (scale * matrix.float()).T + bias) <= 5e-3


@pytest.mark.parametrize(
    ("removed", "added", "bias", "message"),
    [
        ("k_proj", None, True, r"qkv_proj.bias: the checkpoint lacks"),
        ("k_proj.weight", None, True, r"qkv_proj: .* no weight for rows 128 to 191"),
        ("k_proj.weight_scale", None, True, r"k_proj"),
        ("q_proj.bias", None, True, r"qkv_proj.bias: the checkpoint lacks"),
        ("nothing", "q_proj.rotation", True, r"q_proj.rotation"),
        ("nothing", None, False, r"_proj.bias is stored, but"),
    ],
)
def test_a_missing_or_unknown_tensor_is_an_error(tmp_path, removed, added, bias, message):
    tensors = {name: t for name, t in attention_tensors().items() if removed not in name}
    if added:
        tensors[f"{ATTENTION}.{added}"] = randn(4)
    with pytest.raises(sprat.Error, match=message):
        load(on_disk(tmp_path, tensors, **FP8), attention_layers(bias))


def test_cache_scales_reach_the_attention_of_their_layer_only_for_an_fp8_cache(tmp_path):
    tensors = {}
    for layer, scale in ((0, 0.5), (1, 0.125)):
        module = f"model.language_model.layers.{layer}.self_attn"
        for name, factor in (("k", 1), ("v", 3)):
            tensors |= fp8_module(f"{module}.{name}_proj", 8, 8)
            tensors[f"{module}.{name}_proj.{name}_scale"] = torch.tensor(scale * factor)

    def attention(quant_config, prefix):
        return RadixAttention(4, 32, 1.0, 2, layer_id=1, quant_config=quant_config)

    path = "model.layers.1.self_attn.attn"
    checkpoint = on_disk(tmp_path, tensors, **FP8)
    layer = load(checkpoint, {path: attention}, scales_cache=True).get_submodule(path)
    assert (layer.k_scale.item(), layer.v_scale.item()) == (0.125, 0.375)
    layer = load(checkpoint, {path: attention}).get_submodule(path)
    assert (layer.k_scale, layer.v_scale) == (None, None)


@pytest.mark.parametrize(
    "pack",
    [
        lambda weight: torch._utils._flatten_dense_tensors([weight, weight]),
        lambda weight: setattr(weight, "data", torch.empty(64, 64)),
    ],
)
def test_a_model_that_packs_its_own_experts_is_refused(pack):
    def expert(**host):
        pack(RowParallelLinear(64, 64, False, **host).weight)

    with pytest.raises(sprat.Error, match=r"down_proj: .* packs its own experts, .* not support"):
        load(InMemory(down_proj=quantized(64, 64, "fp8")), {"down_proj": expert})


def test_a_late_hook_is_applied_or_raises(monkeypatch):
    monkeypatch.setattr(HookRegistry, "_hooks", defaultdict(list))
    monkeypatch.setattr(HookRegistry, "_patched", set())
    monkeypatch.setitem(sys.modules, "host", SimpleNamespace(free=lambda: 0, taken=lambda: 0))
    HookRegistry.register("host.taken", lambda result: 1, HookType.AFTER)
    HookRegistry.apply_hooks()
    ours = dict.fromkeys(["host.free", "host.absent"], lambda result: 2)
    for _ in range(2):
        with pytest.raises(sprat.Error, match=r"could not apply sprat's hook to host\.absent"):
            hooks.apply_now(HookType.AFTER, ours)
    assert HookRegistry._patched == {"host.taken", "host.free"}
    with pytest.raises(sprat.Error, match=r"another plugin has already patched host\.taken"):
        hooks.apply_now(HookType.AFTER, {"host.taken": lambda result: 2})


@pytest.mark.parametrize("tp", [1, 4])
def test_quantizing_at_load_gives_the_same_weights_at_any_size(tmp_path, tp):
    matrix, x = random_matrix(256, 384), randn(3, 384)
    checkpoint = on_disk(tmp_path, {"down_proj.weight": matrix})
    layers, total = {"down_proj": partial(RowParallelLinear, 384, 256, False)}, 0
    for rank in range(tp):
        become_rank(rank, tp)
        model = load(checkpoint, layers, quantize="int4-g128")
        total += run_linear(model.down_proj, x.chunk(tp, 1)[rank])
    assert relative_error(total, product(x, sprat.quantize(matrix, "int4-g128"))) <= 5e-3
    with pytest.raises(sprat.Error, match="never rounded twice; unset SPRAT_QUANTIZE"):
        load(InMemory(), {}, quantize="int4-g128")
