"""Finds the 16-bit matrices that 12 bits would serve badly, from a sample of each one's rows.

A run of 64 weights is rounded in steps that its largest sets. That alone does no harm: while the
inputs are of one size, the error is less than that of rounding them to bfloat16, whatever the
weights. It is more where a column's weights are far smaller than their runs' largest, and its input
as much larger. Inputs are not known here, so every column is taken to count as much as any other.

Every sum has a fixed order, so every processor finds the same matrices.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from engine_core.backends.interface import widened
from engine_core.models.tensor_sources import SourceTensor

_RUN = 64
_PLACES, _ROWS_AT_A_PLACE = 16, 4

# Of `coarseness`. Normal weights have 7, and at 140 the error is that of bfloat16 inputs.
_LIMIT = 256
# So that a few columns which training has left unused, and near zero, do not decide it.
_MOST_OF_A_COLUMN = 64 * _LIMIT

# A layer's experts share one format, and so do the shards of a table.
_NUMBER = re.compile(r"(?<=experts\.)\d+|(?<=shard_)\d+")


def find_outliers(tensors: Mapping[str, SourceTensor]) -> list[str]:
    """The names of the matrices to keep exact."""
    alike = defaultdict(list)
    for name, tensor in tensors.items():
        is_matrix = len(tensor.shape) == 2 and tensor.shape[0] >= _PLACES and tensor.shape[1]
        if is_matrix and tensor.stored_type in ("BF16", "F16"):
            alike[_NUMBER.sub("", name)].append(name)
    return sorted(
        name
        for names in alike.values()
        if math.fsum(coarseness(tensors[each]) for each in names) > _LIMIT * len(names)
        for name in names
    )


def coarseness(matrix: SourceTensor) -> float:
    """The mean over its columns of (the largest weights of their runs / their own weights)²."""
    height, width = matrix.shape
    starts = (height * place // _PLACES for place in range(_PLACES))
    count = min(_ROWS_AT_A_PLACE, height // _PLACES)
    sample = [widened(matrix.read_rows(first, first + count)) for first in starts]
    with np.errstate(all="ignore"):  # a NaN counts for nothing here, and shows in the results
        squares = np.square(np.concatenate(sample).astype(np.float32), dtype=np.float64)
        peaks = np.maximum.reduceat(squares, np.arange(0, width, _RUN), axis=1)
        ratios = peaks.sum(axis=0).repeat(_RUN)[:width] / squares.sum(axis=0)
    return math.fsum(np.nan_to_num(ratios.clip(max=_MOST_OF_A_COLUMN)).tolist()) / width
