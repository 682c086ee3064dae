"""A GGUF file's tokens, their kinds, and those that have a role, such as ending an answer."""

from functools import cached_property
from typing import Any, TypeVar

import msgspec
from gguf import TokenType

from engine_core.models.gguf.header import Metadata
from engine_core.proto.errors import ConfigError

T = TypeVar("T")

# transformers' names for the roles, and the file's. "seperator" is how files spell it.
_ROLES = {
    "bos": "bos",
    "eos": "eos",
    "unk": "unknown",
    "sep": "seperator",
    "pad": "padding",
    "mask": "mask",
}
_SENTENCEPIECE_IDS = {"unk": 0, "bos": 1, "eos": 2}

# A file has room for few stop tokens, so llama.cpp also finds them by their text.
_STOP_KEYS = ("eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_ENDS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|eot_id|>", "<|eom_id|>"),
    *("<|eot|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|ifm|im_end|>", "[e~["),
    *("<eos>", "<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>"),
    *("<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
)
# These end a text only as control tokens. Qwen and Gemma have "</s>" as the tag of HTML.
_CONTROL_ENDS = (
    *("</s>", "<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", "<|file_sep|>"),
    *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
)
# Beside either pair, "<|end|>" closes one message of an answer that goes on, as in gpt-oss.
_HARMONY_ENDS = ({"<|return|>", "<|call|>"}, {"<|flush|>", "<|calls|>"})


def setting(metadata: Metadata, key: str, kind: type[T], default: T) -> T:
    try:
        return msgspec.convert(metadata[key], kind) if key in metadata else default
    except msgspec.ValidationError as error:
        raise ConfigError(f"{key} is unusable: {error}.") from None


def role_ids(metadata: Metadata) -> dict[str, int]:
    """By "bos", "eos" and so on."""
    stated = {role: _token_id(metadata, key) for role, key in _ROLES.items()}
    usual = _SENTENCEPIECE_IDS if metadata.get("tokenizer.ggml.model") == "llama" else {}
    size = metadata.length("tokenizer.ggml.tokens")
    usual = {role: each for role, each in usual.items() if each < size}
    return usual | {role: each for role, each in stated.items() if each is not None}


def _token_id(metadata: Metadata, role: str) -> int | None:
    """Converters write an id past the vocabulary, such as -1 unsigned, for a role with no token."""
    token_id = setting(metadata, f"tokenizer.ggml.{role}_token_id", int, -1)
    return token_id if 0 <= token_id < metadata.length("tokenizer.ggml.tokens") else None


class Vocabulary:
    def __init__(self, metadata: Metadata) -> None:
        self.metadata = metadata
        self.tokens = setting(metadata, "tokenizer.ggml.tokens", list[str], [])
        self.types = self.per_token("token_type", int, TokenType.NORMAL.value)
        self.roles = role_ids(metadata)
        self.ids = dict(zip(self.tokens, range(len(self.tokens)), strict=True))

    def per_token(self, name: str, kind: Any, default: T) -> list[T]:
        key, size = f"tokenizer.ggml.{name}", len(self.tokens)
        values: list[T] = setting(self.metadata, key, list[kind], [default] * size)
        if len(values) < size:
            raise ConfigError(f"{key} has {len(values):,} values for {size:,} tokens.")
        return values[:size]

    @cached_property
    def stop_ids(self) -> list[int]:
        ids = self.ids
        ends = {text for text in _ENDS if text in ids}
        if any(pair <= ends for pair in _HARMONY_ENDS):
            ends.discard("<|end|>")
        controls = (ids[text] for text in _CONTROL_ENDS if text in ids)
        stated = [self.roles.get("eos"), *(_token_id(self.metadata, key) for key in _STOP_KEYS)]
        return sorted(
            {ids[text] for text in ends}
            | {each for each in controls if self.types[each] == TokenType.CONTROL}
            | {each for each in stated if each is not None}
        )
