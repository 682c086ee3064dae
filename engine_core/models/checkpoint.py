"""Finds a model's files, in a folder or on the Hugging Face hub, and reads its JSON."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from engine_core.models import hub
from engine_core.models.hf_overrides import apply_overrides
from engine_core.models.quantized import recipe
from engine_core.proto.config import EngineConfig
from engine_core.proto.errors import ConfigError
from engine_core.proto.model_files import (
    MODEL_FILE_NAMES,
    SLOW_TOKENIZER_FILE_NAMES,
    TOKENIZER_FILE_NAMES,
)

MODULE_LIST = "modules.json"
"""What marks a sentence-transformers model."""

WEIGHTS_FILE = "model.safetensors"
_WEIGHT_INDEX = "model.safetensors.index.json"

# transformers asks for these whenever it loads a tokenizer, so a cache that it filled knows them.
_ALWAYS_ASKED_FOR = ("config.json", "tokenizer_config.json", "tokenizer.json")
_DESCRIPTIONS = (*MODEL_FILE_NAMES, MODULE_LIST, *recipe.SETTINGS_FILES)

# What a folder may hold in place of the files that we read.
_OTHER_FORMATS = {
    "adapter_config.json": "It is an adapter: run its base model with --enable-lora.",
    "pytorch_model*.bin": "Its weights are pickled, and reading those can run code.",
    "*.gguf": "GGUF files cannot be read: use the original model, with --quantization.",
    "consolidated*": "Its weights are in Mistral's or Meta's own layout, not transformers'.",
}


class NotNativeError(ConfigError):
    """A sound config that no native family runs, though transformers' modules may."""


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    download: hub.Download | None = None  # for a model on the hub
    with_weights: bool = True
    hf_overrides: dict[str, Any] = field(default_factory=dict)  # changes to its config.json
    other_tokenizer: Path | None = None  # a folder whose tokenizer replaces the model's

    @classmethod
    def from_config(cls, config: EngineConfig) -> "Checkpoint":
        tokenizer = _find_tokenizer(config)  # before the weights, which may take long to download
        checkpoint = cls.open(
            config.model,
            config.revision,
            with_weights=config.load_format != "dummy",
            cache_dir=config.download_dir,
            hf_overrides=config.hf_overrides,
        )
        return replace(checkpoint, other_tokenizer=tokenizer)

    @classmethod
    def open(
        cls,
        model: str,
        revision: str | None,
        *,
        with_weights: bool,
        cache_dir: str | None = None,
        hf_overrides: dict[str, Any] | None = None,
    ) -> "Checkpoint":
        """A hub model that is complete in the local cache is opened without the network."""

        def collect(download: hub.Download) -> "Checkpoint":
            folder = download(_ALWAYS_ASKED_FOR, optional=_DESCRIPTIONS)
            checkpoint = cls(model, folder, download, with_weights, hf_overrides or {})
            checkpoint._check(with_weights=False)
            if not (checkpoint.folder / "tokenizer.json").exists():
                download([], optional=SLOW_TOKENIZER_FILE_NAMES)
            if with_weights:
                download([], optional=[WEIGHTS_FILE, _WEIGHT_INDEX])
                download(checkpoint.weight_files())
            return checkpoint._check(with_weights)

        if folder := hub.local_folder("model", model):
            return cls(model, folder, None, with_weights, hf_overrides or {})._check(with_weights)
        return hub.gather("model", model, revision, collect, cache_dir)

    def fetch(self, patterns: Sequence[str], optional: Sequence[str] = ()) -> None:
        """Brings more of a hub model's files into the folder, as `hub.Download` does."""
        if self.download:
            self.download(patterns, optional)

    def read_json(self, name: str) -> dict[str, Any]:
        """The object in one of the model's files, or an empty one if there is no such file."""
        folder = self.other_tokenizer if name in TOKENIZER_FILE_NAMES else None
        content = read_object((folder or self.folder) / name)
        return apply_overrides(content, self.hf_overrides) if name == "config.json" else content

    @contextmanager
    def blaming(self, name: str) -> Iterator[None]:
        """Names the model and one of its files in any refusal of a setting."""
        try:
            yield
        except (msgspec.ValidationError, ConfigError) as error:
            kind = NotNativeError if isinstance(error, NotNativeError) else ConfigError
            cause = str(error).replace("$.", "")
            changed = ", with hf_overrides" if self.hf_overrides and name == "config.json" else ""
            raise kind(f"Cannot run {self.name!r}. In its {name}{changed}: {cause}") from None

    def read_recipe(self) -> recipe.Recipe | None:
        """How its safetensors files are quantized, if they are. Refuses a way that cannot run."""
        raw, found = self.read_json("config.json"), {}
        for name in recipe.SETTINGS_FILES:
            found[name] = recipe.file_settings(self.read_json(name))
        with self.blaming("config.json"):
            found["config.json"] = recipe.declared_settings(raw)
        if not (names := [name for name, settings in found.items() if settings]):
            return None
        with self.blaming(" or ".join(reversed(names))):
            return recipe.read_recipe({k: v for name in names for k, v in found[name].items()})

    def weight_files(self) -> list[str]:
        if (self.folder / WEIGHTS_FILE).exists():
            return [WEIGHTS_FILE]
        if not (self.folder / _WEIGHT_INDEX).exists():
            match self.read_json("quantize_config.json"):  # AutoGPTQ names the file as it likes
                case {"model_file_base_name": str(base)} if base and Path(base).name == base:
                    return [f"{base}.safetensors"]
            return [WEIGHTS_FILE]
        match self.read_json(_WEIGHT_INDEX):
            case {"weight_map": dict(shards)} if shards:
                names = sorted(set(map(str, shards.values())))
                if all(Path(name).name == name for name in names):
                    return names
        raise ConfigError(
            f"{self.folder / _WEIGHT_INDEX} must have a weight_map that names files beside it."
        )

    def _check(self, with_weights: bool) -> "Checkpoint":
        if not (self.folder / "config.json").is_file():
            why = self._other_format() or self._other_modules()
            raise ConfigError(f"The model {self.name!r} has no config.json.{why}")
        self.read_recipe()
        for name in self.weight_files() if with_weights else ():
            if not (self.folder / name).is_file():
                raise ConfigError(
                    f"The model {self.name!r} has no {name}.{self._other_format()} Weights must be "
                    "in safetensors files; --load-format dummy runs without any."
                )
        return self

    def _other_format(self) -> str:
        found = (why for pattern, why in _OTHER_FORMATS.items() if any(self.folder.glob(pattern)))
        return f" {next(found, '')}".rstrip()

    def _other_modules(self) -> str:
        match read_json(self.folder / MODULE_LIST, None):
            case [{"type": str(kind), "path": str(path)}, *_]:
                return (
                    f" The first of its {MODULE_LIST} is {kind}, in {path or '.'!r}, and it must "
                    "be a Transformer in the model's own folder."
                )
        return ""


