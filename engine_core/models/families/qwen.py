"""Qwen's models. From Qwen3-Next on, three layers in four mix by the gated delta rule."""

from dataclasses import replace

import msgspec

from engine_core.models.families.llama import EXPERT_NAMES, LLAMA_NAMES
from engine_core.models.layers.attention import AttentionSpec
from engine_core.models.layers.interface import PartSpec
from engine_core.models.layers.layer import LayerSpec
from engine_core.models.layers.mlps import DenseSpec, ExpertsSpec
from engine_core.models.layers.recurrent import GatedDeltaSpec
from engine_core.models.rope import interleaved_axes
from engine_core.models.settings import (
    Config,
    Count,
    Settings,
    Size,
    Taps,
    check_multiple,
    read_object,
    text_half,
)
from engine_core.models.spec import ModelSpec, MtpSpec

_SIZES = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
}


class _Qwen(Settings):
    max_window_layers: int = 28
    decoder_sparse_step: Count = 1
    mlp_only_layers: list[int] | None = None

    def late_windows(self) -> list[bool]:
        late = self.sliding(lambda layer: layer >= self.max_window_layers)
        return [self.use_sliding_window and slides for slides in late]

    def mlps(self, experts: ExpertsSpec) -> list[PartSpec]:
        dense, step = self.mlp_only_layers or [], self.decoder_sparse_step
        return [self.mlp() if i in dense or (i + 1) % step else experts for i in self.layers]


def qwen2(raw: Config) -> ModelSpec:
    config = _Qwen.read(raw, **_SIZES)
    mixers = (config.attention(slides=slides, qkv_bias=True) for slides in config.late_windows())
    return config.spec(LLAMA_NAMES, [LayerSpec(mixer, config.mlp()) for mixer in mixers])


def qwen3(raw: Config) -> ModelSpec:
    config = _Qwen.read(raw, **_SIZES, head_dim=128)
    mixers = (
        config.attention(slides=slides, bias=config.attention_bias, head_norms=True)
        for slides in config.late_windows()
    )
    return config.spec(LLAMA_NAMES, [LayerSpec(mixer, config.mlp()) for mixer in mixers])


def qwen3_moe(raw: Config) -> ModelSpec:
    sizes = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24}
    sizes |= {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8}
    config = _Qwen.read(raw, **_SIZES | sizes)
    shape = config.experts(config.moe_intermediate_size, normalize=config.norm_topk_prob)
    slides, bias = config.use_sliding_window, config.attention_bias
    mixer = config.attention(slides=slides, bias=bias, head_norms=True)
    layers = [LayerSpec(mixer, mlp) for mlp in config.mlps(ExpertsSpec(shape))]
    return config.spec(EXPERT_NAMES, layers)


HYBRID_NAMES = EXPERT_NAMES.ignoring(r"^mtp\.", r"^(model\.)?visual\.").having(
    delta_qkv="linear_attn.in_proj_qkv",
    delta_gate="linear_attn.in_proj_z",
    delta_strength="linear_attn.in_proj_b",
    delta_step="linear_attn.in_proj_a",
    convolution="linear_attn.conv1d",
    log_rate="linear_attn.A_log",
    step_bias="linear_attn.dt_bias",
    state_norm="linear_attn.norm",
    state_output="linear_attn.out_proj",
    shared_gate="mlp.shared_expert.gate_proj",
    shared_up="mlp.shared_expert.up_proj",
    shared_down="mlp.shared_expert.down_proj",
    shared_scale="mlp.shared_expert_gate",
)
HYBRID_SIZES = {
    "vocab_size": 248320,
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "moe_intermediate_size": 512,
}


