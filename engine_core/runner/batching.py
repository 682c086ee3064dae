"""Pieces of sequences as the flat arrays that a backend reads."""

from array import array
from collections.abc import Iterable
from itertools import accumulate

import numpy as np

from engine_core.backends.batch import Batch, Ints
from engine_core.scheduling.plan import Chunk


def build_batch(
    firsts: list[int], rests: dict[int, list[int]], starts: list[int], tables: list["array[int]"]
) -> Batch:
    """For each sequence: its first token, any that follow, the first's position, and its blocks."""
    # Whole columns at a time: a loop over a few hundred sequences would show in a step.
    token_ids, positions = _ints(firsts), _ints(starts)
    row_starts = np.arange(len(firsts) + 1, dtype=np.int32)
    if rests:
        lengths = np.ones(len(firsts), np.int32)
        lengths[list(rests)] += _ints(map(len, rests.values()))
        lengths.cumsum(out=row_starts[1:])
        token_ids = token_ids.repeat(lengths)
        for index, rest in rests.items():
            token_ids[row_starts[index] + 1 : row_starts[index + 1]] = rest
        offsets = (positions - row_starts[:-1]).repeat(lengths)
        positions = np.arange(len(token_ids), dtype=np.int32) + offsets
    return Batch(
        token_ids=token_ids,
        positions=positions,
        row_starts=row_starts,
        block_ids=np.frombuffer(bytearray().join(tables), np.int32),
        block_starts=_ints(accumulate(map(len, tables[:-1]), initial=0)),
    )


def batch_from(chunks: list[Chunk], starts: list[int]) -> Batch:
    """Each chunk's known tokens, from its start in `starts`."""
    pieces = list(enumerate(zip(chunks, starts, strict=True)))
    firsts = [chunk.token_ids[start] for _, (chunk, start) in pieces]
    rests = {i: c.token_ids[start + 1 : c.end] for i, (c, start) in pieces if start + 1 < c.end}
    return build_batch(firsts, rests, starts, [chunk.block_ids for chunk in chunks])


def _ints(values: Iterable[int]) -> Ints:
    return np.fromiter(values, np.int32)
