"""Mixtures of experts. Routing stays on the device, so a graph can hold it.

Each expert's list of pairs goes through the same tiles as a linear layer, and a row then adds up
its pairs from the best choice down.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from engine_core.backends.cuda.adapters import Shrunk
from engine_core.backends.cuda.device import ceil_div, dtype_name, empty, power_of_two
from engine_core.backends.cuda.language import Kernel, put
from engine_core.backends.cuda.linear import LinearLayers
from engine_core.backends.cuda.products import multiply_tile, plan
from engine_core.backends.cuda.routing import Routes, route
from engine_core.backends.cuda.tiles import Tile, tiles_of
from engine_core.backends.cuda.transforms import transformed
from engine_core.backends.cuda.weights import Weights
from engine_core.backends.interface import (
    Encoding,
    ExpertsShape,
    Format,
    HostArray,
    QuantizedRows,
    Routing,
)

_PIECE = tl.constexpr(1024)


class MixtureUse(NamedTuple):
    """A kind of mixture that has been run."""

    shape: ExpertsShape
    up_formats: tuple[str | Encoding, ...]  # of the parts
    down_format: str | Encoding
    routing: Routing[Tensor]  # without its vectors
    vectors: tuple[str, ...]  # which of those it has, and which biases
    dtype: str  # of x


class _ExpertMatrix(NamedTuple):
    weights: Weights
    expert: int

    def write(self, first_output: int, weights: HostArray | QuantizedRows) -> None:
        self.weights.write(self.expert, first_output, weights)


class CudaExperts:
    def __init__(
        self, layers: LinearLayers, shape: ExpertsShape, format: Format, down_format: Format
    ) -> None:
        self._layers, self._device, self._shape = layers, layers.staging.device, shape
        self._ups = layers.new_weights(shape.gate_and_up, format, shape.count)
        self._downs = layers.new_weights(shape.down, down_format, shape.count)
        self.gate_and_up = [_ExpertMatrix(self._ups, expert) for expert in range(shape.count)]
        self.down = [_ExpertMatrix(self._downs, expert) for expert in range(shape.count)]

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
        layers, device, shape, rule = self._layers, self._device, self._shape, routing or Routing()
        x, pairs = layers.operand(x, self._ups), len(x) * shape.chosen
        self._note_use(rule, up_bias, down_bias, dtype_name(x))
        routes = route(device, shape, rule, router_logits)
        dtype = self._downs.memory.dtype if self._downs.layout.floats else x.dtype
        inner = empty(device, (pairs, shape.inner), dtype)
        results = empty(device, (pairs, shape.hidden), torch.float32)
        self._multiply(self._ups, routes, x, up_bias, inner)
        self._multiply(self._downs, routes, layers.operand(inner, self._downs), down_bias, results)
        _add_up(
            device, (len(x), ceil_div(shape.hidden, _PIECE.value)), results, routes.shares, out,
            CHOSEN=shape.chosen, WIDTH=shape.hidden, RESULT_STRIDE=results.stride(0),
            OUT_STRIDE=out.stride(0), ACCUMULATE=accumulate,
        )  # fmt: skip

    def _multiply(
        self, weights: Weights, routes: Routes, x: Tensor, bias: Tensor | None, out: Tensor
    ) -> None:
        """x has a row for each row, or for each pair."""
        device, layout, count, pairs = self._device, weights.layout, self._shape.count, len(out)
        if layout.transforms:
            x = transformed(device, layout, weights.memory, x, routes.choices)
        pairs_per_row = 1 if layout.transforms else pairs // len(x)

        def launch(tile: Tile, pairs: int) -> None:
            constants = plan(device, layout, tile, x, out, Shrunk())
            # Each expert may end with a tile that is not full.
            grid = pairs // tile.rows + min(count, pairs), constants["PLAN"].tiles
            _multiply(
                device, grid, x, weights.memory, bias, out, routes.lists, routes.lengths,
                routes.lists.stride(0), pairs,
                EXPERTS=count, PADDED=power_of_two(count), PAIRS_PER_ROW=pairs_per_row,
                EXPERT_STRIDE=weights.memory.stride(0), **constants,
            )  # fmt: skip

        # The widest tile of each height: the experts themselves give the processors enough to do.
        fitting = tiles_of(layout, x.dtype, device, listed=True)
        tiles = list({tile.rows: tile for tile in fitting}.values())
        use = layout, count, pairs_per_row, x.dtype, x.stride(0), out.dtype, bias is None
        if use not in self._layers.compiled:
            self._layers.compiled.add(use)
            device.compile([partial(launch, tile, 0) for tile in tiles])
        launch(next((tile for tile in tiles if tile.rows * count >= pairs), tiles[-1]), pairs)

    def _note_use(
        self,
        rule: Routing[Tensor],
        up_bias: Tensor | None,
        down_bias: Tensor | None,
        dtype: str,
    ) -> None:
        vectors = {"bias": rule.bias, "expert_scales": rule.expert_scales}
        vectors |= {"up_bias": up_bias, "down_bias": down_bias}
        given = tuple(name for name, vector in vectors.items() if vector is not None)
        bare = replace(rule, bias=None, expert_scales=None)
        use = MixtureUse(self._shape, self._ups.formats, self._downs.formats[0], bare, given, dtype)
        self._layers.mixture_uses[use] = None


@Kernel
def _multiply(
    x: tl.tensor, weights: tl.tensor, bias: tl.tensor, out: tl.tensor, lists: tl.tensor,
    lengths: tl.tensor, list_stride: int, pair_count: int,
    EXPERTS: tl.constexpr, PADDED: tl.constexpr, PAIRS_PER_ROW: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    tile, experts = tl.program_id(0), tl.arange(0, PADDED)
    tiles = (tl.load(lengths + experts, experts < EXPERTS, other=0) + PLAN.rows - 1) // PLAN.rows
    earlier = tl.cumsum(tiles) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    if expert >= EXPERTS:
        return
    places = (tile - tl.sum(tl.where(earlier, tiles, 0))) * PLAN.rows + tl.arange(0, PLAN.rows)
    live = places < tl.load(lengths + expert)
    pairs = tl.load(lists + expert * list_stride + places, mask=live, other=0).to(tl.int64)
    if bias is not None:
        bias += expert * PLAN.layout.outputs
    multiply_tile(
        x, None, pairs // PAIRS_PER_ROW, live, pair_count,
        weights + expert.to(tl.int64) * EXPERT_STRIDE, tl.program_id(1), bias,
        out + pairs * PLAN.out_stride, None, None, None, PLAN,
    )  # fmt: skip


@Kernel
def _add_up(
    results: tl.tensor, shares: tl.tensor, out: tl.tensor,
    CHOSEN: tl.constexpr, WIDTH: tl.constexpr, RESULT_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr, ACCUMULATE: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * _PIECE + tl.arange(0, _PIECE)
    total = tl.full((_PIECE,), 0, tl.float32)
    for rank in tl.static_range(CHOSEN):
        pair = row * CHOSEN + rank
        result = tl.load(results + pair * RESULT_STRIDE + columns, mask=columns < WIDTH)
        total += tl.load(shares + pair) * result
    put(out + row * OUT_STRIDE + columns, total, columns < WIDTH, ACCUMULATE)
