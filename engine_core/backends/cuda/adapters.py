"""LoRA: a matrix's low-rank updates, which lengthen the chain of sums of the rows that use them.

The kernels find a slot's factors through a directory of addresses, so an adapter takes only the
memory that it needs and can be installed without capturing a graph again.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_core.backends.batch import Batch, Ints
from engine_core.backends.cuda.device import ROW_ALIGNMENT, ceil_div, empty, round_up, uploaded
from engine_core.backends.cuda.language import Kernel, put
from engine_core.backends.cuda.staging import Staging
from engine_core.backends.cuda.tiles import product, tiles_for
from engine_core.backends.interface import LowRank, MatrixShape

_RANK_STEP = tl.constexpr(16)
_RANK_PROGRAMS = tl.constexpr(4)
_FUSED_MODULES = 3  # the queries, keys and values share a matrix


class AdapterLimits(NamedTuple):
    slots: int
    rank: int  # of one update


class Shrunk(NamedTuple):
    """The arguments of `add_updates`."""

    low: Tensor | None = None  # [rows, rank]: each row times its slot's `down`
    row_slots: Tensor | None = None
    directory: Tensor | None = None


class Adapters:
    def __init__(
        self, staging: Staging, shape: MatrixShape, dtype: torch.dtype, limits: AdapterLimits
    ) -> None:
        self._staging, self._shape, self._dtype = staging, shape, dtype
        self._widest = round_up(_FUSED_MODULES * limits.rank, _RANK_STEP.value)
        self._factors: dict[int, tuple[Tensor, Tensor]] = {}
        # For each slot: the addresses of `down` and `up`, and their rank.
        self.directory = uploaded(staging.device, np.zeros((limits.slots, 3)), torch.int64)

    def install(self, slot: int, updates: Sequence[LowRank]) -> None:
        device, shape = self._staging.device, self._shape
        rank = round_up(sum(len(update.down) for update in updates), _RANK_STEP.value)
        if rank > self._widest:
            raise ValueError(f"The updates' ranks add up to {rank}, past {self._widest}.")
        downs = np.zeros((rank, shape.inputs), np.float32)
        ups = np.zeros((shape.outputs, rank), np.float32)
        first = 0
        for first_output, down, up, scale in updates:
            run = slice(first, first := first + len(down))
            downs[run] = down
            ups[first_output : first_output + len(up), run] = up.astype(np.float32) * scale
        # Other rows multiply `up` by zero, so a value that is not finite moves to `down`.
        broken = ~(np.abs(ups) <= torch.finfo(self._dtype).max)
        ups[broken], downs[broken.any(axis=0)] = 0, np.nan
        if shape.gated:
            ups = np.stack(np.split(ups, 2), axis=1).reshape(ups.shape)
        factors = empty(device, downs.shape, self._dtype), empty(device, ups.shape, self._dtype)
        device.upload(downs, factors[0])
        device.upload(ups, factors[1])
        entry = np.array([factors[0].data_ptr(), factors[1].data_ptr(), rank], np.int64)
        device.upload(entry, self.directory[slot])
        self._factors[slot] = factors

    def shrink(self, batch: Batch, x: Tensor) -> Shrunk:
        device, tile = self._staging.device, tiles_for(self._dtype)[0]
        low = empty(device, (len(x), self._widest), self._dtype)
        shrunk = Shrunk(low, self._staging.table(slot_table, batch), self.directory)
        grid = ceil_div(len(x), tile.rows), len(self.directory), _RANK_PROGRAMS.value
        _shrink(
            device, grid, x, *shrunk,
            INPUTS=x.shape[1], X_STRIDE=x.stride(0), LOW_STRIDE=low.stride(0),
            DOWN_STRIDE=round_up(x.shape[1], ROW_ALIGNMENT), TILE_ROWS=tile.rows,
            TILE_INPUTS=tile.inputs, num_warps=2, num_stages=4,
        )  # fmt: skip
        return shrunk


def slot_table(batch: Batch) -> Ints:
    """How many rows follow, and the slot of each."""
    if batch.adapter_slots is None:
        return np.zeros(1, np.int32)
    slots = batch.adapter_slots.repeat(np.diff(batch.row_starts))
    return np.concatenate([[len(slots)], slots], dtype=np.int32)


@triton.jit
def slots_of(rows: tl.tensor, row_slots: tl.tensor) -> tl.tensor:
    return tl.load(row_slots + 1 + rows, mask=rows < tl.load(row_slots), other=-1)


@triton.jit
def factor_at(entry: tl.tensor, like: tl.tensor) -> tl.tensor:
    return tl.multiple_of(tl.load(entry).to(tl.pointer_type(like.dtype.element_ty)), 16)


@triton.jit
def rank_at(entry: tl.tensor) -> tl.tensor:
    return tl.load(entry + 2).to(tl.int32) // _RANK_STEP * _RANK_STEP  # so that loads are wide


@Kernel
def _shrink(
    x: tl.tensor, low: tl.tensor, row_slots: tl.tensor, directory: tl.tensor,
    INPUTS: tl.constexpr, X_STRIDE: tl.constexpr, LOW_STRIDE: tl.constexpr,
    DOWN_STRIDE: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_INPUTS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    slot = tl.program_id(1)
    live = slots_of(rows, row_slots) == slot
    if tl.max(live.to(tl.int32)) == 0:
        return
    down, rank = factor_at(directory + 3 * slot, x), rank_at(directory + 3 * slot)
    for first in range(tl.program_id(2) * _RANK_STEP, rank, _RANK_PROGRAMS * _RANK_STEP):
        ranks = first + tl.arange(0, _RANK_STEP)
        down_rows = down + ranks * DOWN_STRIDE
        sums = product(x + rows * X_STRIDE, live, down_rows, ranks < rank, INPUTS, TILE_INPUTS)
        put(low + rows[:, None] * LOW_STRIDE + ranks[None, :], sums, live[:, None], False)


@triton.jit
def add_updates(
    sums: tl.tensor, rows: tl.tensor, outputs: tl.tensor, held: tl.tensor,
    low: tl.tensor, row_slots: tl.tensor, directory: tl.tensor, LOW_STRIDE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Takes the tile's slots in turn. To the rows of any other slot, a turn adds exact zeros."""
    slots = slots_of(rows, row_slots)
    slot = tl.max(slots)
    while slot >= 0:
        up, rank = factor_at(directory + 3 * slot + 1, low), rank_at(directory + 3 * slot)
        for first in tl.range(0, rank, 2 * _RANK_STEP, num_stages=1):
            ranks = first + tl.arange(0, 2 * _RANK_STEP)
            own = (slots == slot)[:, None] & (ranks < rank)[None, :]
            left = tl.load(low + rows[:, None] * LOW_STRIDE + ranks[None, :], own, other=0)
            inside = held[None, :] & (ranks < rank)[:, None]
            right = tl.load(up + outputs[None, :] * rank + ranks[:, None], inside, other=0)
            sums = tl.dot(left, right, sums, input_precision="ieee")
        slot = tl.max(tl.where(slots < slot, slots, -1))
    return sums
