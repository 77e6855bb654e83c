"""A layer as a torch module: whatever torch can do to one either works or says why not."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx

import sprat
from support import randn, random_matrix, run_python

UP = "model.layers.0.mlp.up_proj"


def make_layer(seed=1):
    return sprat.Linear(sprat.quantize(random_matrix(64, 64, seed), "int4-g32"), torch.ones(64))


def test_importing_sprat_imports_nothing_heavy():
    code = "import sys, sprat.cli; print({'torch', 'transformers', 'rich'} & set(sys.modules))"
    assert run_python("-c", code).stdout == "set()\n"


def test_weight_has_the_logical_shape_and_the_activation_type():
    layer = make_layer().to(torch.bfloat16)
    weight = layer.weight
    assert (weight.shape, weight.dtype, weight.device.type) == ((64, 64), torch.bfloat16, "cpu")
    assert torch.equal(layer.bias, torch.ones(64, dtype=torch.bfloat16))
    with pytest.raises(sprat.Error, match="only packed weights"):
        weight.sum()


def test_weight_gives_the_values_of_a_checkpoint(saved, device):
    stored = sprat.Checkpoint(saved("llama")).weight(UP)
    layer = sprat.Linear([stored[8:40], stored[:4]], device=device)
    values = stored.dequantize().to(device)
    assert torch.equal(layer.weight.T.T, torch.cat([values[8:40], values[:4]]))
    assert layer.weight.tolist()[0] == values[8].tolist()
    assert layer.weight.float().cpu().numpy()[0].tolist() == values[8].tolist()


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight.zero_(),
        lambda layer: setattr(layer, "activations", "int8"),
        lambda layer: setattr(layer, "weight", torch.nn.Parameter(torch.ones(64, 64))),
        lambda layer: setattr(layer, "bias", None),
        lambda layer: layer.weight.data.mul_(2),
        lambda layer: layer.bias.data.zero_(),
        lambda layer: layer.weight.__setitem__(0, 1.0),
        lambda layer: torch.add(torch.ones(64), 1, out=layer.bias),
        lambda layer: layer.load_state_dict({"weight": torch.ones(64, 64)}, strict=False),
    ],
)
def test_changes_are_refused(change):
    with pytest.raises(sprat.Error, match="build a new layer"):
        change(make_layer())


def test_packed_bytes_stay_out_of_saved_state():
    layer = make_layer()
    assert not layer.state_dict()
    with pytest.raises(sprat.Error, match="cannot be pickled"):
        pickle.dumps(layer)


def test_a_copy_outlives_the_original_and_memory_goes_with_the_last():
    layer, x = make_layer(), randn(3, 64)
    expected, twin = layer(x), copy.deepcopy(layer)
    packed = weakref.ref(next(layer.buffers()))
    del layer
    assert torch.equal(twin(x), expected)
    del twin
    gc.collect()
    assert packed() is None


def test_casts_leave_the_result_alone():
    layer, x = make_layer(), randn(3, 64)
    expected = layer(x)
    assert torch.equal(layer.half().cpu().share_memory()(x), expected)
    with pytest.raises(sprat.Error, match="cannot run in float64"):
        layer.double()
    with pytest.raises(sprat.Error, match="cannot run on meta"):
        layer.to("meta")


def test_backward_fails_instead_of_dropping_the_gradient():
    layer, x = make_layer(), randn(3, 64).requires_grad_()
    y = layer(x)
    assert torch.equal(y, layer(x.detach()))
    with pytest.raises(sprat.Error, match="no backward pass"):
        (y + x).sum().backward()


def test_tracers_see_the_product():
    layer = make_layer()
    traced = make_fx(layer)(randn(3, 64))
    assert torch.equal(traced(randn(3, 64, seed=5)), layer(randn(3, 64, seed=5)))


def test_layers_of_one_shape_share_one_compiled_graph():
    def block(layer, x):
        return layer(x.to(layer.weight.dtype)).relu()

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(block, backend=counter, fullgraph=True)
    x = randn(2, 3, 64)
    for seed in range(12):
        layer = make_layer(seed)
        layer.name = f"layers.{seed}"
        assert torch.equal(compiled(layer, x), block(layer, x))
    assert counter.frame_count == 1


def test_compiles_for_any_token_count_beside_trainable_layers():
    model = torch.nn.Sequential(torch.nn.LayerNorm(64), make_layer())
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (2, 5, 40):
        y = compiled(randn(tokens, 64))
        torch.testing.assert_close(y, model(randn(tokens, 64)))
    with pytest.raises(sprat.Error, match="no backward pass"):
        y.sum().backward()
