"""`sprat.load` against transformers on the same weights."""

import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import sprat
import tiny_models
from support import (
    DATA,
    checkpoint_folders,
    edited_copy,
    has_experts,
    is_whole,
    relative_error,
    run_python,
)
from tiny_models import TOKENS

GPTQ = DATA / "gptq-4bit-g32-actorder-asym"
UP = "model.layers.0.mlp.up_proj"
NORM = "model.norm.weight"


def assert_same_logits(model, dense):
    found = model(TOKENS.to(model.device)).logits
    assert relative_error(found, dense(TOKENS).logits) <= (2e-2 if found.is_cuda else 1e-2)


def dense_twin(folder):
    """transformers' own model, on the producer's dequantized weights."""
    config = transformers.AutoConfig.from_pretrained(folder)
    vars(config).pop("quantization_config", None)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    stored = load_file(folder / "model.safetensors")
    for key, matrix in load_file(folder / "expected.safetensors").items():
        stored[key] = matrix * stored.get(key.replace(".weight", ".pre_quant_scale"), 1)
    model.load_state_dict({key: stored[key] for key in model.state_dict()})
    return model


@pytest.mark.parametrize("folder", checkpoint_folders(lambda f: is_whole(f) and not has_experts(f)))
def test_quantized_checkpoints_give_the_logits_of_transformers(path_device, folder):
    model = sprat.load(folder, device=path_device, activations="wide", dtype=torch.float32)
    assert not any(isinstance(module, torch.nn.Linear) for module in model.modules())
    assert_same_logits(model, dense_twin(folder))


@pytest.mark.parametrize("kind", tiny_models.CONFIGS)
def test_unquantized_models_give_the_logits_of_transformers(saved, device, kind):
    model = sprat.load(saved(kind), device=device)
    assert isinstance(model.get_output_embeddings(), sprat.Linear)
    assert {report.scheme for report in model.sprat_layers.values()} == {"fp32"}
    assert_same_logits(model, tiny_models.build(kind))


@pytest.mark.parametrize("kind", ["llama", "tied", "gpt2"])
def test_quantizes_all_but_the_head(saved, device, kind):
    model = sprat.load(saved(kind), quantize="int4-g32", device=device)
    dense, reports = tiny_models.build(kind), dict(model.sprat_layers)
    assert reports.pop("lm_head") == ("fp32", "output head")
    assert set(reports.values()) == {("int4-g32", "quantized at load")}
    for path in reports:
        matrix = dense.get_submodule(path).weight
        matrix = matrix.T if kind == "gpt2" else matrix
        matrix.copy_(sprat.quantize(matrix, "int4-g32").dequantize())
    assert_same_logits(model, dense)


def test_narrow_gate_projections_stay_unquantized(tmp_path):
    config = transformers.Qwen3NextConfig(
        vocab_size=160,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=1,
        layer_types=["linear_attention"],
        mlp_only_layers=[0],
        linear_num_key_heads=2,
        linear_num_value_heads=4,
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    reports = sprat.load(tmp_path, quantize="fp8").sprat_layers
    assert {path: report.reason for path, report in reports.items() if report.scheme != "fp8"} == {
        "model.layers.0.linear_attn.in_proj_ba": "narrow projection",
        "lm_head": "output head",
    }


def test_a_stored_head_wins_over_the_tie(saved, tmp_path):
    folder = edited_copy(
        saved("llama"), tmp_path / "m", config=lambda c: c.update(tie_word_embeddings=True)
    )
    assert_same_logits(sprat.load(folder), tiny_models.build("llama"))


def test_a_tied_model_may_store_only_its_head(saved, tmp_path):
    def rename(tensors):
        tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")

    folder = edited_copy(saved("tied"), tmp_path / "m", rename)
    assert_same_logits(sprat.load(folder), tiny_models.build("tied"))


def test_tying_again_changes_nothing(saved):
    model = sprat.load(saved("tied"))
    model.tie_weights()
    assert_same_logits(model, tiny_models.build("tied"))


def test_shards_and_the_generation_config(tmp_path):
    dense = tiny_models.build("llama")
    dense.generation_config.repetition_penalty = 1.5
    dense.save_pretrained(tmp_path, max_shard_size="300KB")
    model = sprat.load(tmp_path)
    assert model.generation_config.repetition_penalty == 1.5
    assert torch.equal(*(m.generate(TOKENS, max_new_tokens=8) for m in (model, dense)))


def test_is_an_ordinary_model_with_no_dense_matrix(tmp_path):
    steps = []
    model = sprat.load(GPTQ, progress=lambda *step: steps.append(step))
    assert type(model) is transformers.LlamaForCausalLM
    assert (model.dtype, model.training) == (torch.float16, False)
    assert model.get_submodule(UP).weight.dtype == torch.float16
    matrices = [name for name, tensor in model.state_dict().items() if tensor.ndim > 1]
    assert matrices == ["model.embed_tokens.weight"]
    assert steps == sorted(steps)
    assert steps[-1][0] == steps[-1][1] > 0
    assert torch.equal(copy.deepcopy(model)(TOKENS).logits, model(TOKENS).logits)
    with pytest.raises(sprat.Error, match="cannot save"):
        model.save_pretrained(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "deepseek_v3"])
