"""What the engine needs of a runner."""

from typing import Protocol

from engine_core.scheduling.plan import ChunkResult, Plan


class Runner(Protocol):
    def submit(self, plan: Plan) -> None:
        """Start a step. A device that works on its own returns before the step is done."""

    def result(self) -> list[ChunkResult]:
        """Wait for the oldest submitted step. There is one result for each of its chunks."""
