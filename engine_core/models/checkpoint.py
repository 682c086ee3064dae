"""Finds a model's files, in a folder or on the Hugging Face hub, and reads its JSON."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine_core.proto.errors import ConfigError
from engine_core.proto.model_files import MODEL_FILE_NAMES, SLOW_TOKENIZER_FILE_NAMES

_WEIGHTS = "model.safetensors"
_WEIGHT_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path

    @classmethod
    def open(cls, model: str, revision: str | None, *, with_weights: bool) -> "Checkpoint":
        """A hub model that is complete in the local cache is opened without the network."""
        folder = os.path.expanduser(model)  # Path would raise on a malformed name
        if os.path.isdir(folder):
            checkpoint = cls(model, Path(folder).resolve())
        elif os.path.exists(folder) or model.startswith((".", "/", "~")):
            raise ConfigError(f"The model {model!r} is not a folder.")
        else:
            checkpoint = cls._from_hub(model, revision, with_weights)
        checkpoint._check(with_weights)
        return checkpoint

    def read_json(self, name: str) -> dict[str, Any]:
        """The object in one of the model's files, or an empty one if there is no such file."""
        path = self.folder / name
        try:
            content = json.loads(path.read_bytes())  # given bytes, json skips a byte order mark
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, RecursionError) as error:
            raise ConfigError(f"Cannot read {path} as JSON: {error}") from None
        if not isinstance(content, dict):
            raise ConfigError(f"{path} must hold a JSON object.")
        return content

    def weight_files(self) -> list[str]:
        if (self.folder / _WEIGHTS).exists() or not (self.folder / _WEIGHT_INDEX).exists():
            return [_WEIGHTS]
        match self.read_json(_WEIGHT_INDEX):
            case {"weight_map": dict(shards)} if shards:
                names = sorted(set(map(str, shards.values())))
                if all(Path(name).name == name for name in names):
                    return names
        raise ConfigError(
            f"{self.folder / _WEIGHT_INDEX} must have a weight_map that names files beside it."
        )

    def _check(self, with_weights: bool) -> None:
        if not (self.folder / "config.json").is_file():
            raise ConfigError(f"The model {self.name!r} has no config.json.")
        for name in self.weight_files() if with_weights else ():
            if not (self.folder / name).is_file():
                raise ConfigError(
                    f"The model {self.name!r} has no {name}. Weights must be in safetensors "
                    "files; --load-format dummy runs without any."
                )

    @classmethod
    def _from_hub(cls, model: str, revision: str | None, with_weights: bool) -> "Checkpoint":
        # Importing the hub's client takes 0.3 s, which a local folder need not pay.
        from huggingface_hub import errors, snapshot_download

        def fetch(local: bool) -> "Checkpoint":
            def files(names: Sequence[str]) -> Path:
                return Path(
                    snapshot_download(
                        model, revision=revision, allow_patterns=list(names), local_files_only=local
                    )
                )

            checkpoint = cls(model, files(MODEL_FILE_NAMES))
            checkpoint._check(with_weights=False)
            if not (checkpoint.folder / "tokenizer.json").exists():
                files(SLOW_TOKENIZER_FILE_NAMES)
            if with_weights:
                files([_WEIGHTS, _WEIGHT_INDEX])
                files(checkpoint.weight_files())
            checkpoint._check(with_weights)
            return checkpoint

        try:
            try:
                return fetch(local=True)
            except (errors.LocalEntryNotFoundError, ConfigError):
                return fetch(local=False)
        except ConfigError:
            raise
        except errors.GatedRepoError:
            cause = "it is gated. Ask for access on its page, then run `hf auth login`"
        except errors.RevisionNotFoundError:
            cause = f"it has no revision {revision!r}"
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            cause = "there is no such folder, and no such model that you may see on the hub"
        except Exception as error:  # the client's transports raise types of their own
            cause = f"it is not a folder or in the cache, and the hub failed: {error}"
        raise ConfigError(f"Cannot open the model {model!r}: {cause}.")
