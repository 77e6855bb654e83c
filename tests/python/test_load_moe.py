"""`sprat.load` on mixture-of-experts models, against transformers on the same weights."""

import copy

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.models.mixtral import modeling_mixtral

import sprat
import tiny_models
from sprat.hosts.transformers import routers
from support import checkpoint_folders, edited_copy, has_experts, is_whole, relative_error
from tiny_models import MOE_CONFIGS, TOKENS

EXPERTS = "model.layers.1.mlp.experts"
ROLES = ("gate", "up", "down")


def assert_same_logits(model, dense):
    """Rounding may flip a near tie between experts. On a GPU, `dense` follows a few such flips."""
    routings, flips = {}, []

    def follow(path, x, ids, weights):
        found_ids, found_weights = (tensor.cpu() for tensor in routings[path][1:])
        flipped = (found_ids.sort().values != ids.sort().values).any(1, keepdim=True)
        flips.append(int(flipped.sum()))
        return x, found_ids.long().where(flipped, ids), found_weights.where(flipped, weights)

    for path, module in model.named_modules():
        if isinstance(module, sprat.Moe):
            module.register_forward_pre_hook(lambda _, args, p=path: routings.update({p: args}))
            twin = dense.get_submodule(path)
            twin.register_forward_pre_hook(lambda _, args, p=path: follow(p, *args))
    found = model(TOKENS.to(model.device)).logits
    assert relative_error(found, dense(TOKENS).logits) <= (2e-2 if found.is_cuda else 1e-2)
    assert flips
    assert sum(flips) <= (2 if found.is_cuda else 0)


def matrices_of(experts):
    """Views [expert, outputs, inputs] of the gate, up and down in transformers' module."""
    gate_up, down = experts.gate_up_proj, experts.down_proj
    if type(experts).__name__ == "GptOssExperts":
        return gate_up.mT[:, ::2], gate_up.mT[:, 1::2], down.mT
    return *gate_up.chunk(2, 1), down


@torch.no_grad()
def dense_twin(folder):
    """transformers' own model, on the producer's dequantized weights."""
    config = transformers.AutoConfig.from_pretrained(folder)
    del config.quantization_config
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    stored = load_file(folder / "model.safetensors") | load_file(folder / "expected.safetensors")
    path = "model.layers.0.mlp.experts"
    for key, tensor in model.state_dict().items():
        if key not in (f"{path}.gate_up_proj", f"{path}.down_proj"):
            tensor.copy_(stored[key])
    for role, stack in zip(ROLES, matrices_of(model.get_submodule(path)), strict=True):
        for number in range(len(stack)):
            stack[number] = stored[f"{path}.{number}.{role}_proj.weight"]
    return model


@pytest.mark.parametrize("folder", checkpoint_folders(lambda f: has_experts(f) and is_whole(f)))
def test_quantized_checkpoints_give_the_logits_of_transformers(path_device, folder):
    model = sprat.load(folder, device=path_device, activations="wide", dtype=torch.float32)
    assert_same_logits(model, dense_twin(folder))


@pytest.mark.parametrize("kind", MOE_CONFIGS)
def test_unquantized_models_give_the_logits_of_transformers(saved, device, kind):
    model = sprat.load(saved(kind), device=device)
    assert model.sprat_layers[EXPERTS] == ("fp32", "as stored")
    assert all(tensor.ndim < 3 for tensor in model.state_dict().values())
    assert_same_logits(model, tiny_models.build(kind))


@pytest.mark.parametrize("kind", MOE_CONFIGS)
def test_quantizes_experts_and_leaves_routers_alone(saved, device, kind):
    model = sprat.load(saved(kind), quantize="int4-g32", device=device)
    dense = tiny_models.build(kind)
    assert model.sprat_layers[EXPERTS] == ("int4-g32", "quantized at load")
    for path, report in model.sprat_layers.items():
        module = dense.get_submodule(path)
        if path.endswith("shared_expert_gate"):
            assert report == ("fp32", "router or gate")
        elif report.scheme != "fp32":
            is_linear = isinstance(module, torch.nn.Linear)
            for stack in [[module.weight]] if is_linear else matrices_of(module):
                for matrix in stack:
                    matrix.copy_(sprat.quantize(matrix, "int4-g32").dequantize())
    assert_same_logits(model, dense)


def test_stacked_experts_in_shards_and_in_a_narrower_type(tmp_path):
    dense = tiny_models.build("qwen3_moe")
    dense.save_pretrained(tmp_path, save_original_format=False, max_shard_size="300KB")
    assert f"{EXPERTS}.gate_up_proj" in sprat.Checkpoint(tmp_path).unquantized_tensors
    assert_same_logits(sprat.load(tmp_path), dense)
    narrow = sprat.load(tmp_path, dtype="float16")
    assert narrow.sprat_layers[EXPERTS].scheme == "fp16"
    assert relative_error(narrow(TOKENS).logits, dense(TOKENS).logits) <= 1e-2


def test_granite_has_names_of_its_own_for_its_stacks(tmp_path):
    dense = tiny_models.build("granitemoe")
    dense.save_pretrained(tmp_path)
    block = "model.layers.1.block_sparse_moe"
    assert f"{block}.input_linear.weight" in load_file(tmp_path / "model.safetensors")
    assert f"{block}.experts" in sprat.Checkpoint(tmp_path).expert_layers
    assert_same_logits(sprat.load(tmp_path), dense)


