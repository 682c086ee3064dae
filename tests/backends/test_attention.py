import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from engine_core.backends.interface import Attention, HeadNorm, Rotation
from tests.backends.batches import Chunk, interleave, make_batch, scattered_tables
from tests.backends.definitions import rms_normed
from tests.backends.operations import assert_same_bits, normal, upload

# (heads, KV heads, head_dim)
SHAPES = [(6, 2, 64), (2, 2, 10), (7, 1, 80), (52, 1, 4)]

VARIANTS = [
    ((2, 1, 256), {"window": 40, "softcap": 3.0}),
    ((2, 2, 32), {"window": 1}),
    ((1, 1, 10), {"window": 3}),
    ((4, 2, 16), {"window": 256}),
    ((3, 1, 16), {"softcap": 50.0}),
    ((3, 3, 32), {"causal": False}),
    ((4, 2, 72), {"causal": False, "softcap": 3.0}),
]


def rope_table(random, positions, width):
    angles = random.uniform(0, 7, (positions, width // 2))
    return np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)


def rotated(heads, angles):
    cos, sin = np.split(angles, 2, axis=-1)
    low, high, rest = np.split(heads, [cos.shape[-1], angles.shape[-1]], axis=-1)
    return np.concatenate([low * cos - high * sin, high * cos + low * sin, rest], axis=-1)


class Scene:
    """Some sequences' queries, keys and values, which can be attended to in any steps."""

    def __init__(self, random, shape, lengths, **attention):
        self.heads, self.kv_heads, self.dim = shape
        self.random, self.lengths = random, lengths
        self.attention = Attention(self.dim**-0.5, **attention)
        self.width = (self.heads + 2 * self.kv_heads) * self.dim
        self.qkv = [1.5 * normal(random, length, self.width) for length in lengths]
        self.rope = rope_table(random, max(lengths), self.dim)

    def whole(self):
        return [[(index, 0, length)] for index, length in enumerate(self.lengths)]

    def mixed(self, most):
        """Random company, and random chunks if the attention allows them."""
        if self.attention.causal:
            return interleave(self.lengths, most, self.random)
        return [[(i, 0, self.lengths[i]) for i in self.random.permutation(len(self.lengths))]]

    def run(self, backend, steps):
        tables = scattered_tables(self.lengths, backend.block_size, self.random)
        cache = self._poisoned_cache(backend, sum(map(len, tables)))
        rotation, spare = Rotation(upload(backend, self.rope)), np.full((1, self.width), np.nan)
        results = [[] for _ in self.lengths]
        for step in steps:
            batch = make_batch(*(Chunk([0] * (end - at), at, tables[i]) for i, at, end in step))
            qkv = upload(backend, np.vstack([*(self.qkv[i][at:end] for i, at, end in step), spare]))
            out = backend.empty(len(batch.positions) + 1, self.heads * self.dim)
            cache.rope_and_store(batch, qkv, rotation)
            cache.attend(batch, qkv, self.attention, out)
            pieces = np.split(backend.read(out)[:-1], batch.row_starts[1:-1])
            for (index, _, _), piece in zip(step, pieces, strict=True):
                results[index].append(piece)
        return np.vstack([piece for pieces in results for piece in pieces])

    def _poisoned_cache(self, backend, blocks):
        """Every slot holds NaN, as if its last owner had gone wrong."""
        cache = backend.new_kv_cache(blocks, self.kv_heads, self.dim)
        slots = blocks * backend.block_size
        poison = upload(backend, np.full((slots, self.width), np.nan))
        cache.rope_and_store(make_batch(Chunk([0] * slots, 0, range(blocks))), poison, None)
        return cache

    def expected(self, dtype):
        scale, window, softcap, causal = self.attention[:4]
        results = []
        for qkv in self.qkv:
            heads = qkv.reshape(len(qkv), -1, self.dim).transpose(1, 0, 2)
            turned = rotated(heads[: -self.kv_heads], self.rope[: len(qkv)])
            keys, values = (
                stored.astype(dtype).astype(np.float64).repeat(self.heads // self.kv_heads, axis=0)
                for stored in (turned[self.heads :], heads[-self.kv_heads :])
            )
            scores = turned[: self.heads] @ keys.transpose(0, 2, 1) * scale
            weights = np.exp(softcap * np.tanh(scores / softcap) if softcap else scores)
            weights = np.tril(weights) if causal else weights
            weights = np.triu(weights, 1 - window) if window else weights
            attended = weights @ values / weights.sum(axis=2, keepdims=True)
            results.append(attended.transpose(1, 0, 2).reshape(len(qkv), -1))
        return np.vstack(results)


every_kind = pytest.mark.parametrize(
    ("shape", "dtype", "attention"),
    [(shape, dtype, {}) for shape in SHAPES for dtype in ("float16", "float32")]
    + [(shape, "float16", attention) for shape, attention in VARIANTS],
)


@every_kind
def test_attention_is_softmax_over_the_stored_values_in_sight(
    make_backend, traits, random, shape, dtype, attention
):
    lengths = traits.size([1, 16, 17, 290], [1, 70] if shape[0] < 6 else [1, 12])
    scene = Scene(random, shape, lengths, **attention)
    actual, expected = scene.run(make_backend(2, dtype), scene.mixed(90)), scene.expected(dtype)
    assert_allclose(actual, expected, atol=3e-5 + traits.slack(dtype, expected))


@every_kind
def test_bits_depend_on_no_chunk_company_block_or_thread(
    make_invariant_backend, traits, random, shape, dtype, attention
):
    lengths = traits.size([3, 40, 257, 530], [3, 45] if shape[0] < 7 else [5])
    scene = Scene(random, shape, lengths, **attention)
    alone = scene.run(make_invariant_backend(1, dtype), scene.whole())
    for threads, most in traits.size([(1, 200), (2, 20), (5, 60)], [(1, 40)]):
        assert_same_bits(
            scene.run(make_invariant_backend(threads, dtype), scene.mixed(most)), alone
        )


@pytest.mark.parametrize(
    ("broken", "window"), [(5, None), (16, None), (256, None), (259, None), (7, 2), (230, 30)]
)
def test_a_nan_reaches_only_the_tokens_that_see_it(make_invariant_backend, random, broken, window):
    scene, backend = Scene(random, (2, 2, 16), [270], window=window), make_invariant_backend()
    healthy = scene.run(backend, scene.whole())
    scene.qkv[0][broken] = np.nan
    actual = scene.run(backend, scene.whole())
    seeing = np.isin(range(270), range(broken, broken + (window or 270)))
    assert_same_bits(actual[~seeing], healthy[~seeing])
    assert np.isnan(actual[seeing]).all()


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(
    ("dim", "width", "by_axis", "has_axes"),
    [(5, 0, False, False), (40, 12, True, False), (32, 32, True, True), (80, 36, False, True)],
)
def test_heads_are_normed_then_rotated(make_backend, random, normed, dim, width, by_axis, has_axes):
    backend, rows = make_backend(2, "float32"), 11
    heads, gains = 3 * normal(random, rows, 3 + 2, dim), normal(random, 2, dim)
    table, axes = rope_table(random, 30, width), random.integers(3, size=width // 2, dtype=np.int32)
    places = random.integers(30, size=(rows, 3), dtype=np.int32)
    batch = make_batch(Chunk([0] * rows, 4, [0]))
    batch = dataclasses.replace(batch, rope_positions=places if by_axis else None)
    rotation = Rotation(upload(backend, table), axes if has_axes else None) if width else None
    norm = HeadNorm(upload(backend, gains[0]), upload(backend, gains[1]), 0.3) if normed else None
    qkv = upload(backend, heads.reshape(rows, -1))
    backend.new_kv_cache(1, 1, dim).rope_and_store(batch, qkv, rotation, norm)

    angles = table[batch.positions]
    if by_axis and has_axes:
        angles = table[places[:, np.tile(axes, 2)], np.arange(width)]
    turning = rms_normed(heads[:, :4], gains[[0, 0, 0, 1]], 0.3) if normed else heads[:, :4]
    actual = backend.read(qkv).reshape(heads.shape)
    assert_allclose(actual[:, :4], rotated(turning, angles[:, None]), atol=1e-5)
    assert_array_equal(actual[:, 4], heads[:, 4])


def test_scores_far_apart_select_one_value(make_backend, random):
    scene = Scene(random, (1, 1, 2), [600])
    scene.rope[:] = [1, 0]
    scene.qkv[0][:, :4] = [100, 0, -90, 0]
    scene.qkv[0][300, 2] = 90
    actual = scene.run(make_backend(2, "float32"), scene.whole())
    assert (actual[300:] == scene.qkv[0][300, 4:]).all()


def test_float16_storage_rounds_to_even(backend, traits, random):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[:-1] + halves[1:]) / 2
    values = np.hstack([halves, -ties, np.nextafter(ties, 0), [65519.99, -65519.99]])
    values = np.resize(
        values[:: -traits.size(1, 23)].astype(np.float32), (traits.size(400, 17), 256)
    )
    # A sequence's first token attends to itself alone, so its result is its stored value.
    scene = Scene(random, (1, 1, 256), [1] * len(values))
    for qkv, row in zip(scene.qkv, values, strict=True):
        qkv[0, -256:] = row
    actual = scene.run(backend, [[(index, 0, 1) for index in range(len(values))]])
    assert_array_equal(actual, values.astype(np.float16))


@pytest.mark.parametrize("softcap", [None, 3.0])
@pytest.mark.parametrize(
    ("dtype", "column", "size"),
    [
        ("float16", 2, -65520),  # as minus infinity, this key would only hide its token
        ("float16", 2, 1e30),
        ("float16", 5, 65520),
        ("float16", 5, -np.inf),
        ("float32", 2, -np.inf),
        ("float32", 5, np.inf),
    ],
)
def test_a_key_or_value_that_does_not_fit_gives_nan_to_all_that_see_it_and_no_other(
    make_backend, random, dtype, column, size, softcap
):
    backend = make_backend(2, dtype)
    batch = make_batch(Chunk([0] * 9, 0, [0]), Chunk([0] * 3, 0, [1]))

    def attend(rows):
        cache, qkv, out = backend.new_kv_cache(2, 1, 2), upload(backend, rows), backend.empty(12, 2)
        cache.rope_and_store(batch, qkv, None)
        cache.attend(batch, qkv, Attention(1.0, 4, softcap), out)
        return backend.read(out)

    rows = abs(normal(random, 12, 6))  # two columns each of queries, keys and values
    healthy, rows[3, column] = attend(rows), size
    actual, seeing = attend(rows), np.isin(range(12), range(3, 7))
    assert np.isnan(actual[seeing]).any(axis=1).all()
    assert_same_bits(actual[~seeing], healthy[~seeing])


def test_a_sequence_reads_blocks_that_the_same_batch_fills(backend, traits, random):
    size = backend.block_size
    scene = Scene(random, (4, 2, 16), [size + 3])
    batch = make_batch(Chunk([0] * (size + 3), 0, [2, 0]), Chunk([0] * 3, size, [2, 1]))
    qkv = upload(backend, np.vstack([scene.qkv[0], scene.qkv[0][size:]]))
    cache, out = backend.new_kv_cache(3, 2, 16), backend.empty(size + 6, 64)
    cache.rope_and_store(batch, qkv, Rotation(upload(backend, scene.rope)))
    cache.attend(batch, qkv, Attention(0.25), out)
    expected = scene.expected("float16")[-3:]
    assert_allclose(backend.read(out)[-3:], expected, atol=3e-5 + traits.slack("float16", expected))
