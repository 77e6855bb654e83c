"""What is fetched for a hub id. A folder stands in for the hub."""

import shutil

import huggingface_hub
import pytest
from huggingface_hub.utils import filter_repo_objects

import sprat
from sprat.tools import quantize_model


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


def test_a_quantized_hub_model_keeps_its_tokenizer_and_notices(saved, tmp_path, monkeypatch):
    hub, snapshot = shutil.copytree(saved("llama"), tmp_path / "hub"), tmp_path / "snapshot"
    kept = ["additional_chat_templates/tool_use.jinja", "tokenizer.model.v3", "bpe.codes"]
    kept += ["source.spm", "NOTICE.md"]
    for name in [*kept, "original/params.json"]:
        (hub / name).parent.mkdir(exist_ok=True)
        (hub / name).write_text(name)

    def download(_name, allow_patterns, ignore_patterns, **_options):
        names = [str(file.relative_to(hub)) for file in hub.rglob("*.*")]
        for name in filter_repo_objects(
            names, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns
        ):
            (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(hub / name, snapshot / name)
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    quantize_model("org/model", tmp_path / "out", "fp8")
    assert [(tmp_path / "out" / name).read_text() for name in kept] == kept
    assert not (snapshot / "original").exists()
