"""The model families. Each is a function from its config.json to a spec with its weights' names.

Configs are read directly, because transformers' own classes take seconds to import. The defaults
here are theirs, and a test holds them to that.
"""

from collections.abc import Callable
from typing import Annotated, Any, Literal

import msgspec

from engine_core.models.checkpoint import Checkpoint
from engine_core.models.rope import read_rope
from engine_core.models.spec import ModelSpec, WeightNames
from engine_core.proto.errors import ConfigError

Size = Annotated[int, msgspec.Meta(ge=1, le=2**30)]


class LlamaConfig(msgspec.Struct):
    vocab_size: Size = 32000
    hidden_size: Size = 4096
    intermediate_size: Size = 11008
    num_hidden_layers: Size = 32
    num_attention_heads: Size = 32
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: Literal["silu", "swish"] = "silu"
    max_position_embeddings: Size = 2048
    rms_norm_eps: Annotated[float, msgspec.Meta(ge=0, le=1)] = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    dtype: str | None = None
    torch_dtype: str | None = None


LLAMA_NAMES = WeightNames(
    embedding="model.embed_tokens",
    final_norm="model.norm",
    head="lm_head",
    layer="model.layers.{}.",
    modules={
        "attention_norm": "input_layernorm",
        "query": "self_attn.q_proj",
        "key": "self_attn.k_proj",
        "value": "self_attn.v_proj",
        "output": "self_attn.o_proj",
        "mlp_norm": "post_attention_layernorm",
        "gate": "mlp.gate_proj",
        "up": "mlp.up_proj",
        "down": "mlp.down_proj",
    },
    ignored_suffixes=("rotary_emb.inv_freq",),
)


def llama(raw: dict[str, Any]) -> ModelSpec:
    config = msgspec.convert(raw, LlamaConfig)
    head_dim = config.head_dim or config.hidden_size // config.num_attention_heads
    rope = read_rope(raw, head_dim, config.max_position_embeddings)
    return ModelSpec(
        vocab_size=config.vocab_size,
        max_model_len=rope.max_positions,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_layers=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads or config.num_attention_heads,
        head_dim=head_dim,
        norm_epsilon=config.rms_norm_eps,
        rope=rope,
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        mlp_bias=config.mlp_bias,
        tied_embeddings=config.tie_word_embeddings,
        declared_dtype=config.dtype or config.torch_dtype,
        names=LLAMA_NAMES,
    )


FAMILIES: dict[str, Callable[[dict[str, Any]], ModelSpec]] = {"llama": llama}


def read_spec(checkpoint: Checkpoint) -> ModelSpec:
    raw = checkpoint.read_json("config.json")
    try:
        return _make_spec(raw)
    except (msgspec.ValidationError, ConfigError) as error:
        cause = str(error).replace("$.", "")
        raise ConfigError(f"Cannot run {checkpoint.name!r}. In its config.json: {cause}") from None


def _make_spec(raw: dict[str, Any]) -> ModelSpec:
    model_type = raw.get("model_type")
    family = FAMILIES.get(str(model_type))
    if family is None:
        raise ConfigError(
            f"model_type is {model_type!r}; the supported families are {', '.join(FAMILIES)}."
        )
    if raw.get("quantization_config"):
        raise ConfigError(
            "quantization_config is set, and quantized checkpoints cannot be read. "
            "Use the original model, with --quantization."
        )
    spec = family(raw)
    if spec.num_heads % spec.num_kv_heads:
        raise ConfigError(
            f"num_attention_heads ({spec.num_heads}) is not a multiple of "
            f"num_key_value_heads ({spec.num_kv_heads})."
        )
    return spec