@pytest.mark.parametrize("kind", ["qwen3_moe", "deepseek_v3"])
def test_a_quantized_router_is_dequantized(saved, tmp_path, kind):
    router, dense = "model.layers.1.mlp.gate.weight", tiny_models.build(kind)
    codes = (dense.get_parameter(router) * 64).to(torch.float8_e4m3fn)
    dense.get_parameter(router).copy_(codes.float() / 64)
    folder = edited_copy(
        saved(kind),
        tmp_path / "m",
        lambda t: t.update({router: codes, f"{router}_scale": torch.tensor(1 / 64)}),
        lambda c: c.update(quantization_config={"quant_method": "fp8"}),
    )
    assert_same_logits(sprat.load(folder), dense)


@pytest.mark.parametrize(
    ("kind", "changes", "name"),
    [
        ("mixtral", {"hidden_act": "gelu"}, "gelu"),
        ("mixtral", {"hidden_act": "gelu_pytorch_tanh"}, "gelu_tanh"),
        ("gpt_oss", {"swiglu_limit": 0.5}, "gpt_oss"),
    ],
)
def test_the_activation_is_the_modules(tmp_path, kind, changes, name):
    dense = tiny_models.build(kind, **changes)
    dense.save_pretrained(tmp_path)
    model = sprat.load(tmp_path)
    assert model.get_submodule(EXPERTS).activation.name == name
    assert_same_logits(model, dense)


def with_a_gpus_routers(folder):
    model = sprat.load(folder)
    routers.install(model, torch.device("cuda"))
    return model


@pytest.mark.parametrize("kind", MOE_CONFIGS)
def test_routers_choose_in_sprat_and_still_give_their_logits(saved, kind):
    model, dense = with_a_gpus_routers(saved(kind)), tiny_models.build(kind)
    names = {type(module).__name__ for module in model.modules()}
    assert {name[:5] for name in names if name.endswith("Router")} == {"Sprat"}
    assert_same_logits(copy.deepcopy(model), copy.deepcopy(dense))
    if "router_logits" in dense._can_record_outputs:
        found, expected = (m.model(TOKENS, output_router_logits=True) for m in (model, dense))
        assert relative_error(found.router_logits[-1], expected.router_logits[-1]) <= 1e-2


def test_a_router_that_computes_something_else_stays(saved, monkeypatch):
    def doubled(router, x, forward=modeling_mixtral.MixtralTopKRouter.forward):
        logits, weights, ids = forward(router, x)
        return logits, 2 * weights, ids

    monkeypatch.setattr(modeling_mixtral.MixtralTopKRouter, "forward", doubled)
    assert_same_logits(with_a_gpus_routers(saved("mixtral")), tiny_models.build("mixtral"))


def test_experts_that_compute_something_else_are_refused_from_the_config(tmp_path):
    transformers.MixtralConfig(num_hidden_layers=1, hidden_act="mish").save_pretrained(tmp_path)
    with pytest.raises(sprat.Error, match=r"MixtralForCausalLM: .*experts .*none of sprat's"):
        sprat.load(tmp_path)


def test_experts_of_another_kind_are_refused_from_the_config(tmp_path):
    transformers.Llama4TextConfig(num_hidden_layers=1).save_pretrained(tmp_path)
    with pytest.raises(sprat.Error, match=r"Llama4ForCausalLM: .*\(Llama4TextExperts\)"):
        sprat.load(tmp_path)


def drop(part):
    return lambda tensors: [tensors.pop(key) for key in list(tensors) if part in key]


def duplicate(old, new):
    return lambda t: t.update({k.replace(old, new): t[k].clone() for k in t if old in k})


@pytest.mark.parametrize(
    ("kind", "edit", "message"),
    [
        ("qwen3_moe", drop(EXPERTS), f"experts of {EXPERTS} are missing"),
        ("qwen3_moe", drop(f"{EXPERTS}.5."), r"experts\.5: this expert is missing"),
        ("qwen3_moe", drop(f"{EXPERTS}.2."), rf"{EXPERTS}.*\b2\b"),
        ("qwen3_moe", drop(f"{EXPERTS}.2.up_proj"), r"experts\.2: the up projection is missing"),
        ("qwen3_moe", drop("layers.1.mlp.gate."), r"mlp\.gate\.weight is missing"),
        ("qwen3_moe", duplicate(f"{EXPERTS}.5.", f"{EXPERTS}.6."), "found 7 experts, needed 6"),
        ("qwen3_moe", duplicate("layers.1.mlp.experts", "layers.2.mlp.experts"), "unused"),
        ("qwen3_moe", lambda t: t.update({f"{EXPERTS}.0.norm": torch.ones(3)}), r"0\.norm"),
        (
            "qwen3_moe",
            lambda t: t.update({f"{EXPERTS}.{n}.up_proj.bias": torch.ones(96) for n in range(6)}),
            "no bias",
        ),
        (
            "qwen3_moe",
            lambda t: t.update({f"{EXPERTS}.1.up_proj.weight": torch.ones(64, 128)}),
            r"1\.up_proj.*\[64, 128\]",
        ),
        ("mixtral", duplicate("1.block_sparse_moe.experts", "1.mlp.experts"), "both stored"),
        ("gpt_oss", drop(f"{EXPERTS}.down_proj_bias"), r"down_proj\.bias is missing"),
    ],
)
def test_every_tensor_is_accounted_for(saved, tmp_path, kind, edit, message):
    with pytest.raises(sprat.Error, match=message):
        sprat.load(edited_copy(saved(kind), tmp_path / "m", edit))


def test_a_layer_that_the_architecture_ignores_may_have_experts(saved, tmp_path):
    edit = duplicate("layers.1.", "layers.61.")  # For predicting several tokens.
    model = sprat.load(edited_copy(saved("deepseek_v3"), tmp_path / "m", edit))
    assert_same_logits(model, tiny_models.build("deepseek_v3"))
