"""What callers get back, in vLLM's shape."""

from dataclasses import dataclass

from engine_core.proto.errors import EngineError, RequestFailedError
from engine_core.proto.messages import FinishReason


class RequestAbortedError(RequestFailedError):
    """The request was ended before its answer, as by a pause or a sleep. It may be sent again."""


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int  # 1 is the likeliest token
    decoded_token: str | None


PositionLogprobs = dict[int, Logprob]
"""By token id: first the token that stands at a position, then the likeliest ones in order."""


@dataclass(slots=True)
class CompletionOutput:
    """One of a request's `n` samples."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[PositionLogprobs] | None
    finish_reason: FinishReason | None
    stop_reason: int | str | None  # the stop string or stop token id that ended it

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True)
class RequestMetrics:
    """Times are seconds since the epoch, and None until they have happened."""

    arrival_time: float
    time_in_queue: float | None = None  # seconds that the core held it before its first step
    first_token_time: float | None = None
    last_token_time: float | None = None
    finished_time: float | None = None


@dataclass(slots=True)
class RequestOutput:
    request_id: str
    prompt: str | None  # None for a prompt given as token ids
    prompt_token_ids: list[int]
    prompt_logprobs: list[PositionLogprobs | None] | None  # the first token has none
    outputs: list[CompletionOutput]
    finished: bool
    metrics: RequestMetrics
    num_cached_tokens: int
    error: EngineError | None = None  # why its finish reason is "error"
    weights_version: int = 0  # of the weights that made its latest token
    first_weights_version: int = 0  # and its first; they differ if it was kept across an update
