"""Gemma 2, 3 and 4. A layer has a norm before and after each of its parts."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Any

import msgspec

from engine_core.backends.interface import Activation, Routing
from engine_core.models.checkpoint import NotNativeError
from engine_core.models.families.llama import LLAMA_NAMES, roots
from engine_core.models.layers.attention import AttentionSpec
from engine_core.models.layers.embeddings import EmbeddingTableSpec, LayerEmbeddingSpec
from engine_core.models.layers.interface import PartSpec
from engine_core.models.layers.layer import LayerSpec
from engine_core.models.layers.mlps import DenseSpec, ExpertsSpec, SideBySideSpec
from engine_core.models.rope import Positive
from engine_core.models.settings import (
    Config,
    Count,
    Settings,
    Size,
    read_activation,
    read_object,
    text_half,
)
from engine_core.models.spec import ModelSpec, WeightNames
from engine_core.proto.errors import ConfigError

_NAMES = LLAMA_NAMES.having(
    mixer_output_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_output_norm="post_feedforward_layernorm",
)
_SIZES = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 2**17,
    "tie_word_embeddings": True,
    "sliding_window": 4096,
}


class _Gemma(Settings):
    sliding_window_pattern: Count = 6
    hidden_activation: str | None = None
    query_pre_attn_scalar: Positive = 256
    attn_logit_softcapping: Positive | None = None
    final_logit_softcapping: Positive | None = None

    @property
    def activation(self) -> Activation:
        return read_activation(self.hidden_activation or "gelu_pytorch_tanh")

    def scaled_attention(self, slides: bool, **own: Any) -> AttentionSpec:
        scale = 1 / math.sqrt(self.query_pre_attn_scalar)
        return self.attention(slides=slides, bias=self.attention_bias, scale=scale, **own)

    def gemma(self, names: WeightNames, layers: Iterable[LayerSpec], **own: Any) -> ModelSpec:
        return self.spec(
            names,
            (replace(layer, output_norms=True) for layer in layers),
            embedding_scale=math.sqrt(self.hidden_size),
            logit_softcap=self.final_logit_softcapping,
            **own,
        )


def gemma2(raw: Config) -> ModelSpec:
    caps = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    sizes = {"vocab_size": 256000, "max_position_embeddings": 8192}
    config = _Gemma.read(raw, **_SIZES | sizes, **caps)
    mixers = (
        config.scaled_attention(slides, softcap=config.attn_logit_softcapping)
        for slides in config.sliding(lambda layer: layer % 2 == 0)
    )
    return config.gemma(_NAMES, (LayerSpec(each, config.mlp()) for each in mixers), norm_offset=1.0)


def gemma3_text(raw: Config) -> ModelSpec:
    """Its config has attn_logit_softcapping, which transformers does not apply."""
    config = _Gemma.read(raw, **_SIZES, vocab_size=262208)
    each = read_object(raw, "rope_parameters")
    near = config.rope(
        rope_theta=raw.get("rope_local_base_freq", 1e4),
        rope_scaling=None,
        rope_parameters=read_object(each, "sliding_attention"),
    )
    far = config.rope(
        rope_theta=raw.get("rope_theta", 1e6),
        rope_scaling=None,
        rope_parameters=read_object(each, "full_attention") | read_object(raw, "rope_scaling"),
    )
    mixers = (
        config.scaled_attention(slides, rope=near if slides else far, head_norms=True)
        for slides in config.sliding(lambda layer: (layer + 1) % config.sliding_window_pattern)
    )
    layers = (LayerSpec(mixer, config.mlp()) for mixer in mixers)
    longest = config.max_position_embeddings  # which already counts the scaling
    return config.gemma(_NAMES, layers, norm_offset=1.0, max_model_len=longest)


def gemma3(raw: Config) -> ModelSpec:
    spec = gemma3_text(text_half(raw, tied=True))
    tower = r"^(model\.)?(vision_tower|multi_modal_projector)\."
    return replace(spec.ignoring(tower), logit_softcap=None)  # transformers applies none here


_TABLE = {
    "table": "embed_tokens_per_layer",
    "table_projection": "per_layer_model_projection",
    "table_norm": "per_layer_projection_norm",
}
_GEMMA4_NAMES = replace(
    _NAMES.with_experts("experts", "gate_proj", "up_proj", "down_proj").having(
        **{role: f"model.{module}" for role, module in _TABLE.items()},
        embedding_gate="per_layer_input_gate",
        embedding_output="per_layer_projection",
        embedding_output_norm="post_per_layer_input_norm",
        layer_scale="layer_scalar",
        router="router.proj",
        router_gain="router.scale",
        expert_scales="router.per_expert_scale",
        dense_output_norm="post_feedforward_layernorm_1",
        experts_norm="pre_feedforward_layernorm_2",
        experts_output_norm="post_feedforward_layernorm_2",
    ),
    renames=roots("embed_tokens", "norm", *_TABLE.values()),
).ignoring(r"^(model\.)?((vision|audio)_tower|embed_(vision|audio)|vision_embedder)\.")
_GEMMA4_ROPES = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}
    | {"rope_theta": 1e6},
}


class _Heads(msgspec.Struct, forbid_unknown_fields=True):
    head_dim: Size | None = None
    num_key_value_heads: Count | None = None


class _Gemma4(_Gemma):
    global_head_dim: Size = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[str, _Heads] | None = None  # in place of those two, by layer
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Annotated[int, msgspec.Meta(ge=0)] = 0
    use_double_wide_mlp: bool = False
    enable_moe_block: bool = False
    vocab_size_per_layer_input: Size = 2**18
    hidden_size_per_layer_input: Annotated[int, msgspec.Meta(ge=0, le=2**16)] = 256

    @property
    def first_sharing(self) -> int:
        return max(0, len(self.layers) - self.num_kv_shared_layers)

    def mixers(self) -> list[AttentionSpec]:
        sliding = [*self.sliding(lambda layer: (layer + 1) % 6)[:-1], False]
        mixers = [self._attention(layer, slides) for layer, slides in enumerate(sliding)]
        lenders = {slides: layer for layer, slides in enumerate(sliding[: self.first_sharing])}
        for layer in self.layers[self.first_sharing :]:
            own, source = mixers[layer], lenders.get(sliding[layer])
            if source is None or mixers[source] != own:
                raise ConfigError(
                    f"num_kv_shared_layers is {self.num_kv_shared_layers}, which leaves layer "
                    f"{layer} no earlier layer of its type and size to share with."
                )
            mixers[layer] = replace(own, kv_source=source)
        return mixers

    def _attention(self, layer: int, slides: bool) -> AttentionSpec:
        listed = (self.per_layer_config or {}).items()
        heads = next((each for key, each in listed if key.zfill(4) == f"{layer:04}"), _Heads())
        if self.per_layer_config is None and not slides:
            kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
            heads = _Heads(self.global_head_dim, kv_heads)
        sizes = {name: size for name, size in msgspec.structs.asdict(heads).items() if size}
        own = self.read(self.raw | sizes | {"per_layer_config": None})
        ropes = read_object(self.raw, "rope_parameters") or _GEMMA4_ROPES
        kind = "sliding_attention" if slides else "full_attention"
        if not (parameters := read_object(ropes, kind)):
            raise NotNativeError(f"rope_parameters has nothing for {kind}.")
        return own.attention(
            slides=slides,
            bias=self.attention_bias,
            scale=1.0,
            rope=own.rope(rope_scaling=None, rope_parameters=parameters),
            head_norms=True,
            value_norms=True,
            keys_as_values=self.attention_k_eq_v and not slides,
        )

    def mlp_of(self, layer: int) -> PartSpec:
        wide = self.use_double_wide_mlp and layer >= self.first_sharing
        dense = DenseSpec(self.intermediate_size * (1 + wide), self.activation)
        if not self.enable_moe_block:
            return dense
        shape = self.experts(self.moe_intermediate_size, normalize=True)
        return SideBySideSpec(dense, ExpertsSpec(shape, Routing(), expert_scales=True))

    def table(self) -> EmbeddingTableSpec | None:
        if not (width := self.hidden_size_per_layer_input):
            return None
        if (tokens := self.vocab_size_per_layer_input) < self.vocab_size:
            raise ConfigError(
                f"vocab_size_per_layer_input is {tokens}, less than vocab_size ({self.vocab_size})."
            )
        return EmbeddingTableSpec(vocab_size=tokens, layers=len(self.layers), width=width)


def gemma4_text(raw: Config) -> ModelSpec:
    given = {name: value for name, value in raw.items() if value is not None}
    given["num_experts_per_tok"] = given.get("top_k_experts", 1)
    sizes = {"vocab_size": 2**18, "num_hidden_layers": 30, "sliding_window": 512}
    config = _Gemma4.read(given, **_SIZES | sizes)
    table = config.table()
    layers = (
        LayerSpec(
            mixer,
            config.mlp_of(layer),
            LayerEmbeddingSpec(table, layer, config.activation) if table else None,
            scaled=True,
        )
        for layer, mixer in enumerate(config.mixers())
    )
    # The hub's checkpoints keep weights for keys and values that these layers never make.
    sharing = "|".join(map(str, config.layers[config.first_sharing :]))
    names = _GEMMA4_NAMES.ignoring(rf"\blayers\.({sharing})\.self_attn\.[kv]_")
    longest = config.max_position_embeddings
    return config.gemma(names, layers, embedding_table=table, max_model_len=longest)


def gemma4_unified_text(raw: Config) -> ModelSpec:
    plain = {"hidden_size_per_layer_input": 0, "enable_moe_block": False}
    return gemma4_text({"sliding_window": 1024, "max_position_embeddings": 2**18} | raw | plain)


def gemma4(raw: Config) -> ModelSpec:
    return gemma4_text(text_half(raw, tied=True))


def gemma4_unified(raw: Config) -> ModelSpec:
    return gemma4_unified_text(text_half(raw, tied=True))


FAMILIES = gemma2, gemma3, gemma3_text, gemma4, gemma4_text, gemma4_unified, gemma4_unified_text
