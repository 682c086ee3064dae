"""What a model may ask of a backend.

A backend owns the layout of weights and of the KV cache. Activations are its own `Tensor` type, one
row a token, which supports DLPack. Operations write into tensors that the caller made beforehand,
so that a forward pass can be recorded once and replayed. A tensor may have more rows than the
batch that comes with it. The spare rows hold rubbish, which never reaches another row or a cache.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, Protocol, Self, TypeVar

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from engine_core.backends.batch import Batch, Draw, Floats, Ints, Scores
from engine_core.backends.pages import KvPlace

HostArray = NDArray[Any]

DTYPES: dict[str, np.dtype[Any]] = {
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float16": np.dtype(np.float16),
    "float32": np.dtype(np.float32),
}

Forward = Callable[[Batch], None]
Activation = Literal["silu", "gelu", "gelu_tanh"]


class Sliceable(Protocol):
    def __getitem__(self, rows: slice, /) -> Self: ...


Tensor = TypeVar("Tensor", bound=Sliceable)
Operand = TypeVar("Operand", bound=Sliceable, contravariant=True)
Held = TypeVar("Held", bound=Sliceable, covariant=True)


class MatrixShape(NamedTuple):
    outputs: int
    inputs: int
    gated: bool = False  # the result is the first half of the outputs, activated, times the second
    activation: Activation | None = None


class LowRank(NamedTuple):
    """Adds `x @ down.T @ up.T` to a run of a matrix's outputs. The arrays are any of DTYPES."""

    first_output: int
    down: HostArray  # [rank, inputs]
    up: HostArray  # [the run's outputs, rank]
    scale: float = 1.0  # kept apart, since 16-bit weights times a scale are no longer 16-bit


class Matrix(Protocol[Operand]):
    """The weights of a linear layer or an embedding, [outputs, inputs], in their packed form."""

    def write(self, first_output: int, weights: HostArray) -> None:
        """Pack some rows, rounding them to the format. They may be written again at any time."""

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


class ExpertsShape(NamedTuple):
    count: int  # type: ignore[assignment]
    hidden: int
    inner: int
    chosen: int  # for each row
    normalize: bool  # whether the chosen experts' weights are made to add up to 1
    activation: Activation

    @property
    def gate_and_up(self) -> MatrixShape:
        return MatrixShape(2 * self.inner, self.hidden, gated=True, activation=self.activation)

    @property
    def down(self) -> MatrixShape:
        return MatrixShape(self.hidden, self.inner)


class Writable(Protocol):
    def write(self, first_output: int, weights: HostArray) -> None:
        """As `Matrix.write`."""


class Experts(Protocol[Operand]):
    """Gated MLPs, of which each row uses a few."""

    @property
    def gate_and_up(self) -> Sequence[Writable]:
        """Each expert's [2 * inner, hidden], the gates first."""

    @property
    def down(self) -> Sequence[Writable]:
        """Each expert's [hidden, inner]."""

    def mix(self, x: Operand, router_logits: Operand, out: Operand) -> None:
        """Add to `out` each row's likeliest experts, weighted by the softmax of all the logits.

        Among equals the lowest id is chosen. The order of the sum depends on the row alone.
        """


@dataclass(slots=True, frozen=True)
class Rotation(Generic[Held]):
    """Rotates the first `width` values of a head, where value i pairs with i + width / 2."""

    table: Held  # [positions, width]: a position's cosines, then its sines
    axes: Ints | None = None  # [width / 2]: the column of Batch.rope_positions that each pair uses


@dataclass(slots=True, frozen=True)
class HeadNorm(Generic[Held]):
    """An RMS norm of each head of the queries and keys, before they are rotated."""

    query_gain: Held  # [head_dim]
    key_gain: Held
    epsilon: float


class Attention(NamedTuple):
    scale: float
    window: int | None = None  # a token sees itself and the window - 1 before it; causal only
    softcap: float | None = None  # applied to the scaled scores
    causal: bool = True  # if not, each token sees all of its sequence, which is whole in the batch


class KvCache(Protocol[Operand]):
    """One layer's pool of blocks. A row of `qkv` is a token's queries, then keys, then values."""

    def rope_and_store(
        self,
        batch: Batch,
        qkv: Operand,
        rotation: Rotation[Operand] | None,
        norm: HeadNorm[Operand] | None = None,
    ) -> None:
        """Norm and rotate the queries and keys in place; write keys and values to their slots.

        If a key or a value is too large for the cache's type, `attend` gives NaN to every row that
        sees its token, and to no other.
        """

    def attend(self, batch: Batch, qkv: Operand, attention: Attention, out: Operand) -> None:
        """Attention over stored keys and values alone, the batch's own among them."""


