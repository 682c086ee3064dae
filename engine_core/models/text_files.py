"""Reads the files that a core sends to its clients, with one tokenizer.json that says everything.

transformers spreads a tokenizer over several files, and puts it together as it loads. Here that is
done once, so that grammars, stop tokens and every client agree. A tokenizer.json that is already
complete keeps its bytes.
"""

from collections.abc import Iterable
from pathlib import Path

import msgspec

from engine_core.models.tokenizer_json import complete_tokenizer
from engine_core.proto.errors import ConfigError
from engine_core.proto.model_files import (
    MODEL_FILE_NAMES,
    SLOW_TOKENIZER_FILE_NAMES,
    TOKENIZER_FILE_NAMES,
    read_json,
)


def read_model_files(folder: Path, *, pools: bool = False) -> dict[str, bytes]:
    return join_files(files_of_model(folder), files_of_tokenizer(folder), pools=pools)


def join_files(
    model: dict[str, bytes], tokenizer: dict[str, bytes], *, pools: bool
) -> dict[str, bytes]:
    """`pools` says that the model embeds or scores."""
    files = model | tokenizer
    if "tokenizer.json" in files:
        files["tokenizer.json"] = complete_tokenizer(files, pools)
    return files


def files_of_model(folder: Path) -> dict[str, bytes]:
    return _read_all(
        folder, [each for each in MODEL_FILE_NAMES if each not in TOKENIZER_FILE_NAMES]
    )


def files_of_tokenizer(folder: Path) -> dict[str, bytes]:
    files = _read_all(folder, TOKENIZER_FILE_NAMES)
    slow = [name for name in SLOW_TOKENIZER_FILE_NAMES if (folder / name).is_file()]
    if slow and "tokenizer.json" not in files:
        files |= _converted(folder, files, " and ".join(slow))
    return files


def _read_all(folder: Path, patterns: Iterable[str]) -> dict[str, bytes]:
    paths = (path for each in patterns for path in sorted(folder.glob(each)) if path.is_file())
    return {path.relative_to(folder).as_posix(): _read(path) for path in paths}


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None


def _converted(folder: Path, files: dict[str, bytes], source: str) -> dict[str, bytes]:
    """A tokenizer.json for a slow tokenizer, and the special tokens that only its class names."""
    from transformers import AutoTokenizer  # it takes seconds to import

    settings = read_json(files, "tokenizer_config.json")
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if not tokenizer.is_fast:
            raise ValueError(f"{type(tokenizer).__name__} has no such form")
        # A class that finds none of its own files makes up a vocabulary of special tokens.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
            raise ValueError(f"{type(tokenizer).__name__} finds no vocabulary there")
    except Exception as error:  # each tokenizer class fails in its own way
        raise ConfigError(
            f"The model has no tokenizer.json, and none can be made from its {source}: "
            f"{' '.join(str(error).split()).rstrip('.')}. Add a tokenizer.json to its folder."
        ) from None
    return {
        "tokenizer.json": tokenizer.backend_tokenizer.to_str().encode(),
        "tokenizer_config.json": msgspec.json.encode(settings | tokenizer.special_tokens_map),
    }
