"""The models that the GPU's benchmark runs: real shapes, random weights and a made-up tokenizer."""

import json
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models

Config = dict[str, Any]

_COMMON = {"dtype": "bfloat16", "max_position_embeddings": 8192, "tie_word_embeddings": False}
LLAMA_8B = _COMMON | {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 128256,
    "rope_theta": 500000.0,
}
QWEN3_5_9B = _COMMON | {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 32,
    "full_attention_interval": 4,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "vocab_size": 248320,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
QWEN3_30B_A3B = _COMMON | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936,
    "rope_theta": 1e6,
}

_TOY_SIZES = {
    "num_hidden_layers": 4,
    "hidden_size": 128,
    "intermediate_size": 256,
    "moe_intermediate_size": 32,
    "num_experts": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "vocab_size": 512,
    "max_position_embeddings": 256,
}

_GROUP = 128
_W4A16 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {
        "all": {"weights": {"num_bits": 4, "strategy": "group", "group_size": _GROUP}}
    },
}


def as_toy(config: Config) -> Config:
    return config | {key: size for key, size in _TOY_SIZES.items() if key in config}


def write_description(config: Config, folder: Path) -> None:
    """All that `--load-format dummy` needs."""
    (folder / "config.json").write_text(json.dumps(config))
    words = {f"w{index}": index for index in range(config["vocab_size"])}
    Tokenizer(models.WordLevel(words, "w0")).save(str(folder / "tokenizer.json"))


def write_four_bit_llama(config: Config, folder: Path) -> None:
    """As llm-compressor's W4A16: groups of 128, with the embedding and the head in bfloat16.

    Every layer has the same values, and a prime period fills each tensor, so this takes seconds.
    """
    write_description(config | {"quantization_config": _W4A16}, folder)
    random, period = np.random.default_rng(0), 65521
    low, high = random.integers(1, 16, (2, 4 * period), np.uint8)  # their mean is the zero, 8
    words = (low | high << 4).view(np.int32)
    scales = random.uniform(0.003, 0.006, period).astype(ml_dtypes.bfloat16)
    floats = random.normal(0, 0.02, period).astype(ml_dtypes.bfloat16)

    hidden, inner = config["hidden_size"], config["intermediate_size"]
    keys, gain = config["num_key_value_heads"] * config["head_dim"], np.ones(hidden, floats.dtype)
    shapes = {f"self_attn.{name}_proj": (hidden, hidden) for name in "qo"}
    shapes |= {f"self_attn.{name}_proj": (keys, hidden) for name in "kv"}
    shapes |= {f"mlp.{name}_proj": (inner, hidden) for name in ("gate", "up")}
    layer = {"input_layernorm.weight": gain, "post_attention_layernorm.weight": gain}
    for module, (outputs, inputs) in (shapes | {"mlp.down_proj": (hidden, inner)}).items():
        layer[f"{module}.weight_packed"] = np.resize(words, (outputs, inputs // 8))
        layer[f"{module}.weight_scale"] = np.resize(scales, (outputs, inputs // _GROUP))
        layer[f"{module}.weight_shape"] = np.array([outputs, inputs])

    table = np.resize(floats, (config["vocab_size"], hidden))
    shards = [
        {"model.embed_tokens.weight": table},
        {"lm_head.weight": table, "model.norm.weight": gain},
    ]
    for index in range(config["num_hidden_layers"]):
        shards.append({f"model.layers.{index}.{name}": each for name, each in layer.items()})
    places: dict[str, str] = {}
    for number, tensors in enumerate(shards):
        save_file(tensors, folder / (file := f"model-{number:05}.safetensors"))
        places |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
