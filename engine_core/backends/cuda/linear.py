"""Linear layers and embeddings. The input is rounded to the weights' type, and sums are float32."""

from collections.abc import Hashable, Sequence
from functools import cached_property

import triton.language as tl
from torch import Tensor

from engine_core.backends.batch import Batch
from engine_core.backends.cuda import rows as row_kernels
from engine_core.backends.cuda.adapters import AdapterLimits, Adapters, Shrunk, add_updates
from engine_core.backends.cuda.device import Device, ceil_div, empty
from engine_core.backends.cuda.language import Kernel
from engine_core.backends.cuda.staging import Staging
from engine_core.backends.cuda.tiles import (
    Tile,
    choose_tile,
    finish,
    product,
    tiled,
    tiled_product,
    tiles_for,
)
from engine_core.backends.interface import HostArray, LowRank, MatrixShape, QuantizedRows, widened

_BAND = tl.constexpr(8)
"""Programs go down this many tiles of rows before moving on, so that their weights stay cached."""

_FINISHED_OUTPUTS = tl.constexpr(1024)


def write_weights(
    device: Device, held: Tensor, gated: bool, first_output: int, weights: HostArray
) -> None:
    """A gated matrix alternates the rows of its two halves, so that one tile holds both."""
    runs = (held[0::2], held[1::2]) if gated else (held,)
    for index, run in enumerate(runs):
        start = first_output - index * len(run)
        first, end = max(start, 0), min(start + len(weights), len(run))
        if first < end:
            device.upload(weights[first - start : end - start], run[first:end])


class LinearLayers:
    """What one backend's matrices share."""

    def __init__(self, staging: Staging, batch_invariant: bool, limits: AdapterLimits) -> None:
        self.staging, self.batch_invariant, self.adapter_limits = staging, batch_invariant, limits
        self.compiled: set[Hashable] = set()


class CudaMatrix:
    def __init__(self, layers: LinearLayers, shape: MatrixShape, weights: Tensor) -> None:
        self._layers, self._device = layers, layers.staging.device
        self._shape, self._weights, self._dtype = shape, weights, weights.dtype

    @cached_property
    def _adapters(self) -> Adapters:
        return Adapters(self._layers.staging, self._shape, self._dtype, self._layers.adapter_limits)

    def write(self, first_output: int, weights: HostArray | QuantizedRows) -> None:
        write_weights(
            self._device, self._weights, self._shape.gated, first_output, widened(weights)
        )

    def adapt(self, slot: int, updates: Sequence[LowRank]) -> None:
        self._adapters.install(slot, updates)

    def embed(
        self, batch: Batch, out: Tensor, *, scale: float = 1.0, accumulate: bool = False
    ) -> None:
        staging, gated = self._layers.staging, self._shape.gated
        row_kernels.embed(staging, batch, self._weights, gated, out, scale, accumulate)

    def linear(
        self,
        x: Tensor,
        out: Tensor,
        *,
        bias: Tensor | None = None,
        accumulate: bool = False,
        adapted: Batch | None = None,
    ) -> None:
        layers, shape, dtype = self._layers, self._shape, self._dtype
        x = row_kernels.rounded(self._device, x, dtype)
        if adapted is None and not layers.batch_invariant:
            self._by_library(x, out, bias, accumulate)
            return
        shrunk = Shrunk() if adapted is None else self._adapters.shrink(adapted, x)
        use = shape, dtype, out.dtype, bias is None, accumulate, adapted is None
        if use not in layers.compiled:  # every tile now, and none while a request waits
            layers.compiled.add(use)
            for tile in tiles_for(dtype):
                self.multiply(tile, 0, x, out, bias, accumulate, shrunk)
        tile = choose_tile(len(x), shape.outputs, dtype, self._device.processors)
        self.multiply(tile, len(x), x, out, bias, accumulate, shrunk)

    def multiply(
        self,
        tile: Tile,
        rows: int,
        x: Tensor,
        out: Tensor,
        bias: Tensor | None,
        accumulate: bool,
        shrunk: Shrunk,
    ) -> None:
        """`linear` for the first `rows` of x, with a given tile."""
        outputs, inputs, gated, activation = self._shape
        grid = (ceil_div(rows, tile.rows) * ceil_div(outputs, tile.outputs),)
        weights, by_tiles = self._weights, self._device.capability >= 90 and x.itemsize == 2
        operands: tuple[object, object] = x, weights
        if by_tiles:
            operands = tiled(x, tile.rows, tile.inputs), tiled(weights, tile.outputs, tile.inputs)
        _linear(
            self._device, grid, *operands, bias, out, *shrunk, rows,
            OUTPUTS=outputs, INPUTS=inputs, X_STRIDE=x.stride(0), OUT_STRIDE=out.stride(0),
            WEIGHT_STRIDE=weights.stride(0),
            LOW_STRIDE=0 if shrunk.low is None else shrunk.low.stride(0),
            GATED=gated, ACTIVATION=activation, ACCUMULATE=accumulate, TILED=by_tiles,
            **tile.constants(self._device, self._dtype),
        )  # fmt: skip

    def _by_library(self, x: Tensor, out: Tensor, bias: Tensor | None, accumulate: bool) -> None:
        device, (outputs, _, gated, activation) = self._device, self._shape
        plain = bias is None and not (gated or activation or accumulate) and out.dtype == x.dtype
        sums = out if plain else empty(device, (len(x), outputs), x.dtype)
        device.matmul(x, self._weights, sums)
        if not plain:
            _finish(
                device, (len(x), ceil_div(outputs, _FINISHED_OUTPUTS.value)), sums, bias, out,
                OUTPUTS=outputs, SUM_STRIDE=sums.stride(0), OUT_STRIDE=out.stride(0),
                GATED=gated, ACTIVATION=activation, ACCUMULATE=accumulate,
            )  # fmt: skip


