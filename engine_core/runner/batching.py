"""Pieces of sequences as the flat arrays that a backend reads."""

from collections.abc import Iterable

import numpy as np

from engine_core.backends.batch import Batch

Span = tuple[list[int], int, list[int]]
"""Some consecutive tokens, the position of the first, and their sequence's block table."""


def build_batch(spans: Iterable[Span]) -> Batch:
    token_ids: list[int] = []
    positions: list[int] = []
    row_starts = [0]
    block_ids: list[int] = []
    block_starts = []
    for tokens, start, blocks in spans:
        token_ids += tokens
        positions += range(start, start + len(tokens))
        row_starts.append(len(token_ids))
        block_starts.append(len(block_ids))
        block_ids += blocks
    columns = (token_ids, positions, row_starts, block_ids, block_starts)
    return Batch(*(np.array(column, np.int32) for column in columns))
