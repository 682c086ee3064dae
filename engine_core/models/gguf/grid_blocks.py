"""The IQ1, IQ2 and IQ3 types, whose blocks pick each four or eight weights from a grid of points.

The points of one grid use at most eight magnitudes, and each run has an odd factor. So a type is
held exactly by 4-bit codes into a table: a magnitude's number, plus 8 for a minus sign. The grids
are the `gguf` package's.
"""

from functools import cache

import numpy as np
from gguf import quants

from engine_core.backends.interface import Encoding, HostArray
from engine_core.models.gguf.blocks import HALF, Arrays, BlockType, record, spread

_BYTES = np.arange(256, dtype=np.uint8)
# For each byte of signs, the sign bits of eight codes as one word.
_SIGNS = (np.unpackbits(_BYTES, bitorder="little") << 3).view(np.uint64)
# Where only seven signs are stored, the eighth makes the count of minus signs even.
_EVEN_SIGNS = _SIGNS[_BYTES[:128] | np.unpackbits(_BYTES[:128, None], 1).sum(1) % 2 << 7]

# In IQ1 a point has -1, 0 or 1, and is then moved by an eighth: up, or down if its bit is set.
_TERNARY = (-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0)


@cache
def _points(name: str) -> HostArray:
    """The numbers of each point's magnitudes, as one word."""
    kind = getattr(quants, name)
    kind.init_grid()
    numbers: HostArray = np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape)).astype(
        np.uint8
    )
    return numbers.view(f"u{kind.grid_shape[1]}").reshape(-1)


def _arrays(name: str, points: HostArray, signs: HostArray, factors: HostArray) -> Arrays:
    """`signs` has a word for each eight weights, and a stored factor f means 2f + 1."""
    codes = _points(name).take(points).view(np.uint64) | signs
    return {"codes": codes.view(np.uint8), "factors": (2 * factors + 1).astype(np.int8)}


def _fields(words: HostArray, bits: int) -> HostArray:
    """The lowest four fields of each word."""
    fields: HostArray = words[..., None] >> np.arange(4, dtype=words.dtype) * bits & 2**bits - 1
    return fields.reshape(len(words), -1)


def _above_bytes(low: HostArray, high: HostArray) -> HostArray:
    points: HostArray = low | high.astype(np.uint16) << 8
    return points


def _iq2_xxs(blocks: HostArray) -> Arrays:
    points, words = blocks["runs"][..., 0].copy().view(np.uint8), blocks["runs"][..., 1]
    signs = _EVEN_SIGNS.take(_fields(words, 7))
    return _arrays("IQ2_XXS", points, signs, words >> 28) | {"scales": blocks["scale"]}


def _iq2_xs(blocks: HostArray) -> Arrays:
    words, factors = blocks["words"], spread(blocks["factors"], 4, 1)
    signs = _EVEN_SIGNS.take(words >> 9)
    return _arrays("IQ2_XS", words & 511, signs, factors) | {"scales": blocks["scale"]}


def _iq2_s(blocks: HostArray) -> Arrays:
    points = _above_bytes(blocks["low"], spread(blocks["high"], 2, 1))
    signs, factors = _SIGNS.take(blocks["signs"]), spread(blocks["factors"], 4, 1)
    return _arrays("IQ2_S", points, signs, factors) | {"scales": blocks["scale"]}


def _iq3_xxs(blocks: HostArray) -> Arrays:
    signs, factors = _EVEN_SIGNS.take(_fields(blocks["words"], 7)), blocks["words"] >> 28
    return _arrays("IQ3_XXS", blocks["low"], signs, factors) | {"scales": blocks["scale"]}


def _iq3_s(blocks: HostArray) -> Arrays:
    points = _above_bytes(blocks["low"], spread(blocks["high"], 1, 1))
    signs, factors = _SIGNS.take(blocks["signs"]), spread(blocks["factors"], 4, 1)
    return _arrays("IQ3_S", points, signs, factors) | {"scales": blocks["scale"]}


def _iq1_s(blocks: HostArray) -> Arrays:
    words = blocks["words"]
    points, downs = _above_bytes(blocks["low"], _fields(words, 3)), (words >> 15).repeat(4, 1)
    arrays = _arrays("IQ1_S", points, _SIGNS.take(downs * 255), words >> 12 & 7)
    return arrays | {"scales": blocks["scale"]}


def _iq1_m(blocks: HostArray) -> Arrays:
    words, high = blocks["words"], spread(blocks["high"], 4, 1)
    points, downs = _above_bytes(blocks["low"], high & 7), high >> 3
    scales = np.bitwise_or.reduce(words >> 12 << np.arange(0, 16, 4, dtype=np.uint16), axis=1)
    arrays = _arrays("IQ1_S", points, _SIGNS.take(downs * 255), _fields(words, 3))
    return arrays | {"scales": scales}


def _encoding(name: str, run: int, divisor: int) -> Encoding:
    levels: tuple[int, ...] = _TERNARY
    if not name.startswith("IQ1"):
        magnitudes = (*getattr(quants, name).grid_map, *[0] * 8)[:8]
        levels = (*magnitudes, *(-each for each in magnitudes))
    table = tuple(level / divisor for level in levels)
    return Encoding(f"{name} in 4 bits", 4, run, table=table, block=256, factor_bits=6)


GRID_TYPES = {
    name: BlockType(_encoding(name, run, divisor), fields, unpack)
    for name, run, divisor, fields, unpack in (
        ("IQ1_S", 32, 8, record(scale=HALF, low=32, words="(8,)<u2"), _iq1_s),
        ("IQ1_M", 16, 8, record(low=32, high=16, words="(4,)<u2"), _iq1_m),
        ("IQ2_XXS", 32, 8, record(scale=HALF, runs="(8,2)<u4"), _iq2_xxs),
        ("IQ2_XS", 16, 8, record(scale=HALF, words="(32,)<u2", factors=8), _iq2_xs),
        ("IQ2_S", 16, 8, record(scale=HALF, low=32, signs=32, high=8, factors=8), _iq2_s),
        ("IQ3_XXS", 32, 4, record(scale=HALF, low=64, words="(8,)<u4"), _iq3_xxs),
        ("IQ3_S", 32, 1, record(scale=HALF, low=64, high=8, signs=32, factors=4), _iq3_s),
    )
}
