"""The `sprat` command, as a user runs it."""

import codecs
import json
import re
from unittest import mock

import pytest
import torch
import transformers

import sprat
import tiny_models
from support import DEVICES, edited_copy, run_python

WORDS = [f"w{number}" for number in range(160)]
TEMPLATE = "w7 {{ messages[0].content }}{% if add_generation_prompt %} w8{% endif %}"


def sprat_command(*arguments):
    return run_python("-m", "sprat", *arguments)


@pytest.fixture
def talker(saved, tmp_path):
    folder = edited_copy(saved("llama"), tmp_path / "talker")
    tiny_models.save_tokenizer(folder, WORDS, TEMPLATE)
    return folder


def continuation(prompt, count, kind="llama"):
    ids = tiny_models.build(kind).generate(torch.tensor([prompt]), max_new_tokens=count)
    return " ".join(WORDS[token] for token in ids[0, len(prompt) :])


@pytest.mark.slow
def test_streams_an_answer_and_reports_the_speed(talker):
    result = sprat_command("run", talker, "w3 w4", "--max-tokens", 6, "--quantize", "int4-g32")
    assert result.returncode == 0, result.stderr
    assert re.fullmatch(r"(w\d+\s){6}", result.stdout)
    assert f"on {DEVICES[-1]}" in result.stderr
    assert "14 int4-g32 (quantized at load), 1 fp32 (output head)" in result.stderr
    assert re.search(r"6 tokens at [\d.]+ tokens/s, after a prompt of 4", result.stderr)


@pytest.mark.slow
def test_a_mistake_is_one_line_without_a_traceback(talker):
    (talker / "model.safetensors").write_bytes(b"not a model")
    result = sprat_command("run", talker, "w3")
    assert (result.returncode, result.stdout) == (1, "")
    assert re.fullmatch(r"sprat: error: .*model\.safetensors.*\n", result.stderr)


def test_the_chat_template_wraps_the_prompt(in_process, talker):
    _, text, _ = in_process("run", talker, "w3 w4", "--max-tokens", 5, "--device", "cpu")
    assert text == continuation([7, 3, 4, 8], 5) + "\n"


def test_byte_order_marks_and_windows_line_ends_change_nothing(in_process, talker):
    for file in [*talker.glob("*.json"), talker / "chat_template.jinja"]:
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n"))
    _, text, _ = in_process("run", talker, "w3 w4", "--max-tokens", 5, "--device", "cpu")
    assert text == continuation([7, 3, 4, 8], 5) + "\n"


@pytest.mark.parametrize(
    "settings",
    [{"num_beams": 4, "num_return_sequences": 2}, {"do_sample": True, "temperature": 0.0}],
)
def test_the_models_settings_give_one_answer(in_process, talker, settings):
    (talker / "generation_config.json").write_text(json.dumps(settings))
    _, text, _ = in_process("run", talker, "w3 w4", "--max-tokens", 5, "--device", "cpu")
    assert text == continuation([7, 3, 4, 8], 5) + "\n"


def test_a_model_that_overflows_writes_no_text(in_process, talker, tmp_path):
    folder = edited_copy(talker, tmp_path / "m", lambda t: t["model.norm.weight"].fill_(1e6))
    status, text, notes = in_process("run", folder, "w3", "--dtype", "float16")
    assert (status, text) == (1, "")
    assert "try --dtype bfloat16" in notes


def test_runs_a_model_with_experts(in_process, saved, tmp_path):
    folder = edited_copy(saved("mixtral"), tmp_path / "m")
    tiny_models.save_tokenizer(folder, WORDS)
    status, text, _ = in_process("run", folder, "w3 w4", "--max-tokens", 5, "--device", "cpu")
    assert (status, text) == (0, f"w3 w4 {continuation([3, 4], 5, 'mixtral')}\n")


def test_without_a_template_the_prompt_is_continued(in_process, talker):
    _, text, _ = in_process("run", talker, "w3 w4", "--max-tokens", 5, "--device", "cpu", "--raw")
    assert text == f"w3 w4 {continuation([3, 4], 5)}\n"


def test_runs_with_an_fp8_cache(in_process, talker, monkeypatch):
    store = mock.Mock(wraps=sprat.kv_cache.store)
    monkeypatch.setattr(sprat.kv_cache, "store", store)
    status, text, _ = in_process("run", talker, "w3", "--max-tokens", 3, "--kv-cache", "fp8")
    assert (status, len(text.split())) == (0, 3)
    assert store.call_count == 3 * 2 * 2  # Steps, layers, and keys and values.


def test_a_seed_repeats_sampling(in_process, talker):
    def sample(seed):
        return in_process(
            "run", talker, "w3", "--max-tokens", 8, "--temperature", 1, "--seed", seed
        )

    assert sample(1)[1] == sample(1)[1] != sample(2)[1]


def test_stops_at_the_end_of_the_context(in_process, talker):
    status, _, notes = in_process("run", talker, "w3 " * 60)
    assert status == 0
    assert "\n2 tokens at" in notes


def test_a_model_cannot_control_the_terminal(in_process, talker):
    tiny_models.save_tokenizer(talker, [f"\x1b[2J\x9b[red]{word}" for word in WORDS], TEMPLATE)
    _, text, _ = in_process("run", talker, "w3", "--max-tokens", 2)
    assert text.count(r"\x1b[2J\x9b[red]w") == 2


def test_a_checkpoint_cannot_control_the_terminal(in_process, talker, tmp_path):
    extra = {"\x1b]0;title\x07[bold]": torch.ones(1)}
    status, _, notes = in_process(
        "run", edited_copy(talker, tmp_path / "m", lambda t: t.update(extra)), "w3"
    )
    assert status == 1
    assert r"\x1b]0;title\x07[bold]" in notes


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "PROMPT"),
        (["w3", "--max-tokens", "0"], 2, "needed 1 or more"),
        (["w3", "--temperature", "nan"], 2, "needed 0 or more"),
        (["w3", "--activations", "fast"], 2, "invalid choice"),
        (["w3", "--quantize", "int4"], 1, "unknown scheme"),
        (["w3", "--device", "cuda:99"], 1, "cuda:99"),
        (["", "--raw"], 1, "the prompt is empty"),
        (["w3 " * 100], 1, "context is 64"),
    ],
)
def test_wrong_arguments(in_process, talker, arguments, status, message):
    found, text, notes = in_process("run", talker, *arguments)
    assert (found, text) == (status, "")
    assert message in notes


def test_wrong_models(in_process, saved, tmp_path):
    transformers.Llama4TextConfig(num_hidden_layers=1).save_pretrained(tmp_path)
    for model, message in [
        (tmp_path / "absent", "no such folder"),
        (saved("llama"), "found no tokenizer"),
        (saved("gpt2"), "tokenizer"),
        (tmp_path, "Llama4TextExperts"),
    ]:
        status, _, notes = in_process("run", model, "w3")
        assert status == 1
        assert message in notes


@pytest.mark.hub
@pytest.mark.parametrize(
    ("model", "prompt", "expected"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?", "Paris"),
        ("openai-community/gpt2", "One, two, three, four,", " five, six"),
    ],
)
def test_published_models_make_sense(in_process, model, prompt, expected):
    status, text, notes = in_process(
        "run", model, prompt, "--quantize", "int8-g32", "--max-tokens", 12
    )
    assert status == 0, notes
    assert expected in text
