"""The memory of a matrix, or of one matrix of every expert, and the writing of its rows."""

from collections.abc import Iterator
from itertools import accumulate

import torch
import triton.language as tl
from torch import Tensor

from engine_core.backends.cuda.device import Device, ceil_div
from engine_core.backends.cuda.language import Kernel
from engine_core.backends.cuda.layouts import CHUNK, Layout, PartLayout, lay_out
from engine_core.backends.cuda.packing import write_int8, write_rows
from engine_core.backends.cuda.widening import weights_tile
from engine_core.backends.interface import (
    Encoding,
    Format,
    HostArray,
    MatrixShape,
    QuantizedRows,
    parts_of,
    widened,
)
from engine_core.backends.torch_memory import Allocate

_WIDENED_OUTPUTS = 32


class Weights:
    def __init__(
        self, device: Device, allocate: Allocate, shape: MatrixShape, format: Format, count: int = 1
    ) -> None:
        self.device, self.layout = device, lay_out(shape, format)
        self.formats = tuple(part.format for part in parts_of(format, shape.outputs))
        self.memory = allocate_for(allocate, self.layout, count)

    @torch.inference_mode()  # as `Device.upload`
    def write(self, index: int, first_output: int, rows: HostArray | QuantizedRows) -> None:
        """As `Matrix.write`, for the matrix of that index."""
        layout, words = self.layout, self.memory[index].view(torch.int32)
        if not 0 <= first_output <= layout.outputs - len(rows) or rows.shape[1] != layout.inputs:
            raise ValueError(
                f"Rows of {rows.shape} at {first_output} do not fit a matrix of "
                f"{(layout.outputs, layout.inputs)}."
            )
        for part, format, outputs, taken in self._pieces(first_output, len(rows)):
            own = rows[taken]
            if part.floats:
                self.device.upload(widened(own), float_rows(words, part)[outputs])
            elif format == "int8":
                write_int8(self.device, words, part, outputs, widened(own))
            elif isinstance(own, QuantizedRows) and own.encoding == format:
                write_rows(self.device, words, part, outputs, own)
            else:
                given = own.encoding if isinstance(own, QuantizedRows) else own.dtype
                raise ValueError(f"A matrix in {format} cannot take rows in {given}.")

    def _pieces(
        self, first_output: int, count: int
    ) -> Iterator[tuple[PartLayout, str | Encoding, slice, slice]]:
        """For each part or half that some rows reach: its outputs, and which rows those take."""
        layout, step = self.layout, 1 + self.layout.interleaved
        runs = [
            (part, format) for part, format in zip(layout.parts, self.formats, strict=True)
        ] * step
        starts = accumulate((part.outputs // step for part, _ in runs), initial=-first_output)
        for index, ((part, format), start) in enumerate(zip(runs, starts, strict=False)):
            first, end = max(start, 0), min(start + part.outputs // step, count)
            if first < end:
                outputs = slice((first - start) * step + index % step, (end - start) * step, step)
                yield part, format, outputs, slice(first, end)

    def widen(self, layout: Layout, memory: Tensor, *, only_compile: bool = False) -> None:
        """Fills the memory of `self.layout.widened(...)` from the first matrix."""
        for part, wide in zip(self.layout.parts, layout.parts, strict=True):
            tiles = 0 if only_compile else ceil_div(part.outputs, _WIDENED_OUTPUTS)
            _widen(
                self.device, (tiles, ceil_div(part.inputs, 2 * CHUNK)), self.memory, memory,
                PART=part, WIDE=wide, TILE_OUTPUTS=_WIDENED_OUTPUTS, TILE_INPUTS=2 * CHUNK,
            )  # fmt: skip


def allocate_for(allocate: Allocate, layout: Layout, count: int = 1) -> Tensor:
    """A row for each matrix: of its floats if they have one type, and otherwise of words."""
    dtype: torch.dtype = getattr(torch, layout.floats or "int32")
    return allocate((count, ceil_div(layout.words, 16) * 64 // dtype.itemsize), dtype)


def float_rows(memory: Tensor, part: PartLayout, outputs: int = 0) -> Tensor:
    """A part's floats within one matrix's memory; or as many `outputs` from its first on."""
    floats, outputs = memory.view(getattr(torch, str(part.floats))), outputs or part.outputs
    return floats[part.start :][: outputs * part.stride].view(outputs, -1)[:, : part.inputs]


@Kernel
def _widen(
    words: tl.tensor, out: tl.tensor,
    PART: tl.constexpr, WIDE: tl.constexpr, TILE_OUTPUTS: tl.constexpr, TILE_INPUTS: tl.constexpr,
) -> None:  # fmt: skip
    outputs = tl.program_id(0) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    first, held = tl.program_id(1) * TILE_INPUTS, outputs < PART.outputs
    tile = weights_tile(words, outputs, held, first, PART, TILE_INPUTS, WIDE.float_type)
    inputs = first + tl.arange(0, TILE_INPUTS)[None, :]
    places = out + WIDE.start + outputs[:, None].to(tl.int64) * WIDE.stride + inputs
    tl.store(places, tile, held[:, None] & (inputs < WIDE.stride))
