"""Weights on a backend, and the place in them of each tensor of a checkpoint."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Generic, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from engine_core.backends.batch import Batch
from engine_core.backends.interface import (
    Activation,
    Backend,
    Experts,
    ExpertsShape,
    HostArray,
    LowRank,
    Matrix,
    MatrixShape,
    Operand,
    Tensor,
    Writable,
)
from engine_core.proto.errors import ConfigError

_LARGEST_WEIGHTS = {"float16": 65504.0, "int8": 1e30, "int4": 1800.0}

Modules = Sequence[tuple[str, int]]
"""Names without `.weight`, and their outputs. Neighbours of one name are stored as one tensor."""


Order = NDArray[np.intp]
"""For each row of a matrix, the stored row that it holds. Each module's rows stay together."""

Write = Callable[[int, HostArray], None]


class Slot(NamedTuple):
    """Where one named tensor goes. `write(first_row, rows)` takes its rows in order, in runs."""

    shape: tuple[int, ...]
    write: Write


class Formats(NamedTuple):
    """How a model's large matrices are held."""

    layers: str
    vocabulary: str

    @classmethod
    def choose(cls, dtype: str, quantization: str | None) -> "Formats":
        # An error in the head goes straight into a logit, so it keeps at least 8 bits.
        return cls(quantization, "int8") if quantization else cls(dtype, dtype)


class Adaptable(Protocol):
    def adapt(self, slot: int, updates: Sequence[LowRank]) -> None:
        """As `Matrix.adapt`."""


class Vocabulary(Adaptable, Protocol[Operand]):
    """The part of `Matrix` that an embedding or a head uses."""

    def embed(
        self, batch: Batch, out: Operand, *, scale: float = 1.0, accumulate: bool = False
    ) -> None: ...

    def linear(self, x: Operand, out: Operand, *, adapted: Batch | None = None) -> None: ...


class Target(NamedTuple):
    """A module that an adapter may change: a run of one matrix's outputs."""

    matrix: Adaptable
    first_output: int
    outputs: int
    inputs: int


@dataclass(frozen=True)
class Linear(Generic[Tensor]):
    matrix: Matrix[Tensor]
    bias: Tensor | None

    def __call__(
        self, x: Tensor, out: Tensor, adapted: Batch | None = None, *, accumulate: bool = False
    ) -> None:
        self.matrix.linear(x, out, bias=self.bias, accumulate=accumulate, adapted=adapted)


class _Reordered(Generic[Tensor]):
    """Takes rows and updates as they are stored, for a matrix that holds them in another order."""

    def __init__(self, matrix: Matrix[Tensor], order: Order) -> None:
        self._matrix, self._order, self._places = matrix, order, order.argsort()

    def write(self, first_output: int, weights: HostArray) -> None:
        places = self._places[first_output : first_output + len(weights)]
        edges = np.flatnonzero(np.diff(places) != 1) + 1
        for start, end in pairwise([0, *edges, len(places)]):
            self._matrix.write(int(places[start]), weights[start:end])

    def adapt(self, slot: int, updates: Sequence[LowRank]) -> None:
        def reorder(update: LowRank) -> LowRank:
            first, up = update.first_output, update.up
            return update._replace(up=up[self._order[first : first + len(up)] - first])

        self._matrix.adapt(slot, list(map(reorder, updates)))


