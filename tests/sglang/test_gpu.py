"""SGLang's engine on a GPU, decoding in captured graphs, against transformers on the CPU."""

import pytest
import torch
import transformers

import checkpoints
import engine

ON_GPU = {"quantization": "sprat", "dtype": "bfloat16", "attention_backend": "triton"}
ON_GPU |= {"cuda_graph_bs_decode": [2], "mem_fraction_static": 0.7, "decode_log_interval": 1}
ON_GPU |= {"disable_prefill_cuda_graph": True}


def assert_scaled_once(build, scratch, arguments=None, **environment):
    folder, twin = build(scratch)
    arguments = ON_GPU | {"model_path": folder} | (arguments or {})
    answers, log = engine.generate(scratch, arguments, **environment)
    assert "cuda graph: True" in log
    errors = {}
    for factor in (1.0, 2.5, 6.25):
        dense = transformers.AutoModelForCausalLM.from_pretrained(
            twin, dtype=torch.float32, routed_scaling_factor=factor
        )
        errors[factor] = max(engine.compare(answers, dense))
    print("errors by routed scaling:", errors)
    assert errors[2.5] <= 0.03 < min(errors[1.0], errors[6.25])
    return log


@pytest.mark.parametrize("build", [checkpoints.glm4, checkpoints.deepseek])
def test_routed_scaling(build, tmp_path):
    assert_scaled_once(build, tmp_path)


def test_prompts_in_graphs_too(tmp_path):
    arguments = {"disable_prefill_cuda_graph": False, "cuda_graph_bs_prefill": [16]}
    assert_scaled_once(checkpoints.glm4, tmp_path, arguments, SPRAT_GPU_EXPERTS="3")


@pytest.mark.parametrize("count", ["0", "3"])
def test_hybrid_experts(count, tmp_path):
    log = assert_scaled_once(checkpoints.glm4, tmp_path, SPRAT_GPU_EXPERTS=count)
    assert f"8 experts with {count} on the GPU" in log


@pytest.mark.parametrize("count", [0, 3])
def test_kt_flags(count, tmp_path):
    flags = {"kt_weight_path": tmp_path / "fp8", "kt_method": "FP8", "kt_cpuinfer": 2}
    assert_scaled_once(checkpoints.glm4, tmp_path, flags | {"kt_num_gpu_experts": count})
