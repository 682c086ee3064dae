"""Some rows of quantized weights, on their way from a file to a backend."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine_core.backends.interface.encodings import SCALE_TYPES, Encoding
from engine_core.backends.interface.tensors import HostArray

_OF_RUNS = ("zero_points", "factors", "offset_factors")
_OF_BLOCKS = ("scales", "offsets")
_OF_ROWS = ("codes", *_OF_RUNS, *_OF_BLOCKS, "row_scales")


@dataclass(frozen=True, slots=True, eq=False)
class QuantizedRows:
    """It has exactly the arrays that its encoding calls for. They may be views of any strides."""

    encoding: Encoding
    codes: NDArray[np.uint8]  # [rows, inputs], one a byte
    scales: HostArray  # [rows, blocks], of the encoding's scale type
    offsets: HostArray | None = None  # like the scales
    factors: NDArray[np.int8] | None = None  # [rows, runs]
    offset_factors: NDArray[np.int8] | None = None  # [rows, runs]
    zero_points: NDArray[np.uint8] | None = None  # [rows, runs]
    row_scales: NDArray[np.float32] | None = None  # [rows]
    order: NDArray[np.int32] | None = None  # [inputs]: the input that each column of codes takes
    column_scales: NDArray[np.float32] | None = None  # [inputs], by column of codes

    def __post_init__(self) -> None:
        encoding, (rows, inputs) = self.encoding, self.codes.shape
        runs, blocks = (rows, encoding.runs(inputs)), (rows, encoding.blocks(inputs))
        scale_type = SCALE_TYPES[encoding.scale_type]
        for name, wanted, shape, dtype in (
            ("codes", True, (rows, inputs), np.uint8),
            ("scales", True, blocks, scale_type),
            ("offsets", encoding.offsets, blocks, scale_type),
            ("factors", encoding.block, runs, np.int8),
            ("offset_factors", encoding.block and encoding.offsets, runs, np.int8),
            ("zero_points", encoding.zero_points, runs, np.uint8),
            ("row_scales", encoding.row_scales, (rows,), np.float32),
            ("order", encoding.ordered, (inputs,), np.int32),
            ("column_scales", encoding.column_scales, (inputs,), np.float32),
        ):
            array = getattr(self, name)
            found = None if array is None else (array.shape, array.dtype)
            expected = (shape, np.dtype(dtype)) if wanted else None
            if found != expected:
                raise ValueError(f"The {name} of {encoding} should be {expected}, not {found}.")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | NDArray[np.integer[Any]]) -> QuantizedRows:
        return replace(self, **{name: array[rows] for name, array in self._arrays(_OF_ROWS)})

    def can_cut(self, first: int, end: int) -> bool:
        """Whether those inputs can stand alone: they are whole blocks, and in their own order."""
        encoding, inputs = self.encoding, self.shape[1]
        if (first, end) == (0, inputs):
            return True
        steps = (encoding.block or encoding.run or 1, encoding.rotation or 1)
        whole = all(edge == inputs or edge % step == 0 for edge in (first, end) for step in steps)
        return whole and not encoding.ordered

    def columns(self, first: int, end: int) -> QuantizedRows:
        if not self.can_cut(first, end):
            raise ValueError(f"Weights in {self.encoding} cannot be cut at {first} and {end}.")
        cut: dict[str, Any] = {"codes": self.codes[:, first:end]}
        run = self.encoding.run or self.shape[1]
        for names, step in ((_OF_RUNS, run), (_OF_BLOCKS, self.encoding.block or run)):
            for name, array in self._arrays(names):
                cut[name] = array[:, first // step : -(-end // step)]
        if self.column_scales is not None:
            cut["column_scales"] = self.column_scales[first:end]
        return replace(self, **cut)

    @staticmethod
    def concatenate(pieces: Sequence[QuantizedRows]) -> QuantizedRows:
        """The rows of pieces of one matrix, which share an encoding and a transform of inputs."""
        joined: dict[str, Any] = {
            name: np.concatenate([getattr(piece, name) for piece in pieces])
            for name, _ in pieces[0]._arrays(_OF_ROWS)
        }
        return replace(pieces[0], **joined)

    def dequantize(self) -> NDArray[np.float32]:
        """The weights, by the inputs as a model has them. Each operation rounds to float32."""
        encoding, inputs = self.encoding, self.shape[1]

        def of_runs(blocks: HostArray, factors: HostArray | None) -> HostArray:
            wide = blocks.astype(np.float32)
            if factors is None:
                return wide
            return wide.repeat(encoding.block // encoding.run, 1)[:, : factors.shape[1]] * factors

        def of_inputs(runs: HostArray) -> HostArray:
            return runs.repeat(encoding.run, 1)[:, :inputs] if encoding.run else runs

        if encoding.table:
            weights = np.array(encoding.table, np.float32)[self.codes]
        else:
            weights = self.codes.astype(np.float32)
            weights -= encoding.zero if self.zero_points is None else of_inputs(self.zero_points)
        steps = of_runs(self.scales, self.factors)
        if self.row_scales is not None:
            steps = getattr(np, str(encoding.row_scales))(steps, self.row_scales[:, None])
        weights *= of_inputs(steps)
        if self.offsets is not None:
            weights += of_inputs(of_runs(self.offsets, self.offset_factors))
        if encoding.rotation:
            weights = rotate(weights, encoding.rotation)
        if self.column_scales is not None:
            weights *= self.column_scales
        return weights if self.order is None else weights[:, self.order.argsort()]

    def _arrays(self, names: Sequence[str]) -> list[tuple[str, Any]]:
        return [(name, array) for name in names if (array := getattr(self, name)) is not None]


def rotate(rows: NDArray[np.float32], size: int) -> NDArray[np.float32]:
    """An encoding's rotation, which is its own inverse. `size` is a power of two."""
    result, apart = rows, 1
    while apart < size:
        pairs = result.reshape(-1, 2, apart)
        result = np.stack([pairs[:, 0] + pairs[:, 1], pairs[:, 0] - pairs[:, 1]], axis=1)
        apart *= 2
    return result.reshape(rows.shape) * np.float32(1 / math.sqrt(size))


def widened(weights: HostArray | QuantizedRows) -> HostArray:
    return weights.dequantize() if isinstance(weights, QuantizedRows) else weights
