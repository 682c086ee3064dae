"""Bounds the memory that answers take, each by itself and all together.

1. A request whose answer would be too large at the length that it asks for is refused at once.
2. A large answer waits until there is room for its usual length.
3. Answers are measured as they grow, and the one that passes a limit is ended with an error.

The longest that an answer could be is never set aside. A chat with no `max_tokens`, or with one
beyond the context, may fill the context, and few of those would then run at once.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from engine_core.frontend.api.dialect import Job, StreamedJob, is_streamed
from engine_core.frontend.api.errors import StatusError
from engine_core.frontend.pipeline.request_state import RequestState
from engine_core.proto.messages import CoreInfo, EngineCoreRequest

logger = logging.getLogger(__name__)

# Sizes of Python's objects and of the JSON made from them, as measured and rounded up.
TOKEN_ID_BYTES = 64
"""Kept until the request ends, so that it can resume on another core."""

TOKEN_TEXT_BYTES = 96

HELD_LOGPROB_BYTES = 250
WRITTEN_LOGPROB_BYTES = 200
VECTOR_NUMBER_BYTES = 56

JSON_COPIES = 3
"""Of a text, on its way into an answer."""

USUAL_TOKENS = 1024
"""How long a sample is taken to be, if it may stop by itself."""

MEASURE_SECONDS = 0.25

# As multiples of the limit on one answer:
ALL_ANSWERS = 4
LARGE_ANSWERS = 3  # what may be set aside for them; the rest is for growth and for small ones
SMALL_ANSWER = 1 / 256  # it never waits

_ECHOES = "copies of its prompts and their logprobs"
_REMEDY = "Ask for less at once, or raise --max-answer-bytes."


@dataclass(frozen=True, slots=True)
class AnswerSize:
    """An answer's memory, reckoned from its request. Its *extras* are all but its tokens' ids and
    text: logprobs, echoed prompts and vectors. They can be a hundred times larger than those."""

    fixed_extras: int  # what does not depend on the output, in bytes
    extras_per_token: int = 0
    streamed: bool = False
    usual_tokens: int = 0  # over all of its samples
    asked_tokens: int = 0  # by max_tokens, or without that the usual number

    def extras(self, num_unsent: int) -> int:
        return self.fixed_extras + num_unsent * self.extras_per_token

    def whole(self, num_tokens: int, num_unsent: int) -> int:
        return self.extras(num_unsent) + num_tokens * TOKEN_ID_BYTES + num_unsent * TOKEN_TEXT_BYTES

    def unsent(self, num_tokens: int) -> int:
        """How many tokens a finished answer still holds. A stream holds none, if its client keeps
        up."""
        return 0 if self.streamed else num_tokens


def answer_size(job: Job, info: CoreInfo) -> AnswerSize:
    requests = [each.request for each in job.requests]
    if pooling := requests[0].pooling_params:
        numbers = pooling.dimensions or info.embedding_size or len(info.labels)
        return AnswerSize(len(requests) * numbers * VECTOR_NUMBER_BYTES)
    params, echo = requests[0].sampling_params, cast(StreamedJob, job).echo()
    num_scores = _per_position(params.prompt_logprobs) * sum(
        len(each.prompt_token_ids) for each in requests
    )
    score_bytes = HELD_LOGPROB_BYTES + echo.logprob_copies * WRITTEN_LOGPROB_BYTES
    usual, asked = zip(*(_lengths(each, info.max_model_len) for each in requests), strict=True)
    return AnswerSize(
        num_scores * score_bytes + JSON_COPIES * echo.json_bytes,
        _per_position(params.logprobs) * (HELD_LOGPROB_BYTES + WRITTEN_LOGPROB_BYTES),
        params.streams,
        params.n * sum(usual),
        params.n * sum(asked),
    )


def _per_position(top: int | None) -> int:
    """How many logprob entries a position costs: the `top` likeliest tokens, the actual token, and
    one more for the container."""
    return 0 if top is None else top + 2


def _lengths(request: EngineCoreRequest, max_model_len: int) -> tuple[int, int]:
    """A sample's usual length, and the length that was asked for."""
    params, asked = request.sampling_params, _asked_length(request, max_model_len)
    most = max_model_len - len(request.prompt_token_ids) if asked is None else asked
    usual = min(most, max(params.min_tokens, USUAL_TOKENS)) if params.stops_at_eos else most
    return usual, usual if asked is None else asked


def _asked_length(request: EngineCoreRequest, max_model_len: int) -> int | None:
    """Its `max_tokens`, unless that is beyond the context, which is a way to set no limit."""
    most = request.sampling_params.max_tokens
    return None if most is None or len(request.prompt_token_ids) + most > max_model_len else most


