"""A GGUF file as a checkpoint. Its JSON files are made from its metadata, and no file that lies
beside it is read."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import msgspec

from engine_core.models.checkpoint import Checkpoint
from engine_core.models.gguf import text_files
from engine_core.models.gguf.config import derive_config
from engine_core.models.gguf.file import GgufFile
from engine_core.models.gguf.vocabulary import role_ids
from engine_core.proto.errors import ConfigError
from engine_core.proto.generation_config import FILE_NAME as GENERATION_CONFIG
from engine_core.proto.model_files import TOKENIZER_FILE_NAMES


@dataclass(frozen=True)
class GgufCheckpoint(Checkpoint):
    container: ClassVar[str] = "gguf"

    file: GgufFile = field(kw_only=True, repr=False)

    @classmethod
    def at(
        cls, name: str, path: Path, with_weights: bool, hf_overrides: dict[str, Any] | None = None
    ) -> "GgufCheckpoint":
        file = GgufFile.open(path, with_weights=with_weights)
        return cls(name, path.parent, None, with_weights, hf_overrides or {}, file=file)

    @property
    def path(self) -> Path:
        return self.file.paths[0]

    def reopened(self) -> "GgufCheckpoint":
        return replace(self, file=GgufFile.open(self.path))

    def has(self, name: str) -> bool:
        return name in ("config.json", GENERATION_CONFIG) or (
            name in ("tokenizer.json", "tokenizer_config.json")
            and text_files.has_tokenizer(self.file.metadata)
        )

    def weight_files(self) -> list[str]:
        return [path.name for path in self.file.paths]

    def for_transformers(self) -> Path:
        raise ConfigError(f"{self.name!r} is a GGUF file, and those run only as native models.")

    def _stored_json(self, name: str) -> dict[str, Any]:
        with self._blaming_metadata():
            if name == "config.json":
                return copy.deepcopy(self._config)
            if name == GENERATION_CONFIG:
                return text_files.generation_config(self.file.metadata)
            if name in TOKENIZER_FILE_NAMES and self.has(name):
                return text_files.tokenizer_files(self.file.metadata)[name]
            return {}

    def _model_files(self) -> dict[str, bytes]:
        names = ("config.json", GENERATION_CONFIG)
        return {name: msgspec.json.encode(self._stored_json(name)) for name in names}

    def _tokenizer_files(self) -> dict[str, bytes]:
        with self._blaming_metadata():
            files = text_files.tokenizer_files(self.file.metadata)
        return {name: msgspec.json.encode(content) for name, content in files.items()}

    def _title(self, name: str) -> str:
        return "metadata"

    @cached_property
    def _config(self) -> dict[str, Any]:
        ids = role_ids(self.file.metadata)
        named = {f"{role}_token_id": ids.get(role) for role in ("bos", "eos", "pad")}
        return named | derive_config(self.file)

    @contextmanager
    def _blaming_metadata(self) -> Iterator[None]:
        """Never as a `NotNativeError`, since nothing else can run the file."""
        try:
            yield
        except ConfigError as error:
            raise ConfigError(f"Cannot run {self.name!r}. In its metadata: {error}") from None
