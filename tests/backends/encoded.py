"""Random weights in each encoding, for tests and benchmarks."""

from dataclasses import replace

import numpy as np

from engine_core.backends.interface import Encoding, QuantizedRows, encodings
from engine_core.backends.interface.encodings import SCALE_TYPES, fp8, integers, nvfp4

ENCODINGS = {
    **encodings.GGUF_ENCODINGS,
    "MXFP4-A16": encodings.MXFP4_A16,
    "W2": integers(2, 16, "float16", zero_points=True),
    "W3": integers(3, 32, "bfloat16", zero_points=True),
    "W4": integers(4, 64, "bfloat16"),
    "W4-ordered": integers(4, 128, "float16", zero_points=True, ordered=True),
    "W4-by-row": integers(4, 0, "float16", zero_points=True),
    "W7-long-runs": integers(7, 384, "float16"),
    "W8": integers(8, 128, "float32", zero_points=True),
    "W8-by-row": integers(8, 0, "bfloat16"),
    "FP8": fp8(128, "float32"),
    "FP8-by-row": fp8(0, "bfloat16"),
    "NVFP4-times": nvfp4("multiply"),
    "NVFP4-over": nvfp4("divide"),
    "Q4_K-A16": replace(encodings.Q4_K, input_bits=16),
    "Q4_K-transformed": replace(encodings.Q4_K, ordered=True, column_scales=True, rotation=64),
    "no-kernel": Encoding("runs of 24", 4, 24, zero=8),
}


def random_rows(random, encoding, outputs, inputs):
    """The weights are of the order of 1. The first two rows have extreme codes and factors."""
    runs, blocks = (outputs, encoding.runs(inputs)), (outputs, encoding.blocks(inputs))
    levels = np.array(encoding.table or np.arange(2**encoding.bits))
    codes = random.integers(0, len(levels), (outputs, inputs), np.uint8)
    codes[:1], codes[1:2] = levels.argmax(), levels.argmin()
    arrays, size = {}, 2 / np.ptp(levels) / 2**encoding.factor_bits
    if encoding.row_scales:
        arrays["row_scales"] = random.uniform(0.5, 2, outputs).astype(np.float32)

    def scales(size):
        signs = 1 if encoding.scale_type.startswith("float8") else random.choice([-1, 1], blocks)
        values = signs * size * random.uniform(0.2, 2, blocks)
        return values.astype(SCALE_TYPES[encoding.scale_type])

    def factors():
        least = 0 if encoding.offsets else -(2 ** (encoding.factor_bits - 1))
        values = least + random.integers(0, 2**encoding.factor_bits, runs)
        values[:2] = least or 2**encoding.factor_bits - 1
        return values.astype(np.int8)

    if encoding.offsets:
        arrays["offsets"] = scales(1 / 2**encoding.factor_bits)
    if encoding.block:
        arrays["factors"] = factors()
        arrays["offset_factors"] = factors() if encoding.offsets else None
    if encoding.zero_points:
        arrays["zero_points"] = random.integers(0, len(levels), runs, np.uint8)
    if encoding.ordered:
        arrays["order"] = random.permutation(inputs).astype(np.int32)
    if encoding.column_scales:
        arrays["column_scales"] = 2 ** random.integers(-2, 3, inputs).astype(np.float32)
    return QuantizedRows(encoding, codes, scales(size), **arrays)
