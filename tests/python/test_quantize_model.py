"""`sprat quantize` against the libraries that load what it writes."""

import json
import math
import signal
import subprocess
import sys
import time

import pytest
import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from safetensors.torch import load_file, save_file

import sprat
import tiny_models
from sprat.tools import quantize_model, verify
from support import (
    DATA,
    SCHEMES,
    checkpoint_folders,
    edited_copy,
    is_whole,
    relative_error,
    run_python,
)
from tiny_models import TOKENS


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its inputs are whole groups of every scheme, and its keys are half a block of rows."""
    folder = tmp_path_factory.mktemp("wide")
    sizes = {"hidden_size": 384, "intermediate_size": 384, "num_hidden_layers": 1}
    tiny_models.build("tied", **sizes).bfloat16().save_pretrained(folder)
    return folder


def from_pretrained(folder, **options):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model


def assert_producer_gets_our_weights(folder):
    model = from_pretrained(folder)
    ModelCompressor.from_compression_config(model.config.quantization_config).decompress_model(
        model
    )
    written = sprat.Checkpoint(folder)
    assert written.modules
    for module in written.modules:
        found = model.get_submodule(module).weight
        ours = written.weight(module)
        # It divides NVFP4's scales by the global one first, and we multiply last.
        rtol = 2**-7 if ours.scheme == "nvfp4" else 0
        torch.testing.assert_close(found, ours.dequantize().to(found.dtype), rtol=rtol, atol=0)
    return written


@pytest.mark.parametrize("scheme", SCHEMES)
def test_compressed_tensors_loads_the_same_weights(wide, tmp_path, scheme):
    quantize_model(wide, tmp_path / "out", scheme, shard_bytes=300_000)
    written = assert_producer_gets_our_weights(tmp_path / "out")
    assert [written.weight(module).scheme for module in written.modules] == [scheme] * 7
    module = "model.layers.0.mlp.down_proj"
    rounded = sprat.quantize(sprat.Checkpoint(wide).tensor(f"{module}.weight"), scheme)
    assert torch.equal(written.weight(module).dequantize(), rounded.dequantize())


def test_compressed_tensors_loads_a_mix(saved, tmp_path):
    overrides = {"*.0.mlp.*": "nvfp4", "*.o_proj": "bf16", "*.down_proj": "fp8", "lm_head": "w8a8"}
    quantize_model(saved("llama"), tmp_path / "out", "int4-g32", overrides=overrides)
    written = assert_producer_gets_our_weights(tmp_path / "out")
    schemes = [written.weight(module).scheme for module in written.modules]
    assert {scheme: schemes.count(scheme) for scheme in schemes} == {
        "w8a8": 1, "nvfp4": 3, "fp8": 1, "int4-g32": 8,
    }  # fmt: skip


@pytest.mark.parametrize("kind", ["llama", "tied", "neox", *tiny_models.MOE_CONFIGS])
def test_a_written_model_is_the_one_quantized_as_it_loads(saved, tmp_path, kind):
    quantize_model(saved(kind), tmp_path / "out", "int4-g32")
    expected = sprat.load(saved(kind), quantize="int4-g32")(TOKENS).logits
    assert torch.equal(sprat.load(tmp_path / "out")(TOKENS).logits, expected)

    quantize_model(tmp_path / "out", tmp_path / "back", "bf16")
    plain = from_pretrained(tmp_path / "back", dtype=torch.float32)
    assert relative_error(plain(TOKENS).logits, expected) < 1e-2


# The trimmed sample of gpt-oss has matrices that make no expert, and so no stack.
@pytest.mark.parametrize("folder", checkpoint_folders(lambda f: f != DATA / "mxfp4-gpt-oss"))
def test_bf16_has_the_producers_weights_with_input_scales_folded_in(folder, tmp_path):
    quantize_model(folder, tmp_path / "out", "bf16")
    written, stored = sprat.Checkpoint(tmp_path / "out"), load_file(folder / "model.safetensors")
    assert written.dialect == "none"
    for name, values in load_file(folder / "expected.safetensors").items():
        module = name.removesuffix(".weight")
        expected = values * stored.get(f"{module}.pre_quant_scale", torch.ones(())).float()
        assert written.weight(module).scheme == "bf16"
        torch.testing.assert_close(
            written.weight(module).dequantize(), expected, rtol=2**-8, atol=0
        )


@pytest.mark.parametrize("folder", checkpoint_folders(is_whole))
def test_transformers_runs_what_was_dequantized(folder, tmp_path):
    quantize_model(folder, tmp_path / "out", "bf16")
    assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == "bfloat16"
    expected = sprat.load(folder, activations="wide", dtype="float32")(TOKENS).logits
    plain = from_pretrained(tmp_path / "out", dtype=torch.float32)
    assert relative_error(plain(TOKENS).logits, expected) < 1e-2


@pytest.mark.parametrize("published", [False, True])
def test_transformers_loads_a_vision_language_model(tmp_path, published):
    def nest(tensors):
        """Published checkpoints have one more level in the tower's names."""
        for name in [name for name in tensors if published and "vision_model" not in name]:
            tensors[name.replace("vision_tower.", "vision_tower.vision_model.")] = tensors.pop(name)

    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4}
    sizes["num_hidden_layers"] = 2
    config = transformers.LlavaConfig(
        text_config={"model_type": "llama", "vocab_size": 160, **sizes},
        vision_config={"model_type": "clip_vision_model", "image_size": 16, "patch_size": 8}
        | sizes,
        image_token_index=159,
    )
    torch.manual_seed(0)
    original = transformers.LlavaForConditionalGeneration(config).eval()
    original.save_pretrained(tmp_path / "saved")
    source, out = edited_copy(tmp_path / "saved", tmp_path / "source", nest), tmp_path / "out"
    overrides = {"language*.1.*.q_proj": "bf16", "*.0.*.down_proj": "fp8", "vision*.0.*.fc1": "fp8"}
    quantize_model(source, out, "int8-g32", overrides=overrides)
    assert verify(out, against=source)["faults"] == []
    model, report = type(original).from_pretrained(out, output_loading_info=True)
    assert not any(report.values()), report
    ids = torch.cat([torch.full((1, 4), 159), TOKENS], 1)
    inputs = {"input_ids": ids, "pixel_values": torch.randn(1, 3, 16, 16)}
    assert relative_error(model(**inputs).logits, original(**inputs).logits) < 5e-2


