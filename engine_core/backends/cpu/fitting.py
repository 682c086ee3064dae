"""Rounds floats to an encoding, by the search in kernels/fitting.cpp."""

import numpy as np

from engine_core.backends.batch import Floats
from engine_core.backends.cpu.launcher import Launcher
from engine_core.backends.interface import Encoding, QuantizedRows


def fit(
    launcher: Launcher, weights: Floats, encoding: Encoding, column_scales: Floats
) -> QuantizedRows:
    if (encoding.run, encoding.block, encoding.factor_bits, encoding.offsets) != (32, 256, 6, True):
        raise ValueError(f"Weights cannot be rounded to {encoding}.")
    rows, inputs = weights.shape
    codes = np.empty((rows, inputs), np.uint8)
    scales, offsets = np.empty((2, rows, encoding.blocks(inputs)), np.float16)
    factors, offset_factors = np.empty((2, rows, encoding.runs(inputs)), np.int8)
    out = (codes, scales, offsets, factors, offset_factors)
    source = np.ascontiguousarray(weights)
    launcher.launch(
        launcher.kernels.fit(source, encoding.bits, encoding.rotation, column_scales, out)
    )
    return QuantizedRows(encoding, *out, column_scales=column_scales)
