"""Linear layers and embeddings. Both operands of a product have one type, and sums are float32.

That type is the weights' own if they are floats. Packed weights are widened to the type of x.
"""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from engine_core.backends.batch import Batch
from engine_core.backends.cuda.adapters import AdapterLimits, Adapters, Shrunk
from engine_core.backends.cuda.device import ceil_div, dtype_name, empty
from engine_core.backends.cuda.embedding import look_up
from engine_core.backends.cuda.language import Kernel
from engine_core.backends.cuda.layouts import Layout
from engine_core.backends.cuda.products import multiply_tile, operand, plan
from engine_core.backends.cuda.rows import token_table
from engine_core.backends.cuda.staging import Staging
from engine_core.backends.cuda.tiles import Tile, TileChoice, finish, tiled
from engine_core.backends.cuda.transforms import transformed
from engine_core.backends.cuda.weights import Weights, allocate_for, float_rows
from engine_core.backends.interface import (
    Encoding,
    Format,
    HostArray,
    LowRank,
    MatrixShape,
    QuantizedRows,
)
from engine_core.backends.torch_memory import TorchMemory

if TYPE_CHECKING:
    from engine_core.backends.cuda.experts import MixtureUse

WIDENED_ROWS = 1024
"""From this many rows on, packed weights are widened once, into scratch space, and multiplied as
floats. That gives the same bits, and costs less than to widen them for every tile of rows."""

_MOST_WIDENED_WEIGHTS = 500_000_000
_ANY_ROWS = 2**31

_BAND = tl.constexpr(8)
"""Programs go down this many tiles of rows before moving on, so that their weights stay cached."""

_FINISHED_OUTPUTS = tl.constexpr(1024)


class PackedUse(NamedTuple):
    """A kind of packed matrix that has been multiplied."""

    formats: tuple[str | Encoding, ...]  # of its parts
    halves: bool
    dtype: str  # of x


class LinearLayers:
    """What one backend's matrices share."""

    def __init__(
        self,
        staging: Staging,
        memory: TorchMemory,
        batch_invariant: bool,
        limits: AdapterLimits,
        packed_dtype: torch.dtype,
    ) -> None:
        self.staging, self.batch_invariant, self.adapter_limits = staging, batch_invariant, limits
        self.new_weights = partial(Weights, staging.device, memory.new)
        self._packed_dtype = packed_dtype
        self.compiled: set[Hashable] = set()
        # For the self-check. They are dicts, so that its order is the same each time.
        self.packed_uses: dict[PackedUse, None] = {}
        self.mixture_uses: dict[MixtureUse, None] = {}

    def operand(self, x: Tensor, weights: Weights) -> Tensor:
        """x as it is multiplied by those weights."""
        layout = weights.layout
        if layout.floats:
            return operand(self.staging.device, x, weights.memory.dtype)
        x = operand(self.staging.device, x, x.dtype if x.itemsize == 2 else self._packed_dtype)
        self.packed_uses[PackedUse(weights.formats, layout.halves, dtype_name(x))] = None
        return x


class Product(NamedTuple):
    """The operands of one call of `linear`."""

    x: Tensor  # transformed, if the layout says so
    out: Tensor
    bias: Tensor | None
    accumulate: bool
    shrunk: Shrunk = Shrunk()


