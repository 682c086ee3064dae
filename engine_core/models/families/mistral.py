"""Mistral's models."""

from dataclasses import replace

from engine_core.models.checkpoint import NotNativeError
from engine_core.models.families.llama import LLAMA_NAMES
from engine_core.models.layers.layer import LayerSpec
from engine_core.models.layers.mlps import ExpertsSpec
from engine_core.models.settings import Config, Settings, text_half
from engine_core.models.spec import ModelSpec

_SIZES = {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 2**17}


def mistral(raw: Config) -> ModelSpec:
    config = Settings.read(raw, **_SIZES, sliding_window=4096)
    sliding = config.sliding(lambda layer: True)
    layers = [LayerSpec(config.attention(slides=slides), config.mlp()) for slides in sliding]
    return config.spec(LLAMA_NAMES, layers)


NUMBERED_EXPERTS = {
    rf"(experts\.\d+)\.{role}_proj": rf"\1.w{number}"
    for number, role in enumerate(("gate", "down", "up"), 1)
}
"""Renames for experts of w1, w2 and w3, which llm-compressor saves under Llama's names."""


def mixtral(raw: Config) -> ModelSpec:
    config = Settings.read(raw, **_SIZES, rms_norm_eps=1e-5, rope_theta=1e6)
    experts = ExpertsSpec(config.experts(config.intermediate_size, normalize=True))
    block = "block_sparse_moe"
    names = LLAMA_NAMES.having(router=f"{block}.gate")
    of_block = {r"mlp(?=\.(gate\.weight$|experts\.\d))": block}
    names = replace(names, renames={**names.renames, **of_block, **NUMBERED_EXPERTS})
    return config.spec(
        names.with_experts(f"{block}.experts", "w1", "w3", "w2"),
        [LayerSpec(config.attention(slides=True), experts) for _ in config.layers],
    )


_MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def ministral3(raw: Config) -> ModelSpec:
    sizes = {"vocab_size": 2**17, "num_hidden_layers": 34, "max_position_embeddings": 2**18}
    config = Settings.read(raw, **_SIZES | sizes, head_dim=128, rms_norm_eps=1e-5)
    rope = config.rope(rope_parameters=raw.get("rope_parameters") or _MINISTRAL_ROPE)
    rope = replace(rope, query_growth=rope.parameters.llama_4_scaling_beta or 0.0)
    layer = LayerSpec(config.attention(slides=True, rope=rope), config.mlp())
    return config.spec(LLAMA_NAMES, [layer for _ in config.layers])


_MISTRAL_SMALL = {
    "vocab_size": 2**17,
    "hidden_size": 5120,
    "intermediate_size": 32768,
    "num_hidden_layers": 40,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e9,
    "sliding_window": None,
}


def mistral3(raw: Config) -> ModelSpec:
    """The text half alone."""
    text = text_half(raw | {"text_config": raw.get("text_config") or _MISTRAL_SMALL}, tied=True)
    if (kind := text.get("model_type", "mistral")) not in ("mistral", "ministral3"):
        raise NotNativeError(f"text_config's model_type is {kind!r}, not mistral or ministral3.")
    spec = mistral(text) if kind == "mistral" else ministral3(text)
    return spec.ignoring(r"^(model\.)?(vision_tower|multi_modal_projector)\.")


FAMILIES = mistral, mixtral, ministral3, mistral3
