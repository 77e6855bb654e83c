"""SGLang's engine on the CPU, against transformers."""

import json
import os

import pytest
import torch
import transformers

import checkpoints
import engine
import test_load
import test_load_moe
from support import DATA, SHARED, run_python

ON_CPU = {"device": "cpu", "dtype": "float32", "attention_backend": "torch_native"}
ON_CPU |= {"disable_overlap_schedule": True}
ASKED = {"quantization": "sprat"}
#: The repository's checkpoints with experts are cut down, so these need the larger set.
WITH_EXPERTS = [
    pytest.param(SHARED / name, arguments, id=name)
    for name, arguments in (("modelopt-moe-nvfp4", ASKED), ("w4afp8-attnfp8-moe", {}))
    if (SHARED / name).exists()
]


def assert_generates_like(dense, folder, scratch, **arguments):
    cores = sorted(os.sched_getaffinity(0))
    answers, _ = engine.generate(
        scratch,
        ON_CPU | {"model_path": folder} | arguments,
        SGLANG_CPU_OMP_THREADS_BIND=f"{cores[0]}|{cores[-1]}",
    )
    error, regret = engine.compare(answers, dense)
    assert regret == 0  # Every token is the one that transformers takes.
    assert error <= 0.03


@pytest.mark.parametrize("tp_size", [1, 2])
def test_a_dense_gptq_model(tp_size, tmp_path):
    folder = DATA / "gptq-4bit-g32-actorder-asym"
    assert_generates_like(test_load.dense_twin(folder), folder, tmp_path, **ASKED, tp_size=tp_size)


if WITH_EXPERTS:

    @pytest.mark.parametrize(("folder", "arguments"), WITH_EXPERTS)
    def test_a_producers_experts(folder, arguments, tmp_path):
        assert_generates_like(test_load_moe.dense_twin(folder), folder, tmp_path, **arguments)


@pytest.mark.parametrize(
    ("build", "sizes"),
    [(checkpoints.deepseek, {"ep_size": 2}), (checkpoints.glm4, {"attn_dp_size": 2})],
)
def test_routed_scaling_on_two_ranks(build, sizes, tmp_path):
    folder, twin = build(tmp_path)
    dense = transformers.AutoModelForCausalLM.from_pretrained(twin, dtype=torch.float32)
    assert_generates_like(dense, folder, tmp_path, **ASKED, tp_size=2, **sizes)


def test_the_doctor_finds_the_plugin():
    run = run_python("-m", "sprat", "doctor", "--json")
    assert (run.returncode, json.loads(run.stdout)["hosts"]["sglang"]["registers"]) == (0, True)
    run = run_python("-m", "sprat", "doctor", SGLANG_PLUGINS="another")
    assert (run.returncode, "name it in SGLANG_PLUGINS" in run.stdout) == (1, True)
