"""DeepSeek-V3, and the GLM models that take its experts, or its latent attention too."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Any

import msgspec

from engine_core.backends.interface import Attention, ExpertsShape, Routing
from engine_core.models.checkpoint import NotNativeError
from engine_core.models.families.llama import EXPERT_NAMES
from engine_core.models.layers.interface import MixerSpec
from engine_core.models.layers.latent_attention import LatentAttentionSpec
from engine_core.models.layers.layer import LayerSpec
from engine_core.models.layers.mlps import DenseSpec, ExpertsSpec
from engine_core.models.rope import Positive, yarn_amplitude
from engine_core.models.settings import Config, Count, Settings, Size, check_multiple
from engine_core.models.spec import ModelSpec, MtpSpec
from engine_core.proto.errors import ConfigError

_Few = Annotated[int, msgspec.Meta(ge=0, le=4096)]

_NAMES = replace(EXPERT_NAMES, precise=(r"\.gate\.weight$",)).having(
    query_down="self_attn.q_a_proj",
    query_latent_norm="self_attn.q_a_layernorm",
    query_up="self_attn.q_b_proj",
    kv_down="self_attn.kv_a_proj_with_mqa",
    latent_norm="self_attn.kv_a_layernorm",
    kv_up="self_attn.kv_b_proj",
    choice_bias="mlp.gate.e_score_correction_bias",
    shared_gate="mlp.shared_experts.gate_proj",
    shared_up="mlp.shared_experts.up_proj",
    shared_down="mlp.shared_experts.down_proj",
)


class GroupedRouting(Settings):
    """Experts that are chosen by their sigmoids, from the best few of their groups."""

    n_routed_experts: Count = 8
    n_group: Count = 1
    topk_group: Count = 1
    routed_scaling_factor: Positive = 1.0

    @property
    def expert_count(self) -> int:
        return self.n_routed_experts

    def routed(self, **own: Any) -> tuple[ExpertsShape, Routing[Any]]:
        self.expect("scoring_func", "sigmoid")
        self.expect("topk_method", "noaux_tc")
        check_multiple(self, "n_routed_experts", "n_group")
        each, chosen = self.n_routed_experts // self.n_group, self.num_experts_per_tok
        if each < 2 or self.topk_group > self.n_group or chosen > each * self.topk_group:
            raise ConfigError(
                f"num_experts_per_tok ({chosen}) cannot be chosen from topk_group "
                f"({self.topk_group}) of n_group ({self.n_group}) groups of {each}. "
                "A group needs at least 2 experts."
            )
        shape = self.experts(self.moe_intermediate_size, normalize=self.norm_topk_prob)
        return shape._replace(**own), Routing(
            sigmoid=True,
            groups=self.n_group,
            chosen_groups=self.topk_group,
            epsilon=1e-20,
            scale=self.routed_scaling_factor,
        )


class _DeepSeek(GroupedRouting):
    n_shared_experts: _Few = 1
    first_k_dense_replace: _Few = 1
    mlp_layer_types: list[str] | None = None
    num_nextn_predict_layers: _Few = 1
    use_qk_norm: bool = False

    q_lora_rank: Size | None = None
    kv_lora_rank: Size = 512
    qk_rope_head_dim: Count = 64
    qk_nope_head_dim: Count = 128
    v_head_dim: Count = 128
    rope_interleave: bool | None = True

    def latent_attention(self) -> LatentAttentionSpec:
        rope = self.rope(width=self.qk_rope_head_dim)
        scale, given = 1 / math.sqrt(self.qk_nope_head_dim + rope.width), rope.parameters
        if given.rope_type != "default" and given.mscale_all_dim:
            amplitude = yarn_amplitude(rope.factor, given.mscale_all_dim)
            scale *= amplitude * amplitude
        return LatentAttentionSpec(
            heads=self.num_attention_heads,
            query_latent=self.q_lora_rank,
            latent=self.kv_lora_rank,
            key_dim=self.qk_nope_head_dim,
            value_dim=self.v_head_dim,
            attention=Attention(scale),
            rope=replace(rope, interleaved=bool(self.rope_interleave)),
            bias=self.attention_bias,
        )

    def late_experts(self) -> list[bool]:
        self.expect("moe_layer_freq", 1)
        return [layer >= self.first_k_dense_replace for layer in self.layers]

    def model(self, mixer: MixerSpec, sparse: Iterable[bool]) -> ModelSpec:
        inner = self.moe_intermediate_size * self.n_shared_experts
        shared = DenseSpec(inner, self.activation) if inner else None
        mlps = [
            ExpertsSpec(*self.routed(), choice_bias=True, shared=shared) if each else self.mlp()
            for each in sparse
        ]
        # Layers that guess further tokens are stored after the model's own.
        extra = range(len(self.layers), len(self.layers) + max(1, self.num_nextn_predict_layers))
        names = _NAMES.ignoring(rf"\blayers\.({'|'.join(map(str, extra))})\.")
        layers = [LayerSpec(mixer, mlp) for mlp in mlps]
        mtp = _mtp(layers[-1], extra[0]) if self.num_nextn_predict_layers else None
        return self.spec(names, layers, mtp=mtp)


def _mtp(layer: LayerSpec, index: int) -> MtpSpec:
    prefix = _NAMES.layer.format(index)
    return MtpSpec(
        layer=layer,
        layer_prefix=prefix,
        embedding_norm=f"{prefix}enorm",
        hidden_norm=f"{prefix}hnorm",
        projection=f"{prefix}eh_proj",
        final_norm=f"{prefix}shared_head.norm",
        stored=rf"\blayers\.{index}\.",
        # The first two are copies of the model's own.
        ignored=(r"\.embed_tokens\.", r"\.shared_head\.head\.", *_NAMES.ignored),
    )


def deepseek_v3(raw: Config) -> ModelSpec:
    sizes = {"vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432}
    sizes |= {"num_hidden_layers": 61, "num_attention_heads": 128, "q_lora_rank": 1536}
    sizes |= {"max_position_embeddings": 4096, "first_k_dense_replace": 3}
    sizes |= {"n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048}
    routing = {"n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5}
    config = _DeepSeek.read(raw, **sizes, **routing, norm_topk_prob=True)
    return config.model(config.latent_attention(), config.late_experts())


def glm4_moe(raw: Config) -> ModelSpec:
    sizes = {"vocab_size": 151552, "intermediate_size": 10944, "max_position_embeddings": 2**17}
    sizes |= {"num_hidden_layers": 46, "num_attention_heads": 96, "num_key_value_heads": 8}
    sizes |= {"n_routed_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1408}
    others = {"rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5}
    config = _DeepSeek.read(raw, **sizes, **others, norm_topk_prob=True)
    mixer = config.attention(
        rope=config.rope(partial=True),
        qkv_bias=config.attention_bias,
        head_norms=config.use_qk_norm,
    )
    return config.model(mixer, config.late_experts())


def glm4_moe_lite(raw: Config) -> ModelSpec:
    sizes = {"vocab_size": 154880, "hidden_size": 2048, "intermediate_size": 10240}
    sizes |= {"num_hidden_layers": 47, "num_attention_heads": 20, "q_lora_rank": 768}
    sizes |= {"qk_nope_head_dim": 192, "v_head_dim": 256, "max_position_embeddings": 202752}
    sizes |= {"n_routed_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536}
    others = {"rms_norm_eps": 1e-5, "routed_scaling_factor": 1.8}
    config = _DeepSeek.read(raw, **sizes, **others, norm_topk_prob=True)
    sparse = config.late_experts()
    if kinds := config.mlp_layer_types:
        if others_named := set(kinds) - {"dense", "sparse"}:
            raise NotNativeError(f"mlp_layer_types holds {min(others_named)!r}.")
        sparse = [kind == "sparse" for kind in config.by_layer("mlp_layer_types", kinds)]
    return config.model(config.latent_attention(), sparse)


FAMILIES = deepseek_v3, glm4_moe, glm4_moe_lite
