"""Hashes each token's n-grams on the device, where alone a token that was just picked is known.

A state has a sequence's latest tokens, the newest first, each as its id plus 1, and 0 for none.
"""

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from engine_core.backends.batch import Batch
from engine_core.backends.cuda import rows as row_kernels
from engine_core.backends.cuda.device import power_of_two, uploaded
from engine_core.backends.cuda.language import Kernel, resolved
from engine_core.backends.cuda.linear import CudaMatrix
from engine_core.backends.cuda.staging import Staging
from engine_core.backends.cuda.state_plan import (
    HEADER,
    RUN_FIELDS,
    piece_of,
    pieces_at,
    plan_states,
)
from engine_core.backends.cuda.trials import NgramTrial, Trial
from engine_core.backends.interface import Matrix, NgramHashing
from engine_core.backends.pages import StatePlace

_TILE_ROWS = tl.constexpr(8)


class CudaNgramCache:
    def __init__(
        self, staging: Staging, place: StatePlace, hashing: NgramHashing, trials: set[Trial]
    ) -> None:
        self._staging, self._hashing, self._pieces = staging, hashing, pieces_at(staging, place)
        multipliers, sizes, separator = hashing
        self._multipliers = uploaded(staging.device, np.array(multipliers, np.int64), torch.int64)
        self._bounds = staging.constant(np.cumsum([0, *sizes], dtype=np.int32))
        trials.add(NgramTrial(multipliers, len(sizes), separator))

    def embed(self, batch: Batch, table: Matrix[Tensor], out: Tensor) -> None:
        assert isinstance(table, CudaMatrix)
        staging, device = self._staging, self._staging.device
        heads, kept = len(self._hashing.sizes), len(self._hashing.multipliers) - 1
        found = device.allocate((1 + len(out) * heads,), torch.int32)
        _hash_ngrams(
            device, (min(len(out), 4 * device.processors),),
            staging.table(plan_states, batch), *self._pieces,
            staging.table(row_kernels.token_table, batch), staging.picks(),
            self._multipliers, self._bounds, found,
            KEPT=kept, PADDED_KEPT=power_of_two(kept), SEPARATOR=self._hashing.separator,
            HEADS=heads, PADDED_HEADS=power_of_two(heads),
            PAGE_STRIDE=self._pieces.memory.stride(0),
        )  # fmt: skip
        rows = device.allocate(tuple(out.shape), out.dtype)
        table.look_up(found, rows.view(len(out) * heads, -1))
        row_kernels.copy_rows(device, rows, out)


@Kernel
def _hash_ngrams(
    plan: tl.tensor, memory: tl.tensor, spot: tl.tensor, tokens: tl.tensor, picks: tl.tensor,
    multipliers: tl.tensor, bounds: tl.tensor, found: tl.tensor,
    KEPT: tl.constexpr, PADDED_KEPT: tl.constexpr, HEADS: tl.constexpr, PADDED_HEADS: tl.constexpr,
    SEPARATOR: tl.constexpr, PAGE_STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes a whole sequence. `found` gets a count, and then each head's row."""
    ages, heads = tl.arange(0, PADDED_KEPT)[None, :], tl.arange(0, PADDED_HEADS)[None, :]
    starts = tl.load(bounds + heads, heads < HEADS, other=0)
    sizes = tl.load(bounds + heads + 1, heads < HEADS, other=1) - starts
    tl.store(found, tl.load(tokens) * HEADS, tl.program_id(0) == 0)
    for index in range(tl.program_id(0), tl.load(plan), tl.num_programs(0)):
        run = plan + HEADER + index * RUN_FIELDS
        first, end, source = tl.load(run), tl.load(run + 1), tl.load(run + 2)
        piece = piece_of(plan, source, memory, spot, PAGE_STRIDE)
        history = tl.load(piece + ages, (ages < KEPT) & (source >= 0), other=0).to(tl.int32)
        tl.debug_barrier()  # every thread has read the slot before any overwrites it
        for top in range(first, end, _TILE_ROWS):
            rows = top + tl.arange(0, _TILE_ROWS)[:, None]
            targets = tl.load(plan + tl.load(plan + 1) + rows, rows < end, other=-1)
            pieces = piece_of(plan, targets, memory, spot, PAGE_STRIDE)
            ended, hashes = rows < 0, tl.full((_TILE_ROWS, 1), 0, tl.int64)
            by_head = tl.full((_TILE_ROWS, PADDED_HEADS), 0, tl.int64)
            for back in tl.static_range(KEPT + 1):
                is_new = (rows < end) & (rows - back >= first)
                new = resolved(tl.load(tokens + 1 + rows - back, is_new, other=0), picks)
                old = tl.sum(tl.where(ages == first - 1 - rows + back, history, 0), axis=1)
                token = tl.where(is_new, new, old[:, None] - 1)
                if back < KEPT:
                    tl.store(pieces + back, (token + 1).to(tl.float32), targets >= 0)
                if back > 0:
                    ended |= (token < 0) | (token == SEPARATOR)
                token = tl.where(ended, SEPARATOR, token)
                hashes ^= token.to(tl.int64) * tl.load(multipliers + back)
                by_head = tl.where(heads // (HEADS // KEPT) == back - 1, hashes, by_head)
            ids = starts + (by_head % sizes).to(tl.int32)
            tl.store(found + 1 + rows * HEADS + heads, ids, (rows < end) & (heads < HEADS))
