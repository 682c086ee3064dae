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
    # Only the few with more than a token get a turn of the loop, since hundreds may have one.
    token_ids, positions, lengths = firsts.copy(), starts.copy(), [1] * len(firsts)
    for index, rest in sorted(rests.items(), reverse=True):
        after, position = slice(index + 1, index + 1), starts[index] + 1
        token_ids[after], positions[after] = rest, range(position, position + len(rest))
        lengths[index] += len(rest)
    return Batch(
        token_ids=_ints(token_ids),
        positions=_ints(positions),
        row_starts=_starts(lengths) if rests else np.arange(len(firsts) + 1, dtype=np.int32),
        block_ids=np.frombuffer(bytearray().join(tables), np.int32),
        block_starts=_starts(map(len, tables[:-1])),
    )


def batch_from(chunks: list[Chunk], starts: list[int]) -> Batch:
    """Each chunk's known tokens, from its start in `starts`."""
    tokens = [c.token_ids[start : c.end] for c, start in zip(chunks, starts, strict=True)]
    rests = {index: own[1:] for index, own in enumerate(tokens) if len(own) > 1}
    return build_batch([own[0] for own in tokens], rests, starts, [c.block_ids for c in chunks])


def _starts(lengths: Iterable[int]) -> Ints:
    return _ints(accumulate(lengths, initial=0))


def _ints(values: Iterable[int]) -> Ints:
    return np.fromiter(values, np.int32)
