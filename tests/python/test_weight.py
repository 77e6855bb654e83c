import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sprat
from support import SCHEMES, random_matrix, relative_error


@pytest.mark.parametrize("scheme", SCHEMES)
def test_quantize_stays_near_the_matrix(scheme):
    matrix = random_matrix(256, 384)
    weight = sprat.quantize(matrix, scheme)
    assert (weight.shape, weight.scheme) == ((256, 384), scheme)
    bits = {"int2": 2, "int3": 3, "int4": 4, "w4af": 4, "nvfp": 4, "mxfp": 4}.get(scheme[:4], 8)
    assert bits <= 8 * weight.nbytes / matrix.numel() <= bits + 2
    values = weight.dequantize()
    assert values.dtype == torch.float32
    assert 0 < relative_error(values, matrix) < {2: 0.5, 3: 0.35, 4: 0.2, 8: 0.04}[bits]


def test_quantize_takes_any_layout_and_keeps_no_reference(device):
    matrix = random_matrix(64, 96)
    expected = sprat.quantize(matrix, "int4-g32").dequantize()
    transposed = torch.nn.Parameter(matrix.T.contiguous().to(device)).T
    assert torch.equal(sprat.quantize(transposed, "int4-g32").dequantize(), expected)
    weight = sprat.quantize(matrix, "int4-g32")
    matrix.zero_()
    assert torch.equal(weight.dequantize(), expected)


@settings(max_examples=60)
@given(st.sampled_from(SCHEMES), st.slices(70), st.slices(200))
def test_slices_are_those_of_the_dequantized_matrix(scheme, rows, columns):
    weight = sprat.quantize(random_matrix(70, 200), scheme)
    index = (slice(rows.start, rows.stop), slice(columns.start, columns.stop))
    expected = weight.dequantize()[index]
    if expected.numel() == 0:
        with pytest.raises(sprat.Error, match="non-empty"):
            weight[index]
    else:
        assert torch.equal(weight[index].dequantize(), expected)
        assert torch.equal(weight[index[0]][:, index[1]].dequantize(), expected)


@pytest.mark.parametrize("index", [3, (0, 1), slice(0, 8, 2), (slice(2),) * 3, slice("a")], ids=str)
def test_only_ranges_are_slices(index):
    with pytest.raises(sprat.Error, match="weight: "):
        sprat.quantize(random_matrix(8, 32), "w8a8")[index]


@pytest.mark.parametrize(
    ("matrix", "scheme", "message"),
    [
        (torch.ones(4, 32), "int5-g32", "unknown scheme 'int5-g32'"),
        (torch.ones(32), "w8a8", r"float32 \[32\] on cpu, needed a matrix"),
        (torch.ones(4, 32, dtype=torch.int8), "w8a8", "found int8"),
        (torch.ones(4, 32, device="meta"), "w8a8", "with data"),
        (torch.ones(0, 32), "w8a8", "weight: "),
        (torch.full((4, 32), torch.nan), "w8a8", "weight: "),
        ([[1.0]], "w8a8", "found a list"),
    ],
)
def test_quantize_refuses(matrix, scheme, message):
    with pytest.raises(sprat.Error, match=message):
        sprat.quantize(matrix, scheme)
