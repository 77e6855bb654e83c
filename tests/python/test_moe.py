"""`sprat.Moe` against the float64 reference, and that reference against torch."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch._dynamo.testing import CompileCounterWithBackend

import sprat
from sprat import Activation, reference
from support import (
    DTYPES,
    SCHEMES,
    assert_moe_meets_contract,
    checkpoint_folders,
    has_experts,
    is_whole,
    moe_inputs,
    randn,
    random_experts,
    relative_error,
)

EXPERTS = "model.layers.0.mlp.experts"


def clamped(a, u, limit):
    return a.clamp(max=limit), u.clamp(-limit, limit)


def silu(a, u):
    return F.silu(a) * u


def gpt_oss(a, u, alpha):
    return a * torch.sigmoid(alpha * a) * (u + 1)


def situ(a, beta):
    return beta * torch.tanh(a / beta) * torch.sigmoid(a)


FUNCTIONS = {
    "silu": silu,
    "gelu": lambda a, u: F.gelu(a) * u,
    "gelu_pytorch_tanh": lambda a, u: F.gelu(a, approximate="tanh") * u,
    "gpt_oss": lambda a, u: gpt_oss(*clamped(a, u, 7), 1.702),
    "relu2": lambda a, u: u.relu() ** 2,
    "situ": lambda a, u: situ(a, 4) * 25 * torch.tanh(u / 25),
    Activation("silu", limit=2): lambda a, u: silu(*clamped(a, u, 2)),
    Activation("gpt_oss", limit=0, alpha=0.5): lambda a, u: gpt_oss(a, u, 0.5),
    Activation("situ", beta=2, linear_beta=0): lambda a, u: situ(a, 2) * u,
}


def in_torch(experts, function, x, ids, weights, weight_on_input):
    def project(role, rows):
        matrices = torch.stack(experts[role]).double()[ids]
        return (matrices @ rows[..., None])[..., 0] + experts[f"{role}_bias"][ids]

    factors = weights.double()[..., None]
    rows = x.double()[:, None] * (factors if weight_on_input else 1)
    outputs = project("down", function(project("gate", rows), project("up", rows)))
    return (outputs * (1 if weight_on_input else factors)).sum(1)


@pytest.mark.parametrize("weight_on_input", [False, True])
@pytest.mark.parametrize("activation", FUNCTIONS, ids=str)
def test_activations_biases_and_the_place_of_the_weight(device, activation, weight_on_input):
    experts = random_experts(scheme=None, biased=True)
    for role in ("gate", "up", "down"):  # Values that every device holds exactly.
        experts[role] = [matrix.bfloat16() for matrix in experts[role]]
    x, ids, weights = moe_inputs(16)
    expected = in_torch(experts, FUNCTIONS[activation], 4 * x, ids, weights, weight_on_input)
    experts |= {"activation": activation, "weight_on_input": weight_on_input}
    if activation == "relu2":
        del experts["gate"], experts["gate_bias"]
    assert relative_error(reference.moe(4 * x, ids, weights, **experts), expected) <= 1e-6
    found = sprat.Moe(**experts, device=device)(*(t.to(device) for t in (4 * x, ids, weights)))
    assert relative_error(found, expected) <= 1e-2


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_meets_the_contract(device, scheme):
    experts = random_experts(scheme=scheme)
    for activations, tokens in (("wide", 3), ("declared", 64), ("auto", 64)):
        layer = sprat.Moe(**experts, device=device, activations=activations)
        assert_moe_meets_contract(layer, experts, *moe_inputs(tokens, device=device))


@pytest.mark.parametrize("folder", checkpoint_folders(lambda f: has_experts(f) and is_whole(f)))
def test_a_checkpoints_experts_are_the_producers(path_device, folder):
    checkpoint, expected = sprat.Checkpoint(folder), load_file(folder / "expected.safetensors")
    assert checkpoint.expert_layers == [EXPERTS]
    layer = checkpoint.moe(EXPERTS, path_device, "wide")
    count, inputs = layer.num_experts, moe_inputs(64, layer.num_experts, device=path_device)
    experts = {
        role: [expected[f"{EXPERTS}.{number}.{role}_proj.weight"] for number in range(count)]
        for role in ("gate", "up", "down")
    }
    if checkpoint.config["model_type"] == "gpt_oss":
        both = checkpoint.tensor(f"{EXPERTS}.gate_up_proj_bias")
        experts |= {"gate_bias": both[:, ::2], "up_bias": both[:, 1::2], "activation": "gpt_oss"}
        experts["down_bias"] = checkpoint.tensor(f"{EXPERTS}.down_proj_bias")
    assert_moe_meets_contract(layer, experts, *inputs)
    declared = checkpoint.moe(EXPERTS, path_device, "declared")
    assert_moe_meets_contract(declared, checkpoint.experts(EXPERTS), *inputs)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_any_types_strides_and_leading_axes(device, dtype):
    experts = random_experts()
    layer = sprat.Moe(**experts, device=device)
    x, ids, weights = moe_inputs(6, dtype=dtype, device=device)
    weights = weights.to(dtype)
    assert_moe_meets_contract(layer, experts, x, ids, weights)
    expected = layer(x, ids, weights)
    assert torch.equal(layer(x, ids.int(), weights.float()), expected)
    for rearrange in (
        lambda t: t.view(2, 3, -1),
        lambda t: t.T.contiguous().T,
        lambda t: torch.cat([t, t], 1)[:, : t.shape[1]],
    ):
        assert torch.equal(layer(*map(rearrange, (x, ids, weights))).view(6, -1), expected)
    assert_moe_meets_contract(layer, experts, x[0], ids[0], weights[0])
    assert_moe_meets_contract(layer, experts, x, ids[:1].expand(6, 2), weights)
    assert layer(x[:0], ids[:0], weights[:0]).shape == (0, 128)


def test_foreign_ids_are_skipped_and_repeated_ids_add_up(device):
    layer = sprat.Moe(**random_experts(biased=True), device=device)
    x = randn(1, 128, device=device).expand(4, -1)
    ids = torch.tensor([[-1, 4], [2, -1], [2, 2], [2 + 2**32, 2]], device=device)
    weights = torch.tensor([[1, 1], [1, torch.nan], [0.25, 0.75], [5, 1]], device=device)
    y = layer(x, ids, weights)
    assert not y[0].any()
    assert relative_error(y[2:], y[1].expand(2, -1)) <= 1e-2


def test_stacked_tensors_and_mixed_formats(device):
    experts = random_experts(scheme=None)
    experts["down"] = torch.stack(experts["down"]).bfloat16()
    experts["gate"][1] = sprat.quantize(experts["gate"][1], "nvfp4")
    experts["up"][2] = sprat.quantize(experts["up"][2], "int4-g32")
    layer = sprat.Moe(**experts, device=device, activations="wide")
    assert set(layer.schemes) == {"fp32", "bf16", "nvfp4", "int4-g32"}
    assert_moe_meets_contract(layer, experts, *moe_inputs(20, device=device))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"activation": "swoosh"}, "unknown activation"),
        ({"activation": Activation("silu", limit=-1)}, "limit is -1"),
        ({"activation": Activation("silu", limit="high")}, "limit must be a number"),
        ({"activation": "relu2"}, "has a gate"),
        ({"gate": None}, "has no gate"),
        ({"down": None}, "down is a NoneType, needed a list"),
        ({"up": torch.ones(96)}, r"up is float32 \[96\]"),
        ({"down": torch.ones(3, 128, 96)}, "down lists 3 experts, but up lists 4"),
        ({"down": torch.ones(4, 128, 64)}, r"down\[0\].*\[128, 64\], needed \[128, 96\]"),
        ({"down": ["w"] * 4}, r"down\[0\]: found a str"),
        ({"up_bias": torch.ones(4, 5)}, r"the bias is float32 \[5\] on cpu, needed \[96\]"),
        ({"experts": [4]}, "needed numbers from 0 to 3"),
        ({"experts": 2}, "must list"),
        ({"experts": []}, "at least one expert"),
        ({"intermediate": range(64, 128)}, r"a part of range\(0, 96\)"),
        ({"intermediate": slice(0, 96, 2)}, "needed a range"),
        ({"activations": "fast"}, "unknown activations"),
        ({"device": "meta"}, "cannot run on meta"),
    ],
)
def test_wrong_arguments(changes, message):
    with pytest.raises(sprat.Error, match=message):
        sprat.Moe(**random_experts() | changes)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x, i, w: (x[:, :64], i, w), r"needed \[\.\.\., 128\]"),
        (lambda x, i, w: (x, w, i), "the ids are float32"),
        (lambda x, i, w: (x, i.tolist(), w), "the ids are a list"),
        (lambda x, i, w: (x, i[:2], w[:2]), r"both \[3\] \+ \[top_k\]"),
        (lambda x, i, w: (x, i, w[:, :1]), r"the weights float32 \[3, 1\]"),
        (lambda x, i, w: (x, i[:, :0], w[:, :0]), "top_k of 0"),
        (lambda x, i, w: (x, i.repeat(1, 40), w.repeat(1, 40)), "top_k of 80"),
    ],
)
def test_wrong_inputs(spoil, message):
    with pytest.raises(sprat.Error, match=message):
        sprat.Moe(**random_experts())(*spoil(*moe_inputs(3)))


def test_is_a_packed_module(device):
    layer, inputs = sprat.Moe(**random_experts(), device=device), moe_inputs(3, device=device)
    assert sum(buffer.nbytes for buffer in layer.buffers()) >= layer.nbytes > 0
    assert not layer.state_dict()
    assert "num_experts=4" in repr(layer)
    assert torch.equal(copy.deepcopy(layer).half()(*inputs), layer(*inputs))
    assert layer.workspace_bytes(1 << 22, 2) == layer.workspace_bytes(1 << 23, 2)
    with pytest.raises(sprat.Error, match="cannot be pickled"):
        pickle.dumps(layer)


@pytest.mark.parametrize("trained", ["x", "logits"])
def test_backward_fails_instead_of_dropping_the_gradient(trained):
    x, logits = randn(3, 128), randn(3, 4)
    (x if trained == "x" else logits).requires_grad_()
    y = sprat.Moe(**random_experts())(x, *sprat.route(logits, top_k=2))
    with pytest.raises(sprat.Error, match="no backward pass"):
        y.add_(1).sum().backward()


def test_layers_and_token_counts_share_one_compiled_graph(device):
    def block(layer, x, logits):
        return layer(x, *sprat.route(logits, 2, "sigmoid", correction_bias=logits[0])) + x

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(block, backend=counter, fullgraph=True)
    for tokens in (3, 5, 40):
        layer = sprat.Moe(**random_experts(seed=tokens), device=device)
        inputs = randn(tokens, 128, device=device), randn(tokens, 4, device=device)
        for tensor in inputs:
            torch._dynamo.mark_dynamic(tensor, 0)
        assert torch.equal(compiled(layer, *inputs), block(layer, *inputs))
    assert counter.frame_count == 1


@pytest.mark.parametrize("convert", [list, torch.tensor])
def test_a_mask_is_not_taken_for_the_numbers_of_experts(convert):
    with pytest.raises(sprat.Error, match="experts is a mask"):
        sprat.Moe(**random_experts(), experts=convert([True, False, True, False]))
