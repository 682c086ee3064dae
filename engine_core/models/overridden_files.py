"""The model's config.json and generation_config.json, as a core's options change them.

A core sends these to its clients in place of the files on disk, so all of its frontends agree.
"""

from fnmatch import fnmatchcase
from typing import Any

import msgspec
import xxhash

from engine_core.models import hub
from engine_core.models.checkpoint import Checkpoint, read_object
from engine_core.proto.config import EngineConfig
from engine_core.proto.errors import ConfigError, InvalidRequestError
from engine_core.proto.generation_config import (
    FILE_NAME,
    IS_LIMIT,
    SAMPLING_NAMES,
    sampling_defaults,
)
from engine_core.proto.model_files import TOKENIZER_FILE_NAMES
from engine_core.proto.sampling_params import SamplingParams

_OTHER_KEYS = ("eos_token_id",)


def overridden_files(checkpoint: Checkpoint, config: EngineConfig) -> dict[str, bytes]:
    changed = {}
    if config.hf_overrides:
        changed["config.json"] = checkpoint.read_json("config.json")
    if _changes_generation_config(config):
        changed[FILE_NAME] = _generation_config(checkpoint, config)
    return {name: msgspec.json.encode(content, order="sorted") for name, content in changed.items()}


def overrides_fingerprint(config: EngineConfig, files: dict[str, bytes]) -> dict[str, str]:
    """A frontend reads the files of one core, so cores whose options change them must agree."""
    parts: dict[str, Any] = {}
    if config.hf_overrides:
        parts["hf_overrides"] = config.hf_overrides
    if _changes_generation_config(config):
        parts["generation_config"] = files[FILE_NAME]
    if config.tokenizer not in (None, config.model) or config.tokenizer_revision:
        names = (
            name for name in files if any(fnmatchcase(name, each) for each in TOKENIZER_FILE_NAMES)
        )
        parts["tokenizer_files"] = {name: files[name] for name in names}
    return {
        name: xxhash.xxh3_64_hexdigest(msgspec.json.encode(part, order="sorted"))
        for name, part in parts.items()
    }


def _changes_generation_config(config: EngineConfig) -> bool:
    return config.generation_config != "auto" or bool(config.override_generation_config)


def _generation_config(checkpoint: Checkpoint, config: EngineConfig) -> dict[str, Any]:
    source, overrides = config.generation_config, config.override_generation_config or {}
    if unknown := sorted(overrides.keys() - {*SAMPLING_NAMES, *_OTHER_KEYS}):
        raise ConfigError(
            f"override_generation_config has {unknown[0]!r}, and takes only "
            f"{', '.join([*SAMPLING_NAMES, *_OTHER_KEYS])}."
        )
    own = checkpoint.read_json(FILE_NAME)
    chosen = overrides if source in ("auto", "vllm") else _read_other(source, config) | overrides
    # Without its defaults, the model must still end its answers.
    kept = own if source == "auto" else {key: own[key] for key in _OTHER_KEYS if key in own}
    settings = kept | chosen | {IS_LIMIT: chosen.get("max_new_tokens") is not None}
    try:
        SamplingParams(**sampling_defaults(settings))
    except InvalidRequestError as error:
        raise ConfigError(f"The options give a bad generation config: {error}") from None
    return settings


def _read_other(source: str, config: EngineConfig) -> dict[str, Any]:
    kind = "generation_config"
    folder = hub.local_folder(kind, source) or hub.gather(
        kind, source, None, lambda download: download([FILE_NAME]), config.download_dir
    )
    if not (folder / FILE_NAME).is_file():
        raise ConfigError(f"The {kind} {source!r} has no {FILE_NAME}.")
    return read_object(folder / FILE_NAME)
