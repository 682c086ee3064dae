"""Divides a batch's rows into runs for the kernels that carry a state, and finds the slots.

No program reads what another writes. A sequence writes no slot that another reads. Only its first
run reads a slot, so if a later run's row is to overwrite that one, the first run does it instead.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_core.backends.batch import Batch, Ints
from engine_core.backends.cuda.attention_plan import spread
from engine_core.backends.cuda.staging import Staging
from engine_core.backends.pages import StatePlace

HEADER = tl.constexpr(2)
"""A plan opens with the number of runs, and where the rows' targets begin."""
RUN_FIELDS = tl.constexpr(4)
"""First row, end row, source, and a row of a later run whose target is that source, or -1.

A source or a target is where the plan lists a slot's pages, or -1 for none.
"""
EARLIER_ROWS = tl.constexpr(-2)
"""The source of a run that is not its sequence's first."""

_ALIGNMENT = 64
_ALIGNED_FLOATS = tl.constexpr(_ALIGNMENT // 4)


class Pieces(NamedTuple):
    """A StatePlace on the device."""

    memory: Tensor  # [pages, floats of a page]
    spots: Tensor  # for each piece: which of a slot's pages holds it, and where, in 64 bytes


def pieces_at(staging: Staging, place: StatePlace) -> Pieces:
    if (place.pieces[:, 1] % _ALIGNMENT).any():
        raise ValueError(f"A piece of a state must begin at a multiple of {_ALIGNMENT} bytes.")
    spots = place.pieces // np.array([1, _ALIGNMENT], np.int32)
    return Pieces(place.memory.view(torch.float32), staging.constant(spots))


def plan_states(batch: Batch, longest: int | None = None) -> Ints:
    """The header, the runs, each row's target and the slots' pages, end to end.

    Without `longest` a run is a whole sequence.
    """
    if batch.states is None:
        raise ValueError("The batch does not say where its sequences' states are.")
    pages, reads, writes = batch.states
    if max(reads.max(), writes.max()) >= len(pages):
        raise ValueError(f"The batch names a slot past its {len(pages)}.")
    starts, ends = batch.row_starts[:-1], batch.row_starts[1:]
    lengths, longest = ends - starts, longest or len(writes)
    owners, within = spread(-(-lengths // longest))
    targets_at = HEADER.value + RUN_FIELDS.value * len(owners)
    sources, targets = (
        np.where(slots < 0, -1, targets_at + len(writes) + slots * pages.shape[1])
        for slots in (reads, writes)
    )
    runs = np.full((len(owners), RUN_FIELDS.value), -1, np.int32)
    runs[:, 0] = starts[owners] + within * longest
    runs[:, 1] = np.minimum(runs[:, 0] + longest, ends[owners])
    runs[:, 2] = np.where(within, EARLIER_ROWS.value, sources[owners])

    rows = np.flatnonzero(writes >= 0)
    sequences = ends.searchsorted(rows, side="right")
    late = (writes[rows] == reads[sequences]) & (rows - starts[sequences] >= longest)
    runs[owners.searchsorted(sequences[late]), 3], targets[rows[late]] = rows[late], -1

    runs = runs[np.argsort(runs[:, 0] - runs[:, 1], kind="stable")]  # the longest start first
    parts = [len(runs), targets_at], runs.ravel(), targets, pages.ravel()
    return np.concatenate(parts, dtype=np.int32)


@triton.jit
def piece_of(
    plan: tl.tensor, slot: tl.tensor, memory: tl.tensor, spot: tl.tensor, PAGE_STRIDE: tl.constexpr
) -> tl.tensor:
    """The address of a piece in a source or a target. If that is none, it may not be read."""
    page = tl.load(plan + slot + tl.load(spot), slot >= 0, other=0).to(tl.int64)
    return memory + page * PAGE_STRIDE + tl.load(spot + 1) * _ALIGNED_FLOATS
