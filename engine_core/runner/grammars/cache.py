"""Each request's grammars. They are compiled off the loop, and then mask each token. JSON is
checked against its schema at the end, also off the loop, since no grammar has every keyword."""

import functools
import threading
from collections import OrderedDict
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from engine_core.proto.errors import RequestFailedError
from engine_core.proto.messages import EngineCoreRequest
from engine_core.proto.reply_format import ReplyFormat, Turn
from engine_core.proto.structured_outputs import StructuredOutputsParams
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


class _Source(NamedTuple):
    kind: str
    text: str
    cache_salt: str | None


class _Wanted(NamedTuple):
    """All of a request that decides its grammars."""

    shape: StructuredOutputsParams | None
    turn: Turn | None
    cache_salt: str | None

    def sources(self) -> dict[str, _Source]:
        """By the request's field."""
        shape, turn, salt = self
        sources = {_SHAPE: _Source(*shape.source(), salt)} if shape else {}
        if turn and turn.tools:
            # Only what decides the grammar of its calls, so that a chat's turns share one.
            form = ReplyFormat(turn.format.calls)
            calls = Turn(form, turn.tools, turn.must_call, turn.several_calls)
            sources[_CALLS] = _Source(_CALLS, msgspec.json.encode(calls).decode(), salt)
        return sources


@dataclass(slots=True)
class _Compilation:
    source: _Source
    job: Job[Grammar]
    num_users: int = 0


class Grammars:
    """Requests with one grammar and one cache salt share a compilation. Across salts, a quick
    answer would tell one user what another has sent."""

    def __init__(
        self, files: dict[str, bytes], vocab_size: int, eos_token_ids: frozenset[int]
    ) -> None:
        self._lanes = Lanes()
        self._compiler = _Compiler(files, vocab_size, eos_token_ids)
        self._recent = OrderedDict[_Source, _Compilation]()  # those that have no user
        self._in_use: dict[_Source, _Compilation] = {}
        self._used: dict[SequenceKey, dict[str, _Compilation]] = {}  # by the request's field
        self._masks: dict[SequenceKey, GrammarMask | TurnMask] = {}
        self._latest = _Wanted(None, None, None)
        self._latest_sources: dict[str, _Source] = {}

    def prepare(self, key: SequenceKey, request: EngineCoreRequest) -> Future[Any] | None:
        """The future fails with `InvalidRequestError` if a grammar does not compile."""
        self.forget(key)
        shape, turn = request.sampling_params.structured_outputs, request.turn
        if not shape and not turn:
            return None
        # A text may have megabytes, and the samples that share it come one after another.
        if (wanted := _Wanted(shape, turn, request.cache_salt)) != self._latest:
            self._latest, self._latest_sources = wanted, wanted.sources()
        used = {field: self._use(source) for field, source in self._latest_sources.items()}
        self._used[key] = used
        vocabulary = self._compiler.load_vocabulary()  # while the grammars are on trial
        futures: list[Future[Any]] = [each.job.future for each in used.values()] or [vocabulary]
        return all_of(futures) if len(futures) > 1 else futures[0]

    def mask(self, key: SequenceKey, request: EngineCoreRequest) -> GrammarMask | TurnMask | None:
        if (used := self._used.get(key)) is None:
            return None
        grammars = {field: each.job.future.result() for field, each in used.items()}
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
        field, compilation = next(iter(self._used[key].items()))
        call = ["find_fault", compilation.source.cache_salt, *written]
        job = Job(call, functools.partial(_verdict, field), urgent=True)
        job.future.add_done_callback(functools.partial(self._drop_if_cancelled, job))
        self._lanes.submit(job)
        return job.future

    def forget(self, key: SequenceKey) -> None:
        self._masks.pop(key, None)
        for compilation in self._used.pop(key, {}).values():
            compilation.num_users -= 1
            if not compilation.num_users:
                self._retire(compilation)

    def _use(self, source: _Source) -> _Compilation:
        if not (found := self._in_use.get(source)):
            found = self._recent.pop(source, None) or _Compilation(source, self._start(source))
            self._in_use[source] = found
        found.num_users += 1
        return found

    def _retire(self, compilation: _Compilation) -> None:
        source, job = compilation.source, compilation.job
        del self._in_use[source]
        if not job.future.done():
            self._lanes.abandon(job)
        # A failure with a cause was no fault of the grammar, which may pass the next time.
        elif not ((error := job.future.exception()) and error.__cause__):
            self._recent[source] = compilation
            if len(self._recent) > CACHED_GRAMMARS:
                self._recent.popitem(last=False)

    def _drop_if_cancelled(self, job: Job[None], verdict: Future[None]) -> None:
        if verdict.cancelled():
            self._lanes.abandon(job)

    def _start(self, source: _Source) -> Job[Grammar]:
        kind, text, _ = source
        finish = functools.partial(self._compiler.compile, kind)
        if kind == _CALLS:  # schemas that are too costly to follow are given up
            exact, loose = (["translate_calls", each, text] for each in (False, True))
            job = Job(exact, finish, fallback=loose)
        else:
            job = Job(["translate", kind, text], finish)
        self._lanes.submit(job)
        return job


class _Compiler:
    """Compiles for the model's tokens a grammar that has passed its trial."""

    def __init__(self, files: dict[str, bytes], size: int, eos_token_ids: frozenset[int]) -> None:
        # Built on first use, since it takes as long as the rest of start-up.
        self._vocabulary = functools.cache(lambda: Vocabulary(files, size, eos_token_ids))
        self._lock = threading.Lock()
        # Its error names the budget, since only a request with no grammar waits for this future.
        self.load_vocabulary = functools.cache(
            lambda: Worker(_BUDGET).submit(self.vocabulary, _BUDGET)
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
