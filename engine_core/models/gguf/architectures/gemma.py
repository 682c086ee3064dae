"""Gemma 2, 3 and 4."""

from engine_core.models.gguf.architectures.decoder import (
    attention_bias,
    layer_types,
    read_decoder,
    read_epsilon,
    read_experts,
    read_sizes,
    read_sliding,
    read_window,
)
from engine_core.models.gguf.architectures.rope import FACTORS
from engine_core.models.gguf.keys import Architecture, Config, Keys, Layers, Positive
from engine_core.proto.errors import ConfigError


def _gemma(keys: Keys, model_type: str, period: int, layers_of_27b: int) -> Config:
    """No key gives the queries' scale, which differs only in the 27B models."""
    config = read_decoder(keys, model_type)
    scalar = config["head_dim"]
    if len(keys.layers) == layers_of_27b:
        scalar = config["hidden_size"] // config["num_attention_heads"]
    config |= layer_types("sliding_attention", read_sliding(keys, period))
    return config | attention_bias(keys) | {"query_pre_attn_scalar": scalar}


def _gemma2(keys: Keys) -> Config:
    config = _gemma(keys, "gemma2", 2, 46) | read_window(keys, 4096)
    keys.expect("rope.freq_base_swa", config["rope_parameters"]["rope_theta"])
    caps = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    return config | {name: keys.get(name, float, usual) or None for name, usual in caps.items()}


def _two_ropes(keys: Keys, full: Config) -> Config:
    near = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", Positive, 1e4)}
    return {
        "rope_parameters": {"sliding_attention": near, "full_attention": full},
        "final_logit_softcapping": keys.get("final_logit_softcapping", float, 0) or None,
    }


def _gemma3(keys: Keys) -> Config:
    config = _gemma(keys, "gemma3_text", 6, 62) | read_window(keys)
    if not config["sliding_window"]:
        config |= layer_types("", [False for _ in keys.layers])
        config["sliding_window"] = config["max_position_embeddings"]
    return config | _two_ropes(keys, config["rope_parameters"])


def _gemma4(keys: Keys) -> Config:
    config, sliding = read_sizes(keys, "gemma4_text") | read_epsilon(keys), read_sliding(keys, 6)
    full = [not each for each in sliding]
    if sliding[-1]:
        raise ConfigError("its last layer has a sliding window, which is not supported.")
    config |= keys.sizes(
        head_dim="attention.key_length_swa",
        global_head_dim="attention.key_length",
        sliding_window="attention.sliding_window",
    )
    for key in ("attention.value_length", "rope.dimension_count"):
        keys.expect(key, config["global_head_dim"])
        keys.expect(f"{key}_swa", config["head_dim"])
    heads, inner = config["num_attention_heads"], keys.by_layer("feed_forward_length")
    values = keys.layers_with("attn_v.weight", "attn_qkv.weight")
    config |= {
        "num_key_value_heads": keys.size("attention.head_count_kv", heads, among=sliding),
        "num_global_key_value_heads": keys.size("attention.head_count_kv", heads, among=full),
        "attention_k_eq_v": not values[full.index(True)],
        "num_kv_shared_layers": keys.get("attention.shared_kv_layers", Layers, 0),
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] != inner[0],
        "hidden_size_per_layer_input": keys.size("embedding_length_per_layer_input", 0),
        "enable_moe_block": keys.any_layer_has("ffn_gate_inp.weight"),
    }
    if config["hidden_size_per_layer_input"]:
        config["vocab_size_per_layer_input"] = keys.rows("per_layer_token_embd.weight")
    if config["enable_moe_block"]:
        config |= read_experts(keys)
        config["top_k_experts"] = config.pop("num_experts_per_tok")
    keys.ignore("expert_feed_forward_length")
    config |= attention_bias(keys) | layer_types("sliding_attention", sliding)
    return config | _two_ropes(keys, _proportional_rope(keys, config["global_head_dim"]))


def _proportional_rope(keys: Keys, head_dim: int) -> Config:
    """The pairs that stand still have their frequencies divided by 1e30."""
    turning = (factors := keys.vector(FACTORS)).count(1)
    if 2 * len(factors) != head_dim or min(factors[turning:], default=1e30) < 1e29:
        raise ConfigError(
            f"the tensor {FACTORS} must be ones and then 1e30, {head_dim // 2} in all."
        )
    share, theta = min(1, (turning + 1e-9) / len(factors)), keys.get("rope.freq_base", Positive)
    return {"rope_type": "proportional", "rope_theta": theta, "partial_rotary_factor": share}


ARCHITECTURES: dict[str, Architecture] = {
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
}
