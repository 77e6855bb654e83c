"""`sprat inspect`, on folders and on a server that stands in for the hub."""

import json
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest
import torch

import sprat
from sprat import tools
from support import DATA, edited_copy, run_python

AWQ = DATA / "awq-gemm-g128"


def test_the_table_has_a_row_for_each_pattern(in_process):
    status, text, errors = in_process("inspect", AWQ, "--device", "cpu")
    assert (status, errors) == (0, "")
    assert text.startswith(f"{AWQ}: awq, 30 tensors, 143.7 kB\n")
    layer = sprat.Checkpoint(AWQ).linear("model.layers.0.mlp.down_proj")
    (row,) = [re.split("  +", line) for line in text.splitlines() if "down_proj" in line]
    kernels = [layer.launches(tokens)[0].kernel for tokens in (1, 512)]
    assert row[1:] == ["1", "int4-g128-asym", "none", "128x256", "17.0 kB", *kernels]


def test_memory_is_that_of_the_loaded_model(in_process, saved, device):
    found = json.loads(in_process("inspect", saved("mixtral"), "--device", device, "--json")[1])
    model = sprat.load(saved("mixtral"), device=device)
    total = found["memory_per_rank"]["total"]
    assert total == pytest.approx(model.get_memory_footprint(), rel=0.03)
    halved = tools.inspect(saved("mixtral"), device=device, ep=2)["memory_per_rank"]
    assert 2 * halved["experts"] == found["memory_per_rank"]["experts"]


def test_a_refusal_is_listed_and_is_a_failure(in_process, tmp_path):
    folder = edited_copy(AWQ, tmp_path / "m", lambda t: t.pop("model.layers.0.mlp.up_proj.scales"))
    status, text, errors = in_process("inspect", folder)
    assert (status, "down_proj" in text) == (1, True)
    assert "Refused:\n- model.layers.0.mlp.up_proj.scales is missing" in text
    assert errors.startswith("sprat: error: sprat would refuse")
    status, text, _ = in_process("inspect", folder, "--json")
    assert (status, len(json.loads(text)["refusals"])) == (1, 1)


@pytest.mark.parametrize("command", ["inspect", "verify"])
def test_names_stay_text(in_process, tmp_path, command):
    name = "[red]\x1b[2J:smile:\n\u202e[/red]"
    hostile = {f"{name}.weight": torch.ones(2, 2), f"{name}.x.qzeros": torch.ones(1)}
    folder = edited_copy(AWQ, tmp_path / "m", lambda tensors: tensors.update(hostile))
    _, text, errors = in_process(command, folder)
    assert text.count(r"[red]\x1b[2J:smile:\n\u202e[/red]") >= (2 if command == "inspect" else 1)
    assert (text + errors).replace("\n", "").isprintable()
    found = json.loads(in_process(command, folder, "--json")[1])
    assert name in (found.get("refusals") or found["faults"])[0]


def test_a_full_disk_under_the_output_is_one_message():
    with open("/dev/full", "w") as full:  # noqa: PTH123
        command = [sys.executable, "-m", "sprat", "inspect", AWQ]
        result = subprocess.run(
            command, stdout=full, stderr=subprocess.PIPE, text=True, check=False
        )
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert result.stderr.startswith("sprat: error: cannot write the output")


@pytest.mark.parametrize(
    "arguments",
    [
        ["inspect", "/" + "x" * 300],
        ["inspect", "~no-such-user/x"],
        ["quantize", AWQ, "~no-such-user/x", "--scheme", "bf16"],
    ],
)
def test_an_impossible_path_is_one_message(in_process, arguments):
    status, text, errors = in_process(*arguments)
    assert (status, text, errors.count("\n")) == (1, "", 1)


def test_forced_colour_brings_no_progress_bar_into_a_pipe(in_process, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert in_process("verify", AWQ)[::2] == (0, "")


@pytest.mark.slow
def test_torch_is_not_imported():
    result = run_python("-X", "importtime", "-m", "sprat", "inspect", AWQ)
    assert result.returncode == 0, result.stderr
    assert not re.search(r"\| +(torch|transformers|huggingface_hub)$", result.stderr, re.MULTILINE)


@pytest.fixture
def hub(saved, tmp_path, monkeypatch):
    """A folder served as "org/model", and the bytes that have been asked of it."""
    folder, snapshot, asked = tmp_path / "hub", tmp_path / "snapshot", []
    tools.quantize_model(saved("mixtral"), folder, "int4-g32", shard_bytes=200_000)
    snapshot.mkdir()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if not (file := folder / self.path.lstrip("/")).exists():
                return self.send_error(404)
            part = file.read_bytes()[: int(self.headers["Range"].partition("-")[2]) + 1]
            asked.append(len(part))
            self.send_response(206)
            self.send_header("Content-Range", f"bytes 0-{len(part) - 1}/{file.stat().st_size}")
            self.end_headers()
            return self.wfile.write(part)

    def download(_name, allow_patterns, **_options):
        for file in (file for pattern in allow_patterns for file in folder.glob(pattern)):
            shutil.copy(file, snapshot)
        return snapshot

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
        monkeypatch.setattr(
            huggingface_hub, "list_repo_files", lambda *_, **__: [f.name for f in folder.iterdir()]
        )
        monkeypatch.setattr(
            "sprat.hub_headers.hf_hub_url", lambda _, name, **__: f"{address}/{name}"
        )
        monkeypatch.setattr("sprat.hub_headers.build_hf_headers", dict)
        monkeypatch.setattr("sprat.hub_headers._FIRST_BYTES", 100)
        yield folder, asked
        server.shutdown()


def test_only_headers_are_fetched(hub):
    folder, asked = hub
    found = tools.inspect("org/model")
    assert found == tools.inspect(folder)
    assert (found["dialect"], found["refusals"]) == ("compressed-tensors", [])
    assert 0 < sum(asked) < found["bytes"] / 10


def test_damage_on_the_hub_shows_in_the_headers(hub):
    first, second, *_ = sorted(hub[0].glob("*.safetensors"))
    first.unlink()
    second.write_bytes(second.read_bytes()[:-1])
    missing, short = tools.inspect("org/model")["refusals"]
    assert missing.startswith(f"org/model/{first.name}: this shard is missing")
    assert short.startswith(f"org/model/{second.name}: the file is truncated")


def test_a_hub_model_of_pickles_is_refused_as_such(hub):
    for file in hub[0].glob("model*"):
        file.unlink()
    (hub[0] / "pytorch_model.bin").write_text("never read")
    (refusal,) = tools.inspect("org/model")["refusals"]
    assert ("pickle" in refusal, hub[1]) == (True, [])


@pytest.mark.hub
def test_a_published_model(tmp_path):
    arguments = ["-m", "sprat", "inspect", "HuggingFaceTB/SmolLM2-135M-Instruct", "--json"]
    result = run_python(*arguments, HF_HUB_CACHE=str(tmp_path))
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["bytes"] == 2 * 134_515_008
    assert sum(file.stat().st_size for file in tmp_path.rglob("*")) < 10**6
