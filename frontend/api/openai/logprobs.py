"""Logprobs in the three shapes that clients read: a completion's, a chat's and by token id."""

from collections.abc import Sequence

import msgspec

from engine_core.frontend.api.fields import Body
from engine_core.frontend.outputs import Logprob, PositionLogprobs
from engine_core.frontend.pipeline.tokenizer import Tokenizer

FLOOR = -9999.0
"""JSON has no minus infinity. This is what OpenAI sends for it."""

Scores = Sequence[PositionLogprobs | None]


class LogprobWriter:
    def __init__(self, tokenizer: Tokenizer | None, as_token_ids: bool) -> None:
        self._tokenizer = tokenizer
        self._as_token_ids = as_token_ids

    def for_completion(self, token_ids: list[int], scores: Scores, offsets: list[int]) -> Body:
        return {
            "tokens": [self._spell(token_id) for token_id in token_ids],
            "token_logprobs": [
                position and max(position[token_id].logprob, FLOOR)
                for token_id, position in zip(token_ids, scores, strict=True)
            ],
            "top_logprobs": [
                position and _json(self._by_spelling(position)) for position in scores
            ],
            "text_offset": offsets,
        }

    def for_chat(self, token_ids: list[int], scores: list[PositionLogprobs], top: int) -> Body:
        content = []
        for token_id, position in zip(token_ids, scores, strict=True):
            likeliest = sorted(position, key=lambda each: position[each].rank)[:top]
            alternatives = [self._entry(each, position) for each in likeliest]
            content.append(_json(self._entry(token_id, position) | {"top_logprobs": alternatives}))
        return {"content": content, "refusal": None}

    def _entry(self, token_id: int, position: PositionLogprobs) -> Body:
        return {
            "token": self._spell(token_id),
            "logprob": max(position[token_id].logprob, FLOOR),
            "bytes": self._tokenizer and list(self._tokenizer.token_bytes(token_id)),
        }

    def _by_spelling(self, position: PositionLogprobs) -> dict[str, float]:
        """A position's logprobs, keyed by each token's text. If two ids have the same text, the
        likelier is kept."""
        spelt: dict[str, float] = {}
        for token_id, entry in sorted(position.items(), key=lambda item: -item[1].logprob):
            spelt.setdefault(self._spell(token_id), max(entry.logprob, FLOOR))
        return spelt

    def _spell(self, token_id: int) -> str:
        if self._as_token_ids or self._tokenizer is None:
            return f"token_id:{token_id}"
        piece = self._tokenizer.token_bytes(token_id)
        try:
            return piece.decode()
        except UnicodeDecodeError:  # a part of a character, which OpenAI spells like this
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


def by_token_id(scores: Scores) -> list[msgspec.Raw]:
    def described(entry: Logprob) -> Body:
        logprob = max(entry.logprob, FLOOR)
        return {"logprob": logprob, "rank": entry.rank, "decoded_token": entry.decoded_token}

    return [
        _json(position and {token_id: described(entry) for token_id, entry in position.items()})
        for position in scores
    ]


def _json(value: object) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(value))
