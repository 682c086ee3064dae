"""DeepSeek-V3 and GLM, and the hybrids that also choose experts by their sigmoids."""

from engine_core.models.gguf.architectures.decoder import (
    SIGMOID,
    SOFTMAX,
    attention_bias,
    layer_types,
    mlp_bias,
    read_decoder,
    read_epsilon,
    read_experts,
    read_heads,
    read_sizes,
)
from engine_core.models.gguf.architectures.rope import read_rope
from engine_core.models.gguf.keys import Architecture, Config, Keys, Layers
from engine_core.proto.errors import ConfigError


def _grouped_experts(keys: Keys) -> Config:
    """Files from before a key was written have a bias for the choice if they route by sigmoid."""
    biased = keys.any_layer_has("exp_probs_b.bias")
    if keys.get("expert_gating_func", int, SIGMOID if biased else SOFTMAX) != SIGMOID:
        raise ConfigError(
            "its expert_gating_func is not the sigmoid. DeepSeek-V2's routing is not supported."
        )
    return read_experts(keys, "n_routed_experts") | {
        "n_group": keys.size("expert_group_count", 1),
        "topk_group": keys.size("expert_group_used_count", 1),
        "routed_scaling_factor": keys.get("expert_weights_scale", float, 0) or 1.0,
        "norm_topk_prob": keys.get("expert_weights_norm", bool, False),
    }


def _late_experts(keys: Keys) -> Config:
    dense = keys.get("leading_dense_block_count", Layers, 0)
    config = {"first_k_dense_replace": dense, "num_nextn_predict_layers": keys.mtp_layers}
    if dense >= len(keys.layers):
        keys.ignore("expert_")
        return config
    return config | _grouped_experts(keys) | {"n_shared_experts": keys.get("expert_shared_count")}


def _deepseek2(keys: Keys) -> Config:
    """GLM-4.7-Flash too. Newer files give the latent's sizes as a head's, and a head's as _mla."""
    config = read_sizes(keys, "deepseek_v3") | read_epsilon(keys) | _late_experts(keys)
    config |= keys.sizes(
        intermediate_size="feed_forward_length",
        kv_lora_rank="attention.kv_lora_rank",
        qk_rope_head_dim="rope.dimension_count",
    )
    key, value = (
        keys.size(f"attention.{each}_length_mla", keys.size(f"attention.{each}_length"))
        for each in ("key", "value")
    )
    keys.ignore("attention.head_count_kv")
    rope = read_rope(keys, rotated := config["qk_rope_head_dim"])
    if strength := 10 * keys.get("rope.scaling.yarn_log_multiplier", float, 0.0):
        rope |= {"mscale": strength, "mscale_all_dim": strength}
    return config | {
        "num_key_value_heads": config["num_attention_heads"],
        "q_lora_rank": keys.size("attention.q_lora_rank", None),
        "qk_nope_head_dim": key - rotated,
        "v_head_dim": value,
        "rope_parameters": rope,
        "attention_bias": keys.any_layer_has("attn_output.bias"),
    }


def _glm4_moe(keys: Keys) -> Config:
    keys.ignore("rope.dimension_sections")  # a text's tokens are at one position on every axis
    config = read_decoder(keys, "glm4_moe") | attention_bias(keys) | _late_experts(keys)
    config["partial_rotary_factor"] = config["rope_parameters"].get("partial_rotary_factor", 1.0)
    return config | {"use_qk_norm": keys.any_layer_has("attn_q_norm.weight")}


def _nemotron_h(keys: Keys) -> Config:
    config = read_sizes(keys, "nemotron_h")
    config |= read_heads(keys, config) | mlp_bias(keys)
    config |= keys.sizes(
        conv_kernel="ssm.conv_kernel",
        ssm_state_size="ssm.state_size",
        n_groups="ssm.group_count",
        mamba_num_heads="ssm.time_step_rank",
    )
    marks = {"M": "ssm_in", "*": "attn_output", "E": "ffn_gate_inp"}
    pattern = "".join(
        next((kind for kind, mark in marks.items() if keys.has(f"blk.{i}.{mark}.weight")), "-")
        for i in keys.layers
    )
    if "-" in pattern:
        dense = [kind == "-" for kind in pattern]
        config["intermediate_size"] = keys.size("feed_forward_length", among=dense)
    if "E" in pattern:
        config |= _grouped_experts(keys) | {"moe_latent_size": keys.size("moe_latent_size", None)}
        config |= keys.sizes(
            moe_shared_expert_intermediate_size="expert_shared_feed_forward_length"
        )
    keys.ignore("rope.", "feed_forward_length", "expert_shared_count")  # it has no rope
    epsilon = keys.get("attention.layer_norm_rms_epsilon", float, 1e-5)
    return config | {
        "hybrid_override_pattern": pattern,
        "layer_norm_epsilon": keys.get("attention.layer_norm_epsilon", float, epsilon),
        "mamba_head_dim": keys.size("ssm.inner_size") // config["mamba_num_heads"],
        "use_bias": keys.any_layer_has("ssm_in.bias"),
        "use_conv_bias": keys.any_layer_has("ssm_conv1d.bias"),
    }


def _lfm2(keys: Keys, model_type: str = "lfm2") -> Config:
    config = read_decoder(keys, model_type) | keys.sizes(conv_L_cache="shortconv.l_cache")
    config |= layer_types("conv", [not each for each in keys.by_layer("attention.head_count_kv")])
    config["norm_eps"] = config.pop("rms_norm_eps")
    bias = keys.any_layer_has("shortconv.conv.bias")
    return config | {"block_auto_adjust_ff_dim": False, "conv_bias": bias}


def _lfm2_moe(keys: Keys) -> Config:
    keys.expect("expert_gating_func", SIGMOID)
    return (
        _lfm2(keys, "lfm2_moe")
        | read_experts(keys)
        | {
            "num_dense_layers": keys.get("leading_dense_block_count", Layers, 0),
            "use_expert_bias": keys.any_layer_has("exp_probs_b.bias"),
            "routed_scaling_factor": keys.get("expert_weights_scale", float, 0) or 1.0,
        }
    )


ARCHITECTURES: dict[str, Architecture] = {
    "deepseek2": _deepseek2,
    "glm4moe": _glm4_moe,
    "nemotron_h": _nemotron_h,
    "nemotron_h_moe": _nemotron_h,
    "lfm2": _lfm2,
    "lfm2moe": _lfm2_moe,
}
