"""Splits a model that takes images into a text half, for a native family, and a tower.

Nothing here imports torch. That waits until the tower is loaded.
"""

from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, Literal, NamedTuple

from engine_core.backends.interface import Backend, Feature
from engine_core.models.checkpoint import Checkpoint
from engine_core.models.interface import ImageTokens, VisionTower
from engine_core.models.rope import interleaved_axes
from engine_core.models.settings import Config
from engine_core.models.sources import open_source
from engine_core.models.spec import Attending, ModelSpec
from engine_core.proto.config import EngineConfig
from engine_core.proto.errors import ConfigError
from engine_core.proto.extras import require_torch, torch_obstacle
from engine_core.proto.multimodal import image_token_id


def _own_text_config(declared: Config) -> Config:
    shared = {name: declared[name] for name in ("dtype", "torch_dtype") if name in declared}
    tied = {"tie_word_embeddings": declared.get("tie_word_embeddings", False)}
    return {"model_type": "llama"} | shared | dict(declared["text_config"]) | tied


class _Kind(NamedTuple):
    encoder: str  # its module in this package, and its class
    modules: tuple[str, ...]  # those of the checkpoint that are the tower's, the main one first
    # Whether it is a family, which runs as a text model if it must. Otherwise its text half is.
    is_family: bool = True


_SMOLVLM = _Kind("siglip.SmolVlmEncoder", ("vision_model", "connector"), is_family=False)
_QWEN3_5 = _Kind("qwen.Qwen35Encoder", ("visual",))
_KINDS = {
    "idefics3": _SMOLVLM,
    "smolvlm": _SMOLVLM,
    "qwen3_vl": _Kind("qwen.Qwen3VlEncoder", ("visual",), is_family=False),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_exp", "qwen4_moe"), _QWEN3_5),
    "gemma3": _Kind("siglip.Gemma3Encoder", ("vision_tower", "multi_modal_projector")),
    "gemma4": _Kind("gemma4.Gemma4Encoder", ("vision_tower", "embed_vision")),
    "mistral3": _Kind("pixtral.PixtralEncoder", ("vision_tower", "multi_modal_projector")),
}


@dataclass(frozen=True, kw_only=True)
class VisionWrapper:
    """A checkpoint that joins a vision tower to a text model of a native family."""

    checkpoint: Checkpoint
    config: EngineConfig
    kind: _Kind
    tokens: ImageTokens
    text_config: Config | None = None  # unless its family reads the whole config.json
    rope_axes: tuple[int, ...] | None = None  # of multimodal rope, if the family sets none
    two_way_layers: Literal["all", "sliding"] = "all"  # in which an image's tokens may see ahead

    @property
    def prefixes(self) -> tuple[str, ...]:
        """Of the tensors that are not the text model's."""
        return tuple(f"{root}{module}." for module in self.kind.modules for root in ("model.", ""))

    def obstacle(self, backend: Backend[Any] | None) -> str | None:
        """Why the model must run without its tower, if it must."""
        if self.config.language_model_only:
            return "its core has language_model_only set"
        if not self.kind.is_family:
            return None
        if cause := torch_obstacle():
            return f"its vision tower needs torch, and on the core's machine {cause}"
        if self.tokens.see_each_other and backend and Feature.SEES_AHEAD not in backend.features:
            return f"the {backend.name} backend has no {Feature.SEES_AHEAD} yet"
        if self.config.load_format == "dummy":
            return None
        names = open_source(self.checkpoint).tensors
        if not any(name.startswith(self.prefixes[:2]) for name in names):
            return "its checkpoint has no weights for its vision tower"
        return None

    def text_half(self, spec: ModelSpec) -> ModelSpec:
        return spec.ignoring(rf"^(model\.)?({'|'.join(self.kind.modules)})\.")

    def adapt(self, spec: ModelSpec) -> ModelSpec:
        """The text model, made ready for the tower's rows."""

        def two_way(old: Attending) -> Attending:
            sees_ahead = self.two_way_layers == "all" or old.attention.window is not None
            return replace(old, attention=old.attention._replace(sees_ahead=sees_ahead))

        spec = spec.with_attention(two_way) if self.tokens.see_each_other else spec
        return replace(spec, rope_axes=self.rope_axes or spec.rope_axes)

    def load_tower(self, backend: Backend[Any]) -> VisionTower[Any]:
        from engine_core.models.vision.tower import Tower

        module, name = self.kind.encoder.split(".")
        encoder = getattr(import_module(f"{__package__}.{module}"), name)
        return Tower(encoder, self.prefixes, self.checkpoint, self.config, backend)


def open_wrapper(checkpoint: Checkpoint, config: EngineConfig) -> VisionWrapper | None:
    """None unless the checkpoint is of a kind that has a tower."""
    declared = checkpoint.read_json("config.json")
    if (kind := _KINDS.get(name := str(declared.get("model_type")))) is None:
        return None
    text, token_id = declared.get("text_config"), image_token_id(declared)
    has_tower = isinstance(declared.get("vision_config"), dict)
    if not (has_tower and isinstance(text, dict) and isinstance(token_id, int)):
        if kind.is_family:
            return None
        raise ConfigError(
            f"The config.json of {checkpoint.name!r} must have a text_config, "
            "a vision_config and an image_token_id."
        )
    tokens = ImageTokens(token_id)
    wrapper = VisionWrapper(checkpoint=checkpoint, config=config, kind=kind, tokens=tokens)
    if not kind.is_family:
        if not config.language_model_only:
            require_torch(f"The vision tower of {checkpoint.name!r}")
        text = _own_text_config(declared)
        text, rope_axes = _as_qwen3(text) if name == "qwen3_vl" else (text, None)
        return replace(wrapper, text_config=text, rope_axes=rope_axes)
    if name == "gemma3":
        return replace(wrapper, tokens=tokens._replace(see_each_other=True))
    if name == "gemma4":
        two_way = text.get("use_bidirectional_attention") == "vision"
        tokens = ImageTokens(token_id, text.get("pad_token_id") or 0, two_way)
        return replace(wrapper, tokens=tokens, two_way_layers="sliding")
    return wrapper


def missing_tower(checkpoint: Checkpoint) -> str | None:
    """For a checkpoint that has no wrapper: why it takes no images, if it was made to."""
    declared = checkpoint.read_json("config.json")
    if not declared.get("vision_config"):
        return None
    return f"only the text half of model_type {declared.get('model_type')!r} is supported"


def _as_qwen3(text: Config) -> tuple[Config, tuple[int, ...]]:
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
            return text, interleaved_axes(head_dim // 2, sections)
    raise ConfigError(
        f"mrope_section must be three integers and head_dim one, but they are {sections!r} "
        f"and {text['head_dim']!r}."
    )
