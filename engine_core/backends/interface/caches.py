"""What a layer keeps of earlier tokens: keys and values, or a recurrent state."""

import math
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol

from engine_core.backends.batch import Batch, Ints
from engine_core.backends.interface.matrices import Matrix
from engine_core.backends.interface.tensors import Activation, Held, Operand, Tensor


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


class IndexedShape(NamedTuple):
    kv_heads: int
    head_dim: int
    index_dim: int
    group: int  # how many tokens make one. It divides 16.
    chosen: int  # how many groups a row attends to


class IndexedCache(Protocol[Operand]):
    """A KvCache in which a row attends only to the groups of tokens that its index chooses.

    A row of `index` is a token's index queries, and then its one index key. A group's key is the
    mean of its tokens' index keys, normed, and rotated by the position of its first token.
    """

    def rope_and_store(
        self,
        batch: Batch,
        qkv: Operand,
        index: Operand,
        rotation: Rotation[Operand],
        norm: HeadNorm[Operand],
        index_norm: HeadNorm[Operand],
    ) -> None:
        """As KvCache's, and the same for the index. Any last tokens may be stored again."""

    def attend(
        self, batch: Batch, qkv: Operand, index: Operand, scale: float, out: Operand
    ) -> None:
        """A row sees the best of the groups that end at or before it, and the tokens since those.

        A group's score is the sum, over the index queries, of their positive products with its
        key. Among equals the earliest is chosen. A row that must choose and has a score of NaN
        gets NaN.
        """


class NgramHashing(NamedTuple):
    """Finds rows of a table for the n-grams that end at a token, from pairs up.

    An n-gram's hash is the xor of each token's id times its multiplier, which is below 2**63. Each
    length has an equal share of the heads, and each head its own run of the table. A head takes the
    row at the hash modulo its size.
    """

    multipliers: tuple[int, ...]  # for the token, the one before it, and so on
    sizes: tuple[int, ...]  # by head
    separator: int  # this id stands for whatever is before it, or before a sequence


class NgramCache(Protocol[Tensor]):
    """Each sequence's latest tokens, as a state with one float for each. Ids are below 2**24."""

    def embed(self, batch: Batch, table: Matrix[Tensor], out: Tensor) -> None:
        """Set `out` to the row that each head finds, end to end."""


class StateShape(NamedTuple):
    """What a recurrent layer keeps of a sequence: a convolution's tail, and a matrix a head."""

    channels: int
    taps: int  # 2 or more, which span at most 16 rows
    heads: int = 0
    key_dim: int = 0
    value_dim: int = 0
    dilation: int = 1  # how many rows apart the taps are

    @property
    def sizes(self) -> list[tuple[int, int]]:
        """The number of pieces and the floats in each, of the tail and then of any matrices."""
        tail = 1, (self.taps - 1) * self.dilation * self.channels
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
