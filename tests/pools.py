"""A pool without a scheduler: each sequence has pages of its own for good, in a random order."""

import dataclasses
from itertools import chain

import numpy as np

from engine_core.backends.batch import StateMoves
from engine_core.kv_cache.layout import num_tables, plan_layout
from engine_core.models.pool import new_places
from tests.backends.batches import Chunk, make_batch


class Pool:
    def __init__(self, backend, specs, sequences, length, seed=0):
        self.layout = plan_layout(specs, backend.block_size, length)
        shape = sequences, num_tables(self.layout.groups), -(-length // backend.block_size)
        state = sum(group.pages for group in self.layout.groups if group.kind == "state")
        count = np.prod(shape)
        pages = np.random.default_rng(seed).permutation(count + sequences * state).astype(np.int32)
        self._tables = pages[:count].reshape(shape)
        self._slots = pages[count:].reshape(sequences, state)
        self.places = new_places(backend, specs, self.layout, len(pages))

    def batch(self, chunks):
        """Of (sequence, token ids, first position). Sequence i keeps its state in slot i."""
        batch = make_batch(*(Chunk(token_ids, start, []) for _, token_ids, start in chunks))
        tables = self._tables[[each for each, _, _ in chunks]].swapaxes(0, 1)
        reads = [each if start else -1 for each, _, start in chunks]
        writes = chain(*([-1] * (len(token_ids) - 1) + [each] for each, token_ids, _ in chunks))
        return dataclasses.replace(
            batch,
            block_ids=tables.flatten(),
            block_starts=np.arange(0, tables.size, tables.shape[2], dtype=np.int32),
            states=self.moves(reads, list(writes)) if self._slots.size else None,
        )

    def moves(self, reads, writes):
        return StateMoves(self._slots, np.array(reads, np.int32), np.array(writes, np.int32))
