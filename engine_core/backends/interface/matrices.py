"""Weights in a backend's own layout: linear layers, embeddings and experts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol

from engine_core.backends.batch import Batch
from engine_core.backends.interface.quantized import QuantizedRows
from engine_core.backends.interface.tensors import Activation, Held, HostArray, Operand


class Clamp(NamedTuple):
    """Gates as g * sigmoid(alpha * g) * (u + 1), with g cut off at `limit` and u at +-`limit`."""

    limit: float
    alpha: float


class MatrixShape(NamedTuple):
    outputs: int
    inputs: int
    gated: bool = False  # the result is the first half of the outputs, activated, times the second
    activation: Activation | Clamp | None = None


class LowRank(NamedTuple):
    """Adds `x @ down.T @ up.T` to a run of a matrix's outputs. The arrays are any of DTYPES."""

    first_output: int
    down: HostArray  # [rank, inputs]
    up: HostArray  # [the run's outputs, rank]
    scale: float = 1.0  # kept apart, since 16-bit weights times a scale are no longer 16-bit


class Matrix(Protocol[Operand]):
    """The weights of a linear layer or an embedding, [outputs, inputs], in their packed form."""

    def write(self, first_output: int, weights: HostArray | QuantizedRows) -> None:
        """Pack some rows, rounding them to the format. They may be written again at any time.

        A part that has an encoding takes only rows in that encoding, and keeps their values. Any
        other part takes either kind.
        """

    def adapt(self, slot: int, updates: Sequence[LowRank]) -> None:
        """Replace a slot's updates, whose runs do not overlap. Recorded passes see the change."""

    def embed(
        self, batch: Batch, out: Operand, *, scale: float = 1.0, accumulate: bool = False
    ) -> None:
        """Set `out` to the scaled row of each of the batch's tokens, or add that to it."""

    def linear(
        self,
        x: Operand,
        out: Operand,
        *,
        bias: Operand | None = None,
        accumulate: bool = False,
        adapted: Batch | None = None,
    ) -> None:
        """Multiply, add the bias, activate and gate; then set `out` to that, or add that to it.

        With `adapted`, each sequence that has a slot gets that slot's updates before the
        activation. The other rows keep exactly the bits that they have without it.
        """


class Writable(Protocol):
    def write(self, first_output: int, weights: HostArray | QuantizedRows) -> None:
        """As `Matrix.write`."""


class Adaptable(Writable, Protocol):
    def adapt(self, slot: int, updates: Sequence[LowRank]) -> None:
        """As `Matrix.adapt`."""


class HeadMatrices(Protocol[Operand]):
    """Matrices of one shape, each for one of the equal runs, or heads, of a row."""

    @property
    def matrices(self) -> Sequence[Adaptable]: ...

    def linear(self, x: Operand, out: Operand, *, adapted: Batch | None = None) -> None:
        """Each matrix maps the start of its head of `x` to the start of its head of `out`.

        What is left of the head is copied.
        """


class ExpertsShape(NamedTuple):
    count: int  # type: ignore[assignment]
    hidden: int
    inner: int
    chosen: int  # for each row
    normalize: bool  # whether the chosen experts' weights are made to add up to 1
    activation: Activation
    gated: bool = True
    clamp: Clamp | None = None  # in place of the activation

    @property
    def gate_and_up(self) -> MatrixShape:
        outputs = 2 * self.inner if self.gated else self.inner
        return MatrixShape(outputs, self.hidden, self.gated, self.clamp or self.activation)

    @property
    def down(self) -> MatrixShape:
        return MatrixShape(self.hidden, self.inner)


@dataclass(slots=True, frozen=True)
class Routing(Generic[Held]):
    """How a row's logits choose and weight its experts. Among equals the lowest id is chosen.

    An expert's score is the softmax of the logits, or its own logit's sigmoid. Those with the
    highest score plus bias are chosen. Their weights are their scores, normalized if the shape says
    so, and then scaled.
    """

    sigmoid: bool = False
    bias: Held | None = None  # [count]
    # The experts form equal runs. Only those whose best two have the highest sums are chosen from.
    groups: int = 1
    chosen_groups: int = 1
    epsilon: float = 0.0  # added to the sum that normalizes
    scale: float = 1.0
    expert_scales: Held | None = None  # [count]


class Experts(Protocol[Operand]):
    """MLPs, of which each row uses a few."""

    @property
    def gate_and_up(self) -> Sequence[Writable]:
        """Each expert's [2 * inner, hidden], the gates first; or with no gate, [inner, hidden]."""

    @property
    def down(self) -> Sequence[Writable]:
        """Each expert's [hidden, inner]."""

    def mix(
        self,
        x: Operand,
        router_logits: Operand,
        out: Operand,
        *,
        routing: Routing[Operand] | None = None,
        up_bias: Operand | None = None,
        down_bias: Operand | None = None,
        accumulate: bool = True,
    ) -> None:
        """Add to `out` the weighted sum of each row's chosen experts, or set it to that.

        Each bias is a vector that holds one expert's after another's. The order of the sum depends
        on the row alone.
        """


class WeightRegion(Protocol):
    """The memory of some matrices, which holds all that was written to them."""

    size: int  # of a file that can stand in for it
    layout: str  # kernels that give equal bits may still lay matrices out in ways of their own

    def pieces(self) -> Iterator[tuple[int, memoryview]]:
        """Its bytes, each piece with its place in that file."""

    def map(self, descriptor: int) -> None:
        """Let such a file stand in for it. The file never changes. After OSError, `unmap` it."""

    def unmap(self, *, keep: bool) -> None:
        """If it is mapped, take memory of its own again, with the same bytes or with zeros."""


class WeightMemory(Protocol):
    """Where matrices lie. Release it only after dropping every recorded pass."""

    def end_region(self) -> WeightRegion | None:
        """Of the matrices made since the last call. None if no file can stand in for them."""

    def release(self, *, keep: bool) -> None:
        """Give the device's memory back. With `keep`, the weights wait in the host's."""

    def restore(self) -> None:
        """Take memory again. Weights that were not kept must all be written before any is used."""
