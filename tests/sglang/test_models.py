"""Whole models, loaded as one rank would, against SGLang's own loading of dense weights."""

import json
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from sglang.srt import runtime_context
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.model_executor.model_runner_components import weight_updater
from sglang.srt.model_loader import get_model
from sglang.srt.plugins import load_plugins
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.server_args import ServerArgs

import checkpoints
import sprat
import tiny_models
from sprat import reference
from sprat.hosts import sglang as plugin
from sprat.hosts.sglang import ktransformers
from sprat.hosts.sglang.methods import SpratLinearMethod
from support import (
    checkpoint_folders,
    edited_copy,
    has_experts,
    is_whole,
    moe_inputs,
    randn,
    relative_error,
)
from test_load import dense_twin

load_plugins()


def load(folder, quantization="sprat", rank=0, dtype="float32", is_draft=False, **arguments):
    runtime_context.reset_context()
    runtime_context.publish(
        ServerArgs(model_path="dummy", device="cpu", **arguments),
        role="test",
        ranks=runtime_context.SpawnRanks(world_rank=rank),
    )
    parallel = runtime_context.get_parallel()
    groups = {
        f"{name}_group": SimpleNamespace(
            rank_in_group=getattr(parallel, f"{name}_rank"),
            world_size=getattr(parallel, f"{name}_size"),
            is_first_rank=True,
            is_last_rank=True,
            cpu_group=None,
        )
        for name in ("tp", "attn_tp", "pp", "moe_tp", "moe_ep")
    }
    parallel.override_permanently(**groups)
    config = ModelConfig(
        str(folder),
        quantization=quantization,
        dtype=dtype,
        language_model_only=True,
        is_draft_model=is_draft,
    )
    load_config = LoadConfig(load_format=arguments.get("load_format", "auto"))
    with mock.patch("torch.cuda.Stream"):  # Kimi-K3 makes some on any device.
        return get_model(
            model_config=config, load_config=load_config, device_config=DeviceConfig("cpu")
        )


def assert_same_linear_layers(model, dense):
    """Returns the last words of the names of those that sprat runs."""
    packed = set()
    for path, layer in model.named_modules():
        if isinstance(layer, LinearBase) and "_proj" in path and "res_proj" not in path:
            twin = dense.get_submodule(path)
            x = randn(3, twin.weight.shape[1], dtype=twin.weight.dtype)
            found, expected = (
                each.quant_method.apply(each, x, each.bias) for each in (layer, twin)
            )
            assert relative_error(found, expected) <= 1e-2, path
            if isinstance(layer.quant_method, SpratLinearMethod):
                assert not {"fp32", "bf16"} & set(layer.quant_method.shard.layer.schemes), path
                packed.add(path.rpartition(".")[2])
    return packed


@pytest.fixture(autouse=True)
def wide(monkeypatch):
    monkeypatch.setenv("SPRAT_ACTIVATIONS", "wide")


@pytest.fixture(scope="module")
def kimi_k3(tmp_path_factory):
    return checkpoints.kimi_k3(tmp_path_factory.mktemp("kimi_k3"))


@pytest.mark.parametrize("folder", checkpoint_folders(lambda f: is_whole(f) and not has_experts(f)))
def test_every_dialect_loads_with_replicated_kv_heads(folder, tmp_path):
    dense_twin(folder).save_pretrained(tmp_path)
    model, dense = load(folder, rank=3, tp_size=4), load(tmp_path, None, rank=3, tp_size=4)
    for path, layer in model.named_modules():
        if isinstance(layer, LinearBase):
            twin = dense.get_submodule(path)
            x = randn(3, twin.weight.shape[1])
            found, expected = (
                each.quant_method.apply(each, x, each.bias) for each in (layer, twin)
            )
            assert relative_error(found, expected) <= 5e-3, path
    assert relative_error(model.lm_head.weight, dense.lm_head.weight) <= 1e-6


@pytest.mark.parametrize("kind", ["mixtral", "qwen2_moe", "gpt_oss"])
def test_experts_are_found_under_each_naming(kind, tmp_path, monkeypatch):
    tiny_models.build(kind).save_pretrained(tmp_path)
    monkeypatch.setenv("SPRAT_QUANTIZE", "int8-g32")
    checkpoint = sprat.Checkpoint(tmp_path)
    prefix = checkpoint.expert_layers[1]
    stored = checkpoint.experts(prefix)
    x, ids, weights = moe_inputs(5, len(stored["up"]))
    total = 0
    for rank in range(2):
        layer = load(tmp_path, rank=rank, tp_size=2).get_submodule(prefix)
        assert layer.quant_method.moe.schemes == ("int8-g32",)
        routes = StandardTopKOutput(weights, ids.int(), None)
        total += layer.run_moe_core(layer.dispatcher.dispatch(x, routes)).hidden_states.float()
    assert relative_error(total, reference.moe(x, ids, weights, **stored)) <= 2e-2


