"""Finds a model's files, in a folder or on the Hugging Face hub, and reads its JSON.

A `Checkpoint` is a folder in transformers' layout. A GGUF file is a kind of one, which makes up the
same JSON files from its metadata, so read those through the checkpoint and never from its folder.
"""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import msgspec

from engine_core.models import hub
from engine_core.models.gguf import finding
from engine_core.models.hf_overrides import apply_overrides
from engine_core.models.quantized import recipe
from engine_core.models.text_files import files_of_model, files_of_tokenizer, join_files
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

_VOCABULARIES = ("tokenizer.json", *SLOW_TOKENIZER_FILE_NAMES)

# What a folder may hold in place of the files that we read.
_OTHER_FORMATS = {
    "adapter_config.json": "It is an adapter: run its base model with --enable-lora.",
    "pytorch_model*.bin": "Its weights are pickled, and reading those can run code.",
    "consolidated*": "Its weights are in Mistral's or Meta's own layout, not transformers'.",
}


Vet = Callable[["Checkpoint"], object]


class NotNativeError(ConfigError):
    """A sound config that no native family runs, though transformers' modules may."""


@dataclass(frozen=True)
class Checkpoint:
    container: ClassVar[str] = "safetensors"

    name: str
    folder: Path
    download: hub.Download | None = None  # for a model on the hub
    with_weights: bool = True
    hf_overrides: dict[str, Any] = field(default_factory=dict)  # changes to its config.json
    other_tokenizer: "Checkpoint | None" = None  # one whose tokenizer replaces the model's

    @classmethod
    def from_config(cls, config: EngineConfig, vet: Vet | None = None) -> "Checkpoint":
        tokenizer = _find_tokenizer(config)  # before the weights, which may take long to download
        checkpoint = cls.open(
            config.model,
            config.revision,
            with_weights=config.load_format != "dummy",
            cache_dir=config.download_dir,
            hf_overrides=config.hf_overrides,
            vet=vet and (lambda each: vet(replace(each, other_tokenizer=tokenizer))),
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
        vet: Vet | None = None,
    ) -> "Checkpoint":
        """A hub model that is complete in the local cache is opened without the network. Before
        weights are downloaded, `vet` may refuse the checkpoint. It must read no weight."""

        def in_folder(folder: Path) -> "Checkpoint":
            return cls(model, folder, None, with_weights, hf_overrides or {})._check(with_weights)

        def on_hub(download: hub.Download) -> "Checkpoint":
            folder = download(_ALWAYS_ASKED_FOR, optional=_DESCRIPTIONS)
            checkpoint = cls(model, folder, download, with_weights, hf_overrides or {})
            checkpoint._check(with_weights=False)
            if not (checkpoint.folder / "tokenizer.json").exists():
                download([], optional=SLOW_TOKENIZER_FILE_NAMES)
            if with_weights:
                if vet and not download.cache_only:
                    vet(replace(checkpoint, with_weights=False))
                download([], optional=[WEIGHTS_FILE, _WEIGHT_INDEX])
                download(checkpoint.weight_files())
            return checkpoint._check(with_weights)

        def vet_file(path: Path) -> None:
            hollow = _open_gguf(model, path, with_weights, hf_overrides)
            if vet:
                vet(hollow)

        preferred = (WEIGHTS_FILE, _WEIGHT_INDEX, *(() if with_weights else ["config.json"]))
        found = _find("model", model, revision, cache_dir, preferred, in_folder, on_hub, vet_file)
        if isinstance(found, Checkpoint):
            return found
        return _open_gguf(model, found, with_weights, hf_overrides)

    @classmethod
    def local(cls, path: str) -> "Checkpoint | None":
        """Only for its weights: a GGUF file, or a folder of safetensors. None if it is neither."""
        if os.path.isdir(path):
            return cls(path, Path(path).absolute())
        file = finding.as_file("model", path) if os.path.isfile(path) else None
        return _open_gguf(path, file, with_weights=True) if file else None

    @property
    def path(self) -> Path:
        """What `local` would open."""
        return self.folder

    def reopened(self) -> "Checkpoint":
        """For reading its weights later, when its files may have been replaced."""
        return self

    def fetch(self, patterns: Sequence[str], optional: Sequence[str] = ()) -> None:
        """Brings more of a hub model's files into the folder, as `hub.Download` does."""
        if self.download:
            self.download(patterns, optional)

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def read_json(self, name: str) -> dict[str, Any]:
        """The object in one of the model's files, or an empty one if there is no such file."""
        other = self.other_tokenizer if name in TOKENIZER_FILE_NAMES else None
        content = (other or self)._stored_json(name)
        return apply_overrides(content, self.hf_overrides) if name == "config.json" else content

    def text_files(self, *, pools: bool = False) -> dict[str, bytes]:
        """Those that a core sends to its clients. `pools` says that the model embeds or scores."""
        tokenizer = (self.other_tokenizer or self)._tokenizer_files()
        return join_files(self._model_files(), tokenizer, pools=pools)

    def for_transformers(self) -> Path:
        """The folder from which transformers can load it."""
        return self.folder

    @contextmanager
    def blaming(self, name: str) -> Iterator[None]:
        """Names the model and one of its files in any refusal of a setting."""
        try:
            yield
        except (msgspec.ValidationError, ConfigError) as error:
            kind = NotNativeError if isinstance(error, NotNativeError) else ConfigError
            cause = str(error).replace("$.", "")
            changed = ", with hf_overrides" if self.hf_overrides and name == "config.json" else ""
            where = self._title(name) + changed
            raise kind(f"Cannot run {self.name!r}. In its {where}: {cause}") from None

    def read_recipe(self) -> recipe.Recipe | None:
        """How its safetensors files are quantized, if they are. Refuses a way that cannot run."""
        raw = self.read_json("config.json")
        found = {name: recipe.file_settings(self.read_json(name)) for name in recipe.SETTINGS_FILES}
        with self.blaming("config.json"):
            found["config.json"] = recipe.declared_settings(raw)
        if not (names := [name for name, settings in found.items() if settings]):
            return None
        with self.blaming(" or ".join(reversed(names))):
            return recipe.read_recipe(recipe.merged([found[name] for name in names]))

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

    def download_bytes(self) -> int:
        """The size of its weight files, as the hub lists them."""
        self.fetch([], optional=[_WEIGHT_INDEX])
        sizes = self.download.listing()[0] if self.download else {}
        return sum(sizes.get(name, 0) for name in self.weight_files())

    def _stored_json(self, name: str) -> dict[str, Any]:
        return read_object(self.folder / name)

    def _model_files(self) -> dict[str, bytes]:
        return files_of_model(self.folder)

    def _tokenizer_files(self) -> dict[str, bytes]:
        return files_of_tokenizer(self.folder)

    def _title(self, name: str) -> str:
        """What an error calls one of the model's files."""
        return name

    def _check(self, with_weights: bool) -> "Checkpoint":
        if not (self.folder / "config.json").is_file():
            why = self._other_format() or self._other_modules()
            raise ConfigError(f"The model {self.name!r} has no config.json.{why}")
        self.read_recipe()
        for name in self.weight_files() if with_weights else ():
            if not (self.folder / name).is_file():
                raise ConfigError(
                    f"The model {self.name!r} has no {name}.{self._other_format()} Weights must be "
                    "in safetensors or GGUF files; --load-format dummy runs without any."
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


def _open_gguf(
    name: str, path: Path, with_weights: bool, hf_overrides: dict[str, Any] | None = None
) -> Checkpoint:
    from engine_core.models.gguf.checkpoint import GgufCheckpoint  # it builds on this module

    return GgufCheckpoint.at(name, path, with_weights, hf_overrides)


def _find(
    kind: str,
    name: str,
    revision: str | None,
    cache_dir: str | None,
    preferred: Sequence[str],
    in_folder: Callable[[Path], Checkpoint],
    on_hub: Callable[[hub.Download], Checkpoint],
    vet_file: Callable[[Path], object],
) -> Checkpoint | Path:
    """The GGUF file that the name means, or else what `in_folder` or `on_hub` makes of it."""

    def collect(download: hub.Download) -> Checkpoint | Path:
        return finding.on_hub(download, tag, preferred, vet_file) or on_hub(download)

    place, tag = finding.split_name(name)
    if file := finding.as_file(kind, place):
        if tag:
            raise ConfigError(f"The {kind} {place!r} is one file, so it takes no tag {tag!r}.")
        return file
    if folder := hub.local_folder(kind, place):
        return finding.in_folder(place, folder, tag, preferred) or in_folder(folder)
    return hub.gather(kind, place, revision, collect, cache_dir)


def _find_tokenizer(config: EngineConfig) -> Checkpoint | None:
    """What holds the tokenizer that the options name, unless that is the model's own."""
    name, revision = config.tokenizer or config.model, config.tokenizer_revision
    if name == config.model and revision in (None, config.revision):
        return None

    def checked(holder: Checkpoint) -> Checkpoint:
        if not any(map(holder.has, _VOCABULARIES)):
            raise ConfigError(f"The tokenizer {name!r} has no tokenizer.json or other vocabulary.")
        return holder

    def in_folder(folder: Path) -> Checkpoint:
        return checked(Checkpoint(name, folder, with_weights=False))

    def on_hub(download: hub.Download) -> Checkpoint:
        folder = download(_ALWAYS_ASKED_FOR, optional=TOKENIZER_FILE_NAMES)
        if not (folder / "tokenizer.json").exists():
            download([], optional=SLOW_TOKENIZER_FILE_NAMES)
        return in_folder(folder)

    def in_file(path: Path) -> Checkpoint:
        return checked(_open_gguf(name, path, with_weights=False))

    cache_dir = config.download_dir
    found = _find("tokenizer", name, revision, cache_dir, _VOCABULARIES, in_folder, on_hub, in_file)
    return found if isinstance(found, Checkpoint) else in_file(found)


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
