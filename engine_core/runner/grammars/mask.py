"""Follows an output through one grammar, and finds the tokens that may come next."""

import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from engine_core.backends.batch import Allow, Ints, LogitEdit
from engine_core.proto.errors import InvalidRequestError
from engine_core.runner.grammars.limits import explain
from engine_core.runner.grammars.repeats import Repeats
from engine_core.runner.grammars.vocabulary import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher

MAX_MASK_CPU_SECONDS = 0.25
"""Every stream waits while a mask is computed. An ordinary one takes about a millisecond."""

LOOKED_AHEAD = 16
"""How many earlier keys or items are tested, each step, for a repeat that could not be escaped."""

Written = tuple[list[Any], list[str]]
"""A `trial.Check`, and the texts that it is to be made on."""


class Grammar(NamedTuple):
    matcher: "LLMatcher"
    vocabulary: Vocabulary
    field: str  # of the request, for errors
    checks: dict[str, list[Any]]  # a `trial.Check` for each capture's name
    sets: frozenset[bytes] | None  # the keys of arrays with uniqueItems; None if it has no JSON
    is_json: bool  # the whole output is one value


def refusal(field: str, problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"{field} {problem[:600]}", field)


class GrammarMask:
    """Allows the tokens that keep an output within its grammar, and EOS once it is complete."""

    def __init__(
        self,
        grammar: Grammar,
        num_prompt_tokens: int = 0,
        markers: Mapping[int, bytes] | None = None,
    ) -> None:
        """`markers` are special tokens that the grammar knows only by their text."""
        self.grammar = grammar
        self._vocabulary = vocabulary = grammar.vocabulary
        self._matcher = grammar.matcher.deep_copy()
        self._num_read = num_prompt_tokens
        self._markers = {at: vocabulary.byte_by_byte(text) for at, text in (markers or {}).items()}
        self._repeats = Repeats(grammar.sets or ())

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_accepting()

    def edits(self, token_ids: list[int]) -> list[LogitEdit]:
        self.read(token_ids[self._num_read :])
        self._num_read = len(token_ids)
        return [Allow(self.allowed())]

    def read(self, token_ids: list[int]) -> bool:
        """Whether the grammar takes them. If it does not, it goes no further."""
        spelled = [each for at in token_ids for each in self._markers.get(at, (at,))]
        if self.grammar.sets is not None:
            self._repeats.read(b"".join([self._vocabulary.token_bytes[each] for each in spelled]))
        return self._matcher.consume_tokens(spelled)

    def allowed(self) -> Ints:
        vocabulary, matcher = self._vocabulary, self._matcher
        started = time.thread_time()
        computed = matcher.compute_bitmask()
        if time.thread_time() - started > MAX_MASK_CPU_SECONDS:
            raise refusal(self.grammar.field, "is too costly to follow. Simplify it.")
        if matcher.is_error():
            raise refusal(self.grammar.field, f"cannot go on: {explain(matcher.get_error())}")
        allowed = np.frombuffer(computed, np.int32, vocabulary.every_token.size)
        allowed = allowed & vocabulary.every_token
        fitting = [at for at, each in self._markers.items() if self._takes(each)]
        if fitting:
            allowed |= vocabulary.bitmask(fitting)
        if self.grammar.sets is not None and (banned := self._repeating_tokens()):
            fresh = allowed & ~vocabulary.bitmask(banned)
            allowed = fresh if fresh.any() else allowed
        return allowed

    def finish(self) -> list[Written]:
        """What the output has written that its grammar alone cannot vouch for."""
        checks = self.grammar.checks
        if self.grammar.is_json:
            written = [(name, bytes(self._repeats.text)) for name in checks]
        else:
            if self._matcher.is_accepting():  # a last number is not over until the text is
                self._matcher.consume_token(self._vocabulary.tokenizer.eos_token)
            written = self._matcher.get_captures()
        values: dict[str, list[str]] = {}
        for name, text in written:
            if name in checks:
                values.setdefault(name, []).append(text.decode(errors="replace"))
        return [(checks[name], texts) for name, texts in values.items()]

    def _takes(self, token_ids: list[int]) -> bool:
        return self._matcher.validate_tokens(token_ids) == len(token_ids)

    def _repeating_tokens(self) -> list[int]:
        """Those that finish a repeat, and those after which the grammar would force its end."""
        vocabulary, matcher, endings = self._vocabulary, self._matcher, self._repeats.endings()
        banned = [token for ending in endings for token in vocabulary.starting(ending)]
        for ending in endings[-LOOKED_AHEAD:]:
            body = ending.rstrip(b'"]}')
            tokens = vocabulary.tokenizer.greedy_tokenize(body.decode(errors="replace"))
            # If the token may even come twice, it is in free text and forces nothing.
            if len(tokens) == 1 and matcher.validate_tokens(tokens * 2) == 1:
                ahead = matcher.deep_copy()
                ahead.consume_tokens(tokens)
                if ahead.compute_ff_bytes().startswith(ending[len(body) :]):
                    banned += tokens
        return banned
