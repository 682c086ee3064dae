"""Tries an instruction set's integer products against what the portable kernels give.

Those results are kept as checksums, since an install may have no portable kernels. The formats and
the numbers of rows are chosen to reach each kind of loop, and the check takes a few milliseconds.
"""

from __future__ import annotations

import hashlib
import zlib
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from engine_core.backends.cpu.launcher import Launcher
from engine_core.backends.cpu.matrices import Arenas, CpuMatrix
from engine_core.backends.interface import Encoding, HostArray, MatrixShape, QuantizedRows
from engine_core.backends.interface.encodings import GGUF_ENCODINGS, SCALE_TYPES, integers

if TYPE_CHECKING:
    from engine_core.backends.cpu._portable import Kernels

PORTABLE_CHECKSUMS = {
    "int12": 0x62652C94,
    "int8": 0x3FAF1885,
    "Q2_K": 0x9942850C,
    "Q3_K": 0x8CD4AA24,
    "Q4_K": 0xF8CB9F7E,
    "Q5_K": 0x28430FEE,
    "Q6_K": 0x0D0A4073,
    "Q4_0": 0x43AFB25A,
    "Q5_1": 0x376A63C8,
    "MXFP4": 0x944865B9,
    "Q8_0": 0xA1A5E6C4,
    "IQ4_NL": 0xFE3D5C33,
    "W4A16": 0x14FF3785,
}

_ENCODINGS = GGUF_ENCODINGS | {"W4A16": integers(4, 64, "float16", zero_points=True)}
_OUTPUTS, _INPUTS = 32, 256 + 96
_ROWS = (35, 18, *range(12, 0, -1))  # the checksum is of the first


def wrong_formats(kernels: Kernels) -> list[str]:
    found = checksums(kernels)
    return [name for name, expected in PORTABLE_CHECKSUMS.items() if found[name] != expected]


def checksums(kernels: Kernels) -> dict[str, int | None]:
    """None for a format in which a row's result depends on the number of rows."""
    launcher, memory = Launcher(kernels), Arenas()
    x = _floats(_ROWS[0])
    found = {}
    for name in PORTABLE_CHECKSUMS:
        encoding = _ENCODINGS.get(name)
        matrix = CpuMatrix(launcher, memory, MatrixShape(_OUTPUTS, _INPUTS), encoding or name)
        matrix.write(0, _quantized(encoding) if encoding else _floats(_OUTPUTS))
        results = []
        for rows in _ROWS:
            matrix.linear(x[:rows], out := np.zeros((rows, _OUTPUTS), np.float32))
            results.append(out.tobytes())
        found[name] = zlib.crc32(results[0]) if all(map(results[0].startswith, results)) else None
    return found


@cache
def _noise() -> bytes:
    """numpy does not promise the same random numbers from release to release."""
    return hashlib.shake_128().digest(2 * _ROWS[0] * _INPUTS)


def _numbers(rows: int, columns: int, dtype: str, skipped: int = 0) -> HostArray:
    return np.frombuffer(_noise(), dtype, rows * columns, skipped).reshape(rows, columns)


def _floats(rows: int) -> HostArray:
    """The second row gives the largest sums, and the third has the largest integers."""
    values = _numbers(rows, _INPUTS, "int16").astype(np.float32)
    values[1], values[2, ::64] = -1000, 2**20
    return values


def _quantized(encoding: Encoding) -> QuantizedRows:
    top, runs = 2**encoding.bits - 1, encoding.runs(_INPUTS)
    codes = _numbers(_OUTPUTS, _INPUTS, "uint8") & top
    codes[0], codes[1] = 0, top
    small = _numbers(_OUTPUTS, encoding.blocks(_INPUTS), "uint8") & 15
    scales = (small + 1).astype(np.float16) if encoding.scale_type == "float16" else small + 120
    arrays: dict[str, Any] = {"scales": scales.view(SCALE_TYPES[encoding.scale_type])}
    if encoding.offsets:
        arrays["offsets"] = -scales[::-1]
    if encoding.zero_points:
        arrays["zero_points"] = _numbers(_OUTPUTS, runs, "uint8", 1) & top
    if encoding.block:
        factors = _numbers(_OUTPUTS, runs, "int8", 2) >> 8 - encoding.factor_bits
        if encoding.offsets:
            factors = factors & 2**encoding.factor_bits - 1
            arrays["offset_factors"] = factors[::-1]
        arrays["factors"] = factors
    return QuantizedRows(encoding, codes, **arrays)