@Kernel
def _linear(
    x: tl.core.base_value, weights: tl.core.base_value, bias: tl.tensor, out: tl.tensor,
    low: tl.tensor, row_slots: tl.tensor, directory: tl.tensor, row_count: int,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, X_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr,
    WEIGHT_STRIDE: tl.constexpr, LOW_STRIDE: tl.constexpr,
    GATED: tl.constexpr, ACTIVATION: tl.constexpr, ACCUMULATE: tl.constexpr, TILED: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_OUTPUTS: tl.constexpr, TILE_INPUTS: tl.constexpr,
) -> None:  # fmt: skip
    """x and the weights are addresses or, if TILED, descriptors."""
    BAND_TILES: tl.constexpr = (OUTPUTS + TILE_OUTPUTS - 1) // TILE_OUTPUTS * _BAND
    top, within = tl.program_id(0) // BAND_TILES * _BAND, tl.program_id(0) % BAND_TILES
    height = tl.minimum((row_count + TILE_ROWS - 1) // TILE_ROWS - top, _BAND)
    first_row, first_output = (top + within % height) * TILE_ROWS, within // height * TILE_OUTPUTS
    rows = (first_row + tl.arange(0, TILE_ROWS)).to(tl.int64)
    outputs = first_output + tl.arange(0, TILE_OUTPUTS)
    live, held = rows < row_count, outputs < OUTPUTS
    if TILED:
        sums = tiled_product(x, first_row, weights, first_output, INPUTS)
    else:
        weight_rows = weights + outputs.to(tl.int64) * WEIGHT_STRIDE
        sums = product(x + rows * X_STRIDE, live, weight_rows, held, INPUTS, TILE_INPUTS)
    if low is not None:
        sums = add_updates(sums, rows, outputs, held, low, row_slots, directory, LOW_STRIDE)
    out_rows = out + rows * OUT_STRIDE
    finish(sums, first_output, bias, out_rows, live, OUTPUTS, GATED, ACTIVATION, ACCUMULATE)


@Kernel
def _finish(
    sums: tl.tensor, bias: tl.tensor, out: tl.tensor,
    OUTPUTS: tl.constexpr, SUM_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr,
    GATED: tl.constexpr, ACTIVATION: tl.constexpr, ACCUMULATE: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) + tl.arange(0, 1)
    first_output = tl.program_id(1) * _FINISHED_OUTPUTS
    outputs = first_output + tl.arange(0, _FINISHED_OUTPUTS)[None, :]
    values = tl.load(sums + rows[:, None] * SUM_STRIDE + outputs, mask=outputs < OUTPUTS)
    finish(
        values.to(tl.float32), first_output, bias, out + rows * OUT_STRIDE, rows >= 0,
        OUTPUTS, GATED, ACTIVATION, ACCUMULATE,
    )  # fmt: skip
