"""Splits a model that takes images into a text half, for a native family, and a tower.

Nothing here imports torch. That waits until the tower is loaded.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from engine_core.backends.interface import Backend
from engine_core.models.checkpoint import Checkpoint
from engine_core.models.interface import VisionTower
from engine_core.proto.config import EngineConfig
from engine_core.proto.errors import ConfigError
from engine_core.proto.extras import require_torch

_TOWER_PREFIXES = {
    "idefics3": ("model.vision_model.", "model.connector."),
    "smolvlm": ("model.vision_model.", "model.connector."),
    "qwen3_vl": ("model.visual.",),
}


@dataclass(frozen=True, kw_only=True)
class VisionWrapper:
    """A checkpoint that joins a vision tower to a text model of a native family."""

    text_config: dict[str, Any]  # as a config.json of its own, with its model_type
    tower_prefixes: tuple[str, ...]  # of the tensors that are not the text model's
    image_token_id: int
    load_tower: Callable[[Backend[Any]], VisionTower[Any]]
    rope_axes: tuple[int, ...] | None = None  # of multimodal rope, one for each pair of a head


def open_wrapper(checkpoint: Checkpoint, config: EngineConfig) -> VisionWrapper | None:
    """None unless the checkpoint is of a kind that has a tower."""
    declared = checkpoint.read_json("config.json")
    if (kind := str(declared.get("model_type"))) not in _TOWER_PREFIXES:
        return None
    match declared:
        case {"text_config": dict(text), "vision_config": dict(), "image_token_id": int(token_id)}:
            pass
        case _:
            raise ConfigError(
                f"The config.json of {checkpoint.name!r} must have a text_config, "
                "a vision_config and an image_token_id."
            )
    require_torch(f"The vision tower of {checkpoint.name!r}")
    shared = {name: declared[name] for name in ("dtype", "torch_dtype") if name in declared}
    tied = declared.get("tie_word_embeddings", False)
    text = {"model_type": "llama"} | shared | text | {"tie_word_embeddings": tied}
    rope_axes = None
    if kind == "qwen3_vl":
        text, rope_axes = _as_qwen3(text)
    return VisionWrapper(
        text_config=text,
        tower_prefixes=_TOWER_PREFIXES[kind],
        image_token_id=token_id,
        load_tower=partial(_load_tower, checkpoint, config, kind),
        rope_axes=rope_axes,
    )


def _as_qwen3(text: dict[str, Any]) -> tuple[dict[str, Any], tuple[int, ...]]:
    """Qwen3-VL's text half is Qwen3, but its rope's pairs take turns at time, height and width."""
    defaults = {"head_dim": 128, "rope_theta": 500_000.0, "max_position_embeddings": 128_000}
    text = defaults | text | {"model_type": "qwen3"}
    sections = [24, 20, 20]
    for field in ("rope_scaling", "rope_parameters"):
        if isinstance(rope := text.get(field), dict):
            sections = rope.get("mrope_section", sections)
            text[field] = {name: rope[name] for name in rope if not name.startswith("mrope_")}
    match sections, text["head_dim"]:
        case [int(), int(), int()], int(head_dim):
            pairs = range(head_dim // 2)
            return text, tuple(pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in pairs)
    raise ConfigError(
        f"mrope_section must be three integers and head_dim one, but they are {sections!r} "
        f"and {text['head_dim']!r}."
    )


def _load_tower(
    checkpoint: Checkpoint, config: EngineConfig, kind: str, backend: Backend[Any]
) -> VisionTower[Any]:
    from engine_core.models.vision.qwen import Qwen3VlEncoder
    from engine_core.models.vision.siglip import SmolVlmEncoder
    from engine_core.models.vision.tower import Tower

    encoder = Qwen3VlEncoder if kind == "qwen3_vl" else SmolVlmEncoder
    return Tower(encoder, _TOWER_PREFIXES[kind], checkpoint, config, backend)
