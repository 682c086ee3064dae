"""Runs bound operations, one at a time or as a recorded pass."""

from __future__ import annotations

from typing import TYPE_CHECKING
from weakref import WeakSet

import numpy as np

from engine_core.backends.batch import Batch, resolve_picked
from engine_core.backends.interface import Forward

if TYPE_CHECKING:
    from engine_core.backends.cpu._portable import Kernels, Operation


class Launcher:
    """Runs each operation as it comes, or collects them while a forward pass is recorded."""

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self.picks = np.empty(0, np.int32)  # of the latest `sample`
        self._collected: list[Operation] | None = None
        self._recordings: WeakSet[_Recording] = WeakSet()

    def launch(self, operation: Operation, batch: Batch | None = None) -> None:
        if self._collected is None:
            self.run((operation,), batch)
        else:
            self._collected.append(operation)

    def record(self, forward: Forward) -> Forward:
        recording = _Recording(self, forward)
        self._recordings.add(recording)
        return recording

    def forget_recordings(self) -> None:
        """Each pass will bind its operations afresh when it is next run."""
        for recording in self._recordings:
            recording.operations = ()

    def collect(self, forward: Forward, batch: Batch) -> tuple[Operation, ...]:
        self._collected = []
        try:
            forward(batch)
            return tuple(self._collected)
        finally:
            self._collected = None

    def run(self, operations: tuple[Operation, ...], batch: Batch | None) -> None:
        if batch is None:
            self.kernels.run(operations)
            return
        rows = (resolve_picked(batch.token_ids, self.picks), batch.positions, batch.row_starts)
        blocks = (batch.block_ids, batch.block_starts, batch.states)
        extras = (batch.adapter_slots, batch.rope_positions, batch.last_seen)
        self.kernels.run(operations, (*rows, *blocks, *extras))


class _Recording:
    def __init__(self, launcher: Launcher, forward: Forward) -> None:
        self._launcher, self._forward = launcher, forward
        self.operations: tuple[Operation, ...] = ()

    def __call__(self, batch: Batch) -> None:
        self.operations = self.operations or self._launcher.collect(self._forward, batch)
        self._launcher.run(self.operations, batch)
