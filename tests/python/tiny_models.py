"""Small random models, saved by transformers."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

TOKENS = torch.tensor([[1, 5, 9, 33, 2, 17, 60, 4, 21]])

_SIZES = {
    "vocab_size": 160,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
}
_NO_SPECIAL_TOKENS = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
CONFIGS = {
    "llama": ("llama", _SIZES),
    "tied": ("qwen2", _SIZES | {"tie_word_embeddings": True}),
    "gpt2": ("gpt2", {"vocab_size": 160, "n_embd": 128, "n_layer": 2, "n_head": 4}),
    # Its code reads the matrix of dt_proj.
    "mamba": ("mamba", {"vocab_size": 160, "hidden_size": 64, "num_hidden_layers": 1}),
    # Its head has another name on disk.
    "neox": ("gpt_neox", {key: _SIZES[key] for key in _SIZES if key != "num_key_value_heads"}),
}

_MOE = _SIZES | {"num_experts_per_tok": 2}
_QWEN_MOE = _MOE | {"num_experts": 6, "moe_intermediate_size": 96}
MOE_CONFIGS = {
    "mixtral": ("mixtral", _MOE | {"num_local_experts": 4, "intermediate_size": 64}),
    "qwen2_moe": ("qwen2_moe", _QWEN_MOE | {"shared_expert_intermediate_size": 128}),
    "qwen3_moe": ("qwen3_moe", _QWEN_MOE | {"norm_topk_prob": True}),
    "deepseek_v3": (
        "deepseek_v3",
        _MOE
        | {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3}
        | {"moe_intermediate_size": 64, "first_k_dense_replace": 1, "num_key_value_heads": 4}
        | {"q_lora_rank": 64, "kv_lora_rank": 32, "v_head_dim": 32}
        | {"qk_nope_head_dim": 32, "qk_rope_head_dim": 16},
    ),
    # Its stacks are transposed and interleaved, and down's are square.
    "gpt_oss": (
        "gpt_oss",
        _MOE
        | {"num_local_experts": 4, "intermediate_size": 128, "head_dim": 32}
        | {"max_position_embeddings": 131072},
    ),
}
#: For single tests.
_OTHERS = {"granitemoe": ("granitemoe", _MOE | {"num_local_experts": 4})}


def build(kind, **changes):
    model_type, sizes = (CONFIGS | MOE_CONFIGS | _OTHERS)[kind]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **sizes | changes, **_NO_SPECIAL_TOKENS)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(std=0.05)
        elif ".experts." in name or name.endswith(("gate.weight", "router.weight")):
            parameter.normal_(std=0.06)  # So that the experts dominate the logits.
    for name, buffer in model.named_buffers():
        if name.endswith("correction_bias"):
            buffer.normal_(std=0.1)
    return model


def save_tokenizer(folder, words, chat_template=None):
    """A tokenizer of whole words, numbered in order."""
    vocabulary = {word: number for number, word in enumerate(words)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token=words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=chat_template
    ).save_pretrained(folder)
