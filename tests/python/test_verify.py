"""`sprat verify`."""

import json
import math

import pytest
import torch
import transformers

import sprat
import tiny_models
from sprat import tools
from support import DATA, checkpoint_folders, edited_copy, is_whole, relative_error

WORDS = [f"w{number}" for number in range(160)]


@pytest.mark.parametrize("activations", ["auto", "declared"])
@pytest.mark.parametrize("folder", checkpoint_folders(is_whole))
def test_producers_checkpoints_have_no_faults(folder, device, activations):
    found = tools.verify(folder, device=device, activations=activations)
    assert (found["faults"], len(found["kernels"]) > 4) == ([], True)


@pytest.mark.parametrize("kind", ["gpt2", "gpt_oss"])
def test_transposed_matrices_equal_themselves(saved, kind):
    found = tools.verify(saved(kind), against=saved(kind))
    assert (found["faults"], {row["error"] for row in found["weights"]}) == ([], {0})


def test_a_fault_is_listed_and_is_a_failure(in_process, saved, tmp_path):
    name = "model.layers.1.mlp.up_proj.weight"
    folder = edited_copy(saved("llama"), tmp_path / "m", lambda t: t[name][3, 5].fill_(math.nan))
    status, text, errors = in_process("verify", folder)
    assert "Faults:\n- model.layers.1.mlp.up_proj: the weight at row 3, column 5 is nan" in text
    assert (status, errors.count("\n")) == (1, 1)
    assert in_process("verify", saved("llama"))[::2] == (0, "")


def test_errors_against_the_original_come_worst_first(saved, tmp_path):
    original, out = saved("mixtral"), tmp_path / "out"
    tools.quantize_model(original, out, "int8-g32", overrides={"*.1.*.experts.2.w3": "int2-g32"})
    found = tools.verify(out, against=original)
    errors = [row["error"] for row in found["weights"]]
    assert (found["faults"], errors) == ([], sorted(errors, reverse=True))
    assert found["weights"][0]["name"].endswith("1.block_sparse_moe.experts.2.w3")
    for row in found["weights"]:
        pair = (sprat.Checkpoint(m).weight(row["name"]).dequantize() for m in (out, original))
        assert row["error"] == pytest.approx(relative_error(*pair))


def test_smoothing_is_told_from_damage(saved, tmp_path):
    def smooth(tensors):
        factors = torch.logspace(-0.5, 0.5, 256)
        tensors["model.layers.0.mlp.up_proj.weight"] /= factors[:, None]
        tensors["model.layers.0.mlp.down_proj.weight"] *= factors

    found = tools.verify(
        edited_copy(saved("llama"), tmp_path / "m", smooth), against=saved("llama")
    )
    assert found["faults"] == []
    for row in found["weights"][:2]:
        assert (row["error"] > 0.5, row["rescaled_error"] < 0.1) == (True, True)


def test_both_perplexities_are_transformers_own(in_process, saved, tmp_path):
    original, out = edited_copy(saved("llama"), tmp_path / "original"), tmp_path / "out"
    tiny_models.save_tokenizer(original, WORDS)
    tools.quantize_model(original, out, "int2-g32")
    tools.quantize_model(out, tmp_path / "dense", "bf16")
    ids = torch.randint(160, (2, 64), generator=torch.Generator().manual_seed(0))
    text = tmp_path / "text.txt"
    text.write_text("\r\n".join(WORDS[token] for token in ids.flatten()), "utf-8-sig")

    arguments = ["verify", out, "--against", original, "--text", text]
    found = json.loads(in_process(*arguments, "--json")[1])["perplexity"]
    assert found["tokens"] == 128
    for key, folder in (("model", tmp_path / "dense"), ("original", original)):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        assert found[key] == pytest.approx(model(ids, labels=ids).loss.exp().item(), rel=5e-4)
    assert f"Perplexity on 128 tokens: {found['model']:.3f}, against" in in_process(*arguments)[1]

    text.write_bytes(b"\xff")
    status, _, errors = in_process(*arguments)
    assert (status, "text.txt: cannot read the text" in errors) == (1, True)


def faults_of(source, tmp_path, tensors=None, config=None, against=None):
    folder = edited_copy(source, tmp_path / "edited", tensors, config)
    return tools.verify(folder, against=against)["faults"]


