"""A model's tokens as grammars see them: as bytes."""

import re
from bisect import bisect_left
from collections.abc import Collection
from typing import Any

import msgspec
import numpy as np

from engine_core.backends.batch import Ints
from engine_core.proto.model_files import read_json
from engine_core.runner.logits_processors import bitmask_of


class Vocabulary:
    def __init__(self, files: dict[str, bytes], size: int, eos_token_ids: frozenset[int]) -> None:
        """The text of its `ValueError` goes on from the name of a request's field."""
        from llguidance import LLTokenizer  # a core starts without it

        described = read_json(files, "tokenizer.json")
        if not described:
            raise ValueError("needs a model that has a tokenizer.json.")
        # A tokenizer may have tokens that its model lacks, as Gemma 3 1B's has one for images.
        added = [token for token in described.get("added_tokens", []) if token["id"] < size]
        listed = described["model"]["vocab"]
        ids = listed.values() if isinstance(listed, dict) else range(len(listed))
        known = len({*ids, *(token["id"] for token in added)})
        eos = sorted(each for each in eos_token_ids if each < min(size, known))
        if not eos:
            raise ValueError("needs a model that has an EOS token.")
        # llguidance takes every added token in angle brackets for a special one, which has no text.
        # Gemma's vocabulary has HTML's tags among those, and strings need them.
        controls = [each for each in added if each["id"] in eos or not _is_html(each, listed)]
        source = described | {"added_tokens": controls, "padding": None, "truncation": None}
        text = msgspec.json.encode(source).decode()
        try:
            self.tokenizer = LLTokenizer(text, n_vocab=max(size, known), eos_token=eos)
        except ValueError as error:
            raise ValueError(f"cannot be used with this model's tokenizer: {error}") from None
        self.size = size
        self.every_token = self.bitmask(range(size))
        self.all_but_eos = self.every_token & ~self.bitmask(eos)
        self.added: dict[int, bytes] = {token["id"]: token["content"].encode() for token in added}
        self.token_bytes = [
            b""
            if self.tokenizer.is_special_token(i) or i in eos
            else self.tokenizer.decode_bytes([i])
            for i in range(size)
        ]
        self._ids = sorted(range(size), key=self.token_bytes.__getitem__)
        self._texts = [self.token_bytes[each] for each in self._ids]
        self._of_byte = [self.spelling(bytes([byte]))[-1:] for byte in range(256)]

    def bitmask(self, token_ids: Collection[int]) -> Ints:
        return bitmask_of(np.fromiter(token_ids, np.int32, len(token_ids)), self.size)

    def spelling(self, text: bytes) -> list[int]:
        """The tokens that are this text."""
        return self._between(text, text + b"\0")

    def starting(self, prefix: bytes) -> list[int]:
        return self._between(prefix, prefix + b"\xff")  # no UTF-8 has that byte

    def byte_by_byte(self, text: bytes) -> list[int]:
        return [token_id for byte in text for token_id in self._of_byte[byte]]

    def _between(self, first: bytes, after: bytes) -> list[int]:
        return self._ids[bisect_left(self._texts, first) : bisect_left(self._texts, after)]


def _is_html(token: dict[str, Any], listed: Any) -> bool:
    is_word = isinstance(listed, dict) and token["content"] in listed and not token["special"]
    return is_word and re.fullmatch(r"</?[a-z0-9]+>", token["content"]) is not None
