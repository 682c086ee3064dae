"""Attention over the groups of tokens that an index chooses."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose

from engine_core.backends.interface import HeadNorm, IndexedShape, Rotation
from engine_core.backends.pages import KvPlace
from tests.backends.batches import Chunk, interleave, make_batch, scattered_tables
from tests.backends.operations import (
    assert_same_bits,
    empty_columns,
    normal,
    upload,
    upload_columns,
)

AXES, EPSILON, SCALE = np.int32([0, 1, 2]), 1e-3, 0.3


class Layer:
    """A row of its input is a token's queries, keys and values, and then its index."""

    def __init__(self, random, heads, index_heads, shape, length):
        self.heads, self.shape, self.length = heads, IndexedShape(*shape), length
        kv_heads, dim, index_dim, _, _ = shape
        self.split = (heads + 2 * kv_heads) * dim
        self.inputs = self.split + (index_heads + 1) * index_dim
        self.gains = [1 + 0.2 * normal(random, size) for size in (dim, dim, index_dim, index_dim)]
        angles = np.outer(np.arange(length), [1, 0.3, 0.02])
        self.table = np.hstack([np.cos(angles), np.sin(angles)])
        self.rope_positions = random.integers(length, size=(length, 3), dtype=np.int32)

    def turned(self, heads, gain, positions):
        heads = heads / np.sqrt(np.square(heads).mean(-1, keepdims=True) + EPSILON) * gain
        cos, sin = (self.table[self.rope_positions[positions], AXES + i][:, None] for i in (0, 3))
        low, high, rest = np.split(heads, [3, 6], axis=-1)
        return np.concatenate([low * cos - high * sin, high * cos + low * sin, rest], axis=-1)

    def expected(self, x):
        """The result, and the positions that each row sees."""
        kv_heads, dim, index_dim, group, chosen = self.shape
        x, at = x.astype(np.float64), np.arange(len(x))
        qkv = x[:, : self.split].reshape(len(x), -1, dim)
        queries, keys, values = np.split(qkv, [self.heads, -kv_heads], axis=1)
        queries, keys = (
            self.turned(queries, self.gains[0], at),
            self.turned(keys, self.gains[1], at),
        )
        keys, values = (each.repeat(self.heads // kv_heads, axis=1) for each in (keys, values))
        index = x[:, self.split :].reshape(len(x), -1, index_dim)
        means = index[: len(x) // group * group, -1].reshape(-1, group, 1, index_dim).mean(axis=1)
        group_keys = self.turned(means, self.gains[3], at[::group][: len(means)])[:, 0]
        scores = (self.turned(index[:, :-1], self.gains[2], at) @ group_keys.T).clip(0).sum(axis=1)
        results, seen = [], []
        for row in at:
            complete = (row + 1) // group
            best = np.argsort(-scores[row, :complete], kind="stable")[:chosen]
            own = np.flatnonzero(np.isin(at[: row + 1] // group, [*best, complete]))
            weights = np.exp(SCALE * np.einsum("hd,khd->hk", queries[row], keys[own]))
            weights /= weights.sum(axis=1, keepdims=True)
            results.append(np.einsum("hk,khd->hd", weights, values[own]).ravel())
            seen.append(own)
        return np.array(results), seen


class Cache:
    """For some sequences, in scattered blocks that lie inside larger pages of NaN."""

    def __init__(self, backend, layer, random, sequences=1):
        self.backend, self.layer = backend, layer
        self.tables = scattered_tables([layer.length] * sequences, backend.block_size, random)
        page_bytes = backend.indexed_block_bytes(layer.shape) + 64
        memory = backend.new_pages(sum(map(len, self.tables)), page_bytes)
        memory[:] = 255
        self.cache = backend.new_indexed_cache(KvPlace(memory, 0, 64), layer.shape)
        gains = [upload(backend, gain) for gain in layer.gains]
        norms = HeadNorm(*gains[:2], EPSILON), HeadNorm(*gains[2:], EPSILON)
        self.turning = Rotation(upload(backend, layer.table), AXES), *norms

    def run(self, *chunks):
        """Of (sequence, rows, first position). A spare row follows them."""
        layer, backend = self.layer, self.backend
        batch = make_batch(*(Chunk([0] * len(x), at, self.tables[i]) for i, x, at in chunks))
        batch = dataclasses.replace(batch, rope_positions=layer.rope_positions[batch.positions])
        x = np.vstack([*(x for _, x, _ in chunks), np.full(layer.inputs, np.nan)])
        qkv, index = (upload_columns(backend, each) for each in np.hsplit(x, [layer.split]))
        out = empty_columns(backend, len(x), layer.heads * layer.shape.head_dim)
        self.cache.rope_and_store(batch, qkv, index, *self.turning)
        self.cache.attend(batch, qkv, index, SCALE, out)
        return np.split(backend.read(out)[:-1], batch.row_starts[1:-1])

    def run_steps(self, sequences, steps):
        results = [[] for _ in sequences]
        for step in steps:
            pieces = self.run(*((i, sequences[i][at:end], at) for i, at, end in step))
            for (index, _, _), piece in zip(step, pieces, strict=True):
                results[index].append(piece)
        return np.vstack([piece for pieces in results for piece in pieces])


# With one or two index heads, many groups tie at a score of 0.
@pytest.fixture(
    params=[
        (14, 4, (2, 40, 24, 4, 5), 70),
        (3, 1, (1, 7, 9, 2, 17), 70),
        (2, 2, (2, 8, 8, 1, 260), 300),
        (13, 1, (1, 8, 6, 8, 2), 70),
        (1, 2, (1, 8, 8, 16, 2), 70),
    ],
    ids=lambda param: f"groups of {param[2][3]}",
)
def layer(request, random):
    return Layer(random, *request.param)


@pytest.fixture
def small(random):
    return Layer(random, 4, 4, (2, 8, 8, 4, 3), 80)


def test_it_computes_its_definition_and_the_earliest_group_wins_a_tie(make_backend, layer, random):
    lengths = [3, layer.length]
    sequences = [normal(random, length, layer.inputs) for length in lengths]
    cache = Cache(make_backend(kv_cache_dtype="float32"), layer, random, 2)
    actual = cache.run_steps(sequences, interleave(lengths, 50, random))
    assert_allclose(actual, np.vstack([layer.expected(x)[0] for x in sequences]), atol=1e-4)


def test_bits_depend_on_neither_chunks_nor_company_nor_threads(
    make_invariant_backend, traits, layer, random
):
    lengths = traits.size([layer.length, 41, layer.length - 1], [layer.length, 5])
    sequences = [normal(random, length, layer.inputs) for length in lengths]
    whole = [[(index, 0, length)] for index, length in enumerate(lengths)]
    alone = Cache(make_invariant_backend(1), layer, random, 3).run_steps(sequences, whole)
    cache = Cache(make_invariant_backend(2), layer, random, 3)
    assert_same_bits(cache.run_steps(sequences, interleave(lengths, 25, random)), alone)


def test_wrong_guesses_leave_nothing_behind(make_invariant_backend, traits, small, random):
    x, backend = normal(random, traits.size(60, 21), small.inputs), make_invariant_backend(1)
    [expected], cache = Cache(backend, small, random).run((0, x, 0)), Cache(backend, small, random)
    for at in range(len(x)):
        guessed = np.vstack([x[at], normal(random, 6, small.inputs)])
        assert_same_bits(cache.run((0, guessed, at))[0][0], expected[at])


def test_a_token_that_overflows_reaches_only_the_rows_that_select_it(make_backend, small, random):
    x = normal(random, 80, small.inputs)
    sees = [21 in own for own in small.expected(x)[1]]
    x[21, small.split - 1] = np.inf
    [actual] = Cache(make_backend(kv_cache_dtype="float32"), small, random).run((0, x, 0))
    assert np.isnan(actual).any(axis=1).tolist() == sees
    assert 5 < sum(sees) < 50


def test_an_index_key_that_overflows_spoils_every_row_that_scores_it(backend, small, random):
    x = normal(random, 40, small.inputs)
    x[21, -1] = 1e5
    [actual] = Cache(backend, small, random).run((0, x, 0))
    assert np.isnan(actual).any(axis=1).tolist() == [row >= 23 for row in range(40)]
