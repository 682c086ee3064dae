"""What the runner needs of a head."""

from collections.abc import Callable
from typing import Any, Protocol

from engine_core.backends.batch import Batch
from engine_core.proto.messages import Failure
from engine_core.runner.interface import KeepsRequests
from engine_core.scheduling.plan import ChunkResult, Plan

MAX_SCORED_ROWS = 64
"""A prompt is scored in pieces, since every row of logits is as wide as the vocabulary."""

NOT_FINITE = Failure(
    "failed",
    "The model's output is not finite. A value may be too large for float16, which is the KV "
    "cache's default type: start the engine with --kv-cache-dtype float32, and on a GPU give "
    "float16 weights --dtype float32. Otherwise the weights, or the adapter's, may be damaged.",
)

PendingResults = Callable[[], list[ChunkResult]]
"""Waits for the device, and gives one result for each chunk."""


class Head(KeepsRequests, Protocol):
    """Its two calls alternate: one pass is read before the next is laid out."""

    def lay_out(self, plan: Plan) -> Batch:
        """A sequence for each chunk, in order."""

    def read(self, plan: Plan, batch: Batch, hidden: Any) -> PendingResults:
        """Queue all that needs the hidden states, which the next pass overwrites."""

    def can_overlap(self) -> bool:
        """Of the pass that was read last: whether the next may start before its results come."""