def test_decodes_from_one_compiled_graph(saved, kind):
    model = sprat.load(saved(kind), quantize="int4-g32")
    config = transformers.CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
    config._compile_all_devices = True
    compiled = model.generate(
        TOKENS, max_new_tokens=5, cache_implementation="static", compile_config=config
    )
    assert torch.equal(compiled, model.generate(TOKENS, max_new_tokens=5))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop(NORM), f"{NORM} is missing"),
        (lambda t: t.pop("lm_head.weight"), "lm_head.weight is missing"),
        (lambda t: t.pop(f"{UP}.scales"), f"{UP}.*scales"),
        (lambda t: [t.pop(key) for key in list(t) if UP in key], f"{UP}.weight is missing"),
        (lambda t: t.update(extra=torch.ones(3)), "extra is stored but unused"),
        (lambda t: t.update({f"{UP}.bias": t[f"{UP}.scales"][0].clone()}), "has no bias"),
        (lambda t: t.update({NORM: torch.ones(5)}), rf"{NORM}: found the shape \[5\]"),
        (lambda t: t[f"{UP}.scales"].fill_(torch.nan), UP),
        (
            lambda t: t.update({k.replace(".0.", ".7."): t[k].clone() for k in t if UP in k}),
            r"layers\.7\.mlp\.up_proj\.weight is stored but unused",
        ),
    ],
)
def test_every_tensor_is_accounted_for(tmp_path, edit, message):
    with pytest.raises(sprat.Error, match=message):
        sprat.load(edited_copy(GPTQ, tmp_path / "m", edit))


@pytest.mark.parametrize("name", [NORM, f"{UP}.weight"])
@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_codes_without_scales_are_not_taken_for_values(saved, tmp_path, name, dtype):
    def narrow(tensors):
        tensors[name] = tensors[name].to(dtype)

    with pytest.raises(sprat.Error, match=name.removesuffix(".weight")):
        sprat.load(edited_copy(saved("llama"), tmp_path / "m", narrow))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"intermediate_size": 512}, r"mlp\.\w+: found the shape"),
        ({"attention_bias": True}, r"_proj\.bias is missing"),
        ({"model_type": "unheard-of"}, "unheard-of"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
    ],
)
def test_a_config_that_does_not_fit(tmp_path, changes, message):
    with pytest.raises(sprat.Error, match=message):
        sprat.load(edited_copy(GPTQ, tmp_path / "m", config=lambda c: c.update(changes)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "fp8"}, "already quantized"),
        ({"quantize": "int4"}, "unknown scheme"),
        ({"activations": "fast"}, "unknown activations"),
        ({"dtype": torch.int8}, "cannot run a model in"),
        ({"device": "auto"}, "unknown device"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(sprat.Error, match=message):
        sprat.load(GPTQ, **options)


def test_an_adapter_is_not_left_out_silently(saved, tmp_path):
    folder = edited_copy(saved("llama"), tmp_path / "m")
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(sprat.Error, match="found an adapter"):
        sprat.load(folder)


def test_quantize_refuses_a_format_that_no_config_declares(saved, tmp_path):
    def store_codes(tensors):
        tensors[f"{UP}.weight"] = (tensors[f"{UP}.weight"] * 512).to(torch.int8)
        tensors[f"{UP}.weight_scale"] = torch.full((256, 1), 1 / 512)

    with pytest.raises(sprat.Error, match=r"already quantized \(w8a8_int8\)"):
        sprat.load(edited_copy(saved("llama"), tmp_path / "m", store_codes), quantize="fp8")


def test_shipped_code_and_pickles_do_not_run(saved, tmp_path):
    def use_own_code(config):
        config.update(model_type="custom", auto_map={"AutoConfig": "custom.Config"})

    folder = edited_copy(saved("llama"), tmp_path / "code", config=use_own_code)
    (folder / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(sprat.Error, match="trust_remote_code"):
        sprat.load(folder)
    assert not (tmp_path / "ran").exists()

    folder = edited_copy(saved("llama"), tmp_path / "pickle")
    torch.save(tiny_models.build("llama").state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(sprat.Error, match="safetensors"):
        sprat.load(folder)


_MEASURE_PEAK = """
import json, re, sys, sprat
def resident(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
sprat.load(sys.argv[1], quantize="int4-g128")
before = resident("VmRSS")
open("/proc/self/clear_refs", "w").write("5")
model = sprat.load(sys.argv[2], quantize="int4-g128")
print(json.dumps([resident("VmHWM") - before, model.get_memory_footprint()]))
"""


@pytest.mark.slow
@pytest.mark.rss
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mixtral"])
def test_loading_peaks_near_the_final_size(saved, tmp_path, model_type):
    sizes = {"hidden_size": 768, "intermediate_size": 2048, "num_attention_heads": 12}
    if model_type == "mixtral":
        sizes |= {"intermediate_size": 512, "num_key_value_heads": 2}
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=2048, num_hidden_layers=12, **sizes
    )
    with torch.device("meta"):
        dense = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for parameter in dense.to_empty(device="cpu").requires_grad_(False).parameters():
        parameter.fill_(0.5)
    dense.save_pretrained(tmp_path)
    dense_bytes = dense.get_memory_footprint()

    result = run_python("-c", _MEASURE_PEAK, saved(model_type), tmp_path)
    assert result.returncode == 0, result.stderr
    peak, final = json.loads(result.stdout)
    assert final < 0.35 * dense_bytes
    assert peak <= 1.1 * final + dense_bytes / 12


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (sprat.load, "needed a folder or a hub id"),
        (lambda _: sprat.load(""), "needed a folder or a hub id"),
        (lambda _: sprat.load(GPTQ, device=None), "use cpu, cuda or cuda:N"),
        (lambda checkpoint: checkpoint.weight(0), "no module of this name"),
        (lambda checkpoint: checkpoint.moe(0), "no routed experts"),
        (lambda _: sprat.reference.linear(torch.eye(2), [1.0, 2.0]), "a list, needed a tensor"),
    ],
)
def test_arguments_of_the_wrong_type(mistake, message):
    with pytest.raises(sprat.Error, match=message):
        mistake(sprat.Checkpoint(GPTQ))
