"""A plan's chunks as the flat arrays that a backend reads."""

import numpy as np

from engine_core.backends.batch import Batch
from engine_core.scheduling.plan import Chunk


def build_batch(chunks: list[Chunk]) -> Batch:
    token_ids: list[int] = []
    positions: list[int] = []
    row_starts = [0]
    block_ids: list[int] = []
    block_starts = []
    for chunk in chunks:
        token_ids += chunk.token_ids[chunk.start : chunk.end]
        positions += range(chunk.start, chunk.end)
        row_starts.append(len(token_ids))
        block_starts.append(len(block_ids))
        block_ids += chunk.block_ids
    columns = (token_ids, positions, row_starts, block_ids, block_starts)
    return Batch(*(np.array(column, np.int32) for column in columns))
