"""Packed weights for the C++ kernels: matrices, their adapters, and experts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine_core.backends.batch import Batch, Floats
from engine_core.backends.cpu.launcher import Launcher
from engine_core.backends.cpu.layouts import Layout, as_bytes, layout_of, source_rows
from engine_core.backends.cpu.memory import Arena
from engine_core.backends.interface import (
    DTYPES,
    Clamp,
    Encoding,
    ExpertsShape,
    Format,
    HostArray,
    LowRank,
    MatrixShape,
    QuantizedRows,
    Routing,
    parts_of,
    widened,
)

if TYPE_CHECKING:
    from engine_core.backends.cpu._portable import _Panels, _Update

# `Format` and `Activation` in kernels.h.
FORMATS = {"float32": 0, "float16": 1, "bfloat16": 2, "int8": 3, "int12": 4}
ACTIVATIONS = {None: 0, "silu": 1, "gelu": 2, "gelu_tanh": 3, "relu": 4, "relu2": 5, "sigmoid": 6}

_PANEL = 16

_Source = tuple[NDArray[np.uint8] | None, ...]


class Arenas:
    """Adapters come and go, so they lie apart from the model, in chunks that can be freed."""

    def __init__(self, layout: str = "") -> None:
        self.matrices = Arena(256 * 2**20, layout)
        self.adapters = Arena(4 * 2**20)


class _Part(NamedTuple):
    first_output: int
    outputs: int
    format: str | Encoding
    layout: Layout | None  # None if it is filled from floats

    @property
    def held(self) -> int | Layout:
        """An encoding that no kernel can hold is widened."""
        return self.layout or FORMATS[self.format if isinstance(self.format, str) else "float32"]

    def source(self, rows: HostArray | QuantizedRows) -> tuple[_Source, int]:
        """The rows as bytes, and their type if they are floats."""
        if self.layout is None:
            floats = widened(rows)
            # An integer format takes any floats, since its kernel widens them faster than numpy.
            names = (name for name in (str(self.format), floats.dtype.name) if name in DTYPES)
            dtype = next(names, "float32")
            return (as_bytes(floats.astype(DTYPES[dtype], copy=False)),), FORMATS[dtype]
        if not isinstance(rows, QuantizedRows) or rows.encoding != self.format:
            given = rows.encoding if isinstance(rows, QuantizedRows) else rows.dtype
            raise ValueError(f"A matrix in {self.format} cannot take rows in {given}.")
        return source_rows(rows, self.layout), 0


def _lay_out(format: Format, outputs: int) -> list[_Part]:
    parts, first = [], 0
    for size, own in parts_of(format, outputs):
        parts.append(_Part(first, size, own, None if isinstance(own, str) else layout_of(own)))
        first += size
    return parts


class CpuMatrix:
    def __init__(
        self, launcher: Launcher, memory: Arenas, shape: MatrixShape, format: Format
    ) -> None:
        self._launcher, self._kernels = launcher, launcher.kernels
        self._memory, self._shape = memory, shape
        self._parts = _lay_out(format, shape.outputs)
        self._adapters: list[tuple[_Update, ...]] = []  # by slot
        parts = tuple((part.outputs, part.held) for part in self._parts)
        layout = (parts, shape.inputs, shape.gated)
        place = memory.matrices.take(self._kernels.matrix_bytes(*layout))
        if isinstance(shape.activation, Clamp):
            self.packed = (place, *layout, 0, shape.activation)
        else:
            self.packed = (place, *layout, ACTIVATIONS[shape.activation], Clamp(0, 0))

    @property
    def has_adapters(self) -> bool:
        return any(self._adapters)

    def write(self, first_output: int, weights: HostArray | QuantizedRows) -> None:
        if not 0 <= first_output <= self._shape.outputs - len(weights):
            raise ValueError(
                f"{len(weights)} rows at {first_output} do not fit {self._shape.outputs} outputs."
            )
        for index, part in enumerate(self._parts):
            start = part.first_output - first_output
            first, end = max(start, 0), min(start + part.outputs, len(weights))
            if first < end:
                source = part.source(weights[first:end])
                operation = self._kernels.pack(self.packed, index, first - start, *source)
                self._launcher.launch(operation)

    def adapt(self, slot: int, updates: Sequence[LowRank]) -> None:
        self._adapters += [()] * (slot + 1 - len(self._adapters))
        self._adapters[slot] = tuple(map(self._pack_update, updates))
        self._launcher.forget_recordings()

    def embed(
        self, batch: Batch, out: Floats, *, scale: float = 1.0, accumulate: bool = False
    ) -> None:
        self._launcher.launch(self._kernels.embed(self.packed, scale, accumulate, out), batch)

    def linear(
        self,
        x: Floats,
        out: Floats,
        *,
        bias: Floats | None = None,
        accumulate: bool = False,
        adapted: Batch | None = None,
    ) -> None:
        adapters = () if adapted is None else tuple(self._adapters)
        operation = self._kernels.linear(self.packed, x, bias, accumulate, adapters, out)
        self._launcher.launch(operation, adapted)

    def _pack_update(self, update: LowRank) -> _Update:
        first, down, up, scale = update
        outputs, inputs = self._shape.outputs, self._shape.inputs
        if down.shape != (up.shape[1], inputs) or not 0 <= first <= outputs - len(up):
            raise ValueError(
                f"An update of {up.shape} times {down.shape} at output {first} does not fit "
                f"a matrix of {(outputs, inputs)}."
            )
        lanes = self._lanes(np.arange(first, first + len(up)))
        first_panel = int(lanes[0]) // _PANEL
        packed_down = self._pack_panels(down, np.arange(len(down)))
        return first_panel, packed_down, self._pack_panels(up, lanes - first_panel * _PANEL), scale

    def _lanes(self, outputs: HostArray) -> HostArray:
        """Their places when the panels are laid end to end, as `Update` in kernels.h has them."""
        if self._shape.gated and len(self._parts) == 1:
            half = self._shape.outputs // 2
            return np.where(outputs < half, outputs, outputs + -half % _PANEL)
        lanes = outputs.copy()
        for part in self._parts:
            lanes[outputs >= part.first_output + part.outputs] += -part.outputs % (2 * _PANEL)
        return lanes

    def _pack_panels(self, rows: HostArray, lanes: HostArray) -> _Panels:
        """Puts each row in its lane, as `Panels` in kernels.h. The other lanes are zero."""
        format = rows.dtype.name if rows.dtype in DTYPES.values() else "float32"
        count, depth = int(lanes[-1]) // _PANEL + 1, rows.shape[1]
        place = self._memory.adapters.take(count * depth * _PANEL * DTYPES[format].itemsize)
        panels = place.view(DTYPES[format]).reshape(count, depth, _PANEL)
        panels[lanes // _PANEL, :, lanes % _PANEL] = rows
        return place, FORMATS[format], count, depth


class CpuHeadMatrices:
    def __init__(
        self, launcher: Launcher, shape: MatrixShape, matrices: Sequence[CpuMatrix]
    ) -> None:
        self._launcher, self._shape, self.matrices = launcher, shape, matrices
        self._packed = tuple(matrix.packed for matrix in matrices)

    def linear(self, x: Floats, out: Floats, *, adapted: Batch | None = None) -> None:
        self._launcher.launch(self._launcher.kernels.linear_by_head(self._packed, x, out))
        if adapted is None:
            return
        # Adapters of these are rare, so a head that has any is simply computed again with them.
        (outputs, inputs, _, _), count = self._shape, len(self.matrices)
        for index, matrix in enumerate(self.matrices):
            if matrix.has_adapters:
                head, result = (rows[:, index * rows.shape[1] // count :] for rows in (x, out))
                matrix.linear(head[:, :inputs], result[:, :outputs], adapted=adapted)


class CpuExperts:
    def __init__(
        self,
        launcher: Launcher,
        shape: ExpertsShape,
        gate_and_up: Sequence[CpuMatrix],
        down: Sequence[CpuMatrix],
    ) -> None:
        self._launcher, self._shape = launcher, shape
        self.gate_and_up, self.down = gate_and_up, down
        self._packed = (
            tuple(matrix.packed for matrix in self.gate_and_up),
            tuple(matrix.packed for matrix in self.down),
        )

    def mix(
        self,
        x: Floats,
        router_logits: Floats,
        out: Floats,
        *,
        routing: Routing[Floats] | None = None,
        up_bias: Floats | None = None,
        down_bias: Floats | None = None,
        accumulate: bool = True,
    ) -> None:
        rule, experts = routing or Routing(), (*self._packed, up_bias, down_bias)
        choice = (self._shape.chosen, self._shape.normalize, rule.sigmoid)
        numbers = (rule.groups, rule.chosen_groups, rule.epsilon, rule.scale)
        packed = (*choice, *numbers, rule.bias, rule.expert_scales)
        kernels = self._launcher.kernels
        self._launcher.launch(kernels.mix(experts, packed, x, router_logits, accumulate, out))