class Weights(Generic[Tensor]):
    """Makes a model's parts empty, and keeps the `slots` through which a loader fills them."""

    def __init__(self, backend: Backend[Tensor], dtype: str, quantization: str | None) -> None:
        self.backend, self.dtype = backend, dtype
        self.formats = Formats.choose(dtype, quantization)
        self.slots: dict[str, Slot] = {}
        self.targets: dict[str, Target] = {}
        self.recorded_rows = backend.recorded_rows  # the sizes at which to record passes

    def linear(
        self,
        modules: Modules,
        inputs: int,
        *,
        bias: bool = False,
        gated: bool = False,
        activation: Activation | None = None,
        order: Order | None = None,
        quantized: bool = True,
    ) -> Linear[Tensor]:
        """One matrix for modules that read one input. It may be quantized, and adapted."""
        shape = MatrixShape(sum(size for _, size in modules), inputs, gated, activation)
        format = self.formats.layers if quantized else self.dtype
        matrix = self.backend.new_matrix(shape, format)
        stored = matrix if order is None else _Reordered(matrix, order)
        self._fill_matrix(stored, modules, inputs, format)
        for module, first, size in _lay_out(modules):
            self.targets[module] = Target(stored, first, size, inputs)
        return Linear(matrix, self._bias(modules, order) if bias else None)

    def exact(
        self,
        module: str,
        outputs: int,
        inputs: int,
        *,
        bias: bool = False,
        dtype: str = "",
        activation: Activation | None = None,
    ) -> Linear[Tensor]:
        """A small matrix, which is neither quantized nor adapted."""
        matrix = self._matrix(module, outputs, inputs, dtype or self.dtype, activation)
        return Linear(matrix, self._bias([(module, outputs)]) if bias else None)

    def vocabulary(self, module: str, tokens: int, width: int) -> Vocabulary[Tensor]:
        return self._matrix(module, tokens, width, self.formats.vocabulary)

    def experts(self, shape: ExpertsShape, ups: Sequence[str], down: str) -> Experts[Tensor]:
        """`ups` names the gate, if there is one, and the up. Each has {} for an expert's number."""
        format = self.formats.layers
        experts = self.backend.new_experts(shape, format)
        for index in range(shape.count):
            halves = [(name.format(index), shape.inner) for name in ups]
            self._fill_matrix(experts.gate_and_up[index], halves, shape.hidden, format)
            whole = [(down.format(index), shape.hidden)]
            self._fill_matrix(experts.down[index], whole, shape.inner, format)
        return experts

    def transposed_experts(
        self, shape: ExpertsShape, ups: Sequence[str], down: str
    ) -> Experts[Tensor]:
        """Each is stored as [inputs, outputs], and one matrix has gates and ups by turns."""
        format, [up] = self.formats.layers, ups
        experts = self.backend.new_experts(shape, format)

        def write(matrix: Writable, order: Order, _: int, stored: HostArray) -> None:
            matrix.write(0, convert(stored.T[order], format))

        for name, matrices, inputs, order in (
            (up, experts.gate_and_up, shape.hidden, _gates_first(shape.inner)),
            (down, experts.down, shape.inner, np.arange(shape.hidden)),
        ):
            for index, matrix in enumerate(matrices):
                whole = in_whole_runs(inputs, partial(write, matrix, order))
                self.slots[f"{name.format(index)}.weight"] = Slot((inputs, len(order)), whole)
        return experts

    def expert_biases(self, shape: ExpertsShape, up: str, down: str) -> tuple[Tensor, Tensor]:
        """For `transposed_experts`. Each is stored with a row for each expert."""

        def flattened(name: str, order: Order) -> Tensor:
            width = len(order)
            vector = self.backend.empty(shape.count * width)

            def write(first: int, rows: HostArray) -> None:
                self._write(vector, first * width, rows[:, order].ravel())

            self.slots[name] = Slot((shape.count, width), write)
            return vector

        return flattened(up, _gates_first(shape.inner)), flattened(down, np.arange(shape.hidden))

    def filters(self, module: str, channels: int, taps: int) -> Tensor:
        """Of a convolution that keeps its channels apart, as [taps, channels]."""
        filters = self.backend.empty(taps, channels)

        def write(_: int, stored: HostArray) -> None:
            self._write(filters, 0, stored.reshape(channels, taps).T)

        self.slots[f"{module}.weight"] = Slot((channels, 1, taps), in_whole_runs(channels, write))
        return filters

    def vector(self, name: str, size: int, offset: float = 0.0, *, scale: float = 1.0) -> Tensor:
        """The named tensor, times `scale` and plus `offset`."""
        vector = self.backend.empty(size)

        def write(first: int, values: HostArray) -> None:
            self._write(vector, first, values.astype(np.float32) * scale + np.float32(offset))

        self.slots[name] = Slot((size,), write)
        return vector

    def _matrix(
        self,
        module: str,
        outputs: int,
        inputs: int,
        format: str,
        activation: Activation | None = None,
    ) -> Matrix[Tensor]:
        matrix = self.backend.new_matrix(
            MatrixShape(outputs, inputs, activation=activation), format
        )
        self._fill_matrix(matrix, [(module, outputs)], inputs, format)
        return matrix

    def _fill_matrix(self, matrix: Writable, modules: Modules, inputs: int, format: str) -> None:
        names = [(f"{module}.weight", size) for module, size in modules]
        self._add_slots(names, (inputs,), lambda at, rows: matrix.write(at, convert(rows, format)))

    def _bias(self, modules: Modules, order: Order | None = None) -> Tensor:
        stored = np.zeros(sum(size for _, size in modules), np.float32)
        bias = self.backend.empty(len(stored))

        def write(first: int, values: HostArray) -> None:
            stored[first : first + len(values)] = values
            self._write(bias, 0, stored if order is None else stored[order])

        self._add_slots([(f"{module}.bias", size) for module, size in modules], (), write)
        return bias

    def _write(self, tensor: Tensor, first: int, rows: HostArray) -> None:
        self.backend.write(tensor[first : first + len(rows)], rows.astype(np.float32))

    def _add_slots(self, names: Modules, row_shape: tuple[int, ...], write: Write) -> None:
        def shifted(offset: int) -> Write:
            return lambda first, rows: write(offset + first, rows)

        for name, first, size in _lay_out(names):
            self.slots[name] = Slot((size, *row_shape), shifted(first))


