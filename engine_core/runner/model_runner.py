"""Runs plans on a model. Its inputs add to each forward pass, and its head reads the result.

A step is queued in two halves. The forward pass needs no token that the host does not know, since
the device can feed it one that it has just picked. Reading needs them all, for penalties and
grammars, so it is put off until the next step is about to be planned or the result is asked for.
By then the step before has been committed.
"""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from engine_core.models.interface import Model
from engine_core.proto.messages import EngineCoreRequest
from engine_core.runner.heads.interface import Head, PendingResults
from engine_core.runner.inputs.interface import Input, PassInputs
from engine_core.runner.preparation import all_of
from engine_core.scheduling.plan import Chunk, ChunkResult, Plan, SequenceKey


@dataclass(slots=True)
class _Step:
    plan: Plan
    inputs: PassInputs | None = None  # if it has chunks
    hidden: Any = None
    results: PendingResults | None = None  # once its reading is queued
    ended: set[SequenceKey] = field(default_factory=set)  # since it was submitted


class ModelRunner:
    def __init__(
        self,
        model: Model[Any],
        head: Head,
        inputs: Sequence[Input] = (),
        encode: Callable[[Plan], None] | None = None,
    ) -> None:
        """`encode` runs a plan's slices of images."""
        self._encode = encode
        self._model = model
        self._head = head
        self._inputs = inputs
        self._parts = (*inputs, head)
        self._steps: deque[_Step] = deque()

    def prepare(self, key: SequenceKey, request: EngineCoreRequest) -> Future[None] | None:
        return all_of(part.prepare(key, request) for part in self._parts)

    def forget(self, key: SequenceKey) -> None:
        for part in self._parts:
            part.forget(key)
        if self._steps:
            self._steps[-1].ended.add(key)

    def submit(self, plan: Plan) -> None:
        if self._encode:
            self._encode(plan)
        if not plan.chunks:
            self._steps.append(_Step(plan))
            return
        inputs = PassInputs(self._head.lay_out(plan))
        for each in self._inputs:
            each.add_to(inputs, plan)
        hidden = self._model.forward(inputs.batch, inputs.extras)
        self._steps.append(_Step(plan, inputs, hidden))

    def can_overlap(self) -> bool:
        [step] = self._steps
        self._read(step)
        return step.inputs is None or self._head.can_overlap()

    def result(self) -> list[ChunkResult]:
        step = self._steps.popleft()
        results = self._read(step)()
        for index, failure in step.inputs.failures.items() if step.inputs else ():
            results[index] = ChunkResult([], failure=failure)
        return results

    def _read(self, step: _Step) -> PendingResults:
        if step.inputs is None:
            return list
        if step.results is None:
            if step.ended:  # what was kept for them is gone, and their keys may be in use again
                chunks = [_unread(c) if c.key in step.ended else c for c in step.plan.chunks]
                step.plan = replace(step.plan, chunks=chunks, num_decodes=0)
            step.results = self._head.read(step.plan, step.inputs.batch, step.hidden)
        return step.results


def _unread(chunk: Chunk) -> Chunk:
    return replace(chunk, samples=False, scored=range(0))
