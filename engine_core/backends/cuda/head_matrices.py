"""A small matrix for each head of a row, all multiplied in one launch, with any adapters."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
import triton
import triton.language as tl
from torch import Tensor

from engine_core.backends.batch import Batch
from engine_core.backends.cuda import adapters
from engine_core.backends.cuda.adapters import AdapterLimits, Adapters
from engine_core.backends.cuda.device import (
    ROW_ALIGNMENT,
    ceil_div,
    dtype_name,
    power_of_two,
    round_up,
)
from engine_core.backends.cuda.language import Kernel, put
from engine_core.backends.cuda.products import operand
from engine_core.backends.cuda.staging import Staging
from engine_core.backends.cuda.tiles import product
from engine_core.backends.cuda.trials import HeadsTrial, Trial
from engine_core.backends.interface import HostArray, LowRank, MatrixShape, QuantizedRows, widened

_RANKS = tl.constexpr(16)


class CudaHeadMatrices:
    def __init__(
        self, staging: Staging, weights: Tensor, limits: AdapterLimits, trials: set[Trial]
    ) -> None:
        """`weights` is [heads, outputs, inputs]."""
        self._staging, self._weights, self._limits, self._trials = staging, weights, limits, trials
        self._count, self._shape = len(weights), MatrixShape(weights.shape[1], weights.shape[2])

    @property
    def matrices(self) -> Sequence["_Head"]:
        return [_Head(self, head) for head in range(self._count)]

    @cached_property
    def _adapters(self) -> Adapters:
        """Each head has a run of its slots."""
        limits = self._limits._replace(slots=self._count * self._limits.slots)
        return Adapters(self._staging, self._shape, self._weights.dtype, limits)

    def write(self, head: int, first_output: int, rows: HostArray) -> None:
        self._staging.device.upload(rows, self._weights[head, first_output:][: len(rows)])

    def adapt(self, head: int, slot: int, updates: Sequence[LowRank]) -> None:
        self._adapters.install(head * self._limits.slots + slot, updates)

    def linear(self, x: Tensor, out: Tensor, *, adapted: Batch | None = None) -> None:
        device, weights, (outputs, inputs) = self._staging.device, self._weights, self._shape[:2]
        rest = x.shape[1] // self._count - inputs
        self._trials.add(HeadsTrial(self._count, self._shape, rest, dtype_name(weights)))
        updates: tuple[Tensor | None, ...] = None, None
        if adapted is not None:
            updates = self._staging.table(adapters.slot_table, adapted), self._adapters.directory
        rounded = operand(device, x, weights.dtype)
        # One tile serves every batch, since these products are small beside a layer's others.
        rows, depth = (32, 16) if weights.dtype == torch.float32 else (64, 64)
        _multiply_heads(
            device, (ceil_div(len(x), rows), ceil_div(outputs, 64), self._count),
            rounded, x, weights, *updates, out, len(x),
            OUTPUTS=outputs, INPUTS=inputs, REST=rest, PADDED_REST=power_of_two(rest),
            SLOTS=self._limits.slots, ROUNDED_STRIDE=rounded.stride(0), X_STRIDE=x.stride(0),
            WEIGHT_STRIDE=round_up(inputs, ROW_ALIGNMENT), OUT_STRIDE=out.stride(0),
            TILE_ROWS=rows, TILE_OUTPUTS=64, TILE_INPUTS=depth, num_warps=4, num_stages=3,
        )  # fmt: skip


@dataclass(slots=True)
class _Head:
    owner: CudaHeadMatrices
    index: int

    def write(self, first_output: int, weights: HostArray | QuantizedRows) -> None:
        self.owner.write(self.index, first_output, widened(weights))

    def adapt(self, slot: int, updates: Sequence[LowRank]) -> None:
        self.owner.adapt(self.index, slot, updates)


@triton.jit
def _add_updates(
    sums: tl.tensor, x_rows: tl.tensor, slots: tl.tensor, outputs: tl.tensor, held: tl.tensor,
    directory: tl.tensor,
    INPUTS: tl.constexpr, WEIGHT_STRIDE: tl.constexpr, TILE_INPUTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Takes the tile's slots in turn. To the rows of any other slot, a turn adds exact zeros."""
    slot = tl.max(slots)
    while slot >= 0:
        entry, own = directory + 3 * slot, slots == slot
        down, up = adapters.factor_at(entry, x_rows), adapters.factor_at(entry + 1, x_rows)
        rank = adapters.rank_at(entry)
        for first in tl.range(0, rank, _RANKS, num_stages=1):
            ranks = first + tl.arange(0, _RANKS)
            down_rows = down + ranks * WEIGHT_STRIDE
            low = product(x_rows, own, down_rows, ranks < rank, INPUTS, TILE_INPUTS)
            ups = tl.load(up + outputs[None, :] * rank + ranks[:, None], held[None, :], other=0)
            low = tl.where(own[:, None], low, 0).to(ups.dtype)
            sums = tl.dot(low, ups, sums, input_precision="ieee")
        slot = tl.max(tl.where(slots < slot, slots, -1))
    return sums


@Kernel
def _multiply_heads(
    rounded: tl.tensor, x: tl.tensor, weights: tl.tensor,
    row_slots: tl.tensor, directory: tl.tensor, out: tl.tensor, row_count: int,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, REST: tl.constexpr, PADDED_REST: tl.constexpr,
    SLOTS: tl.constexpr, ROUNDED_STRIDE: tl.constexpr, X_STRIDE: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_OUTPUTS: tl.constexpr, TILE_INPUTS: tl.constexpr,
) -> None:  # fmt: skip
    """`rounded` is x in the weights' type."""
    rows = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    outputs, head = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS), tl.program_id(2)
    live, held = rows < row_count, outputs < OUTPUTS
    x_rows = rounded + rows * ROUNDED_STRIDE + head * (INPUTS + REST)
    weight_rows = weights + (head * OUTPUTS + outputs) * WEIGHT_STRIDE
    sums = product(x_rows, live, weight_rows, held, INPUTS, TILE_INPUTS)
    if directory is not None:
        slots, own = adapters.slots_of(rows, row_slots), directory + 3 * SLOTS * head
        sums = _add_updates(
            sums, x_rows, slots, outputs, held, own, INPUTS, WEIGHT_STRIDE, TILE_INPUTS
        )
    results = (out + rows * OUT_STRIDE + head * (OUTPUTS + REST))[:, None]
    put(results + outputs[None, :], sums, live[:, None] & held[None, :], False)
    if REST:
        columns = tl.arange(0, PADDED_REST)[None, :]
        copied = live[:, None] & (columns < REST) & (tl.program_id(1) == 0)
        rest = tl.load(
            (x + rows * X_STRIDE + head * (INPUTS + REST) + INPUTS)[:, None] + columns, copied
        )
        put(results + OUTPUTS + columns, rest.to(tl.float32), copied, False)
