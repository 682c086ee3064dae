"""The settings that many architectures share."""

from typing import Any

from engine_core.models.gguf.architectures.rope import read_rope
from engine_core.models.gguf.keys import Config, Keys, Size

SOFTMAX, SIGMOID = 1, 2  # of expert_gating_func


def read_sizes(keys: Keys, model_type: str) -> Config:
    return {
        "model_type": model_type,
        "vocab_size": keys.rows("token_embd.weight"),
        "num_hidden_layers": len(keys.layers),
        "tie_word_embeddings": not keys.has("output.weight"),
        **keys.sizes(
            max_position_embeddings="context_length",
            hidden_size="embedding_length",
            num_attention_heads="attention.head_count",
        ),
    }


def read_heads(keys: Keys, config: Config) -> Config:
    heads = config["num_attention_heads"]
    head_dim = keys.size("attention.key_length", config["hidden_size"] // heads or 1)
    keys.expect("attention.value_length", head_dim)
    return {
        "head_dim": head_dim,
        "num_key_value_heads": keys.size("attention.head_count_kv", heads),
    }


def read_epsilon(keys: Keys) -> Config:
    return {"rms_norm_eps": keys.get("attention.layer_norm_rms_epsilon", float)}


def read_decoder(keys: Keys, model_type: str) -> Config:
    """What a model like Llama needs."""
    config = read_sizes(keys, model_type) | read_epsilon(keys)
    config |= read_heads(keys, config)
    if inner := keys.size("feed_forward_length", None):  # which a model of experts may lack
        config["intermediate_size"] = inner
    return config | {"rope_parameters": read_rope(keys, config["head_dim"])}


def attention_bias(keys: Keys) -> Config:
    return {"attention_bias": keys.any_layer_has("attn_q.bias", "attn_qkv.bias")}


def mlp_bias(keys: Keys) -> Config:
    return {"mlp_bias": keys.any_layer_has("ffn_up.bias", "ffn_up_shexp.bias")}


def read_window(keys: Keys, default: int | None = None) -> Config:
    return {"sliding_window": keys.size("attention.sliding_window", default)}


def layer_types(kind: str, chosen: list[Any]) -> Config:
    return {"layer_types": [kind if each else "full_attention" for each in chosen]}


def read_sliding(keys: Keys, period: int) -> list[bool]:
    """The pattern is a list, or the period at whose end a layer sees everything."""
    key = "attention.sliding_window_pattern"
    if isinstance(period := keys.get(key, Size | list[bool], period), list):
        return keys.by_layer(key, bool)
    return [not period or (layer + 1) % period > 0 for layer in keys.layers]


def read_experts(keys: Keys, count: str = "num_experts") -> Config:
    sizes = {count: "expert_count", "num_experts_per_tok": "expert_used_count"}
    return keys.sizes(**sizes, moe_intermediate_size="expert_feed_forward_length")
