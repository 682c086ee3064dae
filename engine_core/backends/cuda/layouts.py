"""Where a matrix's weights lie in a GPU's memory. Kernels take a `Layout` as a constant.

Floats lie row by row. Quantized weights lie in 32-bit words, in the order in which a tensor core's
threads want them, so that each thread widens its own weights and hands none to another:

- Codes are cut into *planes* of 8, 4, 2 or 1 bits. A plane is [group of inputs, output, word].
  Four threads share an output, and thread t takes inputs 2t and 2t + 1 of every eight. So its words
  are adjacent, and the low and high half of a word hold those two inputs of successive eights.
- Whatever a run or a block shares is a *field*, which is [word, output].

Rows are padded with zeros to a multiple of CHUNK inputs.
"""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Literal

import numpy as np
import triton.language as tl

from engine_core.backends.cuda.device import ROW_ALIGNMENT, ceil_div, power_of_two, round_up
from engine_core.backends.interface import (
    DTYPES,
    Clamp,
    Encoding,
    Format,
    MatrixShape,
    Part,
    parts_of,
)
from engine_core.backends.interface.encodings import E4M3, MXFP4, SCALE_TYPES, integers
from engine_core.proto.errors import ConfigError

CHUNK = 128
INT8 = replace(integers(8, 64, "bfloat16"), name="int8")

_SHORTEST_SPAN = 8
_WIDEST_TILE = 1024

Levels = Literal["integers", "e2m1", "e4m3", "table"]


@dataclass(frozen=True)
class Plane:
    start: int  # in words, as is every start but that of floats
    bits: int
    place: int  # of its lowest bit within a code

    @property
    def words(self) -> int:
        """Of one thread, in one group."""
        return min(self.bits, 4)

    @property
    def group(self) -> int:
        return CHUNK * self.words // self.bits


@dataclass(frozen=True)
class Field:
    start: int
    bits: int  # of an item
    span: int  # the inputs of an item: a power of two, so a run of 384 takes three equal items
    words: int  # of an output


@dataclass(frozen=True)
class Packing:
    """An `Encoding`, with the place of each of its arrays."""

    bits: int
    planes: tuple[Plane, ...]
    levels: Levels
    zero: int
    table: tuple[int, ...]  # its values as whole numbers, plus `zero`, four to a word
    point: int  # the binary places by which those are too large
    scale_type: str
    factor_zero: int  # signed factors are stored with this added
    scales: Field
    offsets: Field | None
    factors: Field | None
    offset_factors: Field | None
    zero_points: Field | None
    row_scales: int | None
    divides: bool  # by the row scales
    order: int | None
    column_scales: int | None
    rotation: int


@dataclass(frozen=True)
class PartLayout:
    first_output: int
    outputs: int
    inputs: int
    bits: float  # that a weight takes, with its share of the fields
    floats: str | None = None  # their type
    start: int = 0  # of the floats, counted in floats
    packing: Packing | None = None

    @property
    def float_type(self) -> tl.dtype:
        return getattr(tl, str(self.floats))

    @property
    def height(self) -> int:
        """The outputs that planes and fields have room for."""
        return round_up(self.outputs, ROW_ALIGNMENT)

    @property
    def stride(self) -> int:
        """The inputs that a row has room for."""
        return round_up(self.inputs, CHUNK if self.packing else ROW_ALIGNMENT)


@dataclass(frozen=True)
class Layout:
    outputs: int
    inputs: int
    gated: bool
    activation: str | None  # "clamp" goes with `limit` and `alpha`
    limit: float
    alpha: float
    parts: tuple[PartLayout, ...]
    transforms: bool  # whether each part reads a transformed copy of the inputs
    words: int  # of the whole

    @cached_property
    def floats(self) -> str | None:
        """The type of all its weights, if they have one. Its rows then follow one another."""
        types = {part.floats for part in self.parts}
        return types.pop() if len(types) == 1 else None

    @property
    def interleaved(self) -> bool:
        """A gated matrix in one part alternates the rows of its halves, so a tile holds both."""
        return self.gated and len(self.parts) == 1

    @property
    def halves(self) -> bool:
        """Of a gated matrix in two parts, a program takes a tile of each."""
        return self.gated and len(self.parts) == 2

    def tiles(self, width: int) -> list[int]:
        """How many programs it takes to cover each part's outputs."""
        return [ceil_div(part.outputs, width) for part in self.parts[: 1 if self.gated else None]]

    def widened(self, dtype: str) -> "Layout":
        """The same parts, in floats."""
        blank = [Part(part.outputs, dtype) for part in self.parts]
        parts, words = _place(blank, self.inputs)
        return replace(self, parts=parts, words=words)


def packs(encoding: Encoding) -> bool:
    """Whether the kernels read it, from about as many bytes as its file has."""
    runs = encoding.run % _SHORTEST_SPAN == 0 and encoding.block % _SHORTEST_SPAN == 0
    return runs and _levels(encoding) is not None


