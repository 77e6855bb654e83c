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


def build(kind):
    model_type, sizes = CONFIGS[kind]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **sizes, **_NO_SPECIAL_TOKENS)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(std=0.05)
    return model


def save_tokenizer(folder, words, chat_template=None):
    """A tokenizer of whole words, numbered in order."""
    vocabulary = {word: number for number, word in enumerate(words)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token=words[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=chat_template
    ).save_pretrained(folder)
