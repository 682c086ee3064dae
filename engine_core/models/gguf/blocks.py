"""GGUF's block types, unpacked into `QuantizedRows` with their values unchanged.

A block holds 32 to 256 adjacent weights of one row. Each type is a record of fields, and a function
from such records to the arrays of its encoding. Types that have no encoding of their own take the
smallest one that holds them exactly.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from engine_core.backends.interface import Encoding, HostArray, QuantizedRows, encodings

Arrays = dict[str, HostArray]  # of `QuantizedRows`, with a row for each block


class BlockType(NamedTuple):
    encoding: Encoding
    record: np.dtype[Any]
    unpack_blocks: Callable[[HostArray], Arrays]

    def unpack(self, rows: HostArray, scale: float = 1.0) -> QuantizedRows:
        """From the bytes of whole rows. `scale` is the tensor's own, if its encoding has one."""
        blocks = self.unpack_blocks(rows.reshape(-1).view(self.record))
        arrays: dict[str, Any] = {
            name: np.ascontiguousarray(each).reshape(len(rows), -1) for name, each in blocks.items()
        }
        arrays["scales"] = arrays["scales"].view(encodings.SCALE_TYPES[self.encoding.scale_type])
        if self.encoding.row_scales:
            arrays["row_scales"] = np.full(len(rows), scale, np.float32)
        return QuantizedRows(self.encoding, **arrays)


def record(**fields: int | str) -> np.dtype[Any]:
    """Each field is a count of bytes, or one of numpy's types."""
    return np.dtype(
        [(name, f"({kind},)u1" if isinstance(kind, int) else kind) for name, kind in fields.items()]
    )


