"""Weights on a backend, and the place in them of each tensor of a checkpoint."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Generic, NamedTuple, Protocol

import numpy as np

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


class Slot(NamedTuple):
    """Where one named tensor goes. `write(first_row, rows)` takes any run of its rows."""

    shape: tuple[int, ...]
    write: Callable[[int, HostArray], None]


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


class Weights(Generic[Tensor]):
    """Makes a model's parts empty, and keeps the `slots` through which a loader fills them."""

    def __init__(self, backend: Backend[Tensor], dtype: str, quantization: str | None) -> None:
        self.backend, self.dtype = backend, dtype
        self._formats = Formats.choose(dtype, quantization)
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
    ) -> Linear[Tensor]:
        """One matrix for modules that read one input. It may be quantized, and adapted."""
        shape = MatrixShape(sum(size for _, size in modules), inputs, gated, activation)
        linear = self._linear(modules, shape, self._formats.layers, bias)
        for module, first, size in _lay_out(modules):
            self.targets[module] = Target(linear.matrix, first, size, inputs)
        return linear

    def exact(
        self, module: str, outputs: int, inputs: int, *, bias: bool = False, dtype: str = ""
    ) -> Linear[Tensor]:
        """A small matrix, which is neither quantized nor adapted."""
        shape = MatrixShape(outputs, inputs)
        return self._linear([(module, outputs)], shape, dtype or self.dtype, bias)

    def vocabulary(self, module: str, tokens: int, width: int) -> Vocabulary[Tensor]:
        shape = MatrixShape(tokens, width)
        return self._linear([(module, tokens)], shape, self._formats.vocabulary, False).matrix

    def experts(self, shape: ExpertsShape, gate: str, up: str, down: str) -> Experts[Tensor]:
        """The names have {} for an expert's number."""
        format = self._formats.layers
        experts = self.backend.new_experts(shape, format)
        for index in range(shape.count):
            halves = [(gate.format(index), shape.inner), (up.format(index), shape.inner)]
            self._fill_matrix(experts.gate_and_up[index], halves, shape.hidden, format)
            whole = [(down.format(index), shape.hidden)]
            self._fill_matrix(experts.down[index], whole, shape.inner, format)
        return experts

    def vector(self, name: str, size: int, offset: float = 0.0) -> Tensor:
        """The named tensor, with `offset` added."""
        return self._vector([(name, size)], offset)

    def _linear(
        self, modules: Modules, shape: MatrixShape, format: str, bias: bool
    ) -> Linear[Tensor]:
        matrix = self.backend.new_matrix(shape, format)
        self._fill_matrix(matrix, modules, shape.inputs, format)
        biases = [(f"{module}.bias", size) for module, size in modules]
        return Linear(matrix, self._vector(biases) if bias else None)

    def _fill_matrix(self, matrix: Writable, modules: Modules, inputs: int, format: str) -> None:
        names = [(f"{module}.weight", size) for module, size in modules]
        self._add_slots(names, (inputs,), lambda at, rows: matrix.write(at, convert(rows, format)))

    def _vector(self, names: Modules, offset: float = 0.0) -> Tensor:
        backend = self.backend
        vector = backend.empty(sum(size for _, size in names))

        def write(first: int, values: HostArray) -> None:
            shifted = values.astype(np.float32) + np.float32(offset)
            backend.write(vector[first : first + len(values)], shifted)

        self._add_slots(names, (), write)
        return vector

    def _add_slots(
        self, names: Modules, row_shape: tuple[int, ...], write: Callable[[int, HostArray], None]
    ) -> None:
        def shifted(offset: int) -> Callable[[int, HostArray], None]:
            return lambda first, rows: write(offset + first, rows)

        for name, first, size in _lay_out(names):
            self.slots[name] = Slot((size, *row_shape), shifted(first))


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
