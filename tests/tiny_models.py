"""Tiny random checkpoints, made on the spot and without torch."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from engine_core.backends.interface import DTYPES

TINY_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 512,
    "max_position_embeddings": 512,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def write_tiny_llama(
    folder: Path | str, *, dtype: str = "float32", seed: int = 0, **config_overrides: Any
) -> Path:
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = TINY_LLAMA | {"dtype": dtype} | config_overrides
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    weights = _llama_weights(config, np.random.default_rng(seed))
    tensors = {name: values.astype(DTYPES[dtype]) for name, values in weights.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def _llama_weights(config: dict[str, Any], random: np.random.Generator) -> dict[str, np.ndarray]:
    """Every layer adds more than the embedding holds, so the context decides the next token."""
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    heads = config["num_attention_heads"]
    head_dim = config.get("head_dim") or hidden // heads
    kv_width = (config["num_key_value_heads"] or heads) * head_dim
    weights = {}

    def linear(name: str, outputs: int, inputs: int, bias: bool = False) -> None:
        weights[f"{name}.weight"] = random.normal(0, 1.5 / inputs**0.5, (outputs, inputs))
        if bias:
            weights[f"{name}.bias"] = random.normal(0, 0.3, outputs)

    def norm(name: str) -> None:
        weights[f"{name}.weight"] = random.uniform(0.7, 1.3, hidden)

    linear("model.embed_tokens", config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        bias = config.get("attention_bias", False)
        norm(f"{layer}.input_layernorm")
        linear(f"{layer}.self_attn.q_proj", heads * head_dim, hidden, bias)
        linear(f"{layer}.self_attn.k_proj", kv_width, hidden, bias)
        linear(f"{layer}.self_attn.v_proj", kv_width, hidden, bias)
        linear(f"{layer}.self_attn.o_proj", hidden, heads * head_dim, bias)
        bias = config.get("mlp_bias", False)
        norm(f"{layer}.post_attention_layernorm")
        linear(f"{layer}.mlp.gate_proj", inner, hidden, bias)
        linear(f"{layer}.mlp.up_proj", inner, hidden, bias)
        linear(f"{layer}.mlp.down_proj", hidden, inner, bias)
    norm("model.norm")
    if not config["tie_word_embeddings"]:
        linear("lm_head", config["vocab_size"], hidden)
    return weights
