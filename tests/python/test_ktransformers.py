"""The stand-in for kt-kernel's wrapper, called as SGLang calls it."""

import pytest
import torch
from safetensors.torch import save_file

import sprat
from sprat import reference
from sprat.cli import main
from sprat.hosts.ktransformers import KTMoEWrapper
from support import (
    checkpoint_folders,
    has_experts,
    is_whole,
    moe_inputs,
    random_experts,
    relative_error,
)

SIZES = {"num_experts": 6, "num_experts_per_tok": 2, "hidden_size": 128}
USUAL = {"cpuinfer_threads": 2, "threadpool_count": 2, "chunked_prefill_size": 16}
MASK = torch.tensor([False, True, False, False, True, False])


def wrapper_of(path, layer=0, **options):
    arguments = SIZES | USUAL | {"moe_intermediate_size": 96, "method": "BF16"} | options
    return KTMoEWrapper(layer, weight_path=path and str(path), **arguments)


def experts_of(folder, layer=0):
    return sprat.Checkpoint(folder).experts(f"model.layers.{layer}.mlp.experts")


def without(ids, slots):
    return ids.masked_fill(torch.isin(ids, torch.tensor(slots, device=ids.device)), -1)


@pytest.mark.parametrize(
    "folder", [None, *checkpoint_folders(lambda f: has_experts(f) and is_whole(f))]
)
def test_a_quantized_checkpoint_runs_as_stored(device, saved, tmp_path, folder):
    if folder is None:
        folder = tmp_path / "fp8"
        assert main(["quantize", str(saved("qwen3_moe")), str(folder), "--scheme", "fp8"]) == 0
    experts = experts_of(folder)
    count, (width, hidden) = len(experts["up"]), experts["up"][0].shape
    wrapper = KTMoEWrapper(0, count, 2, hidden, width, None, 2, 1, str(folder), 512, device=device)
    wrapper.load_weights(torch.arange(count))
    inputs = moe_inputs(64, count, hidden, device=device)
    rounding = wrapper.moe.launch(64, 2).activations
    expected = reference.moe(*inputs, **experts, activations=rounding)
    assert relative_error(wrapper.forward(*inputs, 0), expected) <= 3e-2
    assert wrapper.moe.schemes == (experts["up"][0].scheme,)


@pytest.mark.parametrize(
    ("options", "on_gpu"),
    [
        ({"gpu_experts_mask": MASK}, [1, 4]),
        ({"num_gpu_experts": 2}, [0, 1]),
        ({"num_gpu_experts": 1, "gpu_experts_mask": torch.arange(6) < 1}, [0]),
        ({"num_gpu_experts": 6}, list(range(6))),
    ],
)
def test_slots_follow_the_map_and_the_gpus_are_left_out(device, saved, options, on_gpu):
    folder, slot_map = saved("qwen3_moe"), torch.tensor([5, 0, 3, 3, 1, 2])
    wrapper = wrapper_of(folder, 1, device=device, **options)
    wrapper.load_weights(slot_map)
    x, ids, weights = moe_inputs(40, 6, device=device)
    ids[0], ids[1] = -1, 99
    slots = without(ids, [*on_gpu, 99]).cpu()
    expected = reference.moe(
        x, slot_map[slots].where(slots >= 0, -1), weights, **experts_of(folder, 1)
    )

    wrapper.submit_forward(x.view(4, 10, 128), ids, weights, 0)
    x.zero_()  # As the host's own experts may.
    y = wrapper.sync_forward(x, 0)
    assert (y.shape, y.dtype, y.device) == (x.shape, x.dtype, x.device)
    assert (y.cpu() - expected).norm() <= 1e-2 * expected.norm()


@pytest.mark.parametrize(("method", "scheme"), [("AMXINT4", "int4-g128"), ("AMXINT8", "w8a8")])
def test_unquantized_weights_are_quantized_from_files_or_tensors(device, saved, method, scheme):
    stored = experts_of(saved("qwen3_moe"))
    dense = {r: torch.stack([w.dequantize() for w in stored[r]]) for r in ("gate", "up", "down")}
    rounded = {role: [sprat.quantize(m, scheme) for m in stack] for role, stack in dense.items()}
    from_files = wrapper_of(saved("qwen3_moe"), method=method, device=device)
    from_files.load_weights(torch.arange(6))
    from_tensors = wrapper_of(None, method=method, device=device)
    from_tensors.load_weights_from_tensors(*dense.values(), torch.arange(6))
    inputs = moe_inputs(40, 6, device=device)
    y = from_files.forward(*inputs, 0)
    assert torch.equal(y, from_tensors.forward(*inputs, 0))
    rounding = from_files.moe.launch(40, 2).activations
    assert relative_error(y, reference.moe(*inputs, **rounded, activations=rounding)) <= 1e-2


