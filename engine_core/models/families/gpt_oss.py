"""OpenAI's gpt-oss: attention with sinks, and experts with biases and a clamped gate."""

from dataclasses import replace

from engine_core.backends.interface import Clamp
from engine_core.models.families.llama import LLAMA_NAMES
from engine_core.models.layers.layer import LayerSpec
from engine_core.models.layers.mlps import ExpertsSpec
from engine_core.models.rope import Positive
from engine_core.models.settings import Config, Settings
from engine_core.models.spec import ModelSpec

# llm-compressor takes the experts apart, and their biases with them.
_BIASES = {
    "experts.gate_up_proj_bias": ("experts.{}.gate_proj.bias", "experts.{}.up_proj.bias"),
    "experts.down_proj_bias": ("experts.{}.down_proj.bias",),
}
_NAMES = replace(
    LLAMA_NAMES.with_experts("mlp.experts", "gate_up_proj", "down_proj"), interleaved=_BIASES
).having(
    sinks="self_attn.sinks",
    router="mlp.router",
    expert_gate_and_up="mlp.experts.{}.gate_up_proj",
    expert_gate="mlp.experts.{}.gate_proj",
    expert_up="mlp.experts.{}.up_proj",
    expert_up_bias="mlp.experts.gate_up_proj_bias",
    expert_down_bias="mlp.experts.down_proj_bias",
)
_DEFAULTS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 2**17,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000.0,
    "attention_bias": True,
    "num_experts": 128,
    "num_experts_per_tok": 4,
}
_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


class _GptOss(Settings):
    swiglu_limit: Positive = 7.0
    swiglu_alpha: Positive = 1.702


def gpt_oss(raw: Config) -> ModelSpec:
    config = _GptOss.read(raw, **_DEFAULTS)
    rope = config.rope(rope_parameters=raw.get("rope_parameters") or _ROPE)
    shape = config.experts(config.intermediate_size, normalize=True)
    shape = shape._replace(clamp=Clamp(config.swiglu_limit, config.swiglu_alpha))
    mixers = (
        config.attention(slides=slides, bias=config.attention_bias, rope=rope, sinks=True)
        for slides in config.sliding(lambda layer: layer % 2 == 0)
    )
    experts = ExpertsSpec(shape, bias=True, transposed=True)
    return config.spec(_NAMES, [LayerSpec(mixer, experts) for mixer in mixers])


FAMILIES = (gpt_oss,)