def _find_tokenizer(config: EngineConfig) -> Path | None:
    """The folder of the tokenizer that the options name, unless that is the model's own."""
    name, revision = config.tokenizer or config.model, config.tokenizer_revision
    if name == config.model and revision in (None, config.revision):
        return None

    def check(folder: Path) -> Path:
        if not any(
            (folder / each).is_file() for each in ("tokenizer.json", *SLOW_TOKENIZER_FILE_NAMES)
        ):
            raise ConfigError(f"The tokenizer {name!r} has no tokenizer.json or other vocabulary.")
        return folder

    def collect(download: hub.Download) -> Path:
        folder = download(_ALWAYS_ASKED_FOR, optional=TOKENIZER_FILE_NAMES)
        if not (folder / "tokenizer.json").exists():
            download([], optional=SLOW_TOKENIZER_FILE_NAMES)
        return check(folder)

    if folder := hub.local_folder("tokenizer", name):
        return check(folder)
    return hub.gather("tokenizer", name, revision, collect, config.download_dir)


def read_object(path: Path) -> dict[str, Any]:
    """An empty one if there is no such file."""
    if not isinstance(content := read_json(path, {}), dict):
        raise ConfigError(f"{path} must hold a JSON object.")
    return content


def read_json(path: Path, if_absent: object) -> Any:
    try:
        return json.loads(path.read_bytes())  # given bytes, json skips a byte order mark
    except FileNotFoundError:
        return if_absent
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"Cannot read {path} as JSON: {error}") from None