@pytest.mark.parametrize(
    ("options", "activation"),
    [
        ({"swiglu_limit": 0.5}, sprat.Activation("silu", 0.5)),
        ({"swiglu_limit": 2, "swiglu_alpha": 1.3}, sprat.Activation("gpt_oss", 2, 1.3)),
    ],
)
def test_the_activation_takes_a_limit_and_an_alpha(device, options, activation):
    experts = random_experts(6, scheme=None)
    wrapper = wrapper_of(None, device=device, **options)
    wrapper.load_weights_from_tensors(*experts.values())
    inputs = moe_inputs(40, 6, device=device)
    expected = reference.moe(*inputs, **experts, activation=activation)
    assert relative_error(wrapper.forward(*inputs), expected) <= 1e-2


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_the_last_layer_defers_nothing_even_if_it_is_told_to(device, saved, order):
    folder = saved("qwen3_moe")
    wrappers = [
        wrapper_of(folder, n, max_deferred_experts_per_token=1, device=device) for n in (0, 1)
    ]
    for number in order:
        wrappers[number].load_weights(torch.arange(6))
    x, ids, weights = moe_inputs(8, 6, device=device)
    heavy, light = (
        reference.moe(x, ids[:, [j]], weights[:, [j]], **experts_of(folder)) for j in (0, 1)
    )
    last = reference.moe(x, ids, weights, **experts_of(folder, 1))
    for _ in range(2):
        assert relative_error(wrappers[0].forward(x, ids, weights), heavy) <= 1e-2
        assert relative_error(wrappers[1].forward(x, ids, weights), last + light) <= 1e-2


def test_a_failed_reload_leaves_the_old_weights(saved):
    wrapper = wrapper_of(saved("qwen3_moe"), device="cpu")
    wrapper.load_weights(torch.arange(6))
    inputs = moe_inputs(4, 6)
    before = wrapper.forward(*inputs)
    with pytest.raises(sprat.Error, match="an expert from 0 to 5 for each of 6 slots"):
        wrapper.load_weights(torch.arange(1, 7))
    assert torch.equal(wrapper.forward(*inputs), before)
    wrapper.load_weights(torch.arange(6).flip(0))
    assert torch.allclose(wrapper.forward(inputs[0], 5 - inputs[1], inputs[2]), before, atol=1e-2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu_experts_mask": MASK, "num_gpu_experts": 2}, r"puts \[1, 4\] there; pass only one"),
        ({"gpu_experts_mask": MASK[:4]}, "needed 6 truth values"),
        ({"num_gpu_experts": 7}, "needed 0 to 6"),
        ({"method": "LLAMAFILE"}, "does not read GGUF.*original safetensors checkpoint"),
        ({"method": "INT3"}, "unknown method"),
        ({"method": "FP8"}, "is unquantized, but the method FP8"),
        ({"mode": "sft", "lora_rank": 8}, "inference only"),
        ({"num_gpu": 2}, "no argument num_gpu"),
        ({"cpu_save": True}, "converted files"),
        ({"moe_intermediate_size": 64}, r"found the shape \[96, 128\]"),
        ({"max_deferred_experts_per_token": 3}, "needed 0 to 2"),
        ({"numa_nodes": [9999]}, "numa_nodes lists 9999"),
        ({"layer": 5}, "0 sets of experts in layer 5"),
    ],
)
def test_mistakes_are_named(saved, options, message):
    with pytest.raises(sprat.Error, match=message):
        wrapper_of(saved("qwen3_moe"), **options).load_weights(torch.arange(6))


def test_converted_files_and_gguf_say_what_to_pass(tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    with pytest.raises(sprat.Error, match=r"does not read GGUF.*--kt-weight-path"):
        wrapper_of(tmp_path, method="AMXINT4")
    converted = {"blk.0.ffn_up_exps.0.numa.0.weight": torch.zeros(8, dtype=torch.int8)}
    save_file(converted, tmp_path / "model-00001-of-00001.safetensors")
    with pytest.raises(sprat.Error, match=r"converted weights.*--kt-weight-path"):
        wrapper_of(tmp_path, method="AMXINT4").load_weights(torch.arange(6))


def test_calls_out_of_order_are_errors(saved):
    wrapper = wrapper_of(saved("qwen3_moe"), device="cpu")
    inputs = moe_inputs(1, 6)
    with pytest.raises(sprat.Error, match="call load_weights first"):
        wrapper.forward(*inputs)
    wrapper.load_weights()
    with pytest.raises(sprat.Error, match="must follow submit_forward"):
        wrapper.sync_forward(inputs[0])


def test_capture_sizes_are_remembered():
    KTMoEWrapper.set_capture_batch_sizes([1, 4])
    KTMoEWrapper.clear_buffer_cache()
    assert KTMoEWrapper.get_capture_batch_sizes() == [1, 4]
