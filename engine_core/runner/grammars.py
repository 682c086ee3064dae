"""Structured output: a grammar is compiled off the loop and masks each token. JSON is then checked
against its schema, also off the loop, since a grammar cannot enforce every keyword."""

import functools
import sys
import threading
import time
from collections import Counter, OrderedDict
from concurrent.futures import Future
from typing import Any, NamedTuple

import msgspec
import numpy as np
from llguidance import LLMatcher, LLTokenizer

from engine_core.backends.batch import Allow, LogitEdit
from engine_core.proto.errors import InvalidRequestError, RequestFailedError
from engine_core.proto.model_files import read_json
from engine_core.proto.structured_outputs import StructuredOutputsParams
from engine_core.runner.grammar_lanes import Job, Lanes
from engine_core.runner.grammar_limits import LIMITS, TOO_COSTLY, explain
from engine_core.runner.logits_processors import bitmask_of
from engine_core.runner.repeats import Repeats, Spellings, key_spelling
from engine_core.scheduling.plan import SequenceKey

CACHED_GRAMMARS = 64

MAX_MASK_CPU_SECONDS = 0.25
"""Every stream waits while a mask is computed. An ordinary one takes about a millisecond."""

LOOKED_AHEAD = 16
"""How many earlier keys or items are tested, each step, for a repeat that could not be escaped."""

_Source = tuple[str, str, str | None]  # its kind, its text and the request's cache salt


class Vocabulary:
    def __init__(self, files: dict[str, bytes], size: int, eos_token_ids: frozenset[int]) -> None:
        described = read_json(files, "tokenizer.json")
        if not described:
            raise _refusal("needs a model that has a tokenizer.json.")
        # A tokenizer may have tokens that its model lacks, as Gemma 3 1B's has one for images.
        added = [token for token in described.get("added_tokens", []) if token["id"] < size]
        listed = described["model"]["vocab"]
        ids = listed.values() if isinstance(listed, dict) else range(len(listed))
        known = len({*ids, *(token["id"] for token in added)})
        eos = sorted(each for each in eos_token_ids if each < min(size, known))
        if not eos:
            raise _refusal("needs a model that has an EOS token.")
        source = described | {"added_tokens": added, "padding": None, "truncation": None}
        text = msgspec.json.encode(source).decode()
        try:
            self.tokenizer = LLTokenizer(text, n_vocab=max(size, known), eos_token=eos)
        except ValueError as error:
            raise _refusal(f"cannot be used with this model's tokenizer: {error}") from None
        self.every_token = bitmask_of(np.arange(size, dtype=np.int32), size)
        self.size = size
        self.token_bytes = [
            b""
            if self.tokenizer.is_special_token(i) or i in eos
            else self.tokenizer.decode_bytes([i])
            for i in range(size)
        ]
        self.spellings = Spellings(self.token_bytes)


class Grammar(NamedTuple):
    matcher: LLMatcher
    vocabulary: Vocabulary
    schemas: dict[str, tuple[str, str]]  # by the name of its capture: a rule's name and its schema
    sets: frozenset[bytes]  # the keys of arrays with uniqueItems
    is_json: bool  # the whole output is one value


class Grammars:
    """Each request's grammar. Requests with one grammar and one cache salt share a compilation:
    across salts, a quick answer would tell one user what another has sent."""

    def __init__(
        self, files: dict[str, bytes], vocab_size: int, eos_token_ids: frozenset[int]
    ) -> None:
        self._lanes = Lanes()
        self._compiler = _Compiler(files, vocab_size, eos_token_ids)
        self._recent = OrderedDict[_Source, Job[Grammar]]()
        self._in_use: dict[_Source, Job[Grammar]] = {}
        self._num_users = Counter[_Source]()
        self._sources: dict[SequenceKey, _Source] = {}
        self._masks: dict[SequenceKey, GrammarMask] = {}

    def prepare(
        self, key: SequenceKey, params: StructuredOutputsParams, salt: str | None
    ) -> Future[Grammar]:
        """The future fails with `InvalidRequestError` if the grammar does not compile."""
        self.forget(key)
        kind, text = params.source()
        source = self._sources[key] = kind, sys.intern(text), salt  # n samples keep one copy
        self._num_users[source] += 1
        if source not in self._in_use:
            cached = source in self._recent
            self._in_use[source] = self._recent.pop(source) if cached else self._start(kind, text)
        return self._in_use[source].future

    def mask(self, key: SequenceKey, num_prompt_tokens: int) -> "GrammarMask | None":
        if (source := self._sources.get(key)) is None:
            return None
        self._masks[key] = GrammarMask(self._in_use[source].future.result(), num_prompt_tokens)
        return self._masks[key]

    def check(self, key: SequenceKey) -> Future[None] | None:
        """Start checking an output that has ended by itself, if it has a schema. The future fails
        with `RequestFailedError` if the output is not valid. Cancel it if nobody waits for it."""
        if not (mask := self._masks.get(key)) or not (values := mask.finish()):
            return None
        job = Job(["find_fault", id(mask.grammar), *values], _verdict, urgent=True)
        job.future.add_done_callback(functools.partial(self._drop_if_cancelled, job))
        self._lanes.submit(job)
        return job.future

    def forget(self, key: SequenceKey) -> None:
        self._masks.pop(key, None)
        if (source := self._sources.pop(key, None)) is None:
            return
        self._num_users[source] -= 1
        if self._num_users[source]:
            return
        del self._num_users[source]
        job = self._in_use.pop(source)
        if not job.future.done():
            self._lanes.abandon(job)
        elif not ((error := job.future.exception()) and error.__cause__):  # that one may pass
            self._recent[source] = job
            if len(self._recent) > CACHED_GRAMMARS:
                self._recent.popitem(last=False)

    def _drop_if_cancelled(self, job: Job[None], verdict: Future[None]) -> None:
        if verdict.cancelled():
            self._lanes.abandon(job)

    def _start(self, kind: str, text: str) -> Job[Grammar]:
        job = Job(["translate", kind, text], functools.partial(self._compiler.compile, kind))
        self._lanes.submit(job)
        return job


