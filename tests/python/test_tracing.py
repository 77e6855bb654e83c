"""Traced matrices against dense ones, under whatever a host's loader may do to them."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import sprat
from sprat.hosts.engine.linear import LinearShard
from sprat.hosts.engine.names import StoredNames, closest
from sprat.hosts.engine.options import Options
from sprat.hosts.engine.traced import ExpertsMarker, TracedMatrix
from support import randn, random_matrix, relative_error

FIRST = sprat.quantize(random_matrix(64, 64), "int4-g32")
SECOND = sprat.quantize(random_matrix(64, 64, seed=5), "fp8")
CPU = torch.device("cpu")


def packed_after(load, shape):
    """Runs `load(parameter, first, second)` on traced and on dense matrices, and compares."""
    dense = torch.empty(shape)
    load(dense, FIRST.dequantize(), SECOND.dequantize())
    traced = torch.nn.Parameter(TracedMatrix.empty("layer", shape, torch.float32, CPU), False)
    load(traced, *(TracedMatrix.stored(weight, torch.float32) for weight in (FIRST, SECOND)))
    shard, x = LinearShard(traced, Options("wide")), randn(3, shape[1])
    assert torch.equal(traced.clone(), dense)
    assert relative_error(shard(x), x @ dense.T) <= 5e-3
    return shard.layer


def test_joined_and_copied_matrices_stay_quantized():
    def load(parameter, first, second):
        joined = torch.cat([first.clone(), second.to(torch.float32, copy=True)])
        parameter.data.copy_(joined[32:96, 8:40].contiguous())

    assert packed_after(load, (64, 32)).schemes == ("int4-g32", "fp8")


def test_assigning_data_copies_into_the_matrix():
    def load(parameter, first, second):
        parameter.data.copy_(first)
        parameter.data = second
        parameter.data = parameter.data

    assert packed_after(load, (64, 64)).schemes == ("fp8",)
    packed_after(lambda p, *_: setattr(p, "data", randn(64, 64)), (64, 64))


def test_data_that_cannot_be_copied_is_refused():
    matrix = TracedMatrix.empty("layer", (64, 64), torch.float32, CPU)
    for target, values, message in (
        (matrix, randn(32, 64), "found the shape"),
        (matrix, randn(64, 64).half(), "found the type torch.float16"),
        (matrix[:32], randn(32, 64), "whole matrix"),
    ):
        with pytest.raises(sprat.Error, match=message):
            target.data = values
    matrix.seal()
    matrix.data = matrix.data
    with pytest.raises(sprat.Error, match="cannot change"):
        matrix.data = randn(64, 64)


def test_padding_costs_no_columns():
    def load(parameter, first, second):
        parameter.data[:, 40:].zero_()
        parameter.data[:, :40].copy_(torch.cat([first[:, 24:], torch.zeros(16, 40)]))

    layer = packed_after(load, (80, 48))
    assert (layer.in_features, layer.schemes) == (40, ("int4-g32", "fp32"))


@pytest.mark.parametrize(
    "load",
    [
        lambda p, first, _: p.data.copy_(first.view(4, 2, 8, 64).transpose(1, 2).reshape(64, 64)),
        lambda p, first, _: p.data.copy_(first.t()),
        lambda p, first, second: p.data.copy_(first * 2 + second),
        lambda p, first, second: p.data.copy_(torch.cat([first[:, :8], second[:, 8:]], 1)),
        lambda p, first, _: p.data.copy_(first).mul_(0.5),
    ],
)
def test_any_other_loader_gets_the_dense_result(load):
    assert packed_after(load, (64, 64)).schemes == ("fp32",)


@settings(max_examples=25)
@given(st.lists(st.tuples(*6 * [st.integers(0, 31)]), max_size=4))
def test_later_copies_cover_earlier_ones(copies):
    def load(parameter, first, second):
        parameter.data.copy_(first)
        for top, left, rows, columns, down, right in copies:
            part = second[down : down + rows, right : right + columns]
            parameter.data[top : top + rows, left : left + columns] = part

    packed_after(load, (64, 64))


def test_what_cannot_be_followed_is_refused():
    parameter = TracedMatrix.empty("layer", (64, 64), torch.float32, CPU)
    with pytest.raises(sprat.Error, match=r"layer: .* an order that sprat cannot follow"):
        parameter[::2].copy_(randn(32, 64))
    with pytest.raises(sprat.Error, match=r"found the shape \[1, 64\], needed \[64, 64\]"):
        parameter.copy_(randn(1, 64))
    marker = ExpertsMarker("mlp.experts", torch.empty(4, 8, 16, device="meta"))
    assert marker.transpose(-1, -2).contiguous()[3].prefix == "mlp.experts"
    with pytest.raises(sprat.Error, match=r"mlp\.experts: .* cannot follow"):
        torch.empty(8, 16).copy_(marker[0])


def test_a_layers_format_is_guessed_from_the_longest_ending():
    names = StoredNames(
        quantized=["text.layers.0.attn.k_proj", "text.layers.0.attn.g_proj"],
        plain=["text.layers.0.attn.q_proj", "text.layers.1.attn.k_proj", "text.layers.0.attn.out"],
    )
    expected = {"0.attn.qkv_proj": True, "1.attn.qkv_proj": False, "0.attn.out": False}
    expected |= {"0.attn.gates": True, "7.attn.out": False, "0.attn.unknown": True}
    fused = {"gates": ["g_proj"]}
    assert {k: names.may_be_quantized(f"model.layers.{k}", fused) for k in expected} == expected
    stored = ["mtp.layers.1.attn", "model.layers.1.attn", "model.layers.11.attn"]
    assert closest("model.layers.1.attn", stored) == "model.layers.1.attn"
    assert closest("model.decoder.attn", stored) is None