@cache  # every launch compares its layout with those compiled, which is quick if it is one of them
def lay_out(shape: MatrixShape, format: Format) -> Layout:
    outputs, inputs, gated, activation = shape
    given = parts_of(format, outputs)
    if gated and [part.outputs for part in given] not in ([outputs], [outputs // 2] * 2):
        raise ValueError("The parts of a gated matrix must be its two halves.")
    parts, words = _place(list(given), inputs)
    transforms = any(isinstance(own, Encoding) and own.transforms_inputs for _, own in given)
    if isinstance(activation, Clamp):
        return Layout(outputs, inputs, gated, "clamp", *activation, parts, transforms, words)
    return Layout(outputs, inputs, gated, activation, 0.0, 0.0, parts, transforms, words)


def encoding_of(format: str | Encoding) -> Encoding | None:
    """None for floats."""
    if isinstance(format, Encoding) and packs(format):
        return format
    if format == "int8":
        return INT8
    if format in DTYPES:
        return None
    raise ConfigError(f"The cuda backend cannot hold a matrix in {format}. Use --device cpu.")


class _Words:
    """Hands out places, each aligned for the widest loads."""

    def __init__(self) -> None:
        self.taken = 0

    def take(self, count: int) -> int:
        start, self.taken = self.taken, self.taken + round_up(count, 8)
        return start


def _place(given: list[Part], inputs: int) -> tuple[tuple[PartLayout, ...], int]:
    parts, words, first = [], _Words(), 0
    for outputs, format in given:
        part, before = PartLayout(first, outputs, inputs, 0), words.taken
        if encoding := encoding_of(format):
            part = replace(part, packing=_pack(encoding, part.height, inputs, words))
            bits = 32 * (words.taken - before) / (part.height * part.stride)
        else:
            bits = 8 * DTYPES[str(format)].itemsize
            start = words.take(outputs * part.stride * int(bits) // 32) * 32 // int(bits)
            part = replace(part, floats=str(format), start=start)
        parts.append(replace(part, bits=bits))
        first += outputs
    return tuple(parts), words.taken


def _pack(encoding: Encoding, height: int, inputs: int, words: _Words) -> Packing:
    if encoding.rotation and inputs % encoding.rotation:
        raise ValueError(f"A rotation of {encoding.rotation} does not fit {inputs} inputs.")
    padded, planes, place = round_up(inputs, CHUNK), [], 0
    for bits in 8, 4, 2, 1:
        if encoding.bits & bits:
            planes.append(Plane(words.take(height * padded * bits // 32), bits, place))
            place += bits

    def field(wanted: object, bits: int, inputs_of_item: int) -> Field | None:
        if not wanted:
            return None
        span = inputs_of_item & -inputs_of_item or power_of_two(max(padded, _WIDEST_TILE))
        count = ceil_div(ceil_div(padded, span) * bits, 32)
        return Field(words.take(height * count), bits, span, count)

    levels, run, block = _levels(encoding), encoding.run, encoding.block
    scale_bits = 8 * SCALE_TYPES[encoding.scale_type].itemsize
    factor_bits = 4 if encoding.factor_bits <= 4 else 8
    table, point = (encoding.table, _point(encoding.table) or 0) if levels == "table" else ((), 0)
    whole = (np.array(table) * 2**point + 128).astype(np.uint8)
    scales = field(True, scale_bits, block or run)
    assert levels and scales
    return Packing(
        bits=encoding.bits,
        planes=tuple(planes),
        levels=levels,
        zero=128 if levels == "table" else encoding.zero,
        table=tuple(whole.view(np.int32).tolist()),
        point=point,
        scale_type=encoding.scale_type,
        factor_zero=0 if encoding.offsets else 2 ** (factor_bits - 1),
        scales=scales,
        offsets=field(encoding.offsets, scale_bits, block or run),
        factors=field(block, factor_bits, run),
        offset_factors=field(block and encoding.offsets, factor_bits, run),
        zero_points=field(encoding.zero_points, 8, run),
        row_scales=words.take(height) if encoding.row_scales else None,
        divides=encoding.row_scales == "divide",
        order=words.take(inputs) if encoding.ordered else None,
        column_scales=words.take(inputs) if encoding.column_scales else None,
        rotation=encoding.rotation,
    )


def _levels(encoding: Encoding) -> Levels | None:
    table = encoding.table
    if not table:
        return "integers"
    if table in (MXFP4.table, E4M3):
        return "e4m3" if table == E4M3 else "e2m1"
    return "table" if len(table) == 16 and _point(table) is not None else None


def _point(table: tuple[float, ...]) -> int | None:
    """The least power of two that makes each value a signed byte."""
    whole = (n for n in range(8) if all(each * 2**n % 1 == 0 for each in table))
    return next((n for n in whole if min(table) * 2**n >= -128 and max(table) * 2**n < 128), None)
