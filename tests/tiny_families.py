"""Tiny models of the families that need more of a backend than Llama does.

Their tensors are those that the engine asks for, with random values. That their names and shapes
are the hub's is shown by transformers, which the tests have load them with none missing or spare.
"""

import re
from collections import defaultdict

import numpy as np

from engine_core.backends.cpu.backend import CpuBackend
from engine_core.models.decoder import Decoder
from engine_core.models.families import FAMILIES
from engine_core.models.formats import Formats
from engine_core.models.weights import Weights

_WINDOW = {"sliding_window": 12}
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16}
_DELTA = {
    "num_hidden_layers": 3,
    "full_attention_interval": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
_MROPE = {"rope_type": "default", "rope_theta": 300.0, "partial_rotary_factor": 0.5}
_MROPE |= {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
_QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
_QWEN_EXPERTS |= {"shared_expert_intermediate_size": 40}
# A row attends to 4 groups of tokens. With fewer index heads, groups would tie at a score of 0, and
# transformers does not say which of those it takes.
_QWEN4 = _DELTA | {"rope_parameters": _MROPE, "hc_count": 3, "hc_lowrank": 20}
_QWEN4 |= {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 24}
_QWEN4 |= {"indexer_budget": 16, "indexer_compress_ratio": 4}
_NGRAMS = {"ple_layer_ids": [1, 3], "ple_embed_dim": 40, "heads_per_ngram": 2}
_NGRAMS |= {"ngram_vocab_size_base": 90, "split_ngram_parts": 3, "output_gate_type": "sigmoid"}
_GROUPED_EXPERTS = {
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 24,
    "routed_scaling_factor": 1.7,
}
_DEEPSEEK = _GROUPED_EXPERTS | {"first_k_dense_replace": 1, "n_shared_experts": 2}
_LATENT = {"q_lora_rank": 40, "kv_lora_rank": 32, "num_key_value_heads": 4}
_LATENT |= {"qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 20}
_LFM = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
_LFM |= {"conv_bias": True, "norm_eps": 1e-3, "tie_word_embeddings": True}
_GEMMA4 = _WINDOW | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "head_dim": 16,
    "global_head_dim": 32,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "final_logit_softcapping": 5.0,
    "tie_word_embeddings": True,
}

# For each model_type: its class, and settings that turn on all that sets it apart from Llama.
LATER_FAMILIES = {
    "smollm3": (
        "SmolLM3",
        _WINDOW | {"no_rope_layer_interval": 2, "use_sliding_window": True, "pad_token_id": 0},
    ),
    "granite": (
        "Granite",
        {"embedding_multiplier": 3.0, "attention_multiplier": 0.1}
        | {"residual_multiplier": 0.6, "logits_scaling": 0.7},
    ),
    "ministral3": (
        "Ministral3",
        {
            "head_dim": 24,
            "rope_parameters": _YARN | {"rope_theta": 300.0, "llama_4_scaling_beta": 0.3},
        },
    ),
    "qwen3_next": ("Qwen3Next", _DELTA | _QWEN_EXPERTS | {"mlp_only_layers": [1]}),
    "qwen3_5_text": ("Qwen3_5", _DELTA | {"rope_parameters": _MROPE}),
    "qwen3_5_moe_text": ("Qwen3_5Moe", _DELTA | _QWEN_EXPERTS | {"rope_parameters": _MROPE}),
    "qwen4_text": ("Qwen4", _QWEN4),
    "qwen4_exp_text": ("Qwen4Exp", _QWEN4 | _QWEN_EXPERTS | _NGRAMS),
    "lfm2": ("Lfm2", _LFM | {"block_ffn_dim_multiplier": 1.2, "block_multiple_of": 24}),
    "lfm2_moe": (
        "Lfm2Moe",
        _LFM
        | {"num_dense_layers": 1, "num_experts": 6, "num_experts_per_tok": 2}
        | {"moe_intermediate_size": 24, "routed_scaling_factor": 1.7},
    ),
    "nemotron_h": (
        "NemotronH",
        _GROUPED_EXPERTS
        | {"num_hidden_layers": 5, "hybrid_override_pattern": "M-M*E", "head_dim": 24}
        | {"mamba_num_heads": 4, "mamba_head_dim": 24, "ssm_state_size": 16, "n_groups": 2}
        | {"moe_shared_expert_intermediate_size": 40, "layer_norm_epsilon": 1e-3, "chunk_size": 16},
    ),
    "gemma4_text": (
        "Gemma4",
        _GEMMA4
        | {"hidden_size_per_layer_input": 12, "vocab_size_per_layer_input": 512}
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2}
        | {"moe_intermediate_size": 24},
    ),
    "gemma4_unified_text": ("Gemma4Unified", _GEMMA4),
    "gpt_oss": (
        "GptOss",
        _WINDOW
        | {"head_dim": 24, "num_local_experts": 5, "num_experts_per_tok": 2, "swiglu_limit": 1.5}
        | {"intermediate_size": 40, "rope_scaling": _YARN | {"truncate": False}},
    ),
    "deepseek_v3": (
        "DeepseekV3",
        _DEEPSEEK | _LATENT | {"rope_scaling": _YARN | {"mscale": 1.2, "mscale_all_dim": 0.8}},
    ),
    "glm4_moe": (
        "Glm4Moe",
        _DEEPSEEK | {"head_dim": 24, "use_qk_norm": True, "attention_bias": True},
    ),
    "glm4_moe_lite": (
        "Glm4MoeLite",
        _DEEPSEEK
        | _LATENT
        | {"mlp_layer_types": ["sparse", "dense"], "n_group": 1, "topk_group": 1},
    ),
}

# Whose experts the hub holds in stacks.
_STACKED = ("gemma4_text", "gpt_oss", "qwen3_5_moe_text", "qwen4_exp_text", "qwen4_moe_text")


def random_weights(config, seed):
    """No gain is 1 and no bias is 0, since either would hide a fault."""
    family, random = config["model_type"], np.random.default_rng(seed)
    spec, weights = FAMILIES[family](config), Weights(CpuBackend(1, "float32"), Formats("float32"))
    Decoder(spec, weights, generates=True)
    made = {}
    for name, (shape, *_) in weights.slots.items():
        if name.endswith(("bias", "sinks")):
            made[name] = random.normal(0, 0.3, shape)
        elif name.endswith("A_log"):  # some heads forget at once, and some hardly at all
            made[name] = random.permutation(np.linspace(-4, 1, *shape))
        elif len(shape) == 1:
            offset = 0 if "linear_attn" in name else spec.norm_offset
            made[name] = random.uniform(0.7, 1.3, shape) - offset
        else:
            made[name] = random.normal(0, 1.5 / shape[-1] ** 0.5, shape)
    made |= {name: np.int64(values) for name, values in spec.names.constants.items()}
    if family == "nemotron_h":
        return {re.sub(r"^model\.", "backbone.", name): each for name, each in made.items()}
    return _stacked(made) if family in _STACKED else made


def _stacked(tensors):
    others, stacks = {}, defaultdict(lambda: defaultdict(list))
    for name, values in tensors.items():
        if match := re.fullmatch(r"(.+\.experts\.)(\d+)\.(\w+)\.weight", name):
            stack = "down_proj" if match[3] == "down_proj" else "gate_up_proj"
            stacks[match[1] + stack][match[2]].append(values)
        else:
            others[name] = values
    return others | {
        name: np.stack([*map(np.vstack, each.values())]) for name, each in stacks.items()
    }
