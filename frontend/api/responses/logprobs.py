"""Logprobs belong to a message's text, so those of a thought, a call or a marker are left out."""

from collections import deque
from typing import NamedTuple

import msgspec

from engine_core.frontend.api.openai.logprobs import LogprobWriter
from engine_core.frontend.outputs import CompletionOutput, PositionLogprobs
from engine_core.frontend.pipeline.tokenizer import Tokenizer


class _Token(NamedTuple):
    id: int
    scores: PositionLogprobs
    start: int  # in the bytes of the whole reply
    end: int


class TextLogprobs:
    """Finds each piece of text in the bytes that the reply's tokens spell. A token that two pieces
    share goes with the first. Text that is not found, as when it is not UTF-8, gets every token
    that is waiting."""

    def __init__(self, tokenizer: Tokenizer, top: int) -> None:
        self._tokenizer = tokenizer
        self._writer = LogprobWriter(tokenizer, as_token_ids=False)
        self._top = top
        self._spelling = bytearray()
        self._read_to = 0
        self._waiting: deque[_Token] = deque()
        self._latest_part = -1

    def read(self, completion: CompletionOutput) -> list[list[msgspec.Raw]]:
        """The entries for each of its parts."""
        self._spell(completion)
        entries = []
        for part in completion.parts:
            spelt = part.text.encode()
            # A marker may hold a part's first letters, but nothing can follow the newest part.
            from_end = part is completion.parts[-1] and part.index != self._latest_part
            find = self._spelling.rfind if from_end else self._spelling.find
            start = -1 if part.kind == "call" else find(spelt, self._read_to)
            self._latest_part = part.index
            if start >= 0:
                self._read_to = start + len(spelt)
            elif part.kind == "text":
                self._read_to = len(self._spelling)
            tokens = self._take(start)
            entries.append(self._entries(tokens) if part.kind == "text" else [])
        return entries

    def _spell(self, completion: CompletionOutput) -> None:
        tokens = list(zip(completion.token_ids, completion.logprobs or (), strict=True))
        if completion.finish_reason == "stop" and not isinstance(completion.stop_reason, str):
            del tokens[-1:]  # the token that ends a reply is no part of its text
        for token_id, scores in tokens:
            start = len(self._spelling)
            self._spelling += self._tokenizer.token_bytes(token_id)
            self._waiting.append(_Token(token_id, scores, start, len(self._spelling)))

    def _take(self, start: int) -> list[_Token]:
        """Remove the tokens that have been read, and return those that reach past `start`."""
        taken = []
        while self._waiting and self._waiting[0].start < self._read_to:
            taken.append(self._waiting.popleft())
        return [token for token in taken if token.end > start]

    def _entries(self, tokens: list[_Token]) -> list[msgspec.Raw]:
        token_ids, scores = [each.id for each in tokens], [each.scores for each in tokens]
        return list(self._writer.for_chat(token_ids, scores, self._top)["content"])
