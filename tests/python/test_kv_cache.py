"""FP8 store and load against torch's own clamp and cast."""

import pytest
import torch

import sprat
from sprat import kv_cache
from support import DTYPES, randn

FP8 = torch.float8_e4m3fn
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def stored_by_torch(states, scales):
    return (states.cpu().float() / scales.cpu().view(-1, 1, 1)).clamp(-448, 448).to(FP8)


def loaded_by_torch(cache, scales, dtype):
    return (cache.cpu().float() * scales.cpu().view(-1, 1, 1)).to(dtype)


def assert_same(found, expected):
    """Equal bits, apart from those of NaN."""
    assert found.dtype == expected.dtype
    found, expected = (t.cpu().float().nan_to_num(1e38, 2e38, -2e38) for t in (found, expected))
    assert torch.equal(found.view(torch.int32), expected.view(torch.int32))


@each_dtype
def test_stores_every_16_bit_value(dtype, device):
    patterns = torch.arange(-(2**15), 2**15, dtype=torch.int32).to(torch.int16)
    values = patterns.view(torch.float16 if dtype == torch.float32 else dtype).to(device, dtype)
    states = values.view(1, 1, -1, 512).expand(1, 4, -1, -1)
    scales = torch.tensor([1, 0.0173, 3, 1e-6], device=device)
    assert_same(kv_cache.store(states, scales), stored_by_torch(states, scales))


@each_dtype
def test_loads_every_code(dtype, device):
    cache = torch.arange(256, dtype=torch.uint8, device=device).repeat(1, 4, 1, 1).view(FP8)
    scales = torch.tensor([1, 0.0173, 300, 1e-6], device=device)
    assert_same(kv_cache.load(cache, scales, dtype), loaded_by_torch(cache, scales, dtype))


@each_dtype
@pytest.mark.parametrize(("head_size", "offset"), [(64, 0), (64, 1), (1, 0), (37, 3), (300, 8)])
def test_strided_views_touch_only_their_elements(head_size, offset, dtype, device):
    window = (slice(None), slice(None), slice(5, 205), slice(offset, offset + head_size))
    states = randn(2, 210, 3, head_size + 8, dtype=dtype, device=device).transpose(1, 2)
    scales = torch.tensor([0.003, 0.3, 2], device=device)
    cache = torch.zeros(states.shape, dtype=torch.uint8, device=device).view(FP8)
    expected = torch.zeros(states.shape, dtype=torch.uint8).view(FP8)
    expected[window] = stored_by_torch(states[window], scales)
    kv_cache.store(states[window], scales, out=cache[window])
    assert_same(cache, expected)

    widened = torch.zeros_like(states)
    kv_cache.load(cache[window], scales, out=widened[window])
    assert_same(widened, loaded_by_torch(expected, scales, dtype))


@pytest.mark.parametrize("shape", [(2, 3, 0, 8), (0, 3, 4, 8), (70000, 1, 1, 8), (1, 70000, 1, 2)])
def test_takes_a_number_and_extreme_shapes(shape, device):
    states, scale = randn(*shape, dtype=torch.bfloat16, device=device), torch.tensor([0.07])
    cache = kv_cache.store(states, 0.07)
    assert_same(cache, stored_by_torch(states, scale))
    assert_same(kv_cache.load(cache, 0.07), loaded_by_torch(cache, scale, torch.bfloat16))


def test_takes_a_strided_last_axis(device):
    states = randn(1, 2, 8, 6, dtype=torch.float16, device=device).mT
    assert_same(kv_cache.store(states, 0.5), stored_by_torch(states, torch.tensor([0.5])))


def test_compiles_to_one_graph(device):
    def round_trip(states, scales):
        return kv_cache.load(kv_cache.store(states, scales), scales, states.dtype)

    compiled = torch.compile(round_trip, backend="aot_eager", fullgraph=True, dynamic=True)
    scales = torch.tensor([0.1, 0.7], device=device)
    for tokens in (3, 9):
        states = randn(1, 2, tokens, 8, dtype=torch.bfloat16, device=device)
        expected = loaded_by_torch(stored_by_torch(states, scales), scales, states.dtype)
        assert_same(compiled(states, scales), expected)


STATES = torch.ones(1, 2, 3, 4)
BYTES = torch.zeros(1, 2, 3, 4, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("states", "scale", "out", "message"),
    [
        (STATES[0], 1, None, r"found float32 \[2, 3, 4\]"),
        (STATES.double(), 1, None, "the states are float64"),
        (STATES, 1, STATES.clone(), "the cache is float32"),
        (STATES, 1, BYTES[:, :1], r"the output is \[1, 1, 3, 4\]"),
        (STATES, 1, BYTES[:, :1].expand(1, 2, 3, 4), "elements overlap"),
        (STATES, 1, BYTES.mT.contiguous().mT, "dense last axis"),
        (STATES, 0, None, "a scale of 0"),
        (STATES, torch.tensor([1, torch.nan]), None, "a scale of nan"),
        (STATES, torch.ones(3), None, "found 3 scales"),
        (STATES, torch.ones(2).half(), None, "the scales are float16"),
    ],
)
def test_refuses_by_name(states, scale, out, message):
    with pytest.raises(sprat.Error, match=message):
        kv_cache.store(states, scale, out)
