"""The interface of a *target*: the core or server that a benchmark measures."""

from collections.abc import Sequence
from typing import Annotated, NamedTuple, Protocol

import msgspec
from msgspec import Meta

from engine_core.proto.errors import EngineError
from engine_core.proto.limits import MAX_DEADLINE_MS
from engine_core.tools.bench.timing import Chunk


class BenchError(EngineError):
    """The target did not do the work that was asked of it, so there is no figure to give."""


class Description(NamedTuple):
    model: str
    max_model_len: int | None
    token_ids: Sequence[int]  # those that a prompt may hold


def _deadline(description: str) -> Meta:
    return Meta(gt=0, le=MAX_DEADLINE_MS, description=description)


class Deadlines(msgspec.Struct, frozen=True, kw_only=True):
    request_tbt_deadline_ms: Annotated[float, _deadline("for the gap between tokens")] | None = None
    request_ttft_deadline_ms: Annotated[float, _deadline("for the first token")] | None = None

    def as_params(self) -> dict[str, float]:
        """Only the deadlines that are set, since another engine's server may refuse the names."""
        fields = msgspec.structs.asdict(self).items()
        return {name.removeprefix("request_"): ms for name, ms in fields if ms is not None}


Prompt = Sequence[int | str]
"""Token ids. It holds text only where the same target gave an answer as text."""


class Answer(NamedTuple):
    chunks: list[Chunk]  # stamped with time.perf_counter
    output_len: int  # by the target's own count
    content: Prompt = ()  # as a later prompt can hold it
    cached_len: int | None = None  # of the prompt's tokens, if the target says


class Target(Protocol):
    async def describe(self) -> Description:
        """Called once, before any request."""

    async def complete(
        self, prompt: Prompt, output_len: int, deadlines: Deadlines, *, with_content: bool = False
    ) -> Answer:
        """Stream a greedy answer that does not stop at an end-of-text token."""
