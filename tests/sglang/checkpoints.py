"""Small checkpoints in FP8, each with a twin that holds the same values unquantized."""

import json
import re

import torch
import transformers
from safetensors.torch import load_file, save_file

import tiny_models

_YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32}
_YARN |= {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 1.0}


def save_pair(folder, tensors, config):
    """Returns the quantized folder and the twin's."""
    quantized, dense = dict(tensors), dict(tensors)
    for name, matrix in tensors.items():
        if matrix.ndim == 2 and re.search(r"(?<!res)_proj(_with_mqa)?\.weight|\.w\d\.weight", name):
            scale = matrix.abs().max().float() / 448
            codes = (matrix / scale).to(torch.float8_e4m3fn)
            quantized |= {name: codes, f"{name}_scale": scale}
            dense[name] = codes.float() * scale
    declared = {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic"}}
    for name, stored, settings in (("fp8", quantized, declared), ("dense", dense, {})):
        (folder / name).mkdir(parents=True)
        save_file(stored, folder / name / "model.safetensors", {"format": "pt"})
        (folder / name / "config.json").write_text(json.dumps(config | settings))
    return folder / "fp8", folder / "dense"


def deepseek(folder):
    """It has latent attention, shared experts and a routed scaling of 2.5."""
    changes = {"routed_scaling_factor": 2.5, "rope_parameters": _YARN}
    changes |= {"kv_lora_rank": 512, "qk_rope_head_dim": 64}  # Triton's kernels take no others.
    tiny_models.build("deepseek_v3", **changes).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    config |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
    return save_pair(folder, load_file(folder / "model.safetensors"), config)


def glm4(folder):
    """It has ordinary attention, shared experts and a routed scaling of 2.5."""
    sizes = {"vocab_size": 160, "hidden_size": 128, "intermediate_size": 256, "head_dim": 64}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    torch.manual_seed(0)
    config = transformers.Glm4MoeConfig(**sizes, routed_scaling_factor=2.5)
    model = transformers.Glm4MoeForCausalLM(config).requires_grad_(False)
    for parameter in model.model.layers[1].mlp.experts.parameters():
        parameter.normal_(std=0.06)  # So that the experts dominate the logits.
    model.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    return save_pair(folder, load_file(folder / "model.safetensors"), config)


def kimi_k3(folder):
    """A layer of delta attention with a dense MLP, then one of latent attention with experts."""
    kda = {"head_dim": 32, "num_heads": 8, "short_conv_kernel_size": 4, "use_full_rank_gate": True}
    config = {
        "model_type": "kimi_linear",
        "linear_attn_config": kda | {"kda_layers": [1], "full_attn_layers": [2]},
        "vocab_size": 128,
        "hidden_size": 128,
        "intermediate_size": 256,
        "pad_token_id": 0,
        "num_hidden_layers": 2,
        "num_attention_heads": 8,
        "num_key_value_heads": 8,
        "q_lora_rank": 64,
        "kv_lora_rank": 32,
        "v_head_dim": 32,
        "mla_use_nope": True,
        "qk_nope_head_dim": 32,
        "qk_rope_head_dim": 16,
        "mla_use_output_gate": True,
        "num_experts": 4,
        "num_experts_per_token": 2,
        "num_shared_experts": 1,
        "moe_intermediate_size": 128,
        "routed_expert_hidden_size": 64,
        "first_k_dense_replace": 1,
        "max_position_embeddings": 64,
        "hidden_act": "situ",
        "activation_situ_beta": 4.0,
        "activation_situ_linear_beta": 25.0,
    }
    mlp = {"gate_proj": (256, 128), "up_proj": (256, 128), "down_proj": (128, 256)}
    delta = dict.fromkeys(("q_proj", "k_proj", "v_proj", "g_proj"), (256, 128))
    delta |= {
        "b_proj": (8, 128),
        "f_a_proj": (32, 128),
        "f_b_proj": (256, 32),
        "o_proj": (128, 256),
    }
    latent = {"q_a_proj": (64, 128), "kv_a_proj_with_mqa": (48, 128), "q_b_proj": (384, 64)}
    latent |= {"kv_b_proj": (512, 32), "g_proj": (256, 128), "o_proj": (128, 256)}
    moe = {"routed_expert_down_proj": (64, 128), "routed_expert_up_proj": (128, 64)}
    moe |= {f"shared_experts.{name}": (128, 128) for name in mlp}
    for expert in range(4):
        moe |= {f"experts.{expert}.w{n}": (64, 128) if n == 2 else (128, 64) for n in (1, 2, 3)}
    blocks = {"0.self_attn": delta, "0.mlp": mlp, "1.self_attn": latent, "1.block_sparse_moe": moe}
    torch.manual_seed(0)
    tensors = {
        f"language_model.model.layers.{block}.{name}.weight": 0.1 * torch.randn(shape)
        for block, shapes in blocks.items()
        for name, shape in shapes.items()
    }
    outer = {"architectures": ["KimiK3ForConditionalGeneration"], "model_type": "kimi_k3"}
    return save_pair(folder, tensors, outer | {"text_config": config})
