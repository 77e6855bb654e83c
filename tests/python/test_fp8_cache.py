"""`kv_cache="fp8"` against an ordinary cache whose states torch has rounded."""

import json
from inspect import signature

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, CompileConfig, DynamicCache, LlamaModel

import sprat

SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": 0,
}
#: For keys and for values, in each layer. The small ones saturate.
SCALES = [([0.002, 0.07], [0.03, 0.001]), ([0.05], [0.003])]
ONES = [([1.0], [1.0])] * 2
PROMPT = torch.randint(1, 96, (2, 5), generator=torch.Generator().manual_seed(0))

#: Older releases of transformers call it past_key_values.
CACHE = "cache" if "cache" in signature(LlamaModel.forward).parameters else "past_key_values"


class RoundingCache(DynamicCache):
    def __init__(self, config, scales):
        super().__init__(config=config)
        self.scales = scales

    def update(self, keys, values, layer_idx, *args, **kwargs):
        def rounded(states, scales):
            scale = torch.tensor(scales, device=states.device).view(-1, 1, 1)
            return (states / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale

        keys, values = map(rounded, (keys, values), self.scales[layer_idx])
        return super().update(keys, values, layer_idx, *args, **kwargs)


def with_scales(folder, config, scales=()):
    """A compressed-tensors checkpoint that quantizes nothing but its cache."""
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    declared = {
        "quant_method": "compressed-tensors",
        "format": "dense",
        "config_groups": {},
        "kv_cache_scheme": {"type": "float", "num_bits": 8},
    }
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"quantization_config": declared}))
    tensors = load_file(folder / "model.safetensors")
    for layer, pair in enumerate(scales):
        for name, values in zip(("k_scale", "v_scale"), pair, strict=True):
            tensors[f"model.layers.{layer}.self_attn.{name}"] = torch.tensor(values).view(-1, 1, 1)
    save_file({name: t.clone() for name, t in tensors.items()}, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def sliding(tmp_path_factory):
    """A sliding layer, whose window the generated tokens pass, and a full one."""
    config = transformers.Qwen3Config(
        **SIZES,
        use_sliding_window=True,
        sliding_window=7,
        layer_types=["sliding_attention", "full_attention"],
    )
    return with_scales(tmp_path_factory.mktemp("sliding"), config, SCALES)


def generate(model, **settings):
    ids = PROMPT.to(model.device)
    return model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=6,
        output_logits=True,
        return_dict_in_generate=True,
        **settings,
    )


def check_generation(folder, scales, device, beams=1, **settings):
    # Static and dynamic attention differ in their last bits, which must not change the tokens.
    search = {"num_beams": beams} if beams > 1 else {"sequence_bias": [[[7], 1e4]]}
    plain = sprat.load(folder, device=device)
    expected = generate(plain, **search, **{CACHE: RoundingCache(plain.config, scales)})
    model = sprat.load(folder, device=device, kv_cache="fp8")
    found = generate(model, **search, **settings)
    assert torch.equal(found.sequences, expected.sequences)
    error, rounding = (
        (torch.stack(other.logits) - torch.stack(expected.logits)).norm()
        for other in (found, generate(plain, **search))
    )
    assert error < 0.1 * rounding
    assert {layer.keys.dtype for layer in found[CACHE].layers} == {torch.uint8}


@pytest.mark.parametrize(
    "settings",
    [{}, {"beams": 2}, {"cache_implementation": "static", "disable_compile": True}],
    ids=["dynamic", "beams", "static"],
)
def test_generates_with_the_checkpoints_scales(sliding, settings, device):
    check_generation(sliding, SCALES, device, **settings)


@pytest.mark.slow
def test_decodes_in_one_compiled_graph(tmp_path, device):
    backend = {} if torch.device(device).type == "cuda" else {"backend": "aot_eager", "mode": None}
    config = CompileConfig(fullgraph=True, **backend)
    config._compile_all_devices = True
    folder = with_scales(tmp_path, transformers.LlamaConfig(**SIZES), SCALES)
    check_generation(folder, SCALES, device, cache_implementation="static", compile_config=config)


def test_takes_1_where_no_scale_is_stored(tmp_path, device):
    config = transformers.GPT2Config(
        vocab_size=96, n_embd=64, n_layer=2, n_head=4, initializer_range=0.2, pad_token_id=0
    )
    check_generation(with_scales(tmp_path, config), ONES, device)


def test_finds_scales_under_the_checkpoints_own_names(tmp_path):
    folder = with_scales(
        tmp_path, transformers.LlamaConfig(**SIZES, tie_word_embeddings=True), SCALES
    )
    tensors = load_file(folder / "model.safetensors")
    renamed = {name.removeprefix("model."): tensor.clone() for name, tensor in tensors.items()}
    save_file(renamed, folder / "model.safetensors")
    check_generation(folder, SCALES, "cpu")


def test_a_plain_call_caches_fp8_in_any_type(sliding, device):
    model = sprat.load(sliding, device=device, kv_cache="fp8")
    ids = PROMPT.to(device)
    for dtype in (torch.float32, torch.bfloat16):
        logits, cache = model.to(dtype)(ids, use_cache=True)[:2]
        assert logits.dtype == dtype
        values = cache.layers[0].values.view(torch.float8_e4m3fn).float()
        assert values[:, 0].abs().max() < 448 == values[:, 1].abs().max()


def test_refuses_a_cache_of_floats(sliding):
    cache = sprat.load(sliding)(PROMPT, use_cache=True)[1]
    model = sprat.load(sliding, kv_cache="fp8")
    with pytest.raises(sprat.Error, match=r"layer 0 of the cache already holds torch\.float32"):
        model(PROMPT, **{CACHE: cache})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (transformers.T5Config(architectures=["T5ForConditionalGeneration"]), "cross-attention"),
        (transformers.MambaConfig(num_hidden_layers=1), "caches no keys or values"),
        (transformers.FalconH1Config(num_hidden_layers=1), "LinearAttentionAndFullAttentionLayer"),
    ],
)
def test_refuses_an_architecture_from_its_config(config, message, tmp_path):
    config.save_pretrained(tmp_path)
    with pytest.raises(sprat.Error, match=message):
        sprat.load(tmp_path, kv_cache="fp8")


def test_refuses_an_unknown_cache_type(sliding):
    with pytest.raises(sprat.Error, match="unknown kv_cache 'int8'"):
        sprat.load(sliding, kv_cache="int8")
