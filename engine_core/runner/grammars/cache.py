"""Each request's grammars. They are compiled off the loop, and then mask each token. JSON is
checked against its schema at the end, also off the loop, since no grammar has every keyword."""

import functools
import sys
import threading
from collections import Counter, OrderedDict
from concurrent.futures import Future
from typing import Any

import msgspec

from engine_core.proto.errors import RequestFailedError
from engine_core.proto.messages import EngineCoreRequest
from engine_core.proto.reply_format import ReplyFormat, Turn
from engine_core.runner.grammars.lanes import Job, Lanes
from engine_core.runner.grammars.limits import TOO_COSTLY, explain, parser_limits
from engine_core.runner.grammars.mask import Grammar, GrammarMask, refusal
from engine_core.runner.grammars.repeats import key_spelling
from engine_core.runner.grammars.turn_mask import TurnMask
from engine_core.runner.grammars.vocabulary import Vocabulary
from engine_core.runner.preparation import Worker, all_of
from engine_core.scheduling.plan import SequenceKey

CACHED_GRAMMARS = 64

_SHAPE, _CALLS, _BUDGET = "structured_outputs", "tools", "thinking_token_budget"

_Source = tuple[str, str, str | None]  # its kind, its text and the request's cache salt


class Grammars:
    """Requests with one grammar and one cache salt share a compilation. Across salts, a quick
    answer would tell one user what another has sent."""

    def __init__(
        self, files: dict[str, bytes], vocab_size: int, eos_token_ids: frozenset[int]
    ) -> None:
        self._lanes = Lanes()
        self._compiler = _Compiler(files, vocab_size, eos_token_ids)
        self._recent = OrderedDict[_Source, Job[Grammar]]()
        self._in_use: dict[_Source, Job[Grammar]] = {}
        self._num_users = Counter[_Source]()
        self._sources: dict[SequenceKey, dict[str, _Source]] = {}  # by the request's field
        self._masks: dict[SequenceKey, GrammarMask | TurnMask] = {}

    def prepare(self, key: SequenceKey, request: EngineCoreRequest) -> Future[Any] | None:
        """The future fails with `InvalidRequestError` if a grammar does not compile."""
        self.forget(key)
        shape, turn = request.sampling_params.structured_outputs, request.turn
        if not shape and not turn:
            return None
        texts = {_SHAPE: shape.source()} if shape else {}
        if turn and turn.tools:
            texts[_CALLS] = _CALLS, _calls_text(turn)
        # Interned, so that n samples keep one copy.
        sources = self._sources[key] = {
            field: (kind, sys.intern(text), request.cache_salt)
            for field, (kind, text) in texts.items()
        }
        futures: list[Future[Any]] = [self._use(source).future for source in sources.values()]
        if len(futures) > 1:
            return all_of(futures)
        return futures[0] if futures else self._compiler.load_vocabulary(_BUDGET)

    def mask(self, key: SequenceKey, request: EngineCoreRequest) -> GrammarMask | TurnMask | None:
        if (sources := self._sources.get(key)) is None:
            return None
        grammars = {field: self._in_use[each].future.result() for field, each in sources.items()}
        start = len(request.prompt_token_ids)
        if turn := request.turn:
            budget = request.sampling_params.thinking_token_budget
            vocabulary = self._compiler.vocabulary(_BUDGET)
            calls, shape = grammars.get(_CALLS), grammars.get(_SHAPE)
            self._masks[key] = TurnMask(turn, budget, vocabulary, calls, shape, start)
        else:
            self._masks[key] = GrammarMask(grammars[_SHAPE], start)
        return self._masks[key]

    def check(self, key: SequenceKey) -> Future[None] | None:
        """Start checking an output that has ended by itself, if it has a schema. The future fails
        with `RequestFailedError` if the output is not valid. Cancel it if nobody waits for it."""
        if not (mask := self._masks.get(key)) or not (written := mask.finish()):
            return None
        field, source = next(iter(self._sources[key].items()))
        call = ["find_fault", id(self._in_use[source]), *written]
        job = Job(call, functools.partial(_verdict, field), urgent=True)
        job.future.add_done_callback(functools.partial(self._drop_if_cancelled, job))
        self._lanes.submit(job)
        return job.future

    def forget(self, key: SequenceKey) -> None:
        self._masks.pop(key, None)
        for source in self._sources.pop(key, {}).values():
            self._num_users[source] -= 1
            if not self._num_users[source]:
                self._retire(source)

    def _use(self, source: _Source) -> Job[Grammar]:
        self._num_users[source] += 1
        if source not in self._in_use:
            cached = source in self._recent
            self._in_use[source] = self._recent.pop(source) if cached else self._start(*source[:2])
        return self._in_use[source]

    def _retire(self, source: _Source) -> None:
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
        finish = functools.partial(self._compiler.compile, kind)
        if kind == _CALLS:  # schemas that are too costly to follow are given up
            exact, loose = (["translate_calls", each, text] for each in (False, True))
            job = Job(exact, finish, fallback=loose)
        else:
            job = Job(["translate", kind, text], finish)
        self._lanes.submit(job)
        return job


def _calls_text(turn: Turn) -> str:
    """Only what decides the grammar of its calls, so that a chat's turns share one."""
    calls = Turn(ReplyFormat(turn.format.calls), turn.tools, turn.must_call, turn.several_calls)
    return msgspec.json.encode(calls).decode()


class _Compiler:
    """Compiles for the model's tokens a grammar that has passed its trial."""

    def __init__(self, files: dict[str, bytes], size: int, eos_token_ids: frozenset[int]) -> None:
        # Built on first use, since it takes as long as the rest of start-up.
        self._vocabulary = functools.cache(lambda: Vocabulary(files, size, eos_token_ids))
        self._lock = threading.Lock()
        self.load_vocabulary = functools.cache(
            lambda field: Worker(field).submit(self.vocabulary, field)
        )

    def vocabulary(self, field: str) -> Vocabulary:
        try:
            with self._lock:
                return self._vocabulary()
        except ValueError as error:
            raise refusal(field, str(error)) from None

    def compile(self, kind: str, reply: dict[str, Any]) -> Grammar:
        from llguidance import LLMatcher  # a core starts without it

        field = _CALLS if kind == _CALLS else _SHAPE
        if "result" not in reply:
            raise refusal(field, f"does not compile: {reply.get('problem', TOO_COSTLY)}")
        vocabulary, tried = self.vocabulary(field), reply["result"]
        limits = parser_limits()
        matcher = LLMatcher(vocabulary.tokenizer, tried["grammar"], log_level=0, limits=limits)
        matcher.compute_bitmask()  # the first is the slowest, and copies inherit the work
        if matcher.is_error():
            raise refusal(field, f"does not compile: {explain(matcher.get_error())}")
        sets = None if tried["sets"] is None else frozenset(map(key_spelling, tried["sets"]))
        return Grammar(matcher, vocabulary, field, tried["checks"], sets, kind == "json")


def _verdict(field: str, reply: dict[str, Any]) -> None:
    if "result" not in reply:
        problem = reply.get("problem", TOO_COSTLY)
        raise refusal(
            field, f"has a schema that the output could not be checked against: {problem}"
        )
    if reply["result"]:
        raise RequestFailedError(reply["result"])
