"""One tile of a matrix's outputs, from x to `out`, for linear layers and experts alike."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from engine_core.backends.cuda.adapters import Shrunk, add_updates
from engine_core.backends.cuda.device import ROW_ALIGNMENT, Device, empty
from engine_core.backends.cuda.layouts import Layout
from engine_core.backends.cuda.rows import copy_rows
from engine_core.backends.cuda.tiles import Tile, finish, packed_product, product, tiled_product
from engine_core.backends.cuda.widening import floats_of

_MOST_REGISTERS = 255
"""Of a thread. Unless `maxnreg` says so, the assembler may spill a few to fit in more programs."""


@dataclass(frozen=True)
class Plan:
    """All that a kernel of products is compiled for."""

    layout: Layout
    rows: int  # of a tile, as are the next two
    outputs: int
    inputs: int
    warps: int
    first_tiles: tuple[int, ...]  # each part's, counted along the outputs; and then their number
    x_stride: int
    out_stride: int
    low_stride: int
    accumulate: bool
    tiled: bool  # whether x and the weights come as descriptors, or as addresses

    @property
    def tiles(self) -> int:
        return self.first_tiles[-1]


def plan(
    device: Device,
    layout: Layout,
    tile: Tile,
    x: Tensor,
    out: Tensor,
    shrunk: Shrunk,
    *,
    accumulate_into_out: bool = False,
    tiled: bool = False,
) -> dict[str, Any]:
    """A launch's constants."""
    first_tiles = tuple(accumulate(layout.tiles(tile.outputs), initial=0))
    strides = x.stride(0), out.stride(0), 0 if shrunk.low is None else shrunk.low.stride(0)
    return {
        "PLAN": Plan(layout, *tile[:4], first_tiles, *strides, accumulate_into_out, tiled),
        "num_warps": tile.warps,
        # For Hopper the assembler spills none, and its fewer registers let in more programs.
        "maxnreg": None if device.capability == 90 else _MOST_REGISTERS,
        "num_stages": tile.stages_on(device, layout, x.dtype),
    }


def operand(device: Device, x: Tensor, dtype: Any) -> Tensor:
    """x in that type, with its rows aligned for wide loads. It is copied only if it must be."""
    if x.dtype == dtype and not (x.storage_offset() | x.stride(0)) % (ROW_ALIGNMENT // 2):
        return x
    copy_rows(device, x, out := empty(device, tuple(x.shape), dtype))
    return out


@triton.jit
def multiply_tile(
    x: tl.core.base_value, first_row: tl.tensor, rows: tl.tensor, live: tl.tensor,
    part_rows: tl.tensor, weights: tl.core.base_value, tile: tl.tensor, bias: tl.tensor,
    out_rows: tl.tensor, low: tl.tensor, row_slots: tl.tensor, directory: tl.tensor,
    PLAN: tl.constexpr,
) -> None:  # fmt: skip
    """If the layout transforms its inputs, x has `part_rows` rows for each part in turn."""
    LAYOUT: tl.constexpr = PLAN.layout
    for index in tl.static_range(len(PLAN.first_tiles) - 1):
        if len(PLAN.first_tiles) == 2 or (
            (tile >= PLAN.first_tiles[index]) & (tile < PLAN.first_tiles[index + 1])
        ):
            first = (tile - PLAN.first_tiles[index]) * PLAN.outputs
            sums = _sums(x, first_row, rows, live, part_rows, weights, first, index, PLAN)
            if LAYOUT.halves:
                ups = _sums(x, first_row, rows, live, part_rows, weights, first, 1, PLAN)
                sums, first = tl.interleave(sums, ups), 2 * first
            _conclude(
                sums, first + LAYOUT.parts[index].first_output, rows, live, bias, out_rows,
                low, row_slots, directory, LAYOUT.parts[index], PLAN,
            )  # fmt: skip


@triton.jit
def _sums(
    x: tl.core.base_value, first_row: tl.tensor, rows: tl.tensor, live: tl.tensor,
    part_rows: tl.tensor, weights: tl.core.base_value, first: tl.tensor,
    INDEX: tl.constexpr, PLAN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """For a tile of one part's outputs, from its `first`."""
    PART: tl.constexpr = PLAN.layout.parts[INDEX]
    above = INDEX * part_rows if PLAN.layout.transforms else 0
    if PLAN.tiled:
        sums = tiled_product(x, above + first_row, weights, PART.first_output + first, PART.inputs)
    else:
        x_rows, outputs = x + (above + rows) * PLAN.x_stride, first + tl.arange(0, PLAN.outputs)
        held = outputs < PART.outputs
        if PART.packing is None:
            weight_rows = floats_of(weights, PART) + outputs.to(tl.int64) * PART.stride
            sums = product(x_rows, live, weight_rows, held, PART.inputs, PLAN.inputs)
        else:
            sums = packed_product(
                x_rows, live, weights, outputs, held, PART, PLAN.inputs, PLAN.warps
            )
    return sums


@triton.jit
def _conclude(
    sums: tl.tensor, first_output: tl.tensor, rows: tl.tensor, live: tl.tensor, bias: tl.tensor,
    out_rows: tl.tensor, low: tl.tensor, row_slots: tl.tensor, directory: tl.tensor,
    PART: tl.constexpr, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    END: tl.constexpr = (
        PLAN.layout.outputs if PLAN.layout.gated else PART.first_output + PART.outputs
    )
    if low is not None:
        outputs = first_output + tl.arange(0, sums.shape[1])
        sums = add_updates(
            sums, rows, outputs, outputs < END, low, row_slots, directory, PLAN.low_stride
        )
    if PLAN.accumulate and sums.numel > 128 * 128:  # its sums and `out` would not fit in registers
        HALF: tl.constexpr = sums.shape[1] // 2
        early, late = tl.split(tl.permute(tl.reshape(sums, (PLAN.rows, 2, HALF)), (0, 2, 1)))
        finish(early, first_output, bias, out_rows, live, END, PLAN.layout, True)
        finish(late, first_output + HALF, bias, out_rows, live, END, PLAN.layout, True)
    else:
        finish(sums, first_output, bias, out_rows, live, END, PLAN.layout, PLAN.accumulate)