class _Compiler:
    """Compiles for the model's tokens a grammar that has passed its trial."""

    def __init__(self, files: dict[str, bytes], size: int, eos_token_ids: frozenset[int]) -> None:
        # Built on first use, since it takes as long as the rest of start-up.
        self._vocabulary = functools.cache(lambda: Vocabulary(files, size, eos_token_ids))
        self._lock = threading.Lock()

    def compile(self, kind: str, reply: dict[str, Any]) -> Grammar:
        if "result" not in reply:
            raise _refusal(f"does not compile: {reply.get('problem', TOO_COSTLY)}")
        with self._lock:
            vocabulary = self._vocabulary()
        tried = reply["result"]
        matcher = LLMatcher(vocabulary.tokenizer, tried["grammar"], log_level=0, limits=LIMITS)
        matcher.compute_bitmask()  # the first is the slowest, and copies inherit the work
        if matcher.is_error():
            raise _refusal(f"does not compile: {explain(matcher.get_error())}")
        sets = frozenset(map(key_spelling, tried["sets"]))
        return Grammar(matcher, vocabulary, tried["schemas"], sets, kind == "json")


def _verdict(reply: dict[str, Any]) -> None:
    if "result" not in reply:
        problem = reply.get("problem", TOO_COSTLY)
        raise _refusal(f"has a schema that the output could not be checked against: {problem}")
    if reply["result"]:
        raise RequestFailedError(reply["result"])


def _refusal(problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"structured_outputs {problem[:600]}", "structured_outputs")


class GrammarMask:
    """Allows the tokens that keep an output within its grammar, and EOS once it is complete."""

    def __init__(self, grammar: Grammar, num_prompt_tokens: int) -> None:
        self.grammar = grammar
        self._vocabulary = grammar.vocabulary
        self._matcher = grammar.matcher.deep_copy()
        self._num_read = num_prompt_tokens
        self._repeats = Repeats(grammar.sets)

    def edits(self, token_ids: list[int]) -> list[LogitEdit]:
        vocabulary, unread = self._vocabulary, token_ids[self._num_read :]
        self._matcher.consume_tokens(unread)
        self._num_read = len(token_ids)
        started = time.thread_time()
        computed = self._matcher.compute_bitmask()
        if time.thread_time() - started > MAX_MASK_CPU_SECONDS:
            raise _refusal("is too costly to follow. Simplify it.")
        if self._matcher.is_error():
            raise _refusal(f"cannot go on: {explain(self._matcher.get_error())}")
        allowed = np.frombuffer(computed, np.int32, vocabulary.every_token.size)
        allowed = allowed & vocabulary.every_token
        if self.grammar.schemas:
            self._repeats.read(b"".join([vocabulary.token_bytes[each] for each in unread]))
            if banned := self._repeating_tokens():
                fresh = allowed & ~bitmask_of(np.array(banned, np.int32), vocabulary.size)
                allowed = fresh if fresh.any() else allowed
        return [Allow(allowed)]

    def _repeating_tokens(self) -> list[int]:
        """Those that finish a repeat, and those after which the grammar would force its end."""
        vocabulary, matcher, endings = self._vocabulary, self._matcher, self._repeats.endings()
        banned = [token for ending in endings for token in vocabulary.spellings.starting(ending)]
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

    def finish(self) -> list[tuple[str, str, list[str]]]:
        """Each schema that the output has values for, with its rule's name and those values."""
        schemas = self.grammar.schemas
        if self.grammar.is_json:
            written = [(name, bytes(self._repeats.text)) for name in schemas]
        else:
            if self._matcher.is_accepting():  # a last number is not over until the text is
                self._matcher.consume_token(self._vocabulary.tokenizer.eos_token)
            written = self._matcher.get_captures()
        values: dict[str, list[str]] = {}
        for name, text in written:
            if name in schemas:
                values.setdefault(name, []).append(text.decode(errors="replace"))
        return [(*schemas[name], texts) for name, texts in values.items()]
