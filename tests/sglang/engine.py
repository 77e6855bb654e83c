"""Runs SGLang's engine in a process of its own, because one that fails kills its caller."""

import json
import os
import subprocess
import sys
from pathlib import Path

PROMPTS = [[1, 5, 9, 33, 2, 17], [60, 4, 21]]
_SMALL = {
    "grammar_backend": "none",
    "skip_tokenizer_init": True,
    "max_total_tokens": 512,
    "context_length": 64,
    "log_level": "info",
}


def generate(scratch, arguments, **environment):
    """Each prompt's greedy tokens with their log probabilities, and the engine's log."""
    result, log = scratch / "result.json", scratch / "engine.log"
    with log.open("w") as output:
        subprocess.run(
            [sys.executable, __file__, json.dumps(arguments, default=str), result],
            env=os.environ | {"SPRAT_ACTIVATIONS": "wide"} | environment,
            stdout=output,
            stderr=output,
            check=False,
        )
    assert result.exists(), log.read_text()[-6000:]
    assert "sprat runs" in log.read_text()
    return json.loads(result.read_text()), log.read_text()


def compare(answers, dense):
    """The largest error of a log probability, and by how much `dense` prefers another token."""
    import torch

    error = regret = 0
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        logprobs, tokens = map(list, zip(*answer, strict=True))
        scores = dense(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        scores = scores.log_softmax(-1)
        expected = scores[range(8), tokens]
        error = max(error, (expected - torch.tensor(logprobs)).abs().max().item())
        regret = max(regret, (scores.amax(-1) - expected).max().item())
    return error, regret


if __name__ == "__mp_main__" and "torch_native" in sys.argv[1]:
    # With or without sprat, this backend gets latent attention wrong and lacks a method that
    # data-parallel attention calls.
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
    from sglang.srt.models.deepseek_common import attention_backend_handler as handlers

    TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda backend: 1
    method = handlers.AttnForwardMethod.MLA
    handlers.AttentionBackendRegistry.register("torch_native", lambda *batch: method)

if __name__ == "__main__":
    import sglang

    engine = sglang.Engine(**_SMALL | json.loads(sys.argv[1]))
    sampling = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
    outputs = engine.generate(input_ids=PROMPTS, sampling_params=sampling, return_logprob=True)
    steps = [output["meta_info"]["output_token_logprobs"] for output in outputs]
    Path(sys.argv[2]).write_text(json.dumps([[step[:2] for step in each] for each in steps]))
    engine.shutdown()