class _Failure(NamedTuple):
    """The fields of an error that will be raised later. A stored exception and the answer would
    keep each other in memory, through the traceback."""

    status: int
    code: str
    message: str


class _Answer:
    def __init__(self, job: Job, size: AnswerSize, scope: asyncio.Timeout) -> None:
        self.states: list[RequestState[Any]] = []
        self.usual = size.whole(size.usual_tokens, size.unsent(size.usual_tokens))
        self.extras = self.whole = 0
        self.failure: _Failure | None = None
        self._job, self._size, self._scope = job, size, scope

    def measure(self) -> None:
        made = sum(len(each.token_ids) for state in self.states for each in state.completions)
        unsent = made - self._job.num_sent_tokens if is_streamed(self._job) else made
        self.extras, self.whole = self._size.extras(unsent), self._size.whole(made, unsent)

    def end(self, failure: _Failure) -> None:
        logger.warning("Ended a request. %s", failure.message)
        self.failure = failure
        self._scope.reschedule(0)


class AnswerMemory:
    def __init__(self, info: CoreInfo, limit: int) -> None:
        """`limit` is on the extras of one answer, in bytes."""
        self._info = info
        self._limit, self._total_limit = limit, ALL_ANSWERS * limit
        self._answers: set[_Answer] = set()
        self._large: set[_Answer] = set()
        self._admitting = asyncio.Lock()  # large answers get their room in order of arrival
        self._freed = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    @contextlib.asynccontextmanager
    async def room_for(self, job: Job) -> AsyncIterator[list[RequestState[Any]]]:
        """Wait for memory, and hold it while an answer is made and sent. Pass the yielded list to
        `Service`, which fills it with the states to measure. If the answer outgrows a limit, the
        block is cancelled and raises `StatusError`."""
        size = answer_size(job, self._info)
        self._check(job, size)
        answer = _Answer(job, size, scope := asyncio.timeout(None))
        try:
            async with scope:
                await self._admit(answer)
                yield answer.states
        except TimeoutError:
            if answer.failure is None:
                raise
            raise StatusError(*answer.failure) from None
        finally:
            self._answers.discard(answer)
            self._large.discard(answer)
            self._freed.set()

    def _check(self, job: Job, size: AnswerSize) -> None:
        request = job.requests[0].request
        tokens, unsent = size.asked_tokens, size.unsent(size.asked_tokens)
        of_prompts = ("vectors", "input") if request.pooling_params else (_ECHOES, "prompt")
        counted = f"{tokens} tokens (prompts times n times max_tokens)"
        if _asked_length(request, self._info.max_model_len) is None:
            counted += ", a guess since it has no max_tokens within the context,"
        for needed, limit, what, param in (
            (size.fixed_extras, self._limit, *of_prompts),
            (size.extras(unsent), self._limit, f"unstreamed logprobs for {counted}", "max_tokens"),
            (size.whole(tokens, unsent), self._total_limit, counted, "max_tokens"),
        ):
            if needed > limit:
                problem = (
                    f"The answer's {what} would take {_mib(needed)}, and may take {_mib(limit)}."
                )
                raise StatusError(400, "answer_too_large", f"{problem} {_REMEDY}", param)

    async def _admit(self, answer: _Answer) -> None:
        if answer.usual > SMALL_ANSWER * self._limit:
            async with self._admitting:
                while (
                    self._large and self._set_aside() + answer.usual > LARGE_ANSWERS * self._limit
                ):
                    self._freed.clear()
                    await self._freed.wait()
            self._large.add(answer)
        self._answers.add(answer)
        self._measure_later()

    def _set_aside(self) -> int:
        return sum(max(each.usual, each.whole) for each in self._large)

    def _measure_later(self) -> None:
        if self._answers and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(MEASURE_SECONDS, self._measure)

    def _measure(self) -> None:
        for answer in list(self._answers):
            answer.measure()
            if answer.extras > self._limit or answer.whole > self._total_limit:
                message = (
                    f"The answer grew to {_mib(answer.whole)}, and may take "
                    f"{_mib(self._total_limit)}, with {_mib(self._limit)} of unsent logprobs "
                    "(--max-answer-bytes). Ask for less, or stream it and read it as it comes."
                )
                self._end(answer, _Failure(400, "answer_too_large", message))
        while sum(each.whole for each in self._answers) > self._total_limit:
            message = (
                f"The answers in flight passed {_mib(self._total_limit)} ({ALL_ANSWERS} times "
                "--max-answer-bytes), and this was the largest. Try again shortly."
            )
            largest = max(self._answers, key=lambda each: each.whole)
            self._end(largest, _Failure(429, "queue_full", message))
        self._timer = None
        self._measure_later()

    def _end(self, answer: _Answer, failure: _Failure) -> None:
        self._answers.remove(answer)
        answer.end(failure)


def _mib(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"
