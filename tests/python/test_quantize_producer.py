"""`sprat.quantize` against compressed-tensors, whose rounding it follows."""

import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

import sprat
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
