"""Tiny random checkpoints, made on the spot and without torch."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from engine_core.backends.interface import DTYPES
from tests.tiny_families import LATER_FAMILIES, random_weights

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
WINDOW = 12

_GEMMA = {
    "hidden_activation": "gelu_pytorch_tanh",
    "head_dim": 24,
    "query_pre_attn_scalar": 10,
    "sliding_window": WINDOW,
    "tie_word_embeddings": True,
}
_QWEN = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}

# For each model_type: its class, and settings that turn on all that sets it apart from Llama.
# Every backend runs these.
PLAIN_FAMILIES = {
    "llama": ("Llama", {}),
    "mistral": ("Mistral", {"sliding_window": WINDOW, "head_dim": 24}),
    "qwen2": ("Qwen2", _QWEN),
    "qwen3": ("Qwen3", _QWEN | {"head_dim": 32}),
    "gemma2": ("Gemma2", _GEMMA | {"attn_logit_softcapping": 4.0, "final_logit_softcapping": 3.0}),
    "gemma3_text": (
        "Gemma3",
        _GEMMA
        | {"sliding_window_pattern": 2, "rope_local_base_freq": 50.0, "rope_theta": 2000.0}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "phi3": ("Phi3", {"partial_rotary_factor": 0.75, "sliding_window": WINDOW, "pad_token_id": 0}),
    "mixtral": ("Mixtral", {"num_local_experts": 5, "sliding_window": WINDOW}),
    "qwen3_moe": (
        "Qwen3Moe",
        {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40}
        | {"num_hidden_layers": 3, "mlp_only_layers": [1]},
    ),
}
TINY_FAMILIES = PLAIN_FAMILIES | LATER_FAMILIES

TINY_BERT = {
    "vocab_size": 512,
    "max_position_embeddings": 512,
    "hidden_size": 48,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "type_vocab_size": 2,
}
_ENCODER_CLASSES = {"bert": "Bert", "roberta": "Roberta", "xlm-roberta": "XLMRoberta"}


def write_tiny_llama(folder: Path | str, **options: Any) -> Path:
    return write_tiny_model(folder, "llama", **options)


def write_tiny_model(
    folder: Path | str, family: str, *, dtype: str = "float32", seed: int = 0, **overrides: Any
) -> Path:
    """A decoder of one of TINY_FAMILIES, as the hub stores it."""
    name, settings = TINY_FAMILIES[family]
    identity = {"model_type": family, "architectures": [f"{name}ForCausalLM"], "dtype": dtype}
    config = TINY_LLAMA | identity | settings | overrides
    make = _decoder_weights if family in PLAIN_FAMILIES else random_weights
    return _write(folder, config, make(config, seed))


def write_tiny_encoder(
    folder: Path | str, family: str = "bert", *, scores: bool = False, seed: int = 0, **overrides
) -> Path:
    """A bare encoder, or with `scores` a cross-encoder."""
    name = _ENCODER_CLASSES[family] + ("ForSequenceClassification" if scores else "Model")
    config = TINY_BERT | {"model_type": family, "architectures": [name], "dtype": "float32"}
    config |= ({"id2label": {"0": "LABEL_0"}} if scores else {}) | overrides
    hidden, inner, made = config["hidden_size"], config["intermediate_size"], _Tensors(seed)
    root = ("bert." if family == "bert" else "roberta.") if scores else ""

    def norm(module: str) -> None:
        made.norm(f"{module}.LayerNorm", hidden)
        made[f"{module}.LayerNorm.bias"] = made.random.normal(0, 0.3, hidden)

    made.linear(f"{root}embeddings.word_embeddings", config["vocab_size"], hidden)
    made.linear(f"{root}embeddings.token_type_embeddings", config["type_vocab_size"], hidden)
    made.linear(f"{root}embeddings.position_embeddings", config["max_position_embeddings"], hidden)
    norm(f"{root}embeddings")
    for index in range(config["num_hidden_layers"]):
        layer = f"{root}encoder.layer.{index}"
        for module in ("self.query", "self.key", "self.value", "output.dense"):
            made.linear(f"{layer}.attention.{module}", hidden, hidden, True)
        norm(f"{layer}.attention.output")
        made.linear(f"{layer}.intermediate.dense", inner, hidden, True)
        made.linear(f"{layer}.output.dense", hidden, inner, True)
        norm(f"{layer}.output")
    roberta_head = scores and family != "bert"
    made.linear("classifier.dense" if roberta_head else f"{root}pooler.dense", hidden, hidden, True)
    if scores:
        made.linear("classifier.out_proj" if roberta_head else "classifier", 1, hidden, True)
    return _write(folder, config, made)


def write_pooling(
    folder: Path,
    mode: str | list[str] = "mean",
    *,
    dense: int | None = None,
    normalize: bool = True,
    max_seq_length: int | None = None,
) -> Path:
    """Makes a sentence-transformers model of a checkpoint. `dense` is a tanh layer's width."""
    hidden = json.loads((folder / "config.json").read_text())["hidden_size"]
    kinds = ["Transformer", "Pooling", *["Dense"] * bool(dense), *["Normalize"] * normalize]
    modules = [
        {"idx": i, "name": str(i), "path": f"{i}_{kind}" if i else ""}
        | {"type": f"sentence_transformers.models.{kind}"}
        for i, kind in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "sentence_bert_config.json").write_text(
        json.dumps({"max_seq_length": max_seq_length})
    )
    (folder / "1_Pooling").mkdir(exist_ok=True)
    pooling = {"embedding_dimension": hidden, "pooling_mode": mode}
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    if dense:
        inputs, made = hidden * (len(mode) if isinstance(mode, list) else 1), _Tensors(7)
        made.linear("linear", dense, inputs, True)
        config = {"in_features": inputs, "out_features": dense, "bias": True}
        config["activation_function"] = "torch.nn.modules.activation.Tanh"
        _write(folder / "2_Dense", config, made)
    return folder


