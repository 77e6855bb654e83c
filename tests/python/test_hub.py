"""What is fetched for a hub id. A folder stands in for the hub."""

import shutil

import huggingface_hub
import pytest

import sprat


@pytest.mark.parametrize("name", ["model.safetensors", "gptq_model-4bit-128g.safetensors"])
def test_only_the_weights_that_are_read_are_fetched(saved, tmp_path, monkeypatch, name):
    hub, snapshot = shutil.copytree(saved("llama"), tmp_path / "hub"), tmp_path / "snapshot"
    (hub / "model.safetensors").rename(hub / name)
    (hub / "consolidated.safetensors").write_text("another engine's copy")
    snapshot.mkdir()

    def download(_name, allow_patterns, **_options):
        for pattern in allow_patterns:
            for file in hub.glob(pattern):
                shutil.copy(file, snapshot)
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert "lm_head.weight" in sprat.Checkpoint("org/model").unquantized_tensors
    assert [file.name for file in snapshot.glob("*.safetensors")] == [name]