def deinterleaved(count: int, widths: Sequence[int]) -> list[Order]:
    """The rows of each part, where parts of these widths follow one another `count` times."""
    rows = np.arange(count * sum(widths)).reshape(count, -1)
    return [part.ravel() for part in np.hsplit(rows, np.cumsum(widths[:-1]))]


def _gates_first(inner: int) -> Order:
    return np.concatenate(deinterleaved(inner, [1, 1]))


def in_whole_runs(length: int, write: Write) -> Write:
    """Holds rows back until a run of `length` is whole, and writes it with the run's number."""
    held: list[HostArray] = []

    def take(first: int, rows: HostArray) -> None:
        while len(rows):
            run, done = divmod(first, length)
            if not done:
                held.clear()  # of an update that was given up
            held.append(rows[: length - done])
            first, rows = first + len(held[-1]), rows[length - done :]
            if first % length == 0:
                write(run, np.concatenate(held))
                held.clear()

    return take


def _lay_out(modules: Modules) -> list[tuple[str, int, int]]:
    """Each name with its first row and its rows, when they are laid end to end."""
    sizes: Counter[str] = Counter()
    for name, size in modules:
        sizes[name] += size
    return list(zip(sizes, accumulate(sizes.values(), initial=0), sizes.values(), strict=False))


def convert(weights: HostArray, format: str) -> HostArray:
    """Rows that a matrix of that format can take, or an error if it would spoil them."""
    if weights.dtype.name == format:
        return weights
    widened = weights.astype(np.float32, copy=False)
    # The comparison also fails for NaN, which an integer format would hide.
    limit = _LARGEST_WEIGHTS.get(format)
    if limit and not (-limit <= widened.min() and widened.max() <= limit):
        raise ConfigError(
            f"A weight is NaN or beyond the {limit:g} that {format} can hold. "
            "Run without --dtype and --quantization."
        )
    return widened
