"""Checkpoints that the real producers packed, against the weights that they say are in them."""

import json

import pytest
import torch
from safetensors.torch import load_file

import sprat
from support import (
    DATA,
    assert_meets_contract,
    checkpoint_folders,
    edited_copy,
    randn,
    relative_error,
)

AWQ = DATA / "awq-gemm-g128"
Q = "model.layers.0.self_attn.q_proj"


def test_the_repository_has_its_own_checkpoints():
    assert any(folder.id.startswith("data-") for folder in checkpoint_folders())


@pytest.mark.parametrize("folder", checkpoint_folders())
def test_dequantizes_to_the_expected_weights(folder):
    checkpoint, expected = sprat.Checkpoint(folder), load_file(folder / "expected.safetensors")
    assert {f"{module}.weight" for module in checkpoint.modules} == set(expected)
    for module in checkpoint.modules:
        found = checkpoint.weight(module).dequantize()
        torch.testing.assert_close(found, expected[f"{module}.weight"], rtol=1e-6, atol=0)


@pytest.mark.parametrize("folder", checkpoint_folders())
def test_layers_meet_the_contract(path_device, folder):
    checkpoint = sprat.Checkpoint(folder)
    for module in checkpoint.modules:
        weight, bias = checkpoint.weight(module), checkpoint.bias(module)
        for activations, tokens in (("wide", 9), ("declared", 9), ("auto", 70)):
            layer = checkpoint.linear(module, path_device, activations)
            x = randn(tokens, weight.shape[1], dtype=torch.bfloat16, device=path_device)
            assert_meets_contract(layer, [weight], x, bias)


@pytest.mark.parametrize("folder", checkpoint_folders())
def test_shards_cut_through_groups_add_up(device, folder):
    checkpoint = sprat.Checkpoint(folder)
    weight = checkpoint.weight(checkpoint.modules[0])
    x = randn(16, weight.shape[1], device=device)
    shards = [
        sprat.Linear(weight[:, cut], device=device, activations="wide")(x[:, cut])
        for cut in (slice(None, 40), slice(40, None))
    ]
    whole = sprat.Linear(weight, device=device, activations="wide")(x)
    assert relative_error(sum(shards), whole) <= 5e-3


def test_gives_the_config_biases_and_other_tensors():
    checkpoint, stored = sprat.Checkpoint(str(AWQ)), load_file(AWQ / "model.safetensors")
    assert checkpoint.dialect == "awq"
    assert checkpoint.config == json.loads((AWQ / "config.json").read_text())
    assert torch.equal(checkpoint.bias(Q), stored[f"{Q}.bias"].float())
    assert not any(name.startswith(Q) for name in checkpoint.unquantized_tensors)
    for name, tensor in stored.items():
        assert torch.equal(checkpoint.tensor(name), tensor)


def test_a_weight_outlives_its_checkpoint():
    weight = sprat.Checkpoint(AWQ).weight(Q)[3:9]
    expected = load_file(AWQ / "expected.safetensors")[f"{Q}.weight"][3:9]
    torch.testing.assert_close(weight.dequantize(), expected)


def test_wrong_names(tmp_path):
    for model, message in [
        (tmp_path / "absent", "no such folder"),
        ("./absent", "no such folder"),
        (AWQ / "config.json", "found a file"),
        (tmp_path, "config.json"),
    ]:
        with pytest.raises(sprat.Error, match=message):
            sprat.Checkpoint(model)
    with pytest.raises(sprat.Error, match="no_proj"):
        sprat.Checkpoint(AWQ).weight("no_proj")


def test_a_truncated_file_is_named(tmp_path):
    file = edited_copy(AWQ, tmp_path / "cut") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(sprat.Error, match=r"model\.safetensors"):
        sprat.Checkpoint(file.parent)


def test_a_message_may_quote_bytes_that_are_not_text(tmp_path):
    folder = edited_copy(AWQ, tmp_path / "binary")
    (folder / "config.json").write_bytes(b'{"a": "\xff\xfe"}')
    with pytest.raises(sprat.Error, match=r"config\.json"):
        sprat.Checkpoint(folder)
