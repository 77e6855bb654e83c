"""`sprat verify`."""

import json
import math

import pytest
import torch
import transformers

import sprat
import tiny_models
from sprat import tools
from support import checkpoint_folders, edited_copy, is_whole, relative_error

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
