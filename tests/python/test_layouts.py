"""`sprat.layouts` against what AutoGPTQ, SGLang and FlashInfer produce."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file

import sprat
from sprat import layouts
from support import DATA, checkpoint_folders

UPSTREAM = load_file(DATA.parent / "layouts.safetensors")
CASES = {
    "repack4": partial(layouts.marlin_repack, bits=4),
    "repack8": partial(layouts.marlin_repack, bits=8),
    "zeros4": partial(layouts.marlin_zero_points, bits=4),
    "zeros8": partial(layouts.marlin_zero_points, bits=8),
    "group_scales": layouts.marlin_permute_scales,
    "row_scales": layouts.marlin_permute_scales,
    "bias": layouts.marlin_permute_bias,
    "fold_f16": partial(layouts.marlin_fold_exponent_bias, dtype=torch.float16),
    "fold_bf16": partial(layouts.marlin_fold_exponent_bias, dtype=torch.bfloat16),
    "swizzle": layouts.swizzle_block_scales,
    "gated": layouts.reorder_gated_rows,
    "shuffle128": layouts.shuffle_rows,
    "shuffle64": partial(layouts.shuffle_rows, epilogue_tile=64),
    "shuffle_scales": layouts.shuffle_block_scales,
}
assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)


def upstream(case):
    return UPSTREAM[f"{case}.input"], UPSTREAM[f"{case}.output"]


@pytest.mark.parametrize("case", CASES)
def test_matches_upstream_stacked_and_dense(case, device):
    given, expected = (tensor.to(device) for tensor in upstream(case))
    assert_equal(CASES[case](given), expected)
    assert_equal(CASES[case](given[-1]), expected[-1])


def test_takes_float8_and_any_strides():
    codes, packed = upstream("repack8")
    assert_equal(
        layouts.marlin_repack(codes.mT.contiguous().mT.view(torch.float8_e4m3fn), 8), packed
    )
    scales, swizzled = (tensor.view(torch.float8_e4m3fn) for tensor in upstream("swizzle"))
    assert_equal(layouts.swizzle_block_scales(scales), swizzled)
    assert_equal(layouts.swizzle_block_scales(scales.bfloat16()), swizzled.bfloat16())


def test_nvfp4_factors_match_upstream():
    (weight_scales, input_scales), alphas = upstream("alphas")
    factors = layouts.nvfp4_factors(weight_scales, input_scales)
    assert_equal(factors.alphas, alphas)
    assert_equal(factors.inverse_input_scales, 1 / input_scales.amax(1))
    shared = layouts.nvfp4_factors(weight_scales, input_scales, share_input_scale=True)
    assert_equal(shared.alphas, weight_scales * input_scales.max())
    assert_equal(shared.inverse_input_scales, 1 / input_scales.max())


@pytest.mark.parametrize("folder", checkpoint_folders(lambda folder: "marlin" in folder.name))
def test_gives_back_a_marlin_checkpoints_tensors(folder):
    checkpoint = sprat.Checkpoint(folder)
    assert checkpoint.modules
    for module in checkpoint.modules:
        codes, scales = checkpoint.tensor(f"{module}.B"), checkpoint.tensor(f"{module}.s")
        weight = checkpoint.weight(module)
        assert_equal(layouts.to_marlin(weight, torch.float16), (codes, scales, None, None, None))
        stacked = layouts.to_marlin([weight, weight], torch.float16)
        assert_equal(stacked[:2], (torch.stack([codes, codes]), torch.stack([scales, scales])))


def test_sorts_an_act_order_checkpoint():
    checkpoint = sprat.Checkpoint(DATA / "gptq-4bit-g32-actorder-asym")
    module = "model.layers.0.mlp.down_proj"
    words, groups = checkpoint.tensor(f"{module}.qweight"), checkpoint.tensor(f"{module}.g_idx")
    codes = ((words.T[..., None] >> torch.arange(0, 32, 4)) & 15).flatten(1).to(torch.uint8)
    groups, order = groups.sort(stable=True)
    marlin = layouts.to_marlin(checkpoint.weight(module), torch.float16)
    assert_equal((marlin.input_groups, marlin.input_order), (groups, order.int()))
    assert_equal(marlin.codes, layouts.marlin_repack(codes[:, order], 4))
    assert_equal(
        marlin.scales, layouts.marlin_permute_scales(checkpoint.tensor(f"{module}.scales"))
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: layouts.to_marlin(torch.ones(64, 16), torch.float16), "needed a Weight"),
        (lambda: layouts.to_marlin(sprat.quantize(torch.ones(64, 16), "fp8"), torch.int8), "int8"),
        (lambda: layouts.shuffle_rows([1, 2]), "found a list, needed a tensor"),
        (lambda: layouts.shuffle_rows(torch.ones(30, 2)), r"found shape \[30, 2\]"),
        (lambda: layouts.shuffle_rows(torch.ones(0, 2)), "no elements"),
        (lambda: layouts.marlin_permute_bias(torch.tensor(1.0)), r"found shape \[\]"),
    ],
)
def test_refuses_by_name(call, message):
    with pytest.raises(sprat.Error, match=message):
        call()


@pytest.mark.parametrize("name", ["reorder_gated_rows", "shuffle_rows"])
def test_rows_of_fp4_pairs_move_like_bytes(name):
    layout, codes = getattr(sprat.layouts, name), torch.arange(128).view(32, 4).byte()
    moved = layout(codes.view(torch.float4_e2m1fn_x2))
    assert moved.dtype == torch.float4_e2m1fn_x2
    assert torch.equal(moved.view(torch.uint8), layout(codes))