def spread(packed: HostArray, bits: int, stride: int) -> HostArray:
    """Gives each field of `bits` bits its own byte, for [blocks, bytes].

    Each `stride` bytes hold as many adjacent values in their lowest fields, the next `stride`
    values in the fields above those, and so on.
    """
    packed = np.ascontiguousarray(packed)
    # Arithmetic on whole arrays, and copying a run as one item, are several times faster in numpy
    # than arithmetic on short runs.
    run = np.dtype(f"u{stride}" if stride in (1, 2, 4, 8) else f"V{stride}")
    values = np.empty((packed.size // stride, 8 // bits), run)
    for index in range(8 // bits):
        field = packed >> (index * bits)
        field &= 2**bits - 1
        values[:, index] = field.reshape(-1).view(run)
    return values.view(np.uint8).reshape(len(packed), -1)


def _joined(low: HostArray, high: HostArray, low_bits: int) -> HostArray:
    high *= 2**low_bits
    low |= high
    return low


def _plain(blocks: HostArray) -> Arrays:
    """Blocks of 32 with 4 bits in `low`, and perhaps a fifth bit and an offset."""
    fields = blocks.dtype.names or ()
    arrays = {"codes": spread(blocks["low"], 4, 16), "scales": blocks["scale"]}
    if "high" in fields:
        fifths = np.unpackbits(blocks["high"].reshape(-1), bitorder="little")
        _joined(arrays["codes"], fifths.reshape(-1, 32), 4)
    return arrays | ({"offsets": blocks["offset"]} if "offset" in fields else {})


def _q8_0(blocks: HostArray) -> Arrays:
    codes = blocks["codes"].copy()
    codes ^= 128
    return {"codes": codes, "scales": blocks["scale"]}


def _with_minimums(blocks: HostArray, codes: HostArray, factors: HostArray) -> Arrays:
    """A block's `factors` are those of its scale, and then those of its minimum."""
    of_scale, of_minimum = np.hsplit(factors.view(np.int8), 2)
    scaled = {"codes": codes, "scales": blocks["scale"], "factors": of_scale}
    return scaled | {"offsets": -blocks["minimum"], "offset_factors": of_minimum}


def _q2_k(blocks: HostArray) -> Arrays:
    return _with_minimums(blocks, spread(blocks["low"], 2, 32), spread(blocks["factors"], 4, 16))


def _q3_k(blocks: HostArray) -> Arrays:
    codes = _joined(spread(blocks["low"], 2, 32), spread(blocks["high"], 1, 32), 2)
    factors = _joined(spread(blocks["factors"], 4, 8), spread(blocks["high_factors"], 2, 4), 4)
    return {"codes": codes, "scales": blocks["scale"], "factors": factors.view(np.int8) - 32}


def _q4_k(blocks: HostArray) -> Arrays:
    """Q5_K too. The first four runs' factors have a byte each, whose spare bits top the nibbles
    of the last four's."""
    codes = spread(blocks["low"], 4, 32)
    if "high" in (blocks.dtype.names or ()):
        _joined(codes, spread(blocks["high"], 1, 32), 4)
    of_scale, of_minimum, nibbles = np.ascontiguousarray(blocks["factors"].T)  # four bytes a word
    factors = np.empty((len(blocks), 4), "<u4")
    for half, early in enumerate((of_scale, of_minimum)):
        factors[:, 2 * half] = early & 0x3F3F3F3F
        factors[:, 2 * half + 1] = (nibbles >> 4 * half) & 0x0F0F0F0F | (early >> 2) & 0x30303030
    return _with_minimums(blocks, codes, factors)


def _q6_k(blocks: HostArray) -> Arrays:
    codes = _joined(spread(blocks["low"], 4, 64), spread(blocks["high"], 2, 32), 4)
    return {"codes": codes, "scales": blocks["scale"], "factors": blocks["factors"].view(np.int8)}


def _iq4_xs(blocks: HostArray) -> Arrays:
    factors = _joined(spread(blocks["factors"], 4, 1), spread(blocks["high_factors"], 2, 1), 4)
    return _plain(blocks) | {"factors": factors.view(np.int8) - 32}


def _nvfp4(blocks: HostArray) -> Arrays:
    scales = blocks["scales"] & 127  # they have no sign, and the code of NaN means 0
    return {"codes": spread(blocks["low"], 4, 8), "scales": scales * (scales != 127)}


def _ternary(blocks: HostArray, codes: HostArray) -> Arrays:
    """As Q2_K, with an offset of minus the scale."""
    scales, ones = blocks["scale"], np.ones((len(blocks), 16), np.int8)
    scaled = {"codes": codes, "scales": scales, "factors": ones}
    return scaled | {"offsets": -scales, "offset_factors": ones}


def _tq1_0(blocks: HostArray) -> Arrays:
    """A byte is a fraction of 256, and its first few digits in base 3 are codes."""
    digits = [
        ((blocks[field] * 3**place).astype(np.uint16) * 3 >> 8).astype(np.uint8)
        for field, places in (("first", 5), ("second", 5), ("third", 4))
        for place in range(places)
    ]
    return _ternary(blocks, np.hstack(digits))


def _tq2_0(blocks: HostArray) -> Arrays:
    return _ternary(blocks, spread(blocks["low"], 2, 32))


HALF = "<f2"
_TWO_SCALES = {"scale": HALF, "minimum": HALF, "factors": "(3,)<u4"}

BLOCK_TYPES = {
    "Q4_0": BlockType(encodings.Q4_0, record(scale=HALF, low=16), _plain),
    "Q4_1": BlockType(encodings.Q4_1, record(scale=HALF, offset=HALF, low=16), _plain),
    "Q5_0": BlockType(encodings.Q5_0, record(scale=HALF, high=4, low=16), _plain),
    "Q5_1": BlockType(encodings.Q5_1, record(scale=HALF, offset=HALF, high=4, low=16), _plain),
    "Q8_0": BlockType(encodings.Q8_0, record(scale=HALF, codes=32), _q8_0),
    "Q2_K": BlockType(encodings.Q2_K, record(factors=16, low=64, scale=HALF, minimum=HALF), _q2_k),
    "Q3_K": BlockType(
        encodings.Q3_K, record(high=32, low=64, factors=8, high_factors=4, scale=HALF), _q3_k
    ),
    "Q4_K": BlockType(encodings.Q4_K, record(**_TWO_SCALES, low=128), _q4_k),
    "Q5_K": BlockType(encodings.Q5_K, record(**_TWO_SCALES, high=32, low=128), _q4_k),
    "Q6_K": BlockType(encodings.Q6_K, record(low=128, high=64, factors=16, scale=HALF), _q6_k),
    "IQ4_NL": BlockType(encodings.IQ4_NL, record(scale=HALF, low=16), _plain),
    "IQ4_XS": BlockType(
        encodings.IQ4_XS, record(scale=HALF, high_factors=2, factors=4, low=128), _iq4_xs
    ),
    "MXFP4": BlockType(encodings.MXFP4, record(scale=1, low=16), _plain),
    "NVFP4": BlockType(encodings.nvfp4("multiply"), record(scales=4, low=32), _nvfp4),
    "TQ1_0": BlockType(encodings.Q2_K, record(first=32, second=16, third=4, scale=HALF), _tq1_0),
    "TQ2_0": BlockType(encodings.Q2_K, record(low=64, scale=HALF), _tq2_0),
}
