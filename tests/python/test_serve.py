"""`sprat serve` and `sprat doctor`, as a user runs them."""

import json
import os
import signal
import socket
import subprocess
import sys

import openai
import pytest
import transformers
from transformers.cli.serving import model_manager

import sprat
from sprat.cli import doctor, serve
from test_cli import continuation, talker  # noqa: F401 (a fixture)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.mark.slow
def test_the_openai_client_gets_a_streamed_chat_completion(talker):  # noqa: F811
    port = free_port()
    command = [sys.executable, "-m", "sprat", "serve", talker, "--port", str(port)]
    with subprocess.Popen(
        [*command, "--device", "cpu"], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            log = ""
            for line in server.stderr:
                log += line
                if "running on" in line:
                    break
            assert f"http://127.0.0.1:{port}" in log
            assert "Layers: 15 fp32 (as stored)" in log
            client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")
            (model,) = client.models.list()
            request = {"messages": [{"role": "user", "content": "w1 w5"}], "max_tokens": 6}
            stream = client.chat.completions.create(model=model.id, stream=True, **request)
            pieces = [c.choices[0].delta.content for c in stream if c.choices]
            assert len(list(filter(None, pieces))) > 1
            assert "".join(filter(None, pieces)).strip() == continuation([7, 1, 5, 8], 6)
            with pytest.raises(openai.BadRequestError):
                client.chat.completions.create(model=str(talker.parent), **request)
        finally:
            server.send_signal(signal.SIGINT)
            assert "Traceback" not in server.communicate()[1]


def test_mistakes_get_one_message_before_the_model_loads(in_process, talker, tmp_path):  # noqa: F811
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, error = in_process("serve", talker, "--port", taken.getsockname()[1])
    assert (status, error.startswith("sprat: error: cannot listen on 127.0.0.1:")) == (1, True)
    status, _, error = in_process("serve", tmp_path / "absent", "--port", 0)
    assert (status, error) == (1, f"sprat: error: {tmp_path / 'absent'}: no such folder\n")
    assert in_process("serve", talker, "--port", 65536)[0] == 2


def test_a_server_that_would_load_without_sprat_is_refused(in_process, tmp_path, monkeypatch):
    monkeypatch.setattr(model_manager, "ModelLoader", object, raising=False)
    monkeypatch.delitem(sys.modules, "sprat.cli.serving", raising=False)
    status, _, error = in_process("serve", tmp_path, "--port", 0)
    assert (status, error.endswith("its ModelLoader has no _load_model\n")) == (1, True)
    with pytest.raises(sprat.Error, match="has no _load_model"):
        exec(doctor._check_of("transformers"))
    monkeypatch.setattr(serve, "PACKAGES", ("not_installed",))
    assert "serving" not in doctor._check_of("transformers")


@pytest.mark.slow
def test_the_doctor_fails_for_a_host_that_sprat_cannot_use(in_process, tmp_path, monkeypatch):
    files = {
        "sglang-0.4.0.dist-info/METADATA": "Name: sglang\nVersion: 0.4.0\n",
        "sglang/__init__.py": "",
        "sglang/version.py": "__version__ = '0.4.0'\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    status, output, error = in_process("doctor", "--json")
    report = json.loads(output)
    assert (status, error) == (1, "sprat: error: the plugin does not register with sglang\n")
    assert report["cpu_path"] == sprat.kernel_path()
    problem = "found SGLang 0.4.0, but sprat supports sglang>=1.0.1,<1.1"
    assert report["hosts"] == {
        "transformers": {"version": transformers.__version__, "registers": True},
        "sglang": {"version": "0.4.0", "registers": False, "problem": problem},
    }