class WeightMemory(Protocol):
    """Where matrices lie. Release it only after dropping every recorded pass."""

    def release(self, *, keep: bool) -> None:
        """Give the device's memory back. With `keep`, the weights wait in the host's."""

    def restore(self) -> None:
        """Take memory again. Weights that were not kept must all be written before any is used."""


class Backend(Protocol[Tensor]):
    name: str  # for people and fingerprints; code asks for the properties below
    kernel_version: str  # differs wherever the bits may
    kv_cache_dtype: str
    threads: int
    block_size: int
    asynchronous: bool  # whether operations return before they are done
    large_steps: bool  # whether it needs thousands of tokens a step to be busy; defaults follow it
    # Whether it has a device's memory to itself, up to gpu_memory_utilization. If not, it shares
    # the host's memory with the machine's other cores and ranks.
    dedicated_memory: bool
    # Whether the first run of a kernel or of a recorded pass compiles it, which is slow and takes
    # memory. A core then runs them all before it serves.
    compiles_kernels: bool

    @property
    def recorded_rows(self) -> Sequence[int]:
        """The sizes at which to record passes, ascending. A batch takes the first that holds it."""

    @property
    def weight_memory(self) -> WeightMemory:
        """Of every matrix and expert that it has made, but not of their adapters."""

    def free_memory(self) -> int:
        """The bytes that weights and the KV pool could still take."""

    def check_kernels(self, dtype: str) -> None:
        """Raise ConfigError if a kernel that was compiled for the passes so far computes wrongly.

        It may free their scratch space, so ask for `free_memory` first.
        """

    def empty(self, *shape: int, at_least: str = "float32") -> Tensor:
        """`at_least` is one of DTYPES: the least precise type in which the tensor may be held."""

    def write(self, tensor: Tensor, values: Floats) -> None: ...

    def read(self, tensor: Tensor) -> Floats: ...

    def take_rows(self, x: Tensor, rows: Sequence[int], out: Tensor) -> None: ...

    def put_rows(
        self, x: Tensor, rows: Sequence[int], out: Tensor, *, accumulate: bool = False
    ) -> None:
        """Set distinct rows of `out` to those of `x`, or add those to them."""

    def new_matrix(self, shape: MatrixShape, format: str) -> Matrix[Tensor]:
        """`format` is one of DTYPES, or "int8" or "int4" to quantize the weights as they come."""

    def new_experts(self, shape: ExpertsShape, format: str) -> Experts[Tensor]: ...

    def kv_block_bytes(self, kv_heads: int, head_dim: int) -> int:
        """The size of one block of one layer."""

    def new_pages(self, count: int, page_bytes: int) -> Any:
        """Memory for caches, as bytes of that shape. It holds rubbish."""

    def new_kv_cache(self, place: KvPlace | int, kv_heads: int, head_dim: int) -> KvCache[Tensor]:
        """A number in place of a place gives it that many blocks of its own."""

    def rms_norm(
        self, x: Tensor, gain: Tensor, epsilon: float, out: Tensor, *, accumulate: bool = False
    ) -> None:
        """`out` may be `x`, here and in `layer_norm`."""

    def layer_norm(
        self, x: Tensor, gain: Tensor, bias: Tensor, epsilon: float, out: Tensor
    ) -> None: ...

    def softcap(self, x: Tensor, cap: float) -> None:
        """In place: cap * tanh(x / cap)."""

    def record(self, forward: Forward) -> Forward:
        """A faster equivalent of `forward`.

        `forward` may call only the norms, `softcap`, `embed`, `linear`, `mix` and the operations
        of caches, the same ones on the same tensors every time, and may do nothing with the batch
        but pass it on.
        """

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> Callable[[], list[int]]:
        """One token for each row, or NO_TOKEN. The logits are left as they were.

        The work is queued at once, and calling the result waits for it. The result stays valid
        whatever is queued later.
        """

    def score(self, logits: Tensor, token_ids: Sequence[int], top: int) -> Callable[[], Scores]:
        """The logprobs of one token a row and of its `top` likeliest; NaN for a broken row.

        It is queued as `sample` is, and its token ids may be `picked`.
        """