def transformers_gets_the_experts(folder, plain):
    try:
        found = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
    except RuntimeError:
        return False
    return all(
        relative_error(found[name], values) < 1e-2
        for name, values in plain.named_parameters()
        if ".experts." in name
    )


@pytest.mark.parametrize(
    ("kind", "scheme", "overrides", "warns"),
    [
        ("mixtral", "int4-g32", {}, False),
        ("mixtral", "fp8-weight-only", {}, False),
        ("mixtral", "mxfp4", {}, False),
        ("mixtral", "int8-g32", {"*.experts.*": "int4-g32"}, False),
        ("qwen2_moe", "int8-g32", {"*.shared_expert.*": "int4-g32"}, False),
        ("gpt_oss", "int8-g32", {"*.experts.*": "bf16"}, False),
        ("mixtral", "nvfp4", {}, True),
        ("mixtral", "w8a8", {}, True),
        ("mixtral", "int8-g32", {"*.w2": "int4-g32"}, True),
        ("mixtral", "int8-g32", {"*.experts.*": "bf16"}, True),
        ("gpt_oss", "int8-g32", {}, True),
        ("granitemoe", "int8-g32", {}, True),
    ],
)
def test_experts_load_in_transformers_or_get_a_warning(
    in_process, saved, tmp_path, kind, scheme, overrides, warns
):
    out = tmp_path / "out"
    flags = [f"--override={pattern}={other}" for pattern, other in overrides.items()]
    status, _, errors = in_process("quantize", saved(kind), out, "--scheme", scheme, *flags)
    assert (status, "warning" in errors, "SGLang" in errors) == (0, warns, warns)
    ours = sprat.load(out, activations="wide", dtype="float32")(TOKENS).logits
    quantize_model(out, tmp_path / "plain", "bf16")
    plain = from_pretrained(tmp_path / "plain", dtype=torch.float32)
    assert relative_error(ours, plain(TOKENS).logits) < 5e-2
    assert warns != transformers_gets_the_experts(out, plain)