class Hybrid(_Qwen):
    full_attention_interval: Count = 4
    linear_conv_kernel_dim: Taps = 4
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32
    shared_expert_intermediate_size: Size = 512
    mtp_num_hidden_layers: int | None = 1

    def shared_experts(self, *, normalize: bool) -> ExpertsSpec:
        shape = self.experts(self.moe_intermediate_size, normalize=normalize)
        shared = DenseSpec(self.shared_expert_intermediate_size, self.activation)
        return ExpertsSpec(shape, shared=shared, shared_gate=True)

    def gated_attention(self) -> AttentionSpec:
        self.expect("attn_output_gate", True)
        rope = self.rope(partial=True)
        return self.attention(bias=self.attention_bias, rope=rope, head_norms=True, gated=True)

    def delta(self) -> GatedDeltaSpec:
        check_multiple(self, "linear_num_value_heads", "linear_num_key_heads")
        return GatedDeltaSpec(
            key_heads=self.linear_num_key_heads,
            value_heads=self.linear_num_value_heads,
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            taps=self.linear_conv_kernel_dim,
            activation=self.activation,
        )

    def linear_layers(self) -> list[bool]:
        return self.of_type("linear_attention", lambda i: (i + 1) % self.full_attention_interval)

    def hybrid(self, mlps: list[PartSpec], *, interleaved: bool = False) -> ModelSpec:
        self.expect("output_gate_type", "silu", "swish")
        attention, delta = self.gated_attention(), replace(self.delta(), interleaved=interleaved)
        mixers = (delta if each else attention for each in self.linear_layers())
        layers = map(LayerSpec, mixers, mlps)
        mtp = _mtp(LayerSpec(attention, mlps[0])) if self.mtp_num_hidden_layers else None
        return self.spec(HYBRID_NAMES, layers, norm_offset=1.0, mtp=mtp)


def _mtp(layer: LayerSpec) -> MtpSpec:
    return MtpSpec(
        layer=layer,
        layer_prefix="mtp.layers.0.",
        embedding_norm="mtp.pre_fc_norm_embedding",
        hidden_norm="mtp.pre_fc_norm_hidden",
        projection="mtp.fc",
        final_norm="mtp.norm",
        stored=r"^mtp\.",
        ignored=(r"^mtp\.layers\.[1-9]",),
    )


def qwen3_next(raw: Config) -> ModelSpec:
    sizes = {"vocab_size": 151936, "intermediate_size": 5632, "num_hidden_layers": 48}
    sizes |= {"num_experts": 512, "num_experts_per_tok": 10}
    config = Hybrid.read(raw, **HYBRID_SIZES | sizes, norm_topk_prob=True)
    experts = config.shared_experts(normalize=config.norm_topk_prob)
    spec = config.hybrid(config.mlps(experts), interleaved=True)
    qkvz, ba = "linear_attn.in_proj_qkvz", "linear_attn.in_proj_ba"
    names = spec.names.having(delta_qkv=qkvz, delta_gate=qkvz, delta_strength=ba, delta_step=ba)
    return replace(spec, names=names)


def qwen3_5_text(raw: Config) -> ModelSpec:
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_key_value_heads": 4}
    config = Hybrid.read(raw, **HYBRID_SIZES | sizes)
    return with_rope_axes(config.hybrid([config.mlp() for _ in config.layers]), raw)


def qwen3_5_moe_text(raw: Config) -> ModelSpec:
    sizes = {"num_hidden_layers": 40, "num_experts": 256, "num_experts_per_tok": 8}
    config = Hybrid.read(raw, **HYBRID_SIZES | sizes)
    experts = config.shared_experts(normalize=True)
    return with_rope_axes(config.hybrid([experts for _ in config.layers]), raw)


def qwen3_5(raw: Config) -> ModelSpec:
    return qwen3_5_text(text_half(raw, tied=False))


def qwen3_5_moe(raw: Config) -> ModelSpec:
    return qwen3_5_moe_text(text_half(raw, tied=False))


class _MultimodalRope(msgspec.Struct):
    mrope_section: tuple[int, int, int] = (11, 11, 10)


def with_rope_axes(spec: ModelSpec, raw: Config) -> ModelSpec:
    given = read_object(raw, "rope_scaling") or read_object(raw, "rope_parameters")
    shares = msgspec.convert(given, _MultimodalRope).mrope_section
    pairs = spec.ropes[0].width // 2 if spec.ropes else 0
    return replace(spec, rope_axes=interleaved_axes(pairs, shares))


FAMILIES = qwen2, qwen3, qwen3_moe, qwen3_next, qwen3_5, qwen3_5_text, qwen3_5_moe, qwen3_5_moe_text
