"""What a layer keeps of earlier tokens: keys and values, or a recurrent state."""

import math
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol

from engine_core.backends.batch import Batch, Ints
from engine_core.backends.interface.tensors import (
    Activation,
    Held,
    Operand,
)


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
