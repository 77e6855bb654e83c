"""SGLang's engine on a GPU, decoding in captured graphs, against transformers on the CPU."""

import pytest
import torch
import transformers

import checkpoints
import engine

ON_GPU = {"quantization": "sprat", "dtype": "bfloat16", "attention_backend": "triton"}
ON_GPU |= {"cuda_graph_bs_decode": [2], "mem_fraction_static": 0.7, "decode_log_interval": 1}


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
