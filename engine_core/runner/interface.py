"""What the engine needs of a runner."""

from concurrent.futures import Future
from typing import Any, Protocol

from engine_core.proto.messages import EngineCoreRequest
from engine_core.scheduling.plan import ChunkResult, Plan, SequenceKey


class KeepsRequests(Protocol):
    def prepare(self, key: SequenceKey, request: EngineCoreRequest) -> Future[Any] | None:
        """Start any slow work that must be done before a request is scheduled.

        The future may fail with `InvalidRequestError`.
        """

    def forget(self, key: SequenceKey) -> None:
        """Drop whatever is kept for a request that has ended."""


class AdapterStore(Protocol):
    """The adapters in host memory. A request can do without: its own is read when it comes."""

    def load(self, path: str) -> Future[str]:
        """Read what the path holds now, for its digest. It may fail with `InvalidRequestError`."""

    def unload(self, digest: str) -> None:
        """Free an adapter once no request has it. An unknown digest does nothing."""


class Runner(KeepsRequests, Protocol):
    def submit(self, plan: Plan) -> None:
        """Start a step. A device that works on its own returns before the step is done.

        A second step may be submitted before the first's result is taken, if `can_overlap` allows.
        A chunk of the second that starts past its known tokens reads the one that the first picks.
        The first then keeps no more of that sequence's guesses than the chunk has lookahead, and
        the chunk computes those tokens again. Each result has only new tokens.
        """

    def can_overlap(self) -> bool:
        """Queue the rest of the one step in flight, and say whether the next may join it.

        If not, its result comes first, because its guesses need that or gain by it.
        Ask once the step before it is committed, and before any freed block is used again.
        """

    def result(self) -> list[ChunkResult]:
        """Wait for the oldest submitted step. There is one result for each of its chunks."""
