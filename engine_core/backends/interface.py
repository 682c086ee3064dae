"""What a model may ask of a backend.

A backend owns the layout of weights and of the KV cache. Activations are its own `Tensor` type, one
row a token, which supports DLPack. Operations write into tensors that the caller made beforehand,
so that a forward pass can be recorded once and replayed. A tensor may have more rows than the
batch that comes with it. The spare rows hold rubbish, which never reaches another row or a cache.

Every backend has the operations of a plain transformer. The rest are grouped into `Feature`s.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Generic, Literal, NamedTuple, Protocol, Self, TypeVar

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from engine_core.backends.batch import Batch, Draw, Floats, Ints, Scores
from engine_core.backends.pages import KvPlace, StatePlace

HostArray = NDArray[Any]

DTYPES: dict[str, np.dtype[Any]] = {
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float16": np.dtype(np.float16),
    "float32": np.dtype(np.float32),
}

Forward = Callable[[Batch], None]
Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid"]


class Feature(StrEnum):
    """Operations that a backend may lack. Each value completes "The backend has no"."""

    # Column views, `multiply`, `grouped_norm`, and the activations relu, relu2 and sigmoid.
    GATES = "elementwise gates, scales or ReLU"
    RECURRENCES = "recurrent or convolutional layers"  # StateCache
    # Caches with `latent`, HeadMatrices and Rotation.interleaved.
    LATENT_ATTENTION = "latent attention"
    SINKS = "attention sinks"
    SHARED_KV = "attention over another layer's cache"  # `rope_queries`
    VALUE_NORMS = "norms of attention's values"
    QUERY_SCALES = "scaling of queries by position"
    TWO_SIDED_WINDOWS = "windows in attention that is not causal"
    SEES_AHEAD = "attention in both directions within an image"
    POSITION_BIAS = "relative position biases"
    # The keyword arguments of `mix`, and ExpertsShape's `gated` and `clamp`.
    EXPERT_VARIANTS = "experts other than gated MLPs chosen by softmax"


class Sliceable(Protocol):
    def __getitem__(self, part: slice | tuple[slice, slice], /) -> Self:
        """A view of some rows, or of some columns too. Any operation on rows takes either."""


Tensor = TypeVar("Tensor", bound=Sliceable)
Operand = TypeVar("Operand", bound=Sliceable, contravariant=True)
Held = TypeVar("Held", bound=Sliceable, covariant=True)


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


class HeadMatrices(Protocol[Operand]):
    """Matrices of one shape, each for one of the equal runs, or heads, of a row."""

    @property
    def matrices(self) -> Sequence[Matrix[Operand]]: ...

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


class Writable(Protocol):
    def write(self, first_output: int, weights: HostArray) -> None:
        """As `Matrix.write`."""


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


@dataclass(slots=True, frozen=True)
class Rotation(Generic[Held]):
    """Rotates the first `width` values of a head, where value i pairs with i + width / 2."""

    table: Held  # [positions, width]: a position's cosines, then its sines
    axes: Ints | None = None  # [width / 2]: the column of Batch.rope_positions that each pair uses
    interleaved: bool = False  # if so, value 2i pairs with 2i + 1
    query_scales: Held | None = None  # [positions]: what a rotated query is multiplied by


@dataclass(slots=True, frozen=True)
class HeadNorm(Generic[Held]):
    """An RMS norm of each head of the queries and keys, before they are rotated."""

    query_gain: Held  # [head_dim]
    key_gain: Held
    epsilon: float
    values: bool = False  # whether their heads are normed too, with no gain


class Attention(NamedTuple):
    scale: float
    window: int | None = None  # a token sees no token that is this far from it, or farther
    softcap: float | None = None  # applied to the scaled scores
    causal: bool = True  # if not, each token sees all of its sequence, which is whole in the batch
    sees_ahead: bool = False  # whether a row of causal attention sees up to its Batch.last_seen


class KvCache(Protocol[Operand]):
    """One layer's pool of blocks. A row of `qkv` is a token's queries, then keys, then values.

    A cache with `latent` is given no values and stores none: a value is the first `latent` numbers
    of its key. Its heads are rotated at their end, and not at their start.
    """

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

    def rope_queries(
        self,
        batch: Batch,
        queries: Operand,
        rotation: Rotation[Operand] | None,
        norm: HeadNorm[Operand] | None = None,
    ) -> None:
        """The same for queries alone, of a layer that attends to what another has stored."""

    def attend(
        self,
        batch: Batch,
        qkv: Operand,
        attention: Attention,
        out: Operand,
        sinks: Operand | None = None,
        position_bias: Operand | None = None,
    ) -> None:
        """Attention over stored keys and values alone, the batch's own among them.

        It reads only the queries of `qkv`, as many as `out` has heads. `sinks` is one more score
        for each head, whose value is zero. `position_bias` is [heads, 2 * reach + 1], and is added
        to each capped score by the key's position less the query's, from -reach to reach or beyond.
        """


class StateShape(NamedTuple):
    """What a recurrent layer keeps of a sequence: a convolution's tail, and a matrix a head."""

    channels: int
    taps: int  # 2 to 16
    heads: int = 0
    key_dim: int = 0
    value_dim: int = 0

    @property
    def sizes(self) -> list[tuple[int, int]]:
        """The number of pieces and the floats in each, of the tail and then of any matrices."""
        tail = 1, (self.taps - 1) * self.channels
        return [tail, (self.heads, self.key_dim * self.value_dim)] if self.heads else [tail]


