"""Finds a model's files, in a folder or on the Hugging Face hub, and reads its JSON."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from engine_core.models import hub
from engine_core.proto.errors import ConfigError
from engine_core.proto.model_files import MODEL_FILE_NAMES, SLOW_TOKENIZER_FILE_NAMES

MODULE_LIST = "modules.json"
"""What marks a sentence-transformers model."""

WEIGHTS_FILE = "model.safetensors"
_WEIGHT_INDEX = "model.safetensors.index.json"

# transformers asks for these whenever it loads a tokenizer, so a cache that it filled knows them.
_ALWAYS_ASKED_FOR = ("config.json", "tokenizer_config.json", "tokenizer.json")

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

    @classmethod
    def open(cls, model: str, revision: str | None, *, with_weights: bool) -> "Checkpoint":
        """A hub model that is complete in the local cache is opened without the network."""

        def collect(download: hub.Download) -> "Checkpoint":
            folder = download(_ALWAYS_ASKED_FOR, optional=[*MODEL_FILE_NAMES, MODULE_LIST])
            checkpoint = cls(model, folder, download, with_weights)
            checkpoint._check(with_weights=False)
            if not (checkpoint.folder / "tokenizer.json").exists():
                download([], optional=SLOW_TOKENIZER_FILE_NAMES)
            if with_weights:
                download([], optional=[WEIGHTS_FILE, _WEIGHT_INDEX])
                download(checkpoint.weight_files())
            return checkpoint._check(with_weights)

        if folder := hub.local_folder("model", model):
            return cls(model, folder, None, with_weights)._check(with_weights)
        return hub.gather("model", model, revision, collect)

    def fetch(self, patterns: Sequence[str], optional: Sequence[str] = ()) -> None:
        """Brings more of a hub model's files into the folder, as `hub.Download` does."""
        if self.download:
            self.download(patterns, optional)

    def read_json(self, name: str) -> dict[str, Any]:
        """The object in one of the model's files, or an empty one if there is no such file."""
        content = read_json(self.folder / name, {})
        if not isinstance(content, dict):
            raise ConfigError(f"{self.folder / name} must hold a JSON object.")
        return content

    @contextmanager
    def blaming(self, name: str) -> Iterator[None]:
        """Names the model and one of its files in any refusal of a setting."""
        try:
            yield
        except (msgspec.ValidationError, ConfigError) as error:
            kind = NotNativeError if isinstance(error, NotNativeError) else ConfigError
            cause = str(error).replace("$.", "")
            raise kind(f"Cannot run {self.name!r}. In its {name}: {cause}") from None

    def weight_files(self) -> list[str]:
        if (self.folder / WEIGHTS_FILE).exists() or not (self.folder / _WEIGHT_INDEX).exists():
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


def read_json(path: Path, if_absent: object) -> Any:
    try:
        return json.loads(path.read_bytes())  # given bytes, json skips a byte order mark
    except FileNotFoundError:
        return if_absent
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"Cannot read {path} as JSON: {error}") from None
