"""Weights on a backend, and the place in them of each tensor of a checkpoint."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, Generic, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from engine_core.backends.batch import Batch
from engine_core.backends.interface import (
    Activation,
    Backend,
    Encoding,
    Experts,
    ExpertsShape,
    Format,
    HeadMatrices,
    HostArray,
    LowRank,
    Matrix,
    MatrixShape,
    Operand,
    Part,
    Tensor,
    Writable,
)
from engine_core.models.formats import Formats, Use, convert
from engine_core.models.quantizer import Write, encoding_of, row_writer
from engine_core.models.tensor_sources import Rows

Modules = Sequence[tuple[str, int]]
"""Names without `.weight`, and their outputs. Neighbours of one name are stored as one tensor."""


Order = NDArray[np.intp]
"""For each row of a matrix, the stored row that it holds. Each module's rows stay together."""


class Slot(NamedTuple):
    """Where one named tensor goes. `write(first_row, rows)` takes its rows in order, in runs."""

    shape: tuple[int, ...]
    write: Write
    format: str | Encoding | None = None  # if it lies in the backend's `weight_memory`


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

    def write(self, first_output: int, weights: Rows) -> None:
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

    share = (0, 1)  # which rank's part of the model they are, and of how many ranks

    def __init__(self, backend: Backend[Tensor], formats: Formats) -> None:
        self.backend, self.formats, self.dtype = backend, formats, formats.dtype
        if self.dtype == "float32" and formats.is_quantized:  # a GGUF file names no 16-bit type
            self.dtype = backend.packed_dtype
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
        roles: Sequence[str] = (),
    ) -> Linear[Tensor]:
        """One matrix for modules that read one input. It may be quantized, and adapted."""
        shape = MatrixShape(sum(size for _, size in modules), inputs, gated, activation)
        # GGUF may divide a module whose rows interleave, into pieces that are already in order.
        pieces = [(f"{module}.{index}", size) for index, (module, size) in enumerate(modules)]
        in_pieces = self.formats.has(pieces[0][0])
        tensors = pieces if in_pieces else modules
        parts = self._parts(tensors, "layer" if quantized else "small", roles)
        matrix = self.backend.new_matrix(shape, _joined(tensors, parts, inputs))
        stored = matrix if order is None else _Reordered(matrix, order)
        self._fill_matrix(matrix if in_pieces else stored, tensors, inputs, parts)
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
        use: Use = "small",
    ) -> Linear[Tensor]:
        """A matrix that is neither quantized as it loads nor adapted."""
        modules, shape = [(module, outputs)], MatrixShape(outputs, inputs, activation=activation)
        parts = [Part(outputs, dtype)] if dtype else self._parts(modules, use)
        return Linear(self._matrix(modules, shape, parts), self._bias(modules) if bias else None)

    def vocabulary(self, module: str, tokens: int, width: int) -> Vocabulary[Tensor]:
        return self.table([(module, tokens)], width)

    def table(self, modules: Modules, width: int) -> Matrix[Tensor]:
        """Rows to look up, which may be stored as several tensors."""
        parts = _alike([self._parts([module], "vocabulary") for module in modules])
        shape = MatrixShape(sum(size for _, size in modules), width)
        format = parts[0].format
        return self._matrix(modules, shape, [Part(size, format) for _, size in modules])

    def experts(self, shape: ExpertsShape, ups: Sequence[str], down: str) -> Experts[Tensor]:
        """`ups` names the gate, if there is one, and the up. Each has {} for an expert's number."""
        numbers, roles = range(shape.count), ["expert_gate", "expert_up"][-len(ups) :]
        halves = [[(name.format(index), shape.inner) for name in ups] for index in numbers]
        wholes = [[(down.format(index), shape.hidden)] for index in numbers]
        of_ups = _alike([self._parts(each, "layer", roles) for each in halves])
        of_down = _alike([self._parts(each, "layer", ["expert_down"]) for each in wholes])
        formats = _joined(halves[0], of_ups, shape.hidden), _joined(wholes[0], of_down, shape.inner)
        experts = self.backend.new_experts(shape, *formats)
        for index in numbers:
            self._fill_matrix(experts.gate_and_up[index], halves[index], shape.hidden, of_ups)
            self._fill_matrix(experts.down[index], wholes[index], shape.inner, of_down)
        return experts

    def by_head(self, module: str, heads: int, shape: MatrixShape) -> HeadMatrices[Tensor]:
        """They are stored as one tensor, each head's rows after another's."""
        format = self.formats.of(module, "vocabulary")  # they are small, so they keep 8 bits
        by_head, outputs = self.backend.new_head_matrices(heads, shape, format), shape.outputs

        def write(first: int, rows: Any) -> None:
            for head in range(first // outputs, -(-(first + len(rows)) // outputs)):
                start = head * outputs - first
                own = rows[max(start, 0) : start + outputs]
                taken = convert(own, format) if isinstance(format, str) else own
                by_head.matrices[head].write(max(-start, 0), taken)

        self.slots[f"{module}.weight"] = Slot((heads * outputs, shape.inputs), write, format)
        return by_head

    def transposed_experts(self, shape: ExpertsShape, up: str, down: str) -> Experts[Tensor]:
        """Each is stored as [inputs, outputs], and one matrix has gates and ups by turns."""
        of_up = self.formats.of(up.format(0), "layer", "expert_up")
        of_down = self.formats.of(down.format(0), "layer", "expert_down")
        # Rows that were quantized along the outputs have no packed form once they are transposed.
        of_up, of_down = (each if isinstance(each, str) else "float32" for each in (of_up, of_down))
        experts = self.backend.new_experts(
            shape, encoding_of(of_up, shape.hidden), encoding_of(of_down, shape.inner)
        )

        def write(matrix: Writable, order: Order, format: str, _: int, stored: HostArray) -> None:
            rows = stored.T[order]
            row_writer(self.backend, format, (len(rows), len(stored)), matrix.write)(0, rows)

        for name, matrices, inputs, order, format in (
            (up, experts.gate_and_up, shape.hidden, _gates_first(shape.inner), of_up),
            (down, experts.down, shape.inner, np.arange(shape.hidden), of_down),
        ):
            for index, matrix in enumerate(matrices):
                whole = in_whole_runs(inputs, partial(write, matrix, order, format))
                slot = Slot((inputs, len(order)), whole, format)
                self.slots[f"{name.format(index)}.weight"] = slot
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

    def _parts(self, modules: Modules, use: Use, roles: Sequence[str] = ()) -> list[Part]:
        """One for each module. A tensor that holds several roles has the format of the last."""
        role_of = {module: role for (module, _), role in zip(modules, roles, strict=False)}
        return [Part(size, self.formats.of(m, use, role_of.get(m, ""))) for m, size in modules]

    def _matrix(self, modules: Modules, shape: MatrixShape, parts: list[Part]) -> Matrix[Tensor]:
        matrix = self.backend.new_matrix(shape, _joined(modules, parts, shape.inputs))
        self._fill_matrix(matrix, modules, shape.inputs, parts)
        return matrix

    def _fill_matrix(
        self, matrix: Writable, modules: Modules, inputs: int, parts: list[Part]
    ) -> None:
        def write(offset: int, first: int, rows: Any) -> None:
            matrix.write(offset + first, rows)

        formats = {module: part.format for (module, _), part in zip(modules, parts, strict=True)}
        for module, first, size in _lay_out(modules):
            own = row_writer(self.backend, formats[module], (size, inputs), partial(write, first))
            self.slots[f"{module}.weight"] = Slot((size, inputs), own, formats[module])

    def _bias(self, modules: Modules, order: Order | None = None) -> Tensor:
        stored = np.zeros(sum(size for _, size in modules), np.float32)
        bias = self.backend.empty(len(stored))

        def write(offset: int, first: int, values: HostArray) -> None:
            stored[offset + first :][: len(values)] = values
            self._write(bias, 0, stored if order is None else stored[order])

        for module, first, size in _lay_out(modules):
            self.slots[f"{module}.bias"] = Slot((size,), partial(write, first))
        return bias

    def _write(self, tensor: Tensor, first: int, rows: HostArray) -> None:
        self.backend.write(tensor[first : first + len(rows)], rows.astype(np.float32))


def _joined(modules: Modules, parts: Sequence[Part], inputs: int) -> Format:
    """Modules of one name are one tensor, which has one order of inputs, and so are one part."""
    parts = [Part(size, encoding_of(format, inputs)) for size, format in parts]
    joined: list[Part] = []
    for index, (size, format) in enumerate(parts):
        if index and (modules[index - 1][0], joined[-1].format) == (modules[index][0], format):
            size += joined.pop().outputs
        joined.append(Part(size, format))
    formats = {part.format for part in joined}
    is_uniform = len(formats) == 1 and (len(joined) == 1 or isinstance(parts[0].format, str))
    return formats.pop() if is_uniform else tuple(joined)


def _alike(matrices: Sequence[list[Part]]) -> list[Part]:
    """For matrices that must share their formats. Where those differ, float32 holds them all."""
    return [
        same[0] if len({part.format for part in same}) == 1 else Part(same[0].outputs, "float32")
        for same in zip(*matrices, strict=True)
    ]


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