class CudaMatrix:
    def __init__(self, layers: LinearLayers, shape: MatrixShape, format: Format) -> None:
        self._layers, self._device, self._shape = layers, layers.staging.device, shape
        self.weights = layers.new_weights(shape, format)
        # An adapter's factors have the type of x, which a packed matrix learns only from `linear`.
        self._updates: dict[int, Sequence[LowRank]] = {}
        self._adapters: dict[torch.dtype, Adapters] = {}
        self._choices: dict[tuple[torch.dtype, bool], tuple[Layout, TileChoice]] = {}

    def write(self, first_output: int, weights: HostArray | QuantizedRows) -> None:
        self.weights.write(0, first_output, weights)

    def adapt(self, slot: int, updates: Sequence[LowRank]) -> None:
        if self.weights.layout.floats:
            self._adapters_in(self.weights.memory.dtype)
        else:
            self._updates[slot] = updates
        for adapters in self._adapters.values():
            adapters.install(slot, updates)

    def embed(
        self, batch: Batch, out: Tensor, *, scale: float = 1.0, accumulate: bool = False
    ) -> None:
        tokens = self._layers.staging.table(token_table, batch)
        self.look_up(tokens, out, scale=scale, accumulate=accumulate)

    def look_up(
        self, tokens: Tensor, out: Tensor, *, scale: float = 1.0, accumulate: bool = False
    ) -> None:
        """`embed`, for a table on the device: the number of tokens, and then their ids."""
        look_up(self._layers.staging, tokens, self.weights, out, scale, accumulate)

    def linear(
        self,
        x: Tensor,
        out: Tensor,
        *,
        bias: Tensor | None = None,
        accumulate: bool = False,
        adapted: Batch | None = None,
    ) -> None:
        layers, layout, rows = self._layers, self.weights.layout, len(x)
        x = layers.operand(x, self.weights)
        if layout.floats and adapted is None and not layers.batch_invariant:
            self._by_library(x, out, bias, accumulate)
            return
        shrunk = Shrunk() if adapted is None else self._adapters_in(x.dtype).shrink(adapted, x)
        if layout.transforms:
            x = transformed(self._device, layout, self.weights.memory, x)
        product = Product(x, out, bias, accumulate, shrunk)
        self._compile(product)
        widened = rows >= self._widened_rows
        self.multiply(self._choice(x.dtype, widened)[1](rows), widened, rows, product)

    def multiply(self, tile: Tile, widened: bool, rows: int, product: Product) -> None:
        """With that tile, and perhaps `widened` first. With no rows it only compiles."""
        (x, out, bias, accumulate, shrunk), device = product, self._device
        layout, memory = self._choice(x.dtype, widened)[0], self.weights.memory
        if widened:
            memory = allocate_for(device.allocate, layout)
            self.weights.widen(layout, memory, only_compile=not rows)
        by_tiles = bool(layout.floats) and device.capability >= 90 and x.itemsize == 2
        operands: tuple[object, object] = x, memory
        if by_tiles:
            weights = float_rows(memory[0], layout.parts[0], layout.outputs)
            operands = tiled(x, tile.rows, tile.inputs), tiled(weights, tile.outputs, tile.inputs)
        constants = plan(
            device, layout, tile, x, out, shrunk, accumulate_into_out=accumulate, tiled=by_tiles
        )
        grid = (ceil_div(rows, tile.rows) * constants["PLAN"].tiles,)
        _linear(device, grid, *operands, bias, out, *shrunk, rows, **constants)

    @property
    def _widened_rows(self) -> int:
        layout = self.weights.layout
        widens = not layout.floats and layout.outputs * layout.inputs <= _MOST_WIDENED_WEIGHTS
        return WIDENED_ROWS if widens else _ANY_ROWS

    def _choice(self, dtype: torch.dtype, widened: bool) -> tuple[Layout, TileChoice]:
        if (dtype, widened) not in self._choices:
            layout = self.weights.layout
            if widened:
                layout = layout.widened(str(dtype).removeprefix("torch."))
            self._choices[dtype, widened] = layout, TileChoice(layout, dtype, self._device)
        return self._choices[dtype, widened]

    def _compile(self, product: Product) -> None:
        """Every tile that such a product may take, now, so that no request waits for one."""
        x, out, bias, accumulate, shrunk = product
        kinds = [
            None if each is None else (each.dtype, each.stride(0), each.data_ptr() % 16)
            for each in (x, out, bias, shrunk.low)
        ]
        if (use := (self.weights.layout, accumulate, *kinds)) in self._layers.compiled:
            return
        self._layers.compiled.add(use)

        few, many = range(1, self._widened_rows), range(self._widened_rows, _ANY_ROWS)
        launches = [
            partial(self.multiply, tile, widened, 0, product)
            for widened, rows in ((False, few), (True, many))
            if rows
            for tile in self._choice(x.dtype, widened)[1].among(rows)
        ]
        self._device.compile(launches)

    def _adapters_in(self, dtype: torch.dtype) -> Adapters:
        if dtype not in self._adapters:
            staging, limits = self._layers.staging, self._layers.adapter_limits
            self._adapters[dtype] = Adapters(staging, self._shape, dtype, limits)
            for slot, updates in self._updates.items():
                self._adapters[dtype].install(slot, updates)
        return self._adapters[dtype]

    def _by_library(self, x: Tensor, out: Tensor, bias: Tensor | None, accumulate: bool) -> None:
        device, layout = self._device, self.weights.layout
        plain = bias is None and not (layout.gated or layout.activation or accumulate)
        plain = plain and out.dtype == x.dtype
        sums = out if plain else empty(device, (len(x), layout.outputs), x.dtype)
        device.matmul(x, float_rows(self.weights.memory[0], layout.parts[0]), sums)
        if not plain:
            _finish(
                device, (len(x), ceil_div(layout.outputs, _FINISHED_OUTPUTS.value)),
                sums, bias, out, LAYOUT=layout, SUM_STRIDE=sums.stride(0), OUT_STRIDE=out.stride(0),
                ACCUMULATE=accumulate,
            )  # fmt: skip


@Kernel
def _linear(
    x: tl.core.base_value, weights: tl.core.base_value, bias: tl.tensor, out: tl.tensor,
    low: tl.tensor, row_slots: tl.tensor, directory: tl.tensor, row_count: int, PLAN: tl.constexpr,
) -> None:  # fmt: skip
    BAND_TILES: tl.constexpr = PLAN.tiles * _BAND
    top, within = tl.program_id(0) // BAND_TILES * _BAND, tl.program_id(0) % BAND_TILES
    height = tl.minimum((row_count + PLAN.rows - 1) // PLAN.rows - top, _BAND)
    first_row = (top + within % height) * PLAN.rows
    rows = (first_row + tl.arange(0, PLAN.rows)).to(tl.int64)
    multiply_tile(
        x, first_row, rows, rows < row_count, row_count, weights, within // height, bias,
        out + rows * PLAN.out_stride, low, row_slots, directory, PLAN,
    )  # fmt: skip


@Kernel
def _finish(
    sums: tl.tensor, bias: tl.tensor, out: tl.tensor,
    LAYOUT: tl.constexpr, SUM_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) + tl.arange(0, 1)
    first_output = tl.program_id(1) * _FINISHED_OUTPUTS
    outputs = first_output + tl.arange(0, _FINISHED_OUTPUTS)[None, :]
    values = tl.load(sums + rows[:, None] * SUM_STRIDE + outputs, mask=outputs < LAYOUT.outputs)
    finish(
        values.to(tl.float32), first_output, bias, out + rows * OUT_STRIDE, rows >= 0,
        LAYOUT.outputs, LAYOUT, ACCUMULATE,
    )  # fmt: skip
