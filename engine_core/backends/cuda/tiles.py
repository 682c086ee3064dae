"""The tiles of a matrix product, and the inner loop and epilogue that every product shares.

An output is one chain of float32 sums along the inputs, in their order, and the chain is never
split between programs. So the tile may suit the batch without changing a bit.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from engine_core.backends.cuda.device import Device, ceil_div, round_up
from engine_core.backends.cuda.language import plus, put
from engine_core.backends.cuda.layouts import Layout
from engine_core.backends.cuda.widening import weights_tile

_BARRIER_BYTES = 1024  # of shared memory, beside the steps
_MOST_SUMS = 128 * 256  # that a program's registers hold
_MANY_ROWS = 16384  # more rows take the same tile


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int  # how many steps of the loop are held in shared memory, if there is room

    def stages_on(self, device: Device, layout: Layout, dtype: torch.dtype) -> int:
        bits, room = max(part.bits for part in layout.parts), device.shared_memory - _BARRIER_BYTES
        step_bytes = (self.rows * dtype.itemsize + self.outputs * bits / 8) * self.inputs
        if layout.floats:
            return min(self.stages, int(room // step_bytes))
        step_bytes += 8 * self.outputs  # a step loads whole words of scales, however little it uses
        if self.rows > 16 or dtype == torch.float32:  # some GPUs put the widened weights there too
            room -= self.outputs * self.inputs * dtype.itemsize
        # Only the large instructions of Hopper and Blackwell read a step in place.
        in_registers = self.rows == 16 or device.capability // 10 not in (9, 10)
        return max(min(self.stages, int(room // step_bytes) + in_registers), 1)


# A narrow tile spreads a small batch's weights over every processor, and a deep one keeps enough
# loads in flight to fill the memory bus.
_TENSOR_CORE_TILES = (
    Tile(16, 32, 512, 4, 4),
    Tile(16, 64, 256, 4, 4),
    Tile(64, 32, 256, 4, 4),
    Tile(64, 64, 128, 4, 6),
    Tile(64, 128, 128, 4, 4),
    Tile(128, 128, 64, 8, 6),
    Tile(128, 256, 64, 8, 4),
)
_FLOAT32_TILES = (Tile(16, 32, 32, 4, 3), Tile(64, 64, 16, 4, 3))
# No two warps widen the same weight: each has 8 or 16 outputs, and all the rows.
_PACKED_TILES = (
    Tile(16, 32, 512, 4, 5),
    Tile(16, 64, 256, 4, 4),
    Tile(32, 64, 256, 4, 4),
    Tile(64, 128, 128, 8, 5),
    Tile(128, 128, 128, 8, 4),
)
_PACKED_FLOAT32_TILES = (Tile(16, 32, 128, 4, 2),)


def tiles_for(dtype: torch.dtype) -> tuple[Tile, ...]:
    """For floats."""
    return _FLOAT32_TILES if dtype == torch.float32 else _TENSOR_CORE_TILES


def tiles_of(
    layout: Layout, dtype: torch.dtype, device: Device, listed: bool = False
) -> list[Tile]:
    """Those that fit in registers, of which several parts, or rows that are `listed`, take more."""
    tight = device.capability != 90
    crowded = tight and len(layout.parts) > 1
    if layout.floats:
        most = _MOST_SUMS // 2 if layout.halves or crowded else _MOST_SUMS
        fitting = [tile for tile in tiles_for(dtype) if tile.rows * tile.outputs <= most]
        return [t for t in fitting if not (tight and listed) or t.outputs <= max(t.rows, 64)]
    tiles = _PACKED_FLOAT32_TILES if dtype == torch.float32 else _PACKED_TILES
    return [tile for tile in tiles if not crowded or tile.rows in (16, 64)]


class TileChoice:
    """For each number of rows, the tile with which the busiest processor has least to do."""

    def __init__(self, layout: Layout, dtype: torch.dtype, device: Device) -> None:
        tiles = tiles_of(layout, dtype, device)
        across = tuple((tile, sum(layout.tiles(tile.outputs))) for tile in tiles)
        self._tiles = _best_tiles(across, not layout.floats, device.processors)

    def __call__(self, rows: int) -> Tile:
        return self._tiles[ceil_div(min(rows, _MANY_ROWS), 16)]

    def among(self, rows: range) -> list[Tile]:
        return sorted({self(count) for count in (*rows[:_MANY_ROWS:16], *rows[-1:])})


@cache
def _best_tiles(across: tuple[tuple[Tile, int], ...], packed: bool, processors: int) -> list[Tile]:
    def best(rows: int) -> Tile:
        def work(option: tuple[Tile, int]) -> float:
            tile, count = option
            turns = ceil_div(ceil_div(rows, tile.rows) * count, processors)
            if not packed:
                return turns * (tile.rows + tile.outputs)  # what it loads
            # A Hopper processor's cycles for 16 inputs: to widen, to multiply and to load x.
            return turns * (tile.outputs / 2 + tile.outputs * tile.rows / 256 + 0.8 * tile.rows)

        return min(across, key=work)[0]

    return [best(rows) for rows in range(0, _MANY_ROWS + 1, 16)]


def tiled(matrix: Tensor, rows: int, inputs: int) -> TensorDescriptor:
    """A matrix as Hopper's copy engine reads it, a tile at a time.

    Triton's stand-in for it on older GPUs loads one value at a time, so they use `product`.
    The engine makes up zeros far more slowly than it copies, so the last tile takes in the rows
    that follow in the buffer. Their sums are never stored.
    """
    (height, width), stride = matrix.shape, matrix.stride(0)
    room = matrix.untyped_storage().nbytes() // matrix.itemsize - matrix.storage_offset()
    height = min(round_up(height, rows), (room - width) // stride + 1)
    whole = matrix.as_strided((height, width), (stride, 1))
    return TensorDescriptor.from_tensor(whole, [rows, inputs])


@triton.jit
def tiled_product(
    x: tl.tensor_descriptor, first_row: tl.tensor,
    weights: tl.tensor_descriptor, first_output: tl.tensor, INPUTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`product`, bit for bit, of two `tiled` matrices. The threads are left free to multiply."""
    sums = tl.full((x.block_shape[0], weights.block_shape[0]), 0, tl.float32)
    for first in range(0, INPUTS, x.block_shape[1]):
        left, right = x.load([first_row, first]), weights.load([first_output, first])
        sums = tl.dot(left, right.T, sums, input_precision="ieee")
    return sums


