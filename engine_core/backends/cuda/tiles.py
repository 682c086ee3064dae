"""The tiles of a matrix product, and the inner loop and epilogue that every product shares.

An output is one chain of float32 sums along the inputs, in their order, and the chain is never
split between programs. So the tile may suit the batch without changing a bit.
"""

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from engine_core.backends.cuda.device import Device, ceil_div, round_up
from engine_core.backends.cuda.language import put

_BARRIER_BYTES = 1024  # of shared memory, beside the steps


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int  # how many steps of the loop are held in shared memory, if there is room

    def constants(self, device: Device, dtype: torch.dtype) -> dict[str, Any]:
        step_bytes = (self.rows + self.outputs) * self.inputs * dtype.itemsize
        return {
            "TILE_ROWS": self.rows,
            "TILE_OUTPUTS": self.outputs,
            "TILE_INPUTS": self.inputs,
            "num_warps": self.warps,
            "num_stages": min(self.stages, (device.shared_memory - _BARRIER_BYTES) // step_bytes),
        }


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


def tiles_for(dtype: torch.dtype) -> tuple[Tile, ...]:
    return _FLOAT32_TILES if dtype == torch.float32 else _TENSOR_CORE_TILES


@cache
def choose_tile(rows: int, outputs: int, dtype: torch.dtype, processors: int) -> Tile:
    """The one with which the busiest processor loads least."""

    def loads(tile: Tile) -> int:
        count = ceil_div(rows, tile.rows) * ceil_div(outputs, tile.outputs)
        return ceil_div(count, processors) * (tile.rows + tile.outputs)

    return min(tiles_for(dtype), key=loads)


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
        sums = tl.dot(left, right, sums, input_precision="ieee")
        x += TILE_INPUTS
        weights += TILE_INPUTS
    return sums


@triton.jit
def finish(
    sums: tl.tensor, first_output: tl.tensor, bias: tl.tensor, out_rows: tl.tensor, live: tl.tensor,
    OUTPUTS: tl.constexpr, GATED: tl.constexpr, ACTIVATION: tl.constexpr, ACCUMULATE: tl.constexpr,
) -> None:  # fmt: skip
    """Adds the bias, activates, gates and stores. Each gate lies just before what it gates."""
    ROWS: tl.constexpr = sums.shape[0]
    WIDTH: tl.constexpr = sums.shape[1]
    outputs = first_output + tl.arange(0, WIDTH)
    if bias is not None:
        places = outputs % 2 * (OUTPUTS // 2) + outputs // 2 if GATED else outputs
        sums += tl.load(bias + places, mask=outputs < OUTPUTS).to(tl.float32)[None, :]
    if GATED:
        gates, values = tl.split(tl.reshape(sums, (ROWS, WIDTH // 2, 2)))
        values = _activated(gates, ACTIVATION) * values
        columns = tl.multiple_of(first_output // 2, WIDTH // 2) + tl.arange(0, WIDTH // 2)
        inside = columns < OUTPUTS // 2
    else:
        values, columns, inside = _activated(sums, ACTIVATION), outputs, outputs < OUTPUTS
    put(out_rows[:, None] + columns[None, :], values, live[:, None] & inside[None, :], ACCUMULATE)


@triton.jit
def _activated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        x = x / (1 + tl.exp(-x))
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        x = x / (1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x)))
    return x
