"""Qwen's architectures."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Annotated, Any

import msgspec

from engine_core.models.gguf.architectures.decoder import (
    attention_bias,
    layer_types,
    read_decoder,
    read_experts,
)
from engine_core.models.gguf.keys import Architecture, Config, Divisor, Keys, Layers, Size
from engine_core.proto.errors import ConfigError


def _qwen2(keys: Keys) -> Config:
    return read_decoder(keys, "qwen2")


def _qwen3(keys: Keys) -> Config:
    return read_decoder(keys, "qwen3") | attention_bias(keys)


def _qwen_experts(keys: Keys) -> Config:
    dense = [i for i, sparse in enumerate(keys.layers_with("ffn_gate_inp.weight")) if not sparse]
    return read_experts(keys) | {"norm_topk_prob": True, "mlp_only_layers": dense}


def _qwen3_moe(keys: Keys) -> Config:
    keys.ignore("expert_shared_feed_forward_length")  # it has no shared expert
    return read_decoder(keys, "qwen3_moe") | attention_bias(keys) | _qwen_experts(keys)


def _qwen_hybrid(keys: Keys, model_type: str, *, experts: bool) -> Config:
    config = read_decoder(keys, model_type) | attention_bias(keys)
    config |= keys.sizes(
        linear_conv_kernel_dim="ssm.conv_kernel",
        linear_key_head_dim="ssm.state_size",
        linear_num_key_heads="ssm.group_count",
        linear_num_value_heads="ssm.time_step_rank",
    )
    config["linear_value_head_dim"] = keys.size("ssm.inner_size") // keys.size("ssm.time_step_rank")
    config["mtp_num_hidden_layers"] = keys.mtp_layers
    config["partial_rotary_factor"] = config["rope_parameters"].get("partial_rotary_factor", 1.0)
    if sections := keys.get("rope.dimension_sections", list[Size], None):
        config["rope_parameters"] |= {"mrope_section": sections[:3], "mrope_interleaved": True}
    if experts:
        config |= _qwen_experts(keys)
        config |= keys.sizes(shared_expert_intermediate_size="expert_shared_feed_forward_length")
    interval = keys.get("full_attention_interval", Divisor, 4)
    linear = [(layer + 1) % interval > 0 for layer in keys.layers]
    if keys.get("attention.recurrent_layers", Any, None) is not None:
        linear = keys.by_layer("attention.recurrent_layers", bool)
    return config | layer_types("linear_attention", linear)


def _qwen4_exp(keys: Keys) -> Config:
    config = _qwen_hybrid(keys, "qwen4_exp_text", experts=True) | keys.sizes(
        hc_count="hyper_connection.count",
        hc_lowrank="hyper_connection.low_rank",
    )
    config |= {"output_gate_type": "sigmoid"} | _indexer(keys, config["layer_types"])
    layers = keys.get("ple.layers", Annotated[list[Layers], msgspec.Meta(max_length=1)], [])
    return config | (_ngrams(keys, layers[0]) if layers else {"ple_layer_ids": []})


def _indexer(keys: Keys, kinds: list[str]) -> Config:
    """A layer with a ratio of 0 attends to every token."""
    ratios = keys.by_layer("attention.compress_ratios", Size, 0)
    own = {ratio for ratio, kind in zip(ratios, kinds, strict=True) if kind == "full_attention"}
    if len(own) > 1:
        raise ConfigError(f"its attention layers differ in compress_ratios: {sorted(own)}.")
    if not any(own):
        keys.ignore("attention.indexer.")
        return {}
    return {"indexer_kv_heads": 1, "indexer_compress_ratio": own.pop()} | keys.sizes(
        indexer_n_heads="attention.indexer.head_count",
        indexer_head_dim="attention.indexer.key_length",
        indexer_budget="attention.indexer.top_k",
    )


def _ngrams(keys: Keys, layer: int) -> Config:
    """The file has the numbers of the hashing, and not the seed from which a config makes them."""
    sizes = keys.get("ple.head_vocab_sizes", Annotated[list[Divisor], msgspec.Meta(min_length=1)])
    keys.expect("ple.head_offsets", list(accumulate(sizes[:-1], initial=0)))
    keys.ignore("ple.layer_multipliers", "ple.image_token_id")
    return {
        "ple_layer_ids": [layer + 1],
        "ple_embed_dim": len(sizes) * keys.size("embedding_length_per_layer_input"),
        "ngram_vocab_size_base": sizes[0],
        "make_ngram_vocab_size_divisible_by": keys.rows("per_layer_token_embd.weight"),
        "split_ngram_parts": 1,
        "eos_token_id": keys.get("ple.eos_token_id"),
        **keys.sizes(
            ngram_size="ple.ngram_size",
            heads_per_ngram="ple.heads_per_ngram",
            ple_conv_kernel_size="ple.conv_kernel",
        ),
    }


def check_hashing(keys: Keys, multipliers: Sequence[int], sizes: Sequence[int]) -> None:
    """Against the numbers that the derived config gives."""
    keys.expect("ple.layer_multipliers", list(multipliers))
    keys.expect("ple.head_vocab_sizes", list(sizes))


ARCHITECTURES: dict[str, Architecture] = {
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3moe": _qwen3_moe,
    "qwen3next": lambda keys: _qwen_hybrid(keys, "qwen3_next", experts=True),
    "qwen35": lambda keys: _qwen_hybrid(keys, "qwen3_5_text", experts=False),
    "qwen35moe": lambda keys: _qwen_hybrid(keys, "qwen3_5_moe_text", experts=True),
    "qwen4exp": _qwen4_exp,
}
