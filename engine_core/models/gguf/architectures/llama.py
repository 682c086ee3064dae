"""Llama, its near copies, and gpt-oss."""

import math
from typing import Any

from engine_core.models.gguf.architectures.decoder import (
    attention_bias,
    layer_types,
    mlp_bias,
    read_decoder,
    read_experts,
    read_sliding,
    read_window,
)
from engine_core.models.gguf.keys import Architecture, Config, Keys, Positive
from engine_core.proto.errors import ConfigError


def _llama(keys: Keys) -> Config:
    """Mistral and Mixtral too. The converter leaves out their windows."""
    config, window = read_decoder(keys, "llama"), read_window(keys)
    if keys.size("expert_count", 0):
        experts = keys.sizes(
            num_local_experts="expert_count", num_experts_per_tok="expert_used_count"
        )
        return config | window | experts | {"model_type": "mixtral"}
    if window["sliding_window"]:
        return config | window | {"model_type": "mistral"}
    return config | attention_bias(keys) | mlp_bias(keys)


def _mistral3(keys: Keys) -> Config:
    config = read_decoder(keys, "mistral") | read_window(keys)
    if strength := keys.get("rope.scaling.yarn_log_multiplier", float, 0.0):
        config["rope_parameters"] |= {"mscale": 1.0, "mscale_all_dim": strength}
    if growth := keys.get("attention.temperature_scale", float, 0.0):
        original = keys.size("rope.scaling.original_context_length", keys.size("context_length"))
        config["rope_parameters"]["original_max_position_embeddings"] = original
        config["rope_parameters"]["llama_4_scaling_beta"] = growth
        config["model_type"] = "ministral3"
    return config


def _phi3(keys: Keys) -> Config:
    config = read_decoder(keys, "phi3") | read_window(keys)
    context, rope = config["max_position_embeddings"], config["rope_parameters"]
    if rope["rope_type"] == "yarn":  # which transformers would take for longrope
        raise ConfigError("phi3.rope.scaling.type is 'yarn', which is not supported for Phi-3.")
    original = "original_max_position_embeddings"
    return config | {original: rope.get(original, context), "pad_token_id": None}


def _smollm3(keys: Keys) -> Config:
    rotated = [(layer + 1) % 4 > 0 for layer in keys.layers]
    if keys.get("attention.rope_pattern", Any, None) is not None:
        rotated = keys.by_layer("attention.rope_pattern", bool)
    own = {"no_rope_layers": list(map(int, rotated)), "pad_token_id": None}
    return read_decoder(keys, "smollm3") | attention_bias(keys) | mlp_bias(keys) | own


def _granite(keys: Keys) -> Config:
    keys.expect("rope.scaling.finetuned", True)  # here it says whether there is any rope
    # Granite 4's dense models give the sizes of layers that they lack.
    keys.ignore("ssm.", "deepstack_mapping")
    keys.pass_over("expert_shared_feed_forward_length", keys.size("feed_forward_length"))
    config = read_decoder(keys, "granite") | attention_bias(keys) | mlp_bias(keys)
    usual_scale = 1 / math.sqrt(config["head_dim"])
    return config | {
        "attention_multiplier": keys.get("attention.scale", float, 0) or usual_scale,
        "embedding_multiplier": keys.get("embedding_scale", float, 0) or 1.0,
        "residual_multiplier": keys.get("residual_scale", float, 0) or 1.0,
        "logits_scaling": keys.get("logit_scale", Positive),
    }


def _gpt_oss(keys: Keys) -> Config:
    config = (
        read_decoder(keys, "gpt_oss")
        | read_experts(keys, "num_local_experts")
        | read_window(keys, 128)
    )
    config["intermediate_size"] = config.pop("moe_intermediate_size")
    if (rope := config["rope_parameters"])["rope_type"] == "yarn":
        rope.setdefault("truncate", False)  # as in the models, whose first files have no such key
    keys.expect("rope.freq_base_swa", rope["rope_theta"])
    return config | attention_bias(keys) | layer_types("sliding_attention", read_sliding(keys, 2))


ARCHITECTURES: dict[str, Architecture] = {
    "llama": _llama,
    "mistral3": _mistral3,
    "phi3": _phi3,
    "smollm3": _smollm3,
    "granite": _granite,
    "gpt-oss": _gpt_oss,
}