@dataclass(slots=True, frozen=True)
class Decay(Generic[Held]):
    """A head's step is softplus(its input + step_bias), within the limits.

    At each token its state decays by exp(-exp(log_rate) * step).
    """

    log_rate: Held  # [heads]
    step_bias: Held  # [heads]
    step_limits: tuple[float, float] = (0.0, math.inf)


class StateCache(Protocol[Operand]):
    """One layer's states, in float32. Each operation reads and writes as Batch.states says.

    A head's state S is [key_dim, value_dim]. Adjacent heads may share a query and a key, and the
    width of the input says how many do. `steps` and `strengths` are [rows, heads].
    """

    def convolve(
        self,
        batch: Batch,
        x: Operand,
        weights: Operand,
        out: Operand,
        *,
        bias: Operand | None = None,
        activation: Activation | None = None,
    ) -> None:
        """Each channel by itself, over the latest rows. `out` is apart from `x`.

        `weights` is [taps, channels], and its last tap is for the row itself.
        """

    def delta_rule(
        self,
        batch: Batch,
        qkv: Operand,
        steps: Operand,
        strengths: Operand,
        decay: Decay[Operand],
        out: Operand,
    ) -> None:
        """S decays, and gains outer(k, sigmoid(strength) * (v - k @ S)). The result is q @ S.

        First q and k are divided by sqrt(their sum of squares + 1e-6), and q by sqrt(key_dim).
        """

    def mamba2(
        self,
        batch: Batch,
        xbc: Operand,
        steps: Operand,
        decay: Decay[Operand],
        skip: Operand,
        out: Operand,
    ) -> None:
        """S decays, and gains outer(B, step * x). The result is C @ S + skip * x, head by head."""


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
    features: frozenset[Feature]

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

    def new_head_matrices(
        self, count: int, shape: MatrixShape, format: str
    ) -> HeadMatrices[Tensor]: ...

    def new_experts(self, shape: ExpertsShape, format: str) -> Experts[Tensor]: ...

    def kv_block_bytes(self, kv_heads: int, head_dim: int, latent: int = 0) -> int:
        """The size of one block of one layer."""

    def new_pages(self, count: int, page_bytes: int) -> Any:
        """Memory for caches, as bytes of that shape. It holds rubbish."""

    def new_kv_cache(
        self, place: KvPlace | int, kv_heads: int, head_dim: int, latent: int = 0
    ) -> KvCache[Tensor]:
        """A number in place of a place gives it that many blocks of its own."""

    def new_state_cache(
        self, places: Sequence[StatePlace], shape: StateShape
    ) -> StateCache[Tensor]:
        """There is one place for each of `shape.sizes`."""

    def rms_norm(
        self, x: Tensor, gain: Tensor, epsilon: float, out: Tensor, *, accumulate: bool = False
    ) -> None:
        """`out` may be `x`, here and in the other norms."""

    def grouped_norm(
        self,
        x: Tensor,
        gain: Tensor,
        epsilon: float,
        out: Tensor,
        *,
        groups: int,
        gate: Tensor | None = None,
        gate_first: bool = False,
    ) -> None:
        """An RMS norm of each of a row's equal runs. `gain` is as long as a run, or as the row.

        The SiLU of `gate` multiplies the result, or with `gate_first`, the input.
        """

    def layer_norm(
        self, x: Tensor, gain: Tensor, bias: Tensor, epsilon: float, out: Tensor
    ) -> None: ...

    def softcap(self, x: Tensor, cap: float) -> None:
        """In place: cap * tanh(x / cap)."""

    def multiply(
        self,
        x: Tensor,
        factor: Tensor | float,
        out: Tensor,
        *,
        activation: Activation | None = None,
        accumulate: bool = False,
    ) -> None:
        """Set `out`, which may be an input, to `x` times the activated factor, or add that to it.

        A factor has the shape of `x`, or is one column, or is a vector of one value.
        """

    def record(self, forward: Forward) -> Forward:
        """A faster equivalent of `forward`.

        `forward` may call only the norms, `softcap`, `multiply`, `embed`, `linear`, `mix` and the
        operations of caches, the same ones on the same tensors every time, and may do nothing with
        the batch but pass it on.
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
