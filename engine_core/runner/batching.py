"""Pieces of sequences as the flat arrays that a backend reads."""

from array import array
from collections.abc import Iterable
from itertools import accumulate, chain

import numpy as np

from engine_core.backends.batch import Batch

Span = tuple[list[int], int, "array[int]"]
"""Some consecutive tokens, the position of the first, and their sequence's block table."""


def build_batch(spans: Iterable[Span]) -> Batch:
    # Whole columns at a time: a loop over a few hundred sequences would show in a step.
    tokens, starts, tables = zip(*spans, strict=True)
    lengths = list(map(len, tokens))
    row_starts = np.array([0, *accumulate(lengths)], np.int32)
    offsets = (np.array(starts, np.int32) - row_starts[:-1]).repeat(lengths)
    return Batch(
        token_ids=np.fromiter(chain.from_iterable(tokens), np.int32),
        positions=np.arange(len(offsets), dtype=np.int32) + offsets,
        row_starts=row_starts,
        block_ids=np.frombuffer(bytearray().join(tables), np.int32),
        block_starts=np.array([0, *accumulate(map(len, tables[:-1]))], np.int32),
    )
