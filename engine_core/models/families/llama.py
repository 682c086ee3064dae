"""Llama, whose names and defaults the others start from, and its near copies."""

from dataclasses import replace

from engine_core.models.layers.layer import LayerSpec
from engine_core.models.rope import Positive
from engine_core.models.settings import Config, Count, Settings, read_object
from engine_core.models.spec import ModelSpec, WeightNames


def roots(*modules: str) -> dict[str, str]:
    """Renames that put `model.` before these modules, whatever wrapper they were saved in."""
    wrappers = r"^((model|language_model|text_model|backbone)\.)*"
    return {
        rf"{wrappers}(?=(layers|{'|'.join(modules)})\b)": "model.",
        r"^language_model\.(?=lm_head)": "",
    }


LLAMA_NAMES = WeightNames(
    embedding="model.embed_tokens",
    final_norm="model.norm",
    head="lm_head",
    layer="model.layers.{}.",
    modules={
        "mixer_norm": "input_layernorm",
        "query": "self_attn.q_proj",
        "key": "self_attn.k_proj",
        "value": "self_attn.v_proj",
        "query_norm": "self_attn.q_norm",
        "key_norm": "self_attn.k_norm",
        "output": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "gate": "mlp.gate_proj",
        "up": "mlp.up_proj",
        "down": "mlp.down_proj",
        "router": "mlp.gate",
    },
    renames=roots("embed_tokens", "norm"),
    ignored=(r"rotary_emb\.inv_freq$",),
)
EXPERT_NAMES = LLAMA_NAMES.with_experts("mlp.experts", "gate_proj", "up_proj", "down_proj")


def llama(raw: Config) -> ModelSpec:
    config = Settings.read(raw)
    layer = LayerSpec(config.attention(bias=config.attention_bias), config.mlp(config.mlp_bias))
    return config.spec(LLAMA_NAMES, [layer for _ in config.layers])


def phi3(raw: Config) -> ModelSpec:
    sizes = {"vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192}
    lengths = {"max_position_embeddings": 4096, "original_max_position_embeddings": 4096}
    config = Settings.read(raw, **sizes, **lengths, rms_norm_eps=1e-5)
    scaling = read_object(raw, "rope_scaling") or read_object(raw, "rope_parameters")
    if scaling.get("rope_type", scaling.get("type")) in ("su", "yarn"):  # its earlier names here
        scaling["rope_type"] = "longrope"
    attention = config.attention(slides=True, rope=config.rope(partial=True, rope_scaling=scaling))
    qkv, gate_up = "self_attn.qkv_proj", "mlp.gate_up_proj"
    names = LLAMA_NAMES.having(query=qkv, key=qkv, value=qkv, gate=gate_up, up=gate_up)
    return config.spec(names, [LayerSpec(attention, config.mlp()) for _ in config.layers])


class _SmolLm3(Settings):
    no_rope_layers: list[int] | None = None  # 1 for a layer that does have rope
    no_rope_layer_interval: Count = 4


def smollm3(raw: Config) -> ModelSpec:
    sizes = {"vocab_size": 128256, "hidden_size": 2048, "max_position_embeddings": 32768}
    sizes |= {"num_hidden_layers": 36, "num_attention_heads": 16, "num_key_value_heads": 4}
    config = _SmolLm3.read(raw, **sizes, rope_theta=2e6, tie_word_embeddings=True)
    by_interval = [(layer + 1) % config.no_rope_layer_interval for layer in config.layers]
    rotated = config.by_layer("no_rope_layers", config.no_rope_layers or by_interval)
    sliding = config.sliding(lambda layer: config.use_sliding_window and not rotated[layer])
    mixers = (config.attention(slides=slides, bias=config.attention_bias) for slides in sliding)
    layers = [
        LayerSpec(mixer if rotates else replace(mixer, rope=None), config.mlp(config.mlp_bias))
        for mixer, rotates in zip(mixers, rotated, strict=True)
    ]
    return config.spec(LLAMA_NAMES, layers)


class _Granite(Settings):
    embedding_multiplier: Positive = 1.0
    attention_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0


def granite(raw: Config) -> ModelSpec:
    config = _Granite.read(raw)
    attention = config.attention(bias=config.attention_bias, scale=config.attention_multiplier)
    mlp = config.mlp(config.mlp_bias)
    return config.spec(
        LLAMA_NAMES,
        [LayerSpec(attention, mlp, residual_scale=config.residual_multiplier)] * len(config.layers),
        embedding_scale=config.embedding_multiplier,
        logit_scale=1 / config.logits_scaling,
    )


FAMILIES = llama, phi3, smollm3, granite
