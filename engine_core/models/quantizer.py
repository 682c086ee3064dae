"""Quantizes a tensor to 4 or 5 bits as its rows arrive, from nothing but the tensor itself.

Training leaves small weights in the columns whose inputs are large, and there an error costs most.
So small columns are scaled up to the size of the others, and their inputs down. A rotation then
spreads any weight that stands out over its neighbours, and the backend rounds the result.

What is written depends on the tensor's values alone, and not on the runs in which they come.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine_core.backends.interface import Backend, Encoding, HostArray
from engine_core.backends.interface.encodings import Q4_K, Q5_K
from engine_core.models.formats import convert

Write = Callable[[int, Any], None]
"""It takes quantized rows if its slot's format is an encoding, and floats otherwise."""

_ENCODINGS = {"int4": Q4_K, "int5": Q5_K}
_ROTATION = 64
_LEAST_COLUMN_SCALE = 1 / 32

# Columns are measured on a few hundred rows, spread over as many as memory allows to be held back.
_MEASURED_ROWS = 256
_HELD_WEIGHTS = 2**25
_RUN = 2**21  # weights that are widened at once


def encoding_of(format: str | Encoding, inputs: int) -> str | Encoding:
    """What a backend is asked to hold. Any format but "int4" and "int5" stands for itself."""
    if not isinstance(format, str) or format not in _ENCODINGS:
        return format
    rotation = 0 if inputs % _ROTATION else _ROTATION
    return replace(_ENCODINGS[format], name=format, column_scales=True, rotation=rotation)


def row_writer(
    backend: Backend[Any], format: str | Encoding, shape: tuple[int, int], write: Write
) -> Write:
    """Takes a tensor's rows in order, and gives `write` what a matrix of that format takes."""
    if isinstance(format, Encoding):
        return write
    if isinstance(encoding := encoding_of(format, shape[1]), Encoding):
        return _Quantizer(backend, encoding, shape[0], write).write
    return lambda first, rows: write(first, convert(rows, format))


def column_scales(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    """Each column's size as a fraction of the usual one, and at most 1.

    Sizes are averaged as square roots, because a column of small weights often has a few huge ones.
    """
    # The order of a sum follows the layout.
    roots: NDArray[np.float32] = np.sqrt(np.abs(rows, order="C")).sum(axis=0)
    usual = math.fsum(roots.tolist()) / len(roots)
    if not usual:
        return np.ones_like(roots)
    roots /= np.float32(usual)
    return np.clip(roots * roots, _LEAST_COLUMN_SCALE, 1, out=roots)


class _Quantizer:
    """Takes one tensor's rows in order. It may be given the tensor again, from its first row."""

    def __init__(
        self, backend: Backend[Any], encoding: Encoding, outputs: int, write: Write
    ) -> None:
        self._backend, self._encoding, self._outputs = backend, encoding, outputs
        self._write = write
        self._held: list[HostArray] = []
        self._scales: NDArray[np.float32] | None = None

    def write(self, first: int, rows: HostArray) -> None:
        if first == 0:
            self._held, self._scales = [], None
        end = first + len(rows)
        self._held.append(rows)
        if self._scales is None:
            needed = min(self._outputs, max(_HELD_WEIGHTS // rows.shape[1], 1))
            if end < needed:
                return
            self._scales = column_scales(self._sample(needed))
            first = 0
        held, scales, self._held = self._held, self._scales, []
        if end == self._outputs:
            self._scales = None  # a model with experts has tens of thousands of tensors
        step = max(_RUN // rows.shape[1], 1)
        for run in (each[at : at + step] for each in held for at in range(0, len(each), step)):
            weights = convert(run, self._encoding.name)
            self._write(first, self._backend.quantize(weights, self._encoding, scales))
            first += len(run)

    def _sample(self, count: int) -> NDArray[np.float32]:
        """Of the first `count` rows. An odd stride meets every place within a head."""
        stride, first, taken = count // _MEASURED_ROWS | 1, 0, []
        for run in self._held:
            taken.append(run[: count - first][-first % stride :: stride])
            first += len(run)
        return convert(np.concatenate(taken), self._encoding.name)
