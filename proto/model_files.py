"""The small files that describe a model's text side. A core sends them to whoever asks."""

from pathlib import PurePosixPath
from typing import Any

import msgspec

from engine_core.proto.errors import ConfigError

NAMED_TEMPLATES = "additional_chat_templates"

OPENS_CHAT_WITH_BOS = "opens_chat_with_bos"
"""A core may add this key to tokenizer_config.json: a chat gets a BOS if its template has none."""

TOKENIZER_FILE_NAMES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    f"{NAMED_TEMPLATES}/*.jinja",
    "chat_template.json",
)
"""Those of `MODEL_FILE_NAMES` that the `tokenizer` option takes from another folder."""

MODEL_FILE_NAMES = (
    "config.json",
    "generation_config.json",
    *TOKENIZER_FILE_NAMES,
    "preprocessor_config.json",
    "processor_config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
"""As glob patterns."""

SLOW_TOKENIZER_FILE_NAMES = (
    "tokenizer.model",
    "sentencepiece.bpe.model",
    "spiece.model",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
)
"""Where a model has no tokenizer.json, its core makes one from these."""


def read_text(files: dict[str, bytes], name: str) -> str:
    try:
        return files[name].decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ConfigError(f"The model's {name} is not UTF-8: {error}.") from None


def read_json(files: dict[str, bytes], name: str) -> dict[str, Any]:
    """A file's top-level object, or an empty one if the model has no such file."""
    return _read_object(files, name, Any)


def _read_object(files: dict[str, bytes], name: str, values: Any) -> dict[str, Any]:
    if name not in files:
        return {}
    try:
        return msgspec.json.decode(read_text(files, name), type=dict[str, values])
    except msgspec.DecodeError as error:
        raise ConfigError(f"The model's {name} is not a JSON object: {error}.") from None


def tokenizer_settings(files: dict[str, bytes]) -> dict[str, Any]:
    """tokenizer_config.json. As in transformers, special_tokens_map.json goes on top of one that
    does not list the added tokens itself."""
    settings = read_json(files, "tokenizer_config.json")
    if "added_tokens_decoder" in settings:
        return settings
    return settings | read_json(files, "special_tokens_map.json")


def special_tokens(files: dict[str, bytes]) -> dict[str, str]:
    """The text of `bos_token`, `eos_token` and the like."""
    settings = tokenizer_settings(files)
    named = {name: token for name, token in settings.items() if name.endswith("_token")}
    if isinstance(more := settings.get("extra_special_tokens"), dict):
        named |= more
    found = {
        name: token.get("content") if isinstance(token, dict) else token
        for name, token in named.items()
    }
    return {name: token for name, token in found.items() if isinstance(token, str)}


def unnamed_special_tokens(files: dict[str, bytes]) -> list[str]:
    """The text of the special tokens that are only listed."""
    settings = tokenizer_settings(files)
    listed = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    if not isinstance(listed, list):
        return []
    return [each["content"] if isinstance(each, dict) else each for each in listed]


def eos_token_ids(files: dict[str, bytes]) -> set[int]:
    """Every id that ends an output. Models often name one in one file and another in the next."""
    declared = read_json(files, "generation_config.json").get("eos_token_id")
    if declared is None:
        declared = read_json(files, "config.json").get("eos_token_id")
    ids = {
        i for i in (declared if isinstance(declared, list) else [declared]) if isinstance(i, int)
    }
    eos_token = special_tokens(files).get("eos_token")
    return ids | {token["id"] for token in _added_tokens(files) if token["content"] == eos_token}


def _added_tokens(files: dict[str, bytes]) -> Any:
    """The rest of tokenizer.json is megabytes, and is left unparsed."""
    parts = _read_object(files, "tokenizer.json", msgspec.Raw)
    return msgspec.json.decode(parts.get("added_tokens", b"[]"))


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


def chat_templates(files: dict[str, bytes]) -> dict[str, str]:
    """By name. Files of their own come first, then a processor's, then the tokenizer's."""
    paths = {PurePosixPath(path).stem: path for path in files if path.startswith(NAMED_TEMPLATES)}
    if "chat_template.jinja" in files:
        paths = {"default": "chat_template.jinja"} | paths
    if paths:
        return {name: read_text(files, path) for name, path in paths.items()}
    for path in ("processor_config.json", "chat_template.json", "tokenizer_config.json"):
        if declared := read_json(files, path).get("chat_template"):
            return _declared_templates(path, declared)
    return {}


def _declared_templates(path: str, declared: object) -> dict[str, str]:
    try:
        found = msgspec.convert(declared, str | dict[str, str] | list[_NamedTemplate])
    except msgspec.ValidationError as error:
        raise ConfigError(
            f"The chat_template in the model's {path} is unusable: {error}."
        ) from None
    if isinstance(found, list):
        return {entry.name: entry.template for entry in found}
    return {"default": found} if isinstance(found, str) else dict(found)
