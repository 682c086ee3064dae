"""A request's rules about tokens, turned into edits of its next logits.

Each processor is a function of the sequence's tokens, so a preempted or resumed sequence gets
the same edits. Those that keep state only cache what they have already read.
"""

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Protocol

import numpy as np

from engine_core.backends.batch import Add, Allow, Ints, LogitEdit, Shrink
from engine_core.proto.messages import EngineCoreRequest


class LogitsProcessor(Protocol):
    def edits(self, token_ids: list[int]) -> list[LogitEdit]:
        """`token_ids` is the prompt and the output. Between calls it only grows."""


def _ints(values: Collection[int]) -> Ints:
    return np.fromiter(values, np.int32, len(values))


def _bits(token_ids: Ints) -> tuple[Ints, Ints]:
    """Each token's word in a bitmask, and its bit there."""
    return token_ids >> 5, np.int32(1) << (token_ids & 31)


def bitmask_of(token_ids: Ints, vocab_size: int) -> Ints:
    bitmask = np.zeros(-(-vocab_size // 32), np.int32)
    np.bitwise_or.at(bitmask, *_bits(token_ids))
    return bitmask


class LogitBias:
    def __init__(self, bias: dict[int, float]) -> None:
        self._edit = Add(_ints(bias), np.fromiter(bias.values(), np.float32))

    def edits(self, token_ids: list[int]) -> list[LogitEdit]:
        return [self._edit]


class RepetitionPenalty:
    """Against every token in the prompt or the output."""

    def __init__(self, penalty: float) -> None:
        self._penalty = penalty
        self._seen: set[int] = set()
        self._num_read = 0

    def edits(self, token_ids: list[int]) -> list[LogitEdit]:
        self._seen.update(token_ids[self._num_read :])
        self._num_read = len(token_ids)
        return [Shrink(_ints(self._seen), self._penalty)]


class OutputPenalties:
    """The frequency and presence penalties, against tokens in the output."""

    def __init__(self, frequency: float, presence: float, num_prompt_tokens: int) -> None:
        self._frequency = frequency
        self._presence = presence
        self._counts: Counter[int] = Counter()
        self._num_read = num_prompt_tokens

    def edits(self, token_ids: list[int]) -> list[LogitEdit]:
        self._counts.update(token_ids[self._num_read :])
        self._num_read = len(token_ids)
        amounts = -self._frequency * _ints(self._counts.values()) - self._presence
        return [Add(_ints(self._counts), amounts.astype(np.float32))]


class AllowedTokens:
    def __init__(self, token_ids: list[int], vocab_size: int) -> None:
        self._edit = Allow(bitmask_of(_ints(token_ids), vocab_size))

    def edits(self, token_ids: list[int]) -> list[LogitEdit]:
        return [self._edit]


class Bans:
    """Bad words, and stop tokens before min_tokens. They narrow what `allowed` allows, and give
    way where they would leave nothing."""

    def __init__(
        self,
        allowed: LogitsProcessor | None,
        request: EngineCoreRequest,
        stop_token_ids: set[int],
        vocab_size: int,
    ) -> None:
        self._allowed = allowed
        self._vocab_size = vocab_size
        self._stop_token_ids = stop_token_ids
        self._num_prompt_tokens = len(request.prompt_token_ids)
        self._min_tokens = request.sampling_params.min_tokens
        self._endings: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)
        for *opening, last in request.bad_words_token_ids:
            self._endings[tuple(opening)].add(last)
        self._opening_lengths = {len(opening) for opening in self._endings}

    def edits(self, token_ids: list[int]) -> list[LogitEdit]:
        edits = self._allowed.edits(token_ids) if self._allowed else []
        banned = _ints(self._banned(token_ids))
        if not banned.size or not self._leaves_some(edits, banned):
            return edits
        return [*edits, Add(banned, np.full(banned.size, -np.inf, np.float32))]

    def _banned(self, token_ids: list[int]) -> set[int]:
        produced = len(token_ids) - self._num_prompt_tokens
        banned = set(self._stop_token_ids) if produced < self._min_tokens else set()
        for length in self._opening_lengths:
            if length <= produced:
                banned.update(self._endings.get(tuple(token_ids[len(token_ids) - length :]), ()))
        return banned

    def _leaves_some(self, edits: list[LogitEdit], banned: Ints) -> bool:
        for edit in edits:
            if isinstance(edit, Allow):
                return bool(np.any(edit.bitmask & ~bitmask_of(banned, self._vocab_size)))
        return banned.size < self._vocab_size