@pytest.mark.parametrize("ranks", [{}, {"rank": 3, "tp_size": 4, "attn_dp_size": 2, "ep_size": 2}])
def test_kimi_k3_gets_the_truth(kimi_k3, ranks):
    target = "sglang.kernels.ops.attention.fla.kda.precompile_k3_recompute_w_u_kernel"
    with mock.patch(target, return_value=False) as precompile:
        model = load(kimi_k3[0], dtype="bfloat16", **ranks)
    dense = load(kimi_k3[1], None, dtype="bfloat16", **ranks)
    packed = assert_same_linear_layers(model, dense)
    assert packed == {"fused_qkvg_proj", "g_proj", "o_proj", "gate_up_proj", "down_proj"}

    delta, latent = (layer.self_attn for layer in model.language_model.model.layers)
    dense_delta, dense_latent = (layer.self_attn for layer in dense.language_model.model.layers)
    assert precompile.call_args.kwargs["dtype"] == delta.o_proj.weight.dtype == torch.bfloat16
    for found, expected in (
        (delta._bfa_w, dense_delta._bfa_w),
        (delta._bfa_f_b_w, dense_delta._bfa_f_b_w),
        (latent.w_kc, dense_latent.w_kc),
        (latent.w_vc, dense_latent.w_vc),
        (latent.q_b_proj.weight.data, dense_latent.q_b_proj.weight.data),
    ):
        assert type(found.data) is torch.Tensor
        assert torch.equal(found, expected)
    moe = model.language_model.model.layers[1].mlp.experts.quant_method.moe
    assert (moe.activation.name, moe.num_experts) == ("situ", 4 // ranks.get("ep_size", 1))


def test_kimi_k3_with_separate_qkv_and_gate(kimi_k3):
    ranks = {"rank": 1, "tp_size": 4, "attn_dp_size": 2}
    with mock.patch("sglang.srt.models.kimi_k3._qkvg_gate_shard_is_float", return_value=True):
        model, dense = load(kimi_k3[0], **ranks), load(kimi_k3[1], None, **ranks)
    assert {"fused_qkv_proj", "g_proj"} < assert_same_linear_layers(model, dense)


def test_a_draft_takes_its_own_layer_from_the_targets_checkpoint(tmp_path):
    folder, twin = checkpoints.deepseek(tmp_path)

    def add_draft(tensors):
        own = {k.replace(".1.", ".2.", 1): t for k, t in tensors.items() if ".layers.1." in k}
        tensors |= {
            k: (t.float().flip(0) if t.ndim else t).to(t.dtype, copy=True) for k, t in own.items()
        }

    folder = edited_copy(folder, tmp_path / "both", add_draft)
    twin = edited_copy(twin, tmp_path / "twin", add_draft)
    assert load(folder).model.layers[1].mlp.experts.quant_method.moe.name.endswith("1.mlp.experts")
    draft = load(folder, is_draft=True)
    assert draft.model.decoder.mlp.experts.quant_method.moe.name == "model.layers.2.mlp.experts"
    dense = load(twin, None, is_draft=True)
    assert "o_proj" in assert_same_linear_layers(draft.model.decoder, dense.model.decoder)


@pytest.fixture(scope="module")
def with_cache_scales(tmp_path_factory):
    def add_scales(tensors):
        for name, scale in (("k", 0.5), ("v", 0.25)):
            tensors[f"model.layers.0.self_attn.{name}_proj.{name}_scale"] = torch.tensor(scale)

    folder = tmp_path_factory.mktemp("cache_scales")
    tiny_models.build("mixtral").save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    stored, _ = checkpoints.save_pair(folder, load_file(folder / "model.safetensors"), config)
    return edited_copy(stored, folder / "scaled", add_scales)


_DFLASH = {"speculative_algorithm": "DFLASH", "is_draft": True}


@pytest.mark.parametrize(
    ("cache", "drafts_cache", "arguments", "is_scaled"),
    [
        ("auto", None, {}, False),
        ("bf16", None, {}, False),
        ("mxfp8", None, {}, False),
        ("fp8_e4m3", None, {}, True),
        ("fp8_e4m3", "bf16", {}, True),
        ("auto", "fp8_e4m3", {}, False),
        ("fp8_e4m3", None, {"is_draft": True}, True),
        ("fp8_e4m3", "bf16", {"is_draft": True}, False),
        ("auto", "fp8_e4m3", {"is_draft": True}, True),
        ("fp8_e4m3", None, _DFLASH | {"attention_backend": "triton"}, True),
        ("fp8_e4m3", None, _DFLASH | {"attention_backend": "fa4"}, False),
    ],
)
def test_only_an_fp8_cache_gets_scales(
    with_cache_scales, cache, drafts_cache, arguments, is_scaled
):
    caches = {"kv_cache_dtype": cache, "speculative_draft_kv_cache_dtype": drafts_cache}
    attention = load(with_cache_scales, **caches, **arguments).model.layers[0].self_attn.attn
    expected = (0.5, 0.25) if is_scaled else (None, None)
    assert (attention.k_scale, attention.v_scale) == expected
    assert (attention.k_scale_float, attention.v_scale_float) == expected


def test_an_architecture_that_packs_its_own_experts_is_refused(tmp_path):
    folder, _ = checkpoints.glm4(tmp_path)
    first = {"architectures": ["DeepseekForCausalLM"], "moe_layer_freq": 1}
    folder = edited_copy(folder, tmp_path / "v1", config=lambda c: c.update(first))
    with pytest.raises(sprat.Error, match="this architecture packs its own experts"):
        load(folder)


def test_formats_that_sglang_knows_stay_its_own(kimi_k3, tmp_path):
    assert ModelConfig(str(kimi_k3[0])).quantization == "fp8"
    assert ModelConfig(str(kimi_k3[1])).quantization is None
    unknown = {"quantization_config": {"quant_method": "hqq"}}
    folder = edited_copy(kimi_k3[0], tmp_path / "hqq", config=lambda c: c.update(unknown))
    with pytest.raises(ValueError, match="Unknown quantization method: hqq"):
        ModelConfig(str(folder))


@pytest.mark.parametrize(
    "arguments", [{"load_format": "dummy"}, {"enable_lora": True}, {"enable_eplb": True}]
)
def test_options_are_refused_by_name(kimi_k3, arguments):
    with pytest.raises(sprat.Error, match=f"--{next(iter(arguments)).replace('_', '-')}"):
        load(kimi_k3[0], **arguments)


def test_packing_takes_the_ranks_cores_and_gives_them_back(kimi_k3):
    before, seen = torch.get_num_threads(), []
    with (
        mock.patch("sprat.hosts.sglang.loader.threads_of_rank", return_value=before + 1),
        mock.patch("sprat.hosts.sglang.weights.pack") as pack,
    ):
        pack.side_effect = lambda *arguments: seen.append(torch.get_num_threads())
        load(kimi_k3[0])
    assert (seen, torch.get_num_threads()) == ([before + 1], before)


def test_updates_of_weights_are_refused(kimi_k3):
    reason = weight_updater._unsupported_derived_weight_cache_error(load(kimi_k3[0]))
    assert "sprat's weights are packed" in reason


@pytest.mark.parametrize("on_gpu", [0, 3])
def test_kt_flags_run_on_sprat_with_the_scaling_applied_once(tmp_path, on_gpu):
    folder, _ = checkpoints.glm4(tmp_path)
    flags = {"kt_weight_path": str(folder), "kt_method": "FP8", "kt_num_gpu_experts": on_gpu}
    ModelConfig.from_server_args(ServerArgs(str(folder), quantization="sprat", **flags))
    prefix, (x, ids, weights) = "model.layers.1.mlp.experts", moe_inputs(5, 8)
    expected = 2.5 * reference.moe(x, ids, weights, **sprat.Checkpoint(folder).experts(prefix))
    slots = SimpleNamespace(physical_to_logical_map_cpu=torch.arange(8).repeat(2, 1))
    with (  # SGLang's side of these flags assumes a GPU, and a running engine.
        mock.patch("torch.cuda.synchronize"),
        mock.patch("torch.cuda.current_stream"),
        mock.patch("sglang.srt.layers.moe.kt_ep_wrapper.model_config_of"),
        mock.patch(
            "sglang.srt.eplb.expert_location.get_global_expert_location_metadata",
            return_value=slots,
        ),
    ):
        block = load(folder, **flags).get_submodule("model.layers.1.mlp")
        routes = StandardTopKOutput(weights, ids.int(), None)
        y = block.experts.run_moe_core(block.experts.dispatcher.dispatch(x, routes)).hidden_states
    assert block.experts.quant_method.wrapper.moe.num_experts == 8 - on_gpu
    assert relative_error(y * block.routed_scaling_factor, expected) <= 3e-2


def test_the_doctor_checks_the_hook_of_the_kt_flags(monkeypatch):
    monkeypatch.setattr(ktransformers, "install", ktransformers.install.__wrapped__)
    target = "sglang.srt.model_loader.loader._initialize_model"
    plugin.check_registration()
    assert target in HookRegistry._patched
    monkeypatch.setitem(HookRegistry._hooks, target, [])  # So another plugin has patched it.
    with pytest.raises(sprat.Error, match=f"already patched {target}"):
        plugin.check_registration()
