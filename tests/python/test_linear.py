"""What a layer computes, on every kernel path."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sprat
from support import DTYPES, SCHEMES, assert_meets_contract, randn, random_matrix, relative_error


def make_weight(scheme, rows, columns, seed=1):
    matrix = random_matrix(rows, columns, seed)
    if isinstance(scheme, torch.dtype):
        return sprat.Weight.plain(matrix.to(scheme))
    return sprat.quantize(matrix, scheme)


@pytest.mark.parametrize("scheme", SCHEMES + DTYPES, ids=str)
def test_matches_torch_on_the_dequantized_weight(path_device, scheme):
    weight, bias = make_weight(scheme, 264, 400), randn(264, seed=3)
    layer = sprat.Linear(weight, bias, path_device, "wide")
    for tokens in (1, 7, 40, 300):
        x = randn(tokens, 400, dtype=torch.bfloat16)
        expected = x.double() @ weight.dequantize().double().T + bias
        assert relative_error(layer(x.to(path_device)), expected) <= 5e-3


@settings(max_examples=100)
@given(
    scheme=st.sampled_from(SCHEMES + DTYPES),
    rows=st.integers(1, 300),
    columns=st.integers(32, 600),
    corner=st.tuples(st.integers(0, 140), st.integers(0, 140)),
    tokens=st.sampled_from([1, 2, 3, 8, 9, 16, 17, 33, 64, 65, 130, 257]),
    dtype=st.sampled_from(DTYPES),
    activations=st.sampled_from(["auto", "wide", "declared", "int8"]),
    has_bias=st.booleans(),
)
def test_any_scheme_shape_and_slice(
    path_device, scheme, rows, columns, corner, tokens, dtype, activations, has_bias
):
    rows = max(rows, -(-256 // tokens))  # The contract's bound is for 256 outputs or more.
    weight = make_weight(scheme, corner[0] + rows, corner[1] + columns)[corner[0] :, corner[1] :]
    bias = randn(rows, seed=3) if has_bias else None
    layer = sprat.Linear(weight, bias, path_device, activations)
    x = randn(tokens, columns, dtype=dtype, device=path_device)
    assert_meets_contract(layer, [weight], x, bias)


def test_fused_parts_keep_their_formats(path_device):
    formats = [("fp8", 200), ("fp8", 56), (torch.bfloat16, 6), ("int4-g32", 48), ("nvfp4", 33)]
    parts = [make_weight(scheme, rows, 256, seed=rows) for scheme, rows in formats]
    bias = randn(343, seed=3)
    layer = sprat.Linear(parts, bias, path_device)
    assert (layer.in_features, layer.out_features) == (256, 343)
    assert [launch.outputs.stop for launch in layer.launches(1)] == [256, 262, 310, 343]
    assert_meets_contract(
        layer, parts, randn(48, 256, dtype=torch.float16, device=path_device), bias
    )


def test_plain_tensors_are_weights(device):
    first, second, x = random_matrix(200, 96), random_matrix(96, 64).T, randn(5, 96)
    layer = sprat.Linear([torch.nn.Parameter(first), second.to(device)], device=device)
    assert relative_error(layer(x.to(device)), x @ torch.cat([first, second]).T) <= 5e-3


@pytest.mark.parametrize(
    "view",
    [
        pytest.param(lambda x: x[0, 0, :64], id="vector"),
        pytest.param(lambda x: x[..., :64], id="padded-rows"),
        pytest.param(lambda x: x[..., 1:65], id="unaligned"),
        pytest.param(lambda x: x[..., ::2], id="every-other-column"),
        pytest.param(lambda x: x[:, -1:, :64], id="last-token"),
        pytest.param(lambda x: x[..., :64].transpose(0, 1), id="swapped-batches"),
        pytest.param(lambda x: x[0].reshape(64, -1).T, id="column-major"),
        pytest.param(lambda x: x[0, :1, :64].expand(4, 64), id="broadcast"),
        pytest.param(lambda x: x[:, :0, :64], id="empty"),
        pytest.param(lambda x: x[..., :64].contiguous()._neg_view(), id="lazily-negated"),
    ],
)
def test_any_strides_and_leading_dimensions(path_device, view):
    layer = sprat.Linear(make_weight("int4-g32", 40, 64), device=path_device)
    x = view(randn(3, 5, 128, dtype=torch.bfloat16, device=path_device))
    y = layer(x)
    assert y.shape == (*x.shape[:-1], 40)
    assert torch.equal(y.reshape(-1, 40), layer(x.reshape(-1, 64).mul(1).contiguous()))


@pytest.mark.parametrize("scheme", ["int4-g128", "w8a8", "fp8-block"])
def test_a_nan_stays_in_its_token(path_device, scheme):
    layer = sprat.Linear(make_weight(scheme, 128, 256), None, path_device, "declared")
    x = randn(64, 256, dtype=torch.bfloat16, device=path_device)
    clean = layer(x)
    x[8:] = torch.nan
    assert torch.equal(layer(x)[:8], clean[:8])


def test_threads_share_a_layer(device):
    layer = sprat.Linear(make_weight("w8a8", 256, 512), device=device)
    inputs = [randn(9, 512, seed=seed, device=device) for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(layer, inputs))
    assert all(torch.equal(y, layer(x)) for x, y in zip(inputs, outputs, strict=True))


def test_reports_what_it_runs(device):
    weight = make_weight("w8a8", 512, 1024)
    for mode in ("wide", "declared"):
        layer = sprat.Linear(weight, device=device, activations=mode)
        (launch,) = layer.launches(64)
        assert (layer.activations, launch.activations, launch.outputs) == (mode, mode, range(512))
    assert layer.launches(0) == []
    assert "scheme=w8a8" in repr(layer)
    assert 512 * 1024 <= layer.nbytes <= 1.05 * weight.nbytes
    assert sum(buffer.nbytes for buffer in layer.buffers()) == layer.nbytes


@pytest.mark.parametrize(
    ("x", "found"),
    [
        (torch.ones(2, 63), r"float32 \[2, 63\]"),
        (torch.ones(()), r"float32 \[\]"),
        (torch.ones(2, 64, dtype=torch.float64), "float64"),
        (torch.ones(2, 64, dtype=torch.int32), "int32"),
        (torch.ones(2, 64, device="meta"), "on meta"),
        ([1.0] * 64, "a list"),
    ],
)
def test_wrong_input(x, found):
    with pytest.raises(sprat.Error, match=rf"{found}.*needed \[\.\.\., 64\]"):
        sprat.Linear(torch.ones(8, 64))(x)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weight": []}, "at least one weight"),
        ({"weight": "q_proj"}, "found a str"),
        ({"weight": [torch.ones(8, 64), torch.ones(8, 32)]}, "cannot fuse"),
        ({"bias": torch.ones(7)}, r"needed \[8\]"),
        ({"bias": True}, "the bias is a bool"),
        ({"activations": "fast"}, "unknown activations 'fast'"),
        ({"device": "gpu"}, "unknown device 'gpu'"),
        ({"device": "meta"}, "needed cpu or cuda"),
        ({"device": "cuda:99"}, "cuda:99"),
    ],
)
def test_wrong_arguments(arguments, message):
    with pytest.raises(sprat.Error, match=message):
        sprat.Linear(**{"weight": torch.ones(8, 64)} | arguments)
