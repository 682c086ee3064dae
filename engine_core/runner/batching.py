"""The batch for some chunks: their rows, their block tables, and the moves of their states."""

import dataclasses

import numpy as np

from engine_core.backends.batch import Batch, StateMoves, build_batch
from engine_core.scheduling.plan import Chunk


def batch_of(
    chunks: list[Chunk], firsts: list[int], rests: dict[int, list[int]], starts: list[int]
) -> Batch:
    """For each chunk: the first token to run, any that follow, and the first's position.

    They may be any run of the chunk's tokens and guesses that starts where it has a state.
    """
    batch = stateless_batch(chunks, firsts, rests, starts)
    if chunks[0].states is None:
        return batch
    return dataclasses.replace(batch, states=_moves(chunks, starts, batch.row_starts.tolist()))


def stateless_batch(
    chunks: list[Chunk], firsts: list[int], rests: dict[int, list[int]], starts: list[int]
) -> Batch:
    """The same for layers that only attend. Their runs may start anywhere."""
    tables = [c.tables[table] for table in range(len(chunks[0].tables)) for c in chunks]
    return build_batch(firsts, rests, starts, tables)


def rests_of(chunks: list[Chunk]) -> dict[int, list[int]]:
    """The tokens after the first, of each chunk that has any."""
    return {
        i: c.token_ids[c.start + 1 : c.end] for i, c in enumerate(chunks) if c.end > c.start + 1
    }


def _moves(chunks: list[Chunk], starts: list[int], row_starts: list[int]) -> StateMoves:
    slots: dict[bytes, int] = {}  # by their pages
    reads, writes = np.full(len(chunks), -1, np.int32), np.full(row_starts[-1], -1, np.int32)
    for index, (chunk, start) in enumerate(zip(chunks, starts, strict=True)):
        assert chunk.states
        if read := chunk.states.writes.get(start, chunk.states.read):
            reads[index] = slots.setdefault(read.tobytes(), len(slots))
        first, end = row_starts[index : index + 2]
        for length, pages in chunk.states.writes.items():
            if first <= (row := first + length - 1 - start) < end:
                writes[row] = slots.setdefault(pages.tobytes(), len(slots))
    table = np.frombuffer(bytearray().join(slots), np.int32).reshape(len(slots), -1)
    return StateMoves(table, reads, writes)
