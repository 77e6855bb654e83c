"""The benchmarks run, and report what they promise. Nothing here judges a speed."""

import csv
import importlib

import pytest
import torch

import tiny_models
from sprat import reference
from support import ROOT, edited_copy, moe_inputs, random_experts, relative_error, run_python

pytestmark = pytest.mark.slow


def checked_rows(script, device, schemes, shape, tmp_path):
    result = run_python(
        ROOT / "bench" / script,
        *("--device", device, "--scheme", ",".join(schemes), "--shape", shape),
        *("--tokens", "1,32", "--rounds", 1, "--footprint", 1, "--csv", tmp_path / "rows.csv"),
    )
    assert result.returncode == 0, result.stdout + result.stderr
    rows = list(csv.DictReader((tmp_path / "rows.csv").read_text().splitlines()))
    assert [row["is_right"] for row in rows] == ["True"] * 2 * len(schemes)
    return rows


def test_linear(device, tmp_path):
    rows = checked_rows("linear.py", device, ["int4-g128", "w8a8", "fp8"], "256x512", tmp_path)
    assert "int4pack" in rows[0]["all_peers_us"]
    assert "_int_mm" in rows[3]["all_peers_us"]
    assert device == "cuda" or "oneDNN" in rows[3]["all_peers_us"]


def test_moe(device, tmp_path):
    rows = checked_rows("moe.py", device, ["int4-g128", "w8a8"], "8x2x256x128", tmp_path)
    assert rows[0]["peer"] != "none"


def test_the_peers_of_experts_compute_the_same_layer(device, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    peers = importlib.import_module("moe_peers")
    experts = {role: torch.stack(listed) for role, listed in random_experts(scheme=None).items()}
    stacks = torch.cat([experts["gate"], experts["up"]], 1), experts["down"]
    stacks = peers.Stacks(*(stack.to(device, torch.bfloat16) for stack in stacks))
    x, ids, weights = moe_inputs(5, device=device)
    expected = reference.moe(x, ids, weights, **experts)
    for peer in (peers.grouped, peers.batched, peers.loop):
        found = peer(stacks, x, peers.Routing(ids, weights.to(x.dtype)))
        assert relative_error(found, expected) <= 2e-2


@pytest.mark.parametrize("library", ["llama_cpp", "kt_kernel"])
def test_optional_peers_compute_the_same_layer(library, monkeypatch):
    pytest.importorskip(library, exc_type=ImportError)
    monkeypatch.syspath_prepend(ROOT / "bench")
    ggml, kt = (importlib.import_module(name) for name in ("ggml", "kt"))
    stacks = [(torch.randn(4, 256, 256) / 16).bfloat16() for _ in range(3)]
    x, (weights, ids) = torch.randn(5, 256).bfloat16(), torch.rand(5, 4).topk(2)
    if library == "llama_cpp":
        packed = [ggml.Matrices(ggml.quantize(stack, "q4_0"), "q4_0", 256) for stack in stacks]
        graph = ggml.moe(packed, x, ids, weights)
        graph()
        found = graph.result()
    else:
        found = torch.empty_like(x)
        kt.Layer("RAWINT4", stacks, (4, 2, 5)).forward(x, ids, weights, found)()
    experts = dict(zip(("gate", "up", "down"), stacks, strict=True))
    # Three products of weights rounded to 4 bits.
    assert relative_error(found, reference.moe(x, ids, weights, **experts)) <= 0.25


def test_model(device):
    result = run_python(
        ROOT / "bench/model.py", "--device", device, "--shape", "tiny", "--tokens", 3
    )
    assert result.returncode == 0, result.stderr
    assert "sprat int4-g128" in result.stdout
    assert device == "cuda" or "output head" in result.stdout


def test_perplexity(saved, tmp_path):
    folder, words = edited_copy(saved("llama"), tmp_path / "m"), [f"w{n}" for n in range(160)]
    tiny_models.save_tokenizer(folder, words)
    (tmp_path / "text").write_text(" ".join(words))
    result = run_python(
        ROOT / "bench/perplexity.py",
        folder,
        tmp_path / "text",
        "--quantize",
        "nvfp4",
        "--window",
        50,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "difference" in result.stdout


def test_deferral(tmp_path):
    words = [f"w{n}" for n in range(160)]
    tiny_models.build("qwen3_moe").save_pretrained(tmp_path)
    tiny_models.save_tokenizer(tmp_path, words)
    (tmp_path / "text").write_text(" ".join(words))
    result = run_python(ROOT / "bench/deferral.py", tmp_path, tmp_path / "text", "--deferred", 1)
    assert result.returncode == 0, result.stderr
    exact, deferring = (float(line.split()[2]) for line in result.stdout.splitlines()[-2:])
    assert deferring > exact == 0


def test_targets(tmp_path):
    key = "scheme,shape,tokens"
    (tmp_path / "targets").write_text(
        f"layer,{key},best_us,target_us\nmoe,fp8,s,1,9,2\nmoe,fp8,s,2,9,2"
    )
    (tmp_path / "rows").write_text(f"{key},sprat_us,peer_us\nfp8,s,1,2,nan\nfp8,s,2,8,4")
    report = run_python(ROOT / "bench/targets.py", tmp_path / "targets", tmp_path / "rows").stdout
    assert ["moe", "fp8", "2.00", "4.00"] in map(str.split, report.splitlines())
    assert "2.00x  fp8 s 2: 8.0 us against 4.0" in report


def test_chart(tmp_path):
    pytest.importorskip("matplotlib")
    rows = "scheme,shape,tokens,peer,speedup\nnvfp4,a,16,bf16,2\nnvfp4,b,16,_int_mm,0.9"
    (tmp_path / "linear.csv").write_text(rows)
    result = run_python(ROOT / "bench/chart.py", tmp_path / "chart.svg", tmp_path / "linear.csv")
    assert result.returncode == 0, result.stderr
    assert all(f">{text}<" in (tmp_path / "chart.svg").read_text() for text in ("nvfp4", "linear"))


def test_loading(device):
    result = run_python(
        ROOT / "bench/loading.py", "--device", device, "--shape", "tiny", "--rounds", 1
    )
    assert result.returncode == 0, result.stderr
    assert all(f"tiny {form}:" in result.stdout for form in ("gptq", "awq", "fp8"))
