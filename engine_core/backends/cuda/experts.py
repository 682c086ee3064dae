"""Mixtures of experts. Routing stays on the device, so a graph can hold it.

A pair is a row and one of its choices. Pairs are listed by expert, each list goes through the same
tiles as a linear layer, and a row then adds up its pairs from the likeliest down.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from engine_core.backends.cuda.device import Device, ceil_div, empty, power_of_two
from engine_core.backends.cuda.lacking import refuse
from engine_core.backends.cuda.language import INFINITY, Kernel, put
from engine_core.backends.cuda.linear import write_weights
from engine_core.backends.cuda.rows import rounded
from engine_core.backends.cuda.tiles import Tile, finish, product, tiles_for
from engine_core.backends.interface import (
    ExpertsShape,
    Feature,
    HostArray,
    MatrixShape,
    QuantizedRows,
    Routing,
    widened,
)
from engine_core.backends.torch_memory import TorchMemory

_PIECE = tl.constexpr(1024)


class _Lists(NamedTuple):
    pairs: Tensor  # [experts, rows]
    lengths: Tensor  # [experts]


class _Stack:
    """One matrix of every expert."""

    def __init__(
        self,
        device: Device,
        memory: TorchMemory,
        count: int,
        shape: MatrixShape,
        dtype: torch.dtype,
    ) -> None:
        self.device, self.count, self.shape, self.dtype = device, count, shape, dtype
        self.weights = memory.new((count, *shape[:2]), dtype)

    def multiply(
        self, tile: Tile, lists: _Lists, pairs: int, x: Tensor, pairs_per_row: int, out: Tensor
    ) -> None:
        outputs, inputs, gated, activation = self.shape
        # Each expert may end with a tile that is not full.
        most_tiles = pairs // tile.rows + min(self.count, pairs)
        _multiply(
            self.device, (most_tiles, ceil_div(outputs, tile.outputs)),
            x, self.weights, out, *lists, lists.pairs.stride(0),
            EXPERTS=self.count, PADDED=power_of_two(self.count), PAIRS_PER_ROW=pairs_per_row,
            OUTPUTS=outputs, INPUTS=inputs, X_STRIDE=x.stride(0), OUT_STRIDE=out.stride(0),
            WEIGHT_STRIDE=self.weights.stride(1), GATED=gated, ACTIVATION=activation,
            **tile.constants(self.device, self.dtype),
        )  # fmt: skip


class _ExpertMatrix(NamedTuple):
    stack: _Stack
    expert: int

    def write(self, first_output: int, weights: HostArray | QuantizedRows) -> None:
        stack = self.stack
        held = stack.weights[self.expert]
        write_weights(stack.device, held, stack.shape.gated, first_output, widened(weights))


class CudaExperts:
    def __init__(
        self, device: Device, memory: TorchMemory, shape: ExpertsShape, dtype: torch.dtype
    ) -> None:
        self._device, self._shape, self._dtype = device, shape, dtype
        self._widen = _Stack(device, memory, shape.count, shape.gate_and_up, dtype)
        self._narrow = _Stack(device, memory, shape.count, shape.down, dtype)
        self.gate_and_up = [_ExpertMatrix(self._widen, expert) for expert in range(shape.count)]
        self.down = [_ExpertMatrix(self._narrow, expert) for expert in range(shape.count)]
        # The widest tile of each height: the experts themselves give the processors enough to do.
        self._tiles = list({tile.rows: tile for tile in tiles_for(dtype)}.values())
        self._compiled = False

    def mix(
        self,
        x: Tensor,
        router_logits: Tensor,
        out: Tensor,
        *,
        routing: Routing[Tensor] | None = None,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        accumulate: bool = True,
    ) -> None:
        biased = up_bias is not None or down_bias is not None
        if routing not in (None, Routing()) or biased or not accumulate:
            refuse(Feature.EXPERT_VARIANTS)
        device, shape, rows = self._device, self._shape, len(x)
        pairs = rows * shape.chosen
        x = rounded(device, x, self._dtype)
        lists, shares = self._route(router_logits)
        inner = empty(device, (pairs, shape.inner), self._dtype)
        results = empty(device, (pairs, shape.hidden), torch.float32)

        def multiply(tile: Tile, pairs: int) -> None:
            self._widen.multiply(tile, lists, pairs, x, shape.chosen, inner)
            self._narrow.multiply(tile, lists, pairs, inner, 1, results)

        if not self._compiled:
            self._compiled = True
            for tile in self._tiles:
                multiply(tile, 0)
        roomy = (tile for tile in self._tiles if tile.rows * shape.count >= pairs)
        multiply(next(roomy, self._tiles[-1]), pairs)
        _add_up(
            device, (rows, ceil_div(shape.hidden, _PIECE.value)), results, shares, out,
            CHOSEN=shape.chosen, WIDTH=shape.hidden, RESULT_STRIDE=results.stride(0),
            OUT_STRIDE=out.stride(0),
        )  # fmt: skip

    def _route(self, logits: Tensor) -> tuple[_Lists, Tensor]:
        device, shape, rows = self._device, self._shape, len(logits)
        choices = device.allocate((rows * shape.chosen,), torch.int32)
        shares = device.allocate((rows * shape.chosen,), torch.float32)
        _choose(
            device, (rows,), logits, choices, shares,
            EXPERTS=shape.count, PADDED=power_of_two(shape.count), STRIDE=logits.stride(0),
            CHOSEN=shape.chosen, NORMALIZE=shape.normalize, num_warps=1,
        )  # fmt: skip
        lists = _Lists(
            device.allocate((shape.count, rows), torch.int32),
            device.allocate((shape.count,), torch.int32),
        )
        _list_pairs(device, (shape.count,), choices, *lists, len(choices), rows)
        return lists, shares


@Kernel
def _choose(
    logits: tl.tensor, choices: tl.tensor, shares: tl.tensor,
    EXPERTS: tl.constexpr, PADDED: tl.constexpr, STRIDE: tl.constexpr, CHOSEN: tl.constexpr,
    NORMALIZE: tl.constexpr,
) -> None:  # fmt: skip
    row, experts = tl.program_id(0), tl.arange(0, PADDED)
    values = tl.load(logits + row * STRIDE + experts, mask=experts < EXPERTS, other=-INFINITY)
    values = values.to(tl.float32)
    weights = tl.exp(values - tl.max(values))
    # A broken or spare row must still choose distinct experts that exist.
    values = tl.where(values == values, values, -INFINITY)
    ranks = tl.full((PADDED,), CHOSEN, tl.int32)
    for rank in range(CHOSEN):
        free = (ranks == CHOSEN) & (experts < EXPERTS)
        best = tl.max(tl.where(free, values, -INFINITY))
        choice = tl.min(tl.where(free & (values == best), experts, PADDED))
        ranks = tl.where(experts == choice, rank, ranks)
    chosen = ranks < CHOSEN
    total = tl.sum(weights * chosen.to(tl.float32) if NORMALIZE else weights)
    tl.store(choices + row * CHOSEN + ranks, experts, mask=chosen)
    tl.store(shares + row * CHOSEN + ranks, weights / total, mask=chosen)


@Kernel
def _list_pairs(
    choices: tl.tensor, lists: tl.tensor, lengths: tl.tensor, pair_count: int, list_stride: int
) -> None:
    expert, length = tl.program_id(0), 0
    for first in range(0, pair_count, _PIECE):
        pairs = first + tl.arange(0, _PIECE)
        own = tl.load(choices + pairs, mask=pairs < pair_count, other=-1) == expert
        places = length + tl.cumsum(own.to(tl.int32)) - 1
        tl.store(lists + expert * list_stride + places, pairs, mask=own)
        length += tl.sum(own.to(tl.int32))
    tl.store(lengths + expert, length)


@Kernel
def _multiply(
    x: tl.tensor, weights: tl.tensor, out: tl.tensor, lists: tl.tensor, lengths: tl.tensor,
    list_stride: int, EXPERTS: tl.constexpr, PADDED: tl.constexpr, PAIRS_PER_ROW: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, X_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr, GATED: tl.constexpr, ACTIVATION: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_OUTPUTS: tl.constexpr, TILE_INPUTS: tl.constexpr,
) -> None:  # fmt: skip
    tile, experts = tl.program_id(0), tl.arange(0, PADDED)
    tiles = (tl.load(lengths + experts, experts < EXPERTS, other=0) + TILE_ROWS - 1) // TILE_ROWS
    earlier = tl.cumsum(tiles) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    if expert >= EXPERTS:
        return
    places = (tile - tl.sum(tl.where(earlier, tiles, 0))) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    live = places < tl.load(lengths + expert)
    pairs = tl.load(lists + expert * list_stride + places, mask=live, other=0).to(tl.int64)
    first_output = tl.program_id(1) * TILE_OUTPUTS
    outputs = first_output + tl.arange(0, TILE_OUTPUTS)
    x_rows = x + pairs // PAIRS_PER_ROW * X_STRIDE
    weight_rows = weights + (expert.to(tl.int64) * OUTPUTS + outputs) * WEIGHT_STRIDE
    sums = product(x_rows, live, weight_rows, outputs < OUTPUTS, INPUTS, TILE_INPUTS)
    finish(
        sums, first_output, None, out + pairs * OUT_STRIDE, live, OUTPUTS, GATED, ACTIVATION, False
    )


@Kernel
def _add_up(
    results: tl.tensor, shares: tl.tensor, out: tl.tensor,
    CHOSEN: tl.constexpr, WIDTH: tl.constexpr, RESULT_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * _PIECE + tl.arange(0, _PIECE)
    total = tl.full((_PIECE,), 0, tl.float32)
    for rank in tl.static_range(CHOSEN):
        pair = row * CHOSEN + rank
        result = tl.load(results + pair * RESULT_STRIDE + columns, mask=columns < WIDTH)
        total += tl.load(shares + pair) * result
    put(out + row * OUT_STRIDE + columns, total, columns < WIDTH, True)
