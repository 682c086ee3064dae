"""What the engine needs of a runner."""

from concurrent.futures import Future
from typing import Any, Protocol

from engine_core.proto.messages import EngineCoreRequest
from engine_core.scheduling.plan import ChunkResult, Plan, SequenceKey


class Runner(Protocol):
    def prepare(self, key: SequenceKey, request: EngineCoreRequest) -> Future[Any] | None:
        """Start any slow work that must be done before a request is scheduled.

        The future may fail with `InvalidRequestError`.
        """

    def forget(self, key: SequenceKey) -> None:
        """Drop whatever is kept for a request that has ended."""

    def submit(self, plan: Plan) -> None:
        """Start a step. A device that works on its own returns before the step is done."""

    def result(self) -> list[ChunkResult]:
        """Wait for the oldest submitted step. There is one result for each of its chunks."""
