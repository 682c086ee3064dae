"""What the self-check runs for the kinds of layers that a model has, on any backend.

An operation notes a trial whenever it is called. A trial's fields are what selects a compiled
kernel, so there is one for each, at the model's own sizes.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Protocol, Self

import numpy as np

from engine_core.backends.batch import Batch, Floats, StateMoves
from engine_core.backends.cuda.attention_plan import SEGMENT
from engine_core.backends.cuda.device import ceil_div, round_up
from engine_core.backends.interface import (
    DTYPES,
    Activation,
    Attention,
    Backend,
    Decay,
    HeadNorm,
    HostArray,
    IndexedShape,
    MatrixShape,
    NgramHashing,
    Rotation,
    StateCache,
    StateShape,
)
from engine_core.backends.pages import KvPlace, StatePlace

_CONTEXT = SEGMENT + 20
_ROWS = 20  # more than a run of a convolution

_ints = partial(np.array, dtype=np.int32)


class Trial(Protocol):
    name: ClassVar[str]

    @property
    def dtype(self) -> str:
        """Of its inputs and results."""

    def run(self, backend: Backend[Any]) -> list[Floats]:
        """Some rows. If the last is then computed in another batch, that follows."""


def normal(*shape: int, seed: int = 0) -> Floats:
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def tensor_of(backend: Backend[Any], values: HostArray, dtype: str = "float32") -> Any:
    """Rounded to that type, even if the backend holds more."""
    tensor = backend.empty(*values.shape, at_least=dtype)
    backend.write(tensor, values.astype(DTYPES[dtype]).astype(np.float32))
    return tensor


def chunk(token_ids: list[int], first_position: int = 0, blocks: int = 1) -> Batch:
    positions = _ints(range(first_position, first_position + len(token_ids)))
    starts, table = _ints([0, len(token_ids)]), _ints(range(blocks)[::-1])
    return Batch(_ints(token_ids), positions, starts, table, _ints([0]), _ints([0]))


def _rope_table(backend: Backend[Any], angles: HostArray) -> Any:
    return tensor_of(backend, np.hstack([np.cos(angles), np.sin(angles)]))


def _head_norm(backend: Backend[Any], dim: int, values: bool = False) -> HeadNorm[Any]:
    query, key = (tensor_of(backend, 1 + normal(dim, seed=seed) / 8) for seed in (0, 1))
    return HeadNorm(query, key, 1e-6, values)


@dataclass(frozen=True)
class RopeTrial:
    name: ClassVar[str] = "rope"
    head_dim: int
    latent: int
    width: int
    by_axis: bool
    interleaved: bool
    scaled: bool
    norms_values: bool | None  # None if nothing is normed
    stores: bool
    dtype: str

    @classmethod
    def of(
        cls,
        head_dim: int,
        latent: int,
        rotation: Rotation[Any] | None,
        norm: HeadNorm[Any] | None,
        stores: bool,
        dtype: str,
    ) -> Self:
        turning = 0, False, False, False
        if rotation:
            by_axis, scaled = rotation.axes is not None, rotation.query_scales is not None
            turning = rotation.table.shape[1], by_axis, rotation.interleaved, scaled
        return cls(head_dim, latent, *turning, norm.values if norm else None, stores, dtype)

    def run(self, backend: Backend[Any]) -> list[Floats]:
        dim, pairs, rotation = self.head_dim, self.width // 2, None
        if pairs:
            axes = _ints(range(pairs)) % 3 if self.by_axis else None
            scales = tensor_of(backend, 1 + normal(9) / 4) if self.scaled else None
            table = _rope_table(backend, normal(9, pairs))
            rotation = Rotation(table, axes, self.interleaved, scales)
        norm = None if self.norms_values is None else _head_norm(backend, dim, self.norms_values)
        batch = replace(chunk([0] * 3, 5), rope_positions=_ints(range(9)).reshape(3, 3))
        cache = backend.new_kv_cache(1, 1, dim, self.latent)
        qkv = tensor_of(backend, 2 * normal(3, 3 * dim), self.dtype)
        (cache.rope_and_store if self.stores else cache.rope_queries)(batch, qkv, rotation, norm)
        return [backend.read(qkv)]


@dataclass(frozen=True)
class AttentionTrial:
    name: ClassVar[str] = "attention"
    heads: int
    kv_heads: int
    head_dim: int
    latent: int
    attention: Attention
    sinks: bool
    distances: int  # of a position bias
    dtype: str

    def run(self, backend: Backend[Any]) -> list[Floats]:
        heads, dim, blocks = self.heads, self.head_dim, ceil_div(_CONTEXT, backend.block_size)
        cache = backend.new_kv_cache(blocks, self.kv_heads, dim, self.latent)
        inputs = normal(_CONTEXT, (heads + (1 if self.latent else 2) * self.kv_heads) * dim)
        inputs[:, : heads * dim] /= self.attention.scale * dim**0.5
        inputs[::3, heads * dim :] /= 4  # so that an FP8 cache's scales differ
        sinks = tensor_of(backend, 2 + normal(heads)) if self.sinks else None
        bias = tensor_of(backend, normal(heads, self.distances)) if self.distances else None
        results = []
        for first in (0, _CONTEXT - 1) if self.attention.causal else (0,):
            batch = chunk([0] * (_CONTEXT - first), first, blocks)
            batch = replace(batch, last_seen=np.minimum(batch.positions | 7, _CONTEXT - 1))
            qkv = tensor_of(backend, inputs[first:], self.dtype)
            out = backend.empty(_CONTEXT - first, heads * (self.latent or dim), at_least=self.dtype)
            cache.rope_and_store(batch, qkv, None)
            cache.attend(batch, qkv, self.attention, out, sinks, bias)
            results.append(backend.read(out))
        return results


@dataclass(frozen=True)
class IndexedTrial:
    name: ClassVar[str] = "indexed attention"
    shape: IndexedShape
    heads: int
    index_heads: int
    dtype: str

    def run(self, backend: Backend[Any]) -> list[Floats]:
        """As many groups as are chosen agree with the queries, so rounding cannot change which."""
        kv_heads, head_dim, dim, group, chosen = self.shape
        signs = np.random.default_rng(0).permutation([1] * chosen + [-1] * chosen)
        signs = np.append(signs.repeat(group), [-1] * (group + 1))
        length, blocks = len(signs), ceil_div(len(signs), backend.block_size)
        inputs = normal(length, (self.heads + 2 * kv_heads) * head_dim)
        indices = 1 + normal(length, (self.index_heads + 1) * dim) / 4
        indices[:, -dim:] *= signs[:, None]
        place = KvPlace(backend.new_pages(blocks, backend.indexed_block_bytes(self.shape)))
        cache = backend.new_indexed_cache(place, self.shape)
        rotation = Rotation(_rope_table(backend, normal(length, min(dim, head_dim) // 2) / 8))
        norms = _head_norm(backend, head_dim), _head_norm(backend, dim)
        results = []
        for first in 0, length - 2, length - 1:
            batch = chunk([0] * (length - first), first, blocks)
            qkv = tensor_of(backend, inputs[first:], self.dtype)
            cache.rope_and_store(
                batch, qkv, index := tensor_of(backend, indices[first:]), rotation, *norms
            )
            if first:
                out = backend.empty(length - first, self.heads * head_dim, at_least=self.dtype)
                cache.attend(batch, qkv, index, head_dim**-0.5, out)
                results.append(backend.read(out))
        return results


def _state_places(backend: Backend[Any], sizes: list[tuple[int, int]]) -> list[StatePlace]:
    """A slot is one page, and there are two."""
    places, end = [], 0
    for count, floats in sizes:
        step = round_up(4 * floats, 64)
        places.append((_ints([(0, end + index * step) for index in range(count)]), floats))
        end += count * step
    memory = backend.new_pages(2, end)
    return [StatePlace(memory, *place) for place in places]


def _state_steps(token_ids: list[int]) -> list[tuple[slice, Batch]]:
    """Two rows; the rest, from that state and over it; and the last again, from a snapshot."""
    steps = []
    for first, end, read, writes in (
        (0, 2, -1, [-1, 1]),
        (2, _ROWS, 1, [-1] * (_ROWS - 4) + [0, 1]),
        (_ROWS - 1, _ROWS, 0, [0]),
    ):
        moves = StateMoves(_ints([[0], [1]]), _ints([read]), _ints(writes))
        steps.append((slice(first, end), replace(chunk(token_ids[first:end], first), states=moves)))
    return steps


def _state_cache(backend: Backend[Any], shape: StateShape) -> StateCache[Any]:
    return backend.new_state_cache(_state_places(backend, shape.sizes), shape)


@dataclass(frozen=True)
class ConvolutionTrial:
    name: ClassVar[str] = "a convolution"
    shape: StateShape
    activation: Activation | None
    biased: bool
    dtype: str

    def run(self, backend: Backend[Any]) -> list[Floats]:
        cache, channels, results = _state_cache(backend, self.shape), self.shape.channels, []
        weights = tensor_of(backend, normal(self.shape.taps, channels))
        bias = tensor_of(backend, normal(channels)) if self.biased else None
        for rows, batch in _state_steps([0] * _ROWS):
            x = tensor_of(backend, normal(_ROWS, channels)[rows], self.dtype)
            out = backend.empty(len(x), channels, at_least=self.dtype)
            cache.convolve(batch, x, weights, out, bias=bias, activation=self.activation)
            results.append(backend.read(out))
        return results[1:]


@dataclass(frozen=True)
class RecurrenceTrial:
    name: ClassVar[str] = "a recurrence"
    shape: StateShape
    groups: int
    delta: bool
    dtype: str

    def run(self, backend: Backend[Any]) -> list[Floats]:
        cache, (heads, key_dim, value_dim) = _state_cache(backend, self.shape), self.shape[2:5]
        rate, bias, skip = (tensor_of(backend, normal(heads, seed=seed) - 1) for seed in range(3))
        inputs, results = normal(_ROWS, heads * value_dim + 2 * self.groups * key_dim), []
        for rows, batch in _state_steps([0] * _ROWS):
            x = tensor_of(backend, inputs[rows], self.dtype)
            rates = tensor_of(backend, normal(_ROWS, 2 * heads)[rows])
            out = backend.empty(len(x), heads * value_dim, at_least=self.dtype)
            if self.delta:
                cache.delta_rule(
                    batch, x, rates[:, heads:], rates[:, :heads], Decay(rate, bias), out
                )
            else:
                cache.mamba2(batch, x, rates[:, heads:], Decay(rate, bias), skip, out)
            results.append(backend.read(out))
        return results[1:]


@dataclass(frozen=True)
class NgramTrial:
    name: ClassVar[str] = "looking up n-grams"
    dtype: ClassVar[str] = "float32"
    multipliers: tuple[int, ...]
    heads: int
    separator: int

    def run(self, backend: Backend[Any]) -> list[Floats]:
        hashing = NgramHashing(self.multipliers, (7,) * self.heads, self.separator)
        [place] = _state_places(backend, [(1, len(self.multipliers) - 1)])
        cache, results = backend.new_ngram_cache(place, hashing), []
        table = backend.new_matrix(MatrixShape(7 * self.heads, 16), "float32")
        table.write(0, normal(7 * self.heads, 16))
        token_ids = [self.separator if row == 9 else row % 5 for row in range(_ROWS)]
        for _, batch in _state_steps(token_ids):
            cache.embed(batch, table, out := backend.empty(len(batch.positions), 16 * self.heads))
            results.append(backend.read(out))
        return results[1:]


@dataclass(frozen=True)
class HeadsTrial:
    name: ClassVar[str] = "a matrix for each head"
    heads: int
    shape: MatrixShape
    rest: int
    dtype: str

    def run(self, backend: Backend[Any]) -> list[Floats]:
        heads, (outputs, inputs), results = min(self.heads, 3), self.shape[:2], []
        matrices = backend.new_head_matrices(heads, self.shape, self.dtype)
        for head, matrix in enumerate(matrices.matrices):
            matrix.write(0, normal(outputs, inputs, seed=head) / inputs**0.5)
        for first in 0, _ROWS - 1:
            x = tensor_of(backend, normal(_ROWS, heads * (inputs + self.rest))[first:], self.dtype)
            out = backend.empty(len(x), heads * (outputs + self.rest), at_least=self.dtype)
            matrices.linear(x, out)
            results.append(backend.read(out))
        return results


@dataclass(frozen=True)
class GateTrial:
    name: ClassVar[str] = "a gate"
    activation: Activation | None
    accumulate: bool
    dtype: str

    def run(self, backend: Backend[Any]) -> list[Floats]:
        """By a row, a column, a vector and a number, each into its own columns."""
        x, gates = (tensor_of(backend, normal(3, 48, seed=seed), self.dtype) for seed in (0, 1))
        out = tensor_of(backend, normal(3, 4 * 48), self.dtype)
        for index, factor in enumerate((gates, gates[:, :1], tensor_of(backend, normal(1)), 0.7)):
            own = out[:, 48 * index : 48 * (index + 1)]
            backend.multiply(x, factor, own, activation=self.activation, accumulate=self.accumulate)
        return [backend.read(out)]


@dataclass(frozen=True)
class GroupedNormTrial:
    name: ClassVar[str] = "a grouped norm"
    width: int
    groups: int
    gains: int
    gate_first: bool | None  # None if it has no gate
    dtype: str

    def run(self, backend: Backend[Any]) -> list[Floats]:
        x, gate = (tensor_of(backend, normal(3, self.width, seed=s), self.dtype) for s in (0, 1))
        backend.grouped_norm(
            x, tensor_of(backend, normal(self.gains)), 1e-6, x, groups=self.groups,
            gate=None if self.gate_first is None else gate, gate_first=bool(self.gate_first),
        )  # fmt: skip
        return [backend.read(x)]


@dataclass(frozen=True)
class RootScoresTrial:
    name: ClassVar[str] = "the score of an n-gram"
    width: int
    runs: int
    dtype: str

    def run(self, backend: Backend[Any]) -> list[Floats]:
        """The scores are far from 0, where a root would magnify their rounding."""
        queries = tensor_of(backend, 1 + normal(2, self.width) / 4, self.dtype)
        keys = tensor_of(backend, normal(2, self.width, seed=1) / 4 + [[1], [-1]], self.dtype)
        backend.root_scores(queries, keys, out := backend.empty(2, self.runs))
        return [backend.read(out)]
