"""AWQ and GPTQ, which store a matrix as [inputs, outputs], with its codes packed into 32-bit words.

tensor    GPTQ                            AWQ
qweight   [inputs * bits / 32, outputs]   [inputs, outputs / 8]
qzeros    [groups, outputs * bits / 32]   [groups, outputs / 8]
scales    [groups, outputs]               [groups, outputs]
g_idx     [inputs]: each input's group
"""

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from engine_core.backends.interface import HostArray, QuantizedRows
from engine_core.backends.interface.encodings import integers
from engine_core.models.quantized.stored import (
    FLOATS,
    SCALE_NAMES,
    Module,
    QuantizedTensor,
    read,
    read_lines,
    unpack,
    words,
)
from engine_core.models.tensor_sources import StoredTensor

# An output's codes lie all through its tensor. So one pass over the file gathers those of several
# runs of rows, each of about so many weights.
_RUNS_IN_PASS, _RUN_WEIGHTS = 32, 2**21
_WORDS_IN_READ = 2**20

_AWQ_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # of a word's eight outputs


@dataclass(frozen=True)
class _InputMajor(QuantizedTensor):
    outputs_in_word: ClassVar[int]

    @abstractmethod
    def _unpack(self, columns: HostArray) -> NDArray[np.uint8]:
        """Some columns of `qweight`, as [outputs, inputs]."""

    @abstractmethod
    def _zeros(self, packed: HostArray) -> NDArray[np.uint8]:
        """All of `qzeros`, as [outputs, groups]."""

    def read_rows(self, first: int, end: int) -> QuantizedRows:
        [(_, rows)] = self._in_one_pass([(first, end)])
        return rows

    def runs(self) -> Iterator[tuple[int, QuantizedRows]]:
        outputs, inputs = self.shape
        step = 64 * math.ceil(_RUN_WEIGHTS / 64 / inputs)
        ranges = list(pairwise([*range(0, outputs, step), outputs]))
        for start in range(0, len(ranges), _RUNS_IN_PASS):
            yield from self._in_one_pass(ranges[start : start + _RUNS_IN_PASS])

    def _in_one_pass(self, ranges: list[tuple[int, int]]) -> Iterator[tuple[int, QuantizedRows]]:
        assert self.zero_points
        each, scales = self.outputs_in_word, read(self.scales).T
        zeros, start = self._zeros(read(self.zero_points)), ranges[0][0] // each
        columns = _read_columns(self.codes, start, -(-ranges[-1][1] // each))
        for first, end in ranges:
            codes = self._unpack(columns[:, first // each - start : -(-end // each) - start])
            codes = codes[first % each :][: end - first]
            yield first, self._rows(codes, scales[first:end], zero_points=zeros[first:end])


@dataclass(frozen=True)
class _Awq(_InputMajor):
    outputs_in_word = 8

    def _unpack(self, columns: HostArray) -> NDArray[np.uint8]:
        lines = np.ascontiguousarray(columns.T)
        codes = np.stack([(lines >> shift).astype(np.uint8) for shift in _AWQ_SHIFTS], axis=1)
        codes &= 15
        return codes.reshape(-1, len(columns))

    def _zeros(self, packed: HostArray) -> NDArray[np.uint8]:
        return self._unpack(packed)


@dataclass(frozen=True)
class _Gptq(_InputMajor):
    outputs_in_word = 1
    lessened_zeros: str | None
    symmetric: bool

    def _unpack(self, columns: HostArray) -> NDArray[np.uint8]:
        return unpack(columns.T, self.format.bits, self.shape[1])

    def _zeros(self, packed: HostArray) -> NDArray[np.uint8]:
        bits, outputs = self.format.bits, self.shape[0]
        if self.lessened_zeros == "by word" and 32 % bits == 0:
            zeros = unpack(packed + 0xFFFFFFFF // (2**bits - 1), bits, outputs)
        else:
            zeros = unpack(packed, bits, outputs) + np.uint8(bool(self.lessened_zeros))
            zeros &= 2**bits - 1
        # The model would load and write nonsense.
        if self.symmetric and abs(int(zeros[0, 0]) - 2 ** (bits - 1)) == 1 and not np.ptp(zeros):
            other = "gptq_v2" if self.lessened_zeros else "gptq"
            self._refuse(
                f"sym is true, but every zero point is {zeros[0, 0]} and not {2 ** (bits - 1)}. "
                f"The config's checkpoint_format should probably be {other!r}"
            )
        return zeros.T


def take_awq(module: Module) -> QuantizedTensor:
    codes, zeros, scales = _take_all(module)
    shape = (8 * codes.shape[1], codes.shape[0])
    run = module.block(scales, scales.shape[::-1], shape).inputs
    module.expect(scales, scales.shape[0], shape[0])
    module.expect(zeros, scales.shape[0], codes.shape[1])
    format = integers(4, run, SCALE_NAMES[scales.stored_dtype], zero_points=True)
    return _Awq(f"{module.prefix}weight", shape, format, codes, scales, zeros, None)


def take_gptq(module: Module) -> QuantizedTensor:
    codes, zeros, scales = _take_all(module)
    outputs, recipe = codes.shape[1], module.recipe
    module.expect(scales, zeros.shape[0], outputs)
    bits = module.bits(zeros, outputs)
    inputs = codes.shape[0] * 32 // bits
    if "g_idx" in module:  # the last word may be padded
        inputs = max(module.left[f"{module.prefix}g_idx"].shape, default=1) or 1
        module.expect(codes, words(inputs, bits), outputs)
    run = module.block(scales, scales.shape[::-1], (outputs, inputs)).inputs
    groups, scale_type = module.take_groups("g_idx", inputs, run), SCALE_NAMES[scales.stored_dtype]
    # Even with `sym`, GPTQModel may fall back on other zero points for an expert that saw no data.
    format = integers(bits, run, scale_type, zero_points=True, ordered=groups is not None)
    return _Gptq(
        *(f"{module.prefix}weight", (outputs, inputs), format, codes, scales, zeros, groups),
        lessened_zeros=recipe.lessened_zeros,
        symmetric=all(scheme.symmetric for scheme in recipe.schemes),
    )


def _take_all(module: Module) -> tuple[StoredTensor, StoredTensor, StoredTensor]:
    codes, zeros = module.take("qweight", ["I32"], 2), module.take("qzeros", ["I32"], 2)
    return codes, zeros, module.take("scales", FLOATS, 2)


def _read_columns(tensor: StoredTensor, first: int, end: int) -> HostArray:
    height, width = tensor.shape
    columns, step = np.empty((height, end - first), np.int32), max(1, _WORDS_IN_READ // width)
    for at in range(0, height, step):
        lines = read_lines(tensor, at, min(at + step, height), width)
        columns[at : at + step] = lines[:, first:end]
    return columns