@triton.jit
def product(
    x_rows: tl.tensor, live: tl.tensor, weight_rows: tl.tensor, held: tl.tensor,
    INPUTS: tl.constexpr, TILE_INPUTS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The dot products of the `live` rows of x with the `held` rows of the weights."""
    inputs = tl.arange(0, TILE_INPUTS)
    x, weights = x_rows[:, None] + inputs[None, :], weight_rows[None, :] + inputs[:, None]
    sums = tl.full((x_rows.shape[0], weight_rows.shape[0]), 0, tl.float32)
    for first in range(0, INPUTS, TILE_INPUTS):
        x_mask, weight_mask = live[:, None], held[None, :]
        if INPUTS % TILE_INPUTS:
            x_mask = x_mask & (inputs[None, :] < INPUTS - first)
            weight_mask = weight_mask & (inputs[:, None] < INPUTS - first)
        left, right = tl.load(x, x_mask, other=0), tl.load(weights, weight_mask, other=0)
        sums = tl.dot(left, right.to(left.dtype), sums, input_precision="ieee")
        x += TILE_INPUTS
        weights += TILE_INPUTS
    return sums


@triton.jit
def packed_product(
    x_rows: tl.tensor, live: tl.tensor, words: tl.tensor, outputs: tl.tensor, held: tl.tensor,
    PART: tl.constexpr, TILE_INPUTS: tl.constexpr, WARPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`product`, bit for bit, with the weights of a packed part rounded to the type of x.

    The reshapes move nothing. They name each weight's row so that the thread that loaded the weight
    is the one from which the tensor core takes it.
    """
    ROWS: tl.constexpr = x_rows.shape[0]
    OUTPUTS: tl.constexpr = outputs.shape[0]
    # Hopper's large instruction takes only its left operand from registers.
    ON_THE_LEFT: tl.constexpr = ROWS > 16
    inputs = tl.arange(0, TILE_INPUTS)[None, :]
    x = x_rows[:, None] + inputs
    sums = tl.full((OUTPUTS, ROWS) if ON_THE_LEFT else (ROWS, OUTPUTS), 0, tl.float32)
    for first in range(0, PART.inputs, TILE_INPUTS):
        inside = live[:, None]
        if PART.inputs % TILE_INPUTS:
            inside = inside & (inputs < PART.inputs - first)
        values = tl.load(x, inside, other=0)
        tile = weights_tile(words, outputs, held, first, PART, TILE_INPUTS, values.dtype)
        if ON_THE_LEFT:
            tile = tl.permute(tl.reshape(tile, (2, WARPS, 8, TILE_INPUTS)), (1, 0, 2, 3))
            sums = tl.dot(tl.reshape(tile, (OUTPUTS, TILE_INPUTS)), values.T, sums)
        else:
            # A plain transpose would go through shared memory.
            tile = tl.permute(tl.reshape(tile, (OUTPUTS, 2, TILE_INPUTS // 2)), (1, 2, 0))
            tile = tl.reshape(tile, (TILE_INPUTS, OUTPUTS))
            sums = tl.dot(values, tile, sums, input_precision="ieee")
        x += TILE_INPUTS
    if ON_THE_LEFT:
        sums = tl.permute(tl.reshape(sums, (WARPS, 2, 8, ROWS)), (3, 1, 0, 2))
        sums = tl.reshape(sums, (ROWS, OUTPUTS))
    return sums


@triton.jit
def finish(
    sums: tl.tensor, first_output: tl.tensor, bias: tl.tensor, out_rows: tl.tensor, live: tl.tensor,
    END: tl.constexpr, LAYOUT: tl.constexpr, ACCUMULATE: tl.constexpr,
) -> None:  # fmt: skip
    """Adds the bias, activates, gates and stores, for the outputs before END.

    Each gate lies just before what it gates.
    """
    ROWS: tl.constexpr = sums.shape[0]
    WIDTH: tl.constexpr = sums.shape[1]
    outputs = first_output + tl.arange(0, WIDTH)
    if bias is not None:
        places = outputs % 2 * (END // 2) + outputs // 2 if LAYOUT.gated else outputs
        sums = plus(sums, tl.load(bias + places, mask=outputs < END).to(tl.float32)[None, :])
    if LAYOUT.gated:
        gates, values = tl.split(tl.reshape(sums, (ROWS, WIDTH // 2, 2)))
        if LAYOUT.activation == "clamp":
            gates, values = _at_most(gates, LAYOUT.limit), _at_most(values, LAYOUT.limit)
            opening = activated(LAYOUT.alpha * gates, "sigmoid")
            values = gates * opening * (1 - _at_most(-values, LAYOUT.limit))
        else:
            values = activated(gates, LAYOUT.activation) * values
        columns = tl.multiple_of(first_output // 2, WIDTH // 2) + tl.arange(0, WIDTH // 2)
        inside = columns < END // 2
    else:
        values, columns, inside = activated(sums, LAYOUT.activation), outputs, outputs < END
    put(out_rows[:, None] + columns[None, :], values, live[:, None] & inside[None, :], ACCUMULATE)


@triton.jit
def _at_most(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    return tl.where(x > LIMIT, LIMIT, x)  # `minimum` would drop a NaN


@triton.jit
def activated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """NaN stays NaN."""
    if ACTIVATION == "silu":
        x = x / (1 + tl.exp(-x))
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        x = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    elif ACTIVATION == "sigmoid":
        x = 1 / (1 + tl.exp(-x))
    elif ACTIVATION == "relu":
        x = tl.where(x < 0, 0, x)
    elif ACTIVATION == "relu2":
        x = tl.where(x < 0, 0, x * x)
    return x
