"""Liquid's LFM2, most of whose layers mix by a short convolution."""

from collections.abc import Iterable
from dataclasses import replace

from engine_core.backends.interface import Routing
from engine_core.models.families.llama import LLAMA_NAMES, roots
from engine_core.models.families.mistral import NUMBERED_EXPERTS
from engine_core.models.layers.interface import PartSpec
from engine_core.models.layers.layer import LayerSpec
from engine_core.models.layers.mlps import DenseSpec, ExpertsSpec
from engine_core.models.layers.recurrent import ShortConvolutionSpec
from engine_core.models.rope import Positive
from engine_core.models.settings import Config, Epsilon, Settings, Size, Taps
from engine_core.models.spec import ModelSpec
from engine_core.proto.errors import ConfigError

_NAMES = replace(
    LLAMA_NAMES.with_experts("feed_forward.experts", "w1", "w3", "w2"),
    final_norm="model.embedding_norm",
    renames=roots("embed_tokens", "embedding_norm") | NUMBERED_EXPERTS,
    precise=(r"\.gate\.weight$",),
).having(
    mixer_norm="operator_norm",
    query_norm="self_attn.q_layernorm",
    key_norm="self_attn.k_layernorm",
    output="self_attn.out_proj",
    state_input="conv.in_proj",
    convolution="conv.conv",
    state_output="conv.out_proj",
    mlp_norm="ffn_norm",
    gate="feed_forward.w1",
    up="feed_forward.w3",
    down="feed_forward.w2",
    router="feed_forward.gate",
    choice_bias="feed_forward.expert_bias",
)
_DEFAULTS = {
    "vocab_size": 2**16,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128_000,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}


class _Lfm2(Settings):
    norm_eps: Epsilon = 1e-5
    tie_embedding: bool | None = None
    full_attn_idxs: list[int] | None = None
    conv_L_cache: Taps = 3
    conv_bias: bool = False

    block_ff_dim: Size | None = None
    block_auto_adjust_ff_dim: bool = True
    block_ffn_dim_multiplier: Positive | None = 1.0
    block_multiple_of: Size = 256

    num_dense_layers: int = 2
    use_expert_bias: bool = True
    routed_scaling_factor: Positive = 1.0

    def adjusted_inner(self) -> int:
        inner = self.block_ff_dim or self.intermediate_size
        if self.block_auto_adjust_ff_dim:
            inner = 2 * inner // 3
            if self.block_ffn_dim_multiplier is not None:
                inner = int(self.block_ffn_dim_multiplier * inner)
                inner += -inner % self.block_multiple_of
        if not 1 <= inner <= 2**30:
            raise ConfigError(f"its block_ settings give an MLP {inner} inner values.")
        return inner

    def model(self, mlps: Iterable[PartSpec]) -> ModelSpec:
        full = self.layers if self.full_attn_idxs is None else self.full_attn_idxs
        convolution = ShortConvolutionSpec(taps=self.conv_L_cache, bias=self.conv_bias)
        mixers = (
            convolution if convolves else self.attention(head_norms=True)
            for convolves in self.of_type("conv", lambda layer: layer not in full)
        )
        tied = self.tie_word_embeddings if self.tie_embedding is None else self.tie_embedding
        layers = map(LayerSpec, mixers, mlps)
        return self.spec(_NAMES, layers, norm_epsilon=self.norm_eps, tied_embeddings=bool(tied))


def lfm2(raw: Config) -> ModelSpec:
    config = _Lfm2.read(raw, **_DEFAULTS, hidden_size=2560, intermediate_size=12288)
    return config.model(DenseSpec(config.adjusted_inner(), "silu") for _ in config.layers)


def lfm2_moe(raw: Config) -> ModelSpec:
    sizes = {"hidden_size": 2048, "intermediate_size": 7168, "moe_intermediate_size": 1792}
    sizes |= {"num_experts": 32, "num_experts_per_tok": 4}
    config = _Lfm2.read(raw | {"hidden_act": "silu"}, **_DEFAULTS, **sizes, norm_topk_prob=True)
    experts = ExpertsSpec(
        config.experts(config.moe_intermediate_size, normalize=config.norm_topk_prob),
        Routing(sigmoid=True, epsilon=1e-6, scale=config.routed_scaling_factor),
        choice_bias=config.use_expert_bias,
    )
    first = config.num_dense_layers
    return config.model(experts if layer >= first else config.mlp() for layer in config.layers)


FAMILIES = lfm2, lfm2_moe