@pytest.mark.parametrize("change", [torch.reciprocal, lambda scale: scale * 1000])
def test_a_wrong_global_scale_is_no_smoothing(saved, tmp_path, change):
    tools.quantize_model(saved("llama"), tmp_path / "out", "nvfp4")
    name = "model.layers.1.mlp.down_proj.weight_global_scale"
    (fault,) = faults_of(
        tmp_path / "out", tmp_path, lambda t: t[name].copy_(change(t[name])), against=saved("llama")
    )
    assert fault.startswith("model.layers.1.mlp.down_proj: its norm is")


def test_a_far_higher_perplexity_is_a_fault(in_process, saved, tmp_path):
    original = edited_copy(saved("llama"), tmp_path / "original")
    tiny_models.save_tokenizer(original, WORDS)
    loud = edited_copy(original, tmp_path / "loud", lambda t: t["model.norm.weight"].mul_(30))
    (text := tmp_path / "text.txt").write_text(" ".join(WORDS[:64]))
    status, _, errors = in_process("verify", loud, "--against", original, "--text", text)
    assert (status, "its perplexity" in errors, "times the original's" in errors) == (1, True, True)


@pytest.mark.parametrize(
    ("scheme", "name"),
    [
        ("bf16", "model.embed_tokens.weight"),
        ("bf16", "lm_head.weight"),
        ("bf16", "model.layers.1.self_attn.o_proj.weight"),
        ("bf16", "model.layers.1.block_sparse_moe.experts.3.w2.weight"),
        ("int4-g32", "model.layers.1.block_sparse_moe.experts.3.w2.weight_scale"),
        ("nvfp4", "model.layers.1.self_attn.o_proj.weight_scale"),
        ("mxfp4", "model.layers.1.self_attn.o_proj.weight_scale"),
    ],
)
def test_a_tensor_that_was_never_filled_is_a_fault(saved, tmp_path, scheme, name):
    tools.quantize_model(saved("mixtral"), tmp_path / "out", scheme)
    (fault,) = faults_of(tmp_path / "out", tmp_path, lambda t: t[name].view(torch.uint8).zero_())
    assert fault.startswith(f"{name.rpartition('.')[0]}: all its")


def test_some_zeros_are_sound(saved, tmp_path):
    def clear(tensors):
        tensors["model.embed_tokens.weight"][:-1] = 0
        tensors["model.layers.0.block_sparse_moe.gate.weight"].zero_()

    assert faults_of(saved("mixtral"), tmp_path, clear) == []


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("llama", "lm_head.weight"),
        ("llama", "model.layers.1.input_layernorm.weight"),
        ("tied", "model.layers.1.self_attn.k_proj.bias"),
        ("gpt_oss", "model.layers.0.self_attn.sinks"),
    ],
)
def test_a_tensor_that_only_one_model_has_is_a_fault(saved, tmp_path, kind, name):
    (fault,) = faults_of(saved(kind), tmp_path, lambda t: t.pop(name), against=saved(kind))
    assert fault.startswith(name.removesuffix(".weight"))
    assert fault.endswith("of the original is missing")
    if not name.endswith("sinks"):
        assert len(tools.verify(saved(kind), against=tmp_path / "edited")["faults"]) == 1


@pytest.mark.parametrize(
    ("norm", "fault"), [(torch.ones(64), "found the shape [64]"), (torch.zeros(128), "are zero")]
)
def test_a_norm_unlike_the_originals_is_a_fault(saved, tmp_path, norm, fault):
    source, changed = saved("llama"), {"model.norm.weight": norm}
    (found,) = faults_of(source, tmp_path, lambda t: t.update(changed), against=source)
    assert fault in found


def test_a_tied_head_and_buffers_may_be_left_out(saved, tmp_path):
    def add(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(16)

    assert faults_of(saved("tied"), tmp_path, add, against=saved("tied")) == []
    assert tools.verify(saved("tied"), against=tmp_path / "edited")["faults"] == []


def test_the_blocks_are_those_that_the_config_counts(tmp_path):
    source = DATA / "awq-gemm-g128"
    (fault,) = faults_of(source, tmp_path / "a", config=lambda c: c.update(num_hidden_layers=4))
    assert "num_hidden_layers: this counts 4 blocks, but block 1 is not stored" in fault
    more = {f"model.layers.{block}.input_layernorm.weight": torch.ones(128) for block in (1, 2)}
    (fault,) = faults_of(source, tmp_path / "b", lambda tensors: tensors.update(more))
    assert "this counts 1 blocks, but 3 are stored" in fault
