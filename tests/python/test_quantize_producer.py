"""`sprat.quantize` against compressed-tensors, whose rounding it follows."""

import json

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.lifecycle.forward import quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from compressed_tensors.utils.match import match_targets
from safetensors.torch import load_file

import sprat
import tiny_models
from sprat.tools import quantize_model
from support import DTYPES


def preset(name):
    return preset_name_to_scheme(name, ["Linear"]).weights


ARGUMENTS = {
    "int2-g16": QuantizationArgs(num_bits=2, strategy="group", group_size=16),
    "int3-g48": QuantizationArgs(num_bits=3, strategy="group", group_size=48),
    "int4-g128": preset("W4A16"),
    "int8-g32": QuantizationArgs(num_bits=8, strategy="group", group_size=32),
    "w8a8": preset("W8A8"),
    "w4afp8": preset("W4AFP8"),
    "fp8": preset("FP8_DYNAMIC"),
    "fp8-weight-only": preset("FP8_DYNAMIC"),
    "fp8-g128": QuantizationArgs(num_bits=8, type="float", strategy="group", group_size=128),
    "fp8-block": preset("FP8_BLOCK"),
    "nvfp4": preset("NVFP4A16"),
    "mxfp4": preset("MXFP4A16"),
}


def rounded_by_producer(matrix, arguments):
    """Its codes times its scales, multiplied out in float32."""
    rows, columns = matrix.shape
    height, width = arguments.block_structure or (1, arguments.group_size or columns)
    blocks = matrix.view(rows // height, height, columns // width, width)
    has_global = arguments.strategy == "tensor_group"
    multiplier = generate_gparam(matrix.min(), matrix.max()) if has_global else None
    scales, zeros = calculate_qparams(
        blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, multiplier
    )
    scales = scales.to(matrix.dtype)  # As a module's parameter holds them.
    codes = quantize(matrix, scales, zeros, arguments, global_scale=multiplier)
    values = (codes.float().view_as(blocks) * scales.float()[:, None, :, None]).view_as(matrix)
    return values * (1 / multiplier) if has_global else values


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("scheme", ARGUMENTS)
def test_weights_equal_the_producers(scheme, dtype):
    generator = torch.Generator().manual_seed(0)
    matrix = torch.randn(256, 384, generator=generator) * torch.logspace(-3.5, 1, 256)[:, None]
    matrix[200] = 0
    matrix[:128, :128] = 0
    matrix[201] = torch.randint(-30, 31, (384,), generator=generator) / 4  # Many ties.
    matrix = matrix.to(dtype)
    expected = rounded_by_producer(matrix, ARGUMENTS[scheme])
    torch.testing.assert_close(
        sprat.quantize(matrix, scheme).dequantize(), expected, rtol=0, atol=0
    )


@pytest.mark.parametrize(
    ("kind", "scheme", "overrides"),
    [
        *(("mixtral", name, {}) for name in ("nvfp4", "mxfp4", "w8a8", "fp8", "fp8-block")),
        ("mixtral", "int8-g32", {"*.0.w2": "bf16", "*.w2": "int4-g32", "*.w1": "fp8"}),
        ("gpt_oss", "int8-g32", {}),
        ("granitemoe", "int8-g32", {}),
    ],
)
def test_the_producer_decompresses_each_written_expert(tmp_path, kind, scheme, overrides):
    source, out = tmp_path / "source", tmp_path / "out"
    tiny_models.build(kind, intermediate_size=128).bfloat16().save_pretrained(source)
    quantize_model(source, out, scheme, overrides=overrides)
    settings = json.loads((out / "config.json").read_text())["quantization_config"]
    config = QuantizationConfig.model_validate(settings)
    groups = {target: group for group in config.config_groups.values() for target in group.targets}
    stored, written = load_file(out / "model.safetensors"), sprat.Checkpoint(out)
    experts = [module for module in written.modules if ".experts." in module]
    assert len(experts) >= 22
    linear = torch.nn.Linear(1, 1)
    for module in experts:
        assert not match_targets(module, linear, config.ignore)
        group = groups[match_targets(module, linear, groups)[0]]
        state = {
            name.removeprefix(f"{module}."): tensor
            for name, tensor in stored.items()
            if name.startswith(f"{module}.")
        }
        found = BaseCompressor.get_value_from_registry(group.format).decompress(state, group)[
            "weight"
        ]
        ours = written.weight(module).dequantize().to(found.dtype)
        # It divides NVFP4's scales by the global one first, and we multiply last.
        torch.testing.assert_close(found, ours, rtol=2**-7 if scheme == "nvfp4" else 0, atol=0)
