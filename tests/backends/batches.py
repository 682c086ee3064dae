"""Builds the batches that the backends and the decoder are tested on."""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np

from engine_core.backends.batch import Batch


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence."""

    token_ids: Sequence[int]
    first_position: int
    block_ids: Sequence[int]


def make_batch(*chunks: Chunk) -> Batch:
    def ints(values):
        return np.fromiter(values, np.int32)

    return Batch(
        token_ids=ints(chain(*(chunk.token_ids for chunk in chunks))),
        positions=ints(chain(*(range(at, at + len(ids)) for ids, at, _ in chunks))),
        row_starts=ints(accumulate((len(chunk.token_ids) for chunk in chunks), initial=0)),
        block_ids=ints(chain(*(chunk.block_ids for chunk in chunks))),
        block_starts=ints(accumulate((len(chunk.block_ids) for chunk in chunks[:-1]), initial=0)),
    )


def interleave(lengths: Sequence[int], most: int, random: np.random.Generator):
    """Steps of (sequence, start, end) that cover the sequences in random chunks and company."""
    done = [0] * len(lengths)
    while unfinished := [i for i, length in enumerate(lengths) if done[i] < length]:
        step = []
        for i in random.permutation(unfinished)[: random.integers(1, len(unfinished) + 1)]:
            size = random.choice([1, random.integers(1, most + 1)])
            step.append((i, done[i], min(done[i] + size, lengths[i])))
            done[i] = step[-1][2]
        yield step


def scattered_tables(lengths: Sequence[int], block_size: int, random: np.random.Generator):
    """A block table for each sequence, which together use blocks 0 to n - 1 in a random order."""
    ends = list(accumulate(-(-length // block_size) for length in lengths))
    return np.split(random.permutation(ends[-1]), ends[:-1])
