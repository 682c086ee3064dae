"""What callers get back, in vLLM's shape."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic, Literal, Self, TypeVar

from engine_core.proto.errors import EngineError, RequestFailedError
from engine_core.proto.messages import FinishReason

if TYPE_CHECKING:
    import numpy as np

T = TypeVar("T")


class RequestAbortedError(RequestFailedError):
    """The request was ended before its answer, as by a pause or a sleep. It may be sent again."""


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int  # 1 is the likeliest token
    decoded_token: str | None


PositionLogprobs = dict[int, Logprob]
"""By token id: first the token that stands at a position, then the likeliest ones in order."""


PartKind = Literal["reasoning", "text", "call"]


@dataclass(slots=True)
class ReplyPart:
    """A stretch of a chat's reply. In a stream, one with the index of the last continues it."""

    index: int
    kind: PartKind
    text: str  # for a call, its arguments as JSON
    name: str | None = None  # of the tool that is called
    call_id: str | None = field(default=None, compare=False)  # random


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
    parts: list[ReplyPart] = field(default_factory=list, compare=False)  # a chat's text, parsed
    num_reasoning_tokens: int = field(default=0, compare=False)  # so far

    def finished(self) -> bool:
        return self.finish_reason is not None

    @property
    def reasoning(self) -> str:
        return "".join([part.text for part in self.parts if part.kind == "reasoning"])

    @property
    def content(self) -> str:
        """A chat's answer, without its reasoning and its calls."""
        return "".join([part.text for part in self.parts if part.kind == "text"])

    @property
    def tool_calls(self) -> list[ReplyPart]:
        return [part for part in self.parts if part.kind == "call"]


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


@dataclass(slots=True, eq=False)
class PoolingOutput:
    data: "np.ndarray[tuple[int], np.dtype[np.float32]]"  # empty if the request did not succeed

    @classmethod
    def of(cls, little_endian: bytes) -> Self:
        import numpy as np  # a tenth of a second, which a frontend that generates never spends

        return cls(np.frombuffer(little_endian, "<f4").astype(np.float32))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PoolingOutput) and self.data.tolist() == other.data.tolist()


@dataclass(slots=True)
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass(slots=True)
class ScoringOutput:
    score: float  # NaN if the request did not succeed


@dataclass(slots=True)
class ClassificationOutput:
    probs: list[float]  # one for each label; empty if the request did not succeed
    label: str | None = None  # the likeliest, and the first among equals

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@dataclass(slots=True)
class PoolingRequestOutput(Generic[T]):
    request_id: str
    outputs: T
    prompt_token_ids: list[int]
    num_cached_tokens: int
    finished: bool = True
    error: EngineError | None = None
    weights_version: int = 0

    @classmethod
    def _like(cls, base: "PoolingRequestOutput[PoolingOutput]", outputs: T) -> Self:
        return cls(
            base.request_id,
            outputs,
            base.prompt_token_ids,
            base.num_cached_tokens,
            error=base.error,
            weights_version=base.weights_version,
        )


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    @classmethod
    def from_base(cls, base: PoolingRequestOutput[PoolingOutput]) -> Self:
        return cls._like(base, EmbeddingOutput(base.outputs.data.tolist()))


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    @classmethod
    def from_base(cls, base: PoolingRequestOutput[PoolingOutput]) -> Self:
        return cls._like(base, ScoringOutput(next(iter(base.outputs.data.tolist()), math.nan)))


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]):
    @classmethod
    def from_base(
        cls, base: PoolingRequestOutput[PoolingOutput], labels: Sequence[str] = ()
    ) -> Self:
        probs = base.outputs.data
        label = labels[int(probs.argmax())] if labels and len(probs) else None
        return cls._like(base, ClassificationOutput(probs.tolist(), label))


Pooled = PoolingRequestOutput[PoolingOutput]
