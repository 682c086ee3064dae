"""Reduces an encoding to the terms in which the kernels hold it, and its rows to match."""

from functools import cache
from math import gcd
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine_core.backends.interface import Encoding, HostArray, QuantizedRows
from engine_core.backends.interface.encodings import E4M3

# `ScaleType`, `Levels`, `RowScales` and `kEncodedBlock` in packing.h.
_SCALE_TYPES = ("float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e8m0fnu", None)
_CODES, _TABLE, _E4M3 = range(3)
_ROW_SCALES = (None, "multiply", "divide")
_BLOCK = 256


class Layout(NamedTuple):
    """`Encoding` in packing.h."""

    bits: int
    run: int
    levels: int
    table: bytes
    zero: int
    unit: float
    scale_type: int
    zero_points: bool
    offsets: bool
    factor_bits: int
    row_scales: int
    input_bits: int
    ordered: bool
    column_scales: bool
    rotation: int


@cache
def layout_of(encoding: Encoding) -> Layout | None:
    """None if no kernel can hold it."""
    run, levels = gcd(encoding.run, _BLOCK), _levels(encoding)
    factors_fit = not encoding.block or (encoding.block == _BLOCK and run == encoding.run <= 64)
    if levels is None or run < 16 or not factors_fit or encoding.rotation > _BLOCK:
        return None
    by_row = _has_one_scale(encoding)
    return Layout(
        encoding.bits,
        run,
        *levels,
        _SCALE_TYPES.index(None if by_row else encoding.scale_type),
        encoding.zero_points,
        encoding.offsets,
        max(4, encoding.factor_bits + encoding.factor_bits % 2) if encoding.block else 0,
        _ROW_SCALES.index("multiply" if by_row else encoding.row_scales),
        encoding.input_bits,
        encoding.ordered,
        encoding.column_scales,
        encoding.rotation,
    )


def source_rows(rows: QuantizedRows, layout: Layout) -> tuple[NDArray[np.uint8] | None, ...]:
    """`SourceRows` in packing.h."""
    encoding, inputs = rows.encoding, rows.shape[1]

    def by_run(array: HostArray | None) -> HostArray | None:
        """A run that does not fit a block is held as several shorter ones."""
        if array is None or layout.run == encoding.run:
            return array
        return array[:, np.arange(0, inputs, layout.run) // (encoding.run or inputs)]

    row_scales: HostArray | None
    if _has_one_scale(encoding):
        scales, row_scales = None, rows.scales.astype(np.float32)
    else:
        scales = by_run(rows.scales)
        row_scales = None if rows.row_scales is None else rows.row_scales[:, None]
    arrays = (
        *(rows.codes, scales, by_run(rows.offsets), rows.factors, rows.offset_factors),
        *(by_run(rows.zero_points), row_scales, rows.order, rows.column_scales),
    )
    return tuple(None if array is None else as_bytes(array) for array in arrays)


def as_bytes(array: HostArray) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array).view(np.uint8)


def _has_one_scale(encoding: Encoding) -> bool:
    """If so, it is kept once, as the row's scale, and not in each block."""
    return not (encoding.run or encoding.offsets or encoding.row_scales)


def _levels(encoding: Encoding) -> tuple[int, bytes, int, float] | None:
    """Their kind, table, zero and unit. A table is held as (byte - zero) * unit."""
    if not encoding.table:
        return _CODES, b"", encoding.zero, 1.0
    if encoding.offsets or encoding.zero_points:
        return None
    if encoding.table == E4M3:
        return _E4M3, b"", 0, 256.0
    if encoding.bits == 4:
        for unit in 2.0 ** -np.arange(9):
            counts = np.array(encoding.table) / unit
            zero = -min(counts.min(), 0)
            if not (counts % 1).any() and max(counts.max(), 0) + zero <= 255:
                return _TABLE, (counts + zero).astype(np.uint8).tobytes(), int(zero), float(unit)
    return None