def write_tiny_adapter(
    folder: Path | str,
    model: Path,
    *,
    targets: str = r"(self_attn|mlp)\.\w+_proj|attention\.self\.\w+",
    head: bool = False,
    rank: int = 4,
    dtype: str = "float32",
    seed: int = 0,
    **overrides: Any,
) -> Path:
    """A LoRA adapter, as PEFT saves it, for the modules whose names end in a match of `targets`.

    With `head` it also changes a decoder's head. It is strong enough to change what the model says.
    """
    made, modules = _Tensors(1000 + seed), []
    with safe_open(model / "model.safetensors", framework="numpy") as file:
        for name in sorted(file.keys()):
            is_head = head and name.endswith("embed_tokens.weight")  # a tied one is not stored
            if is_head or re.search(rf"({targets})\.weight$", name):
                outputs, inputs = file.get_slice(name).get_shape()
                modules.append(module := "lm_head" if is_head else name.removesuffix(".weight"))
                made.linear(f"base_model.model.{module}.lora_A", rank, inputs)
                made.linear(f"base_model.model.{module}.lora_B", outputs, rank)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank / 4, "target_modules": modules}
    return _write(folder, config | overrides, made, "adapter_", dtype)


class _Tensors(dict[str, np.ndarray]):
    def __init__(self, seed: int) -> None:
        self.random = np.random.default_rng(seed)

    def linear(self, name: str, outputs: int, inputs: int, bias: bool = False) -> None:
        self[f"{name}.weight"] = self.random.normal(0, 1.5 / inputs**0.5, (outputs, inputs))
        if bias:
            self[f"{name}.bias"] = self.random.normal(0, 0.3, outputs)

    def norm(self, name: str, size: int, offset: float = 0) -> None:
        self[f"{name}.weight"] = self.random.uniform(0.7, 1.3, size) - offset


def _write(folder, config, weights, prefix="", dtype=None) -> Path:
    folder, dtype = Path(folder), DTYPES[dtype or config.get("dtype", "float32")]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{prefix}config.json").write_text(json.dumps(config, indent=2))
    tensors = {name: x if x.dtype == np.int64 else x.astype(dtype) for name, x in weights.items()}
    save_file(tensors, folder / f"{prefix}model.safetensors", metadata={"format": "pt"})
    return folder


def _decoder_weights(config: dict[str, Any], seed: int) -> _Tensors:
    """Every layer adds more than the embedding holds, so the context decides the next token."""
    family, hidden, made = config["model_type"], config["hidden_size"], _Tensors(seed)
    offset = float(family.startswith("gemma"))
    made.linear("model.embed_tokens", config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        made.norm(f"{layer}.input_layernorm", hidden, offset)
        _add_attention(made, config, f"{layer}.self_attn", offset)
        made.norm(f"{layer}.post_attention_layernorm", hidden, offset)
        for kind in ("pre", "post") if offset else ():
            made.norm(f"{layer}.{kind}_feedforward_layernorm", hidden, offset)
        _add_mlp(made, config, layer, index)
    made.norm("model.norm", hidden, offset)
    if not config["tie_word_embeddings"]:
        made.linear("lm_head", config["vocab_size"], hidden)
    return made


def _add_attention(made: _Tensors, config: dict[str, Any], block: str, offset: float) -> None:
    family, hidden = config["model_type"], config["hidden_size"]
    heads, bias = config["num_attention_heads"], config.get("attention_bias", False)
    head_dim = config.get("head_dim") or hidden // heads
    kv_width = (config["num_key_value_heads"] or heads) * head_dim
    widths = {"q": heads * head_dim, "k": kv_width, "v": kv_width}
    for name, width in ({"qkv": sum(widths.values())} if family == "phi3" else widths).items():
        made.linear(f"{block}.{name}_proj", width, hidden, bias or family == "qwen2")
    made.linear(f"{block}.o_proj", hidden, heads * head_dim, bias)
    for name in "qk" if family.startswith(("qwen3", "gemma3")) else ():
        made.norm(f"{block}.{name}_norm", head_dim, offset)


def _add_mlp(made: _Tensors, config: dict[str, Any], layer: str, index: int) -> None:
    family, hidden, inner = config["model_type"], config["hidden_size"], config["intermediate_size"]

    def gated(block, inner, names=("gate_proj", "up_proj", "down_proj")):
        shapes = (inner, hidden), (inner, hidden), (hidden, inner)
        for name, shape in zip(names, shapes, strict=True):
            made.linear(f"{block}.{name}", *shape, config.get("mlp_bias", False))

    sparse = (index + 1) % config.get("decoder_sparse_step", 1) == 0
    if family == "phi3":
        made.linear(f"{layer}.mlp.gate_up_proj", 2 * inner, hidden)
        made.linear(f"{layer}.mlp.down_proj", hidden, inner)
    elif family == "mixtral":
        made.linear(f"{layer}.block_sparse_moe.gate", config["num_local_experts"], hidden)
        for expert in range(config["num_local_experts"]):
            gated(f"{layer}.block_sparse_moe.experts.{expert}", inner, ("w1", "w3", "w2"))
    elif family == "qwen3_moe" and sparse and index not in config["mlp_only_layers"]:
        made.linear(f"{layer}.mlp.gate", config["num_experts"], hidden)
        for expert in range(config["num_experts"]):
            gated(f"{layer}.mlp.experts.{expert}", config["moe_intermediate_size"])
    else:
        gated(f"{layer}.mlp", inner)