@pytest.mark.parametrize("name", ["model.norm.weight", "model.embed_tokens.weight"])
def test_nan_in_a_copied_tensor_is_refused(saved, tmp_path, name):
    source = edited_copy(
        saved("llama"), tmp_path / "m", lambda t: t[name].view(-1)[99].fill_(math.nan)
    )
    with pytest.raises(sprat.Error, match=f"{name}: element 99 is nan"):
        quantize_model(source, tmp_path / "out", "int4-g32")
    assert list(tmp_path.iterdir()) == [source]


def test_conv1d_layers_are_refused_quantized_and_written_transposed(saved, tmp_path):
    with pytest.raises(sprat.Error, match="Conv1D"):
        quantize_model(saved("gpt2"), tmp_path / "out", "fp8")
    # As a producer would store it: [outputs, inputs].
    module, folder = "transformer.h.0.mlp.c_fc", tmp_path / "int8"
    folder.mkdir()
    codes = torch.randint(-99, 99, (512, 128), dtype=torch.int8)
    tensors = {f"{module}.weight": codes, f"{module}.weight_scale": torch.ones(512, 1)}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text('{"model_type": "gpt2"}')
    quantize_model(folder, tmp_path / "out", "bf16")
    assert torch.equal(
        sprat.Checkpoint(tmp_path / "out").tensor(f"{module}.weight"), codes.T.bfloat16()
    )


def test_the_command_reports_what_it_wrote(in_process, wide, tmp_path):
    arguments = ["--scheme", "fp8", "--override", "*.down_proj=int8-g32"]
    status, text, errors = in_process("quantize", wide, tmp_path / "a", *arguments)
    assert (status, errors) == (0, "")
    assert [line.split(maxsplit=2) for line in text.splitlines()[3:]] == [
        ["6", "fp8", "default"], ["1", "bf16", "embedding or table"], ["1", "int8-g32", "override"],
    ]  # fmt: skip
    status, text, _ = in_process("quantize", wide, tmp_path / "b", *arguments, "--json")
    assert sorted(json.loads(text)["files"]) == sorted(f.name for f in (tmp_path / "b").iterdir())
    status, text, errors = in_process("quantize", wide, tmp_path / "b", *arguments)
    assert (status, text, "exists already" in errors) == (1, "", True)
    assert in_process("quantize", DATA, tmp_path / "c", *arguments, "--override", "fp8")[0] == 2


def hollow_model(folder, gigabytes):
    """Zeros that take no room on the disk, in matrices of a quarter of a gigabyte."""
    entry = {"dtype": "F32", "shape": [2**14, 2**12]}
    header = {
        f"h.{i}.up.weight": entry | {"data_offsets": [i << 28, (i + 1) << 28]}
        for i in range(int(4 * gigabytes))
    }
    text = json.dumps(header).encode()
    folder.mkdir()
    (folder / "config.json").write_text("{}")
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + (len(header) << 28))
    return folder


@pytest.mark.rss
def test_memory_is_a_fraction_of_one_matrix(tmp_path):
    script = """import sys, sprat.tools
sprat.tools.quantize_model(*sys.argv[1:], "int2-g128")
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])"""
    result = run_python("-c", script, hollow_model(tmp_path / "model", 0.75), tmp_path / "out")
    assert int(result.stdout) < 128 * 1024, result.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interruption_leaves_no_model(tmp_path, number):
    model, parent = hollow_model(tmp_path / "model", 16), tmp_path / "parent"
    command = ["-m", "sprat", "quantize", model, parent / "out", "--scheme", "int2-g128"]
    with subprocess.Popen(
        [sys.executable, *command],
        stderr=subprocess.PIPE,
        # A job in the background inherits its shell's deafness to Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509
    ) as process:
        while process.poll() is None and not any(parent.glob(".out.partial-*/*")):
            time.sleep(0.01)
        process.send_signal(number)
        assert process.stderr.read() == b""
    if number == signal.SIGKILL:
        assert [file.name for file in parent.glob("*/*")] == ["model.safetensors"]
        assert not (parent / "out").exists()
    else:
        assert (process.returncode, list(parent.iterdir())) == (128 + number, [])
