"""The decoder families. Each is a function from its config.json to a spec and weight names."""

from collections.abc import Callable

from engine_core.models.checkpoint import Checkpoint, NotNativeError
from engine_core.models.encoder_families import ENCODERS
from engine_core.models.families import (
    deepseek,
    gemma,
    gpt_oss,
    lfm,
    llama,
    mistral,
    nemotron,
    qwen,
    qwen4,
)
from engine_core.models.settings import Config
from engine_core.models.spec import ModelSpec

FAMILIES: dict[str, Callable[[Config], ModelSpec]] = {
    family.__name__: family
    for lineage in (llama, mistral, qwen, qwen4, gemma, gpt_oss, deepseek, nemotron, lfm)
    for family in lineage.FAMILIES
}


def read_spec(checkpoint: Checkpoint, raw: Config | None = None) -> ModelSpec:
    """From the checkpoint's config.json, or from the part of it that is given."""
    raw = checkpoint.read_json("config.json") if raw is None else raw
    with checkpoint.blaming("config.json"):
        if str(model_type := raw.get("model_type")) not in FAMILIES:
            raise NotNativeError(
                f"model_type is {model_type!r}; the native decoders are {', '.join(FAMILIES)}, "
                f"and the encoders are {', '.join(ENCODERS)}."
            )
        return FAMILIES[str(model_type)](raw)
