"""Divides a batch's attention among programs. How it is divided changes no bit of the result.

A context is cut into segments at fixed positions. A softmax is taken within each, and a row's
segments are merged in order. A task is a few consecutive queries and a run of keys. It merges as it
goes, unless it would keep the GPU waiting: then each segment is a task that leaves a part behind.
"""

from typing import NamedTuple

import numpy as np

from engine_core.backends.batch import Batch, Ints

SEGMENT = 256
MOST_PARTS = 4096

HEADER = 4
"""The number of tasks, the number of merges, where those begin, and where `last_seen` does."""
TASK_FIELDS = 8
"""First row, rows, first position, block table, first key, end key, first part, parts a row."""
MERGE_FIELDS = 3
"""Row, first part, parts."""


class Choice(NamedTuple):
    """A row sees some whole groups and the tokens since the last, as a context of their own."""

    group: int  # how many tokens make one
    groups: int


class Division(NamedTuple):
    queries: int  # the most tokens in a task
    keys: int  # in a tile
    window: int | None
    causal: bool
    lanes: int  # how many tasks the GPU runs at once
    sees_ahead: bool = False
    parts: int = MOST_PARTS
    choice: Choice | None = None  # then a task has one query


def block_tables(batch: Batch, table: int) -> tuple[Ints, Ints]:
    """One table of every sequence, end to end, and where each begins."""
    starts = batch.table_starts(table)
    end = batch.block_starts[batch.block_starts > starts.max()].min(initial=len(batch.block_ids))
    return batch.block_ids[starts.min() : end], starts - starts.min()


def plan_attention(batch: Batch, division: Division, table: int = 0) -> Ints:
    """The header, the tasks, the merges, the block tables and any `last_seen`, end to end."""
    blocks, starts = block_tables(batch, table)
    seen = batch.last_seen if division.sees_ahead else None
    seen = batch.positions if seen is None else seen
    tasks, merges = _split(_whole_tasks(batch, starts, seen, division), division)
    tasks = tasks[np.argsort(tasks[:, 4] - tasks[:, 5], kind="stable")]  # the longest start first
    merges_at = HEADER + tasks.size
    tasks[:, 3] += merges_at + merges.size
    header = [len(tasks), len(merges), merges_at, merges_at + merges.size + len(blocks)]
    parts = header, tasks.ravel(), merges.ravel(), blocks, seen if division.sees_ahead else seen[:0]
    return np.concatenate(parts, dtype=np.int32)


def _whole_tasks(batch: Batch, tables: Ints, seen: Ints, division: Division) -> Ints:
    starts, ends = batch.row_starts[:-1], batch.row_starts[1:]
    owners, within = spread(-((starts - ends) // division.queries))
    first_rows = starts[owners] + within * division.queries
    rows = np.minimum(ends[owners] - first_rows, division.queries)
    positions, lengths = batch.positions[first_rows], seen[first_rows + rows - 1] + 1
    if not division.causal:
        ahead = ends[owners] - first_rows - rows
        lengths += np.minimum(ahead, division.window - 1) if division.window else ahead
    if division.choice:
        group, groups = division.choice
        lengths = np.minimum(lengths, groups * group + lengths % group)
        positions = lengths - 1
    tasks = np.zeros((len(owners), TASK_FIELDS), np.int32)
    tasks[:, 0], tasks[:, 1], tasks[:, 2] = first_rows, rows, positions
    tasks[:, 3], tasks[:, 5] = tables[owners], lengths
    if division.window:
        oldest = np.maximum(positions - division.window + 1, 0)
        tasks[:, 4] = oldest // division.keys * division.keys
    return tasks


def _split(tasks: Ints, division: Division) -> tuple[Ints, Ints]:
    """Splits the tasks that are twice a lane's share of the work, as far as there are parts."""
    first_segments = tasks[:, 4] // SEGMENT
    segments = (tasks[:, 5] - 1) // SEGMENT + 1 - first_segments
    long = np.flatnonzero(segments > max(1, 2 * segments.sum() // division.lanes))
    long = long[np.argsort(-segments[long], kind="stable")]
    long = long[np.cumsum(segments[long] * tasks[long, 1]) <= division.parts]
    if not len(long):
        return tasks, np.zeros((0, MERGE_FIELDS), np.int32)
    counts, rows = segments[long], tasks[long, 1]
    first_parts = np.cumsum(counts * rows) - counts * rows

    owners, within = spread(counts)
    pieces = tasks[long[owners]]
    boundaries = (first_segments[long[owners]] + within) * SEGMENT
    pieces[:, 4] = np.maximum(pieces[:, 4], boundaries)
    pieces[:, 5] = np.minimum(pieces[:, 5], boundaries + SEGMENT)
    pieces[:, 6], pieces[:, 7] = first_parts[owners] + within, counts[owners]

    owners, within = spread(rows)
    parts = counts[owners]
    merges = [tasks[long[owners], 0] + within, first_parts[owners] + within * parts, parts]
    return np.vstack([np.delete(tasks, long, axis=0), pieces]), np.stack(merges, axis=1)


def spread(counts: Ints) -> tuple[Ints, Ints]:
    """For counts of [2, 1]: the owners [0, 0, 1], and the indices within them [0, 1, 0]."""
    owners = np.arange(len(counts), dtype=np.int32).repeat(counts)
    firsts = np.cumsum(counts, dtype=np.int32) - counts
    return owners, np.arange(len(owners), dtype=np.int32) - firsts[owners]
