"""Attention with a latent cache, sinks, biases, other masks, or another layer's keys."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose

from engine_core.backends.interface import Attention, HeadNorm, Rotation
from tests.backends.batches import Chunk, interleave, make_batch, scattered_tables
from tests.backends.definitions import rms_normed
from tests.backends.operations import (
    assert_same_bits,
    empty_columns,
    normal,
    upload,
    upload_columns,
)


@dataclasses.dataclass(frozen=True)
class Kind:
    heads: int = 4
    kv_heads: int = 2
    dim: int = 24
    latent: int = 0
    attention: Attention = Attention(0.2)  # noqa: RUF009
    sinks: bool = False
    reach: int | None = None  # of a position bias
    dtype: str = "float16"


KINDS = {
    "latent": Kind(20, 1, 72, 64),
    "ragged latent": Kind(3, 1, 13, 9, dtype="float32"),
    "latent of many heads": Kind(64, 1, 20, 16),
    "sinks": Kind(sinks=True),
    "sinks and a window": Kind(attention=Attention(0.2, 30), sinks=True),
    "two-sided window": Kind(attention=Attention(0.2, 33, causal=False)),
    "narrow two-sided window": Kind(2, 2, attention=Attention(0.2, 2, causal=False)),
    "position bias": Kind(attention=Attention(0.2, softcap=4, causal=False), reach=21),
    "short position bias": Kind(reach=1),
    "images": Kind(attention=Attention(0.2, sees_ahead=True)),
    "images and a window": Kind(2, 2, attention=Attention(0.2, 9, sees_ahead=True)),
}
IMAGES = range(4, 30), range(245, 270)


def last_seen(position, length):
    ends = [image[-1] for image in IMAGES if position in image]
    return min(max([position, *ends]), length - 1)


class Scene:
    def __init__(self, random, kind, lengths):
        self.random, self.kind, self.lengths = random, kind, lengths
        self.width = (kind.heads + kind.kv_heads * (1 if kind.latent else 2)) * kind.dim
        self.qkv = [1.5 * normal(random, length, self.width) for length in lengths]
        self.sinks = 3 * normal(random, kind.heads) if kind.sinks else None
        self.bias = kind.reach and normal(random, kind.heads, 2 * kind.reach + 1)

    def steps(self, most):
        """Random company, and random chunks that end in no image, if the attention allows them."""
        if not self.kind.attention.causal:
            return [[(i, 0, self.lengths[i]) for i in self.random.permutation(len(self.lengths))]]

        def edge(at, i):
            moves = at and self.kind.attention.sees_ahead
            return last_seen(at - 1, self.lengths[i]) + 1 if moves else at

        steps = interleave(self.lengths, most, self.random)
        steps = ([(i, edge(at, i), edge(end, i)) for i, at, end in step] for step in steps)
        return filter(None, ([chunk for chunk in step if chunk[1] < chunk[2]] for step in steps))

    def run(self, backend, steps):
        kind, results = self.kind, [[] for _ in self.lengths]
        tables = scattered_tables(self.lengths, backend.block_size, self.random)
        blocks = sum(map(len, tables))
        cache = backend.new_kv_cache(blocks, kind.kv_heads, kind.dim, kind.latent)
        everywhere = make_batch(Chunk([0] * blocks * backend.block_size, 0, range(blocks)))
        poison = empty_columns(backend, len(everywhere.positions), self.width)
        cache.rope_and_store(everywhere, poison, None)
        extras = [
            each if each is None else upload(backend, each) for each in (self.sinks, self.bias)
        ]
        for step in steps:
            batch = make_batch(*(Chunk([0] * (end - at), at, tables[i]) for i, at, end in step))
            seen = [last_seen(p, end) for _, at, end in step for p in range(at, end)]
            batch = dataclasses.replace(batch, last_seen=np.int32(seen))
            qkv = upload_columns(backend, np.vstack([self.qkv[i][at:end] for i, at, end in step]))
            out = empty_columns(backend, len(seen), kind.heads * (kind.latent or kind.dim))
            cache.rope_and_store(batch, qkv, None)
            cache.attend(batch, qkv[:, : kind.heads * kind.dim], kind.attention, out, *extras)
            pieces = np.split(backend.read(out), batch.row_starts[1:-1])
            for (index, _, _), piece in zip(step, pieces, strict=True):
                results[index].append(piece)
        return np.vstack([piece for pieces in results for piece in pieces])

    def stored(self, heads):
        return heads.astype(self.kind.dtype).astype(np.float64)

    def expected(self, qkv):
        kind, length = self.kind, len(qkv)
        scale, window, softcap, causal, sees_ahead = kind.attention
        heads = qkv.reshape(length, -1, kind.dim).transpose(1, 0, 2)
        stored = self.stored(heads[kind.heads :]).repeat(kind.heads // kind.kv_heads, axis=0)
        keys, values = (stored, stored[..., : kind.latent]) if kind.latent else np.split(stored, 2)
        scores = heads[: kind.heads] @ keys.transpose(0, 2, 1) * scale
        scores = softcap * np.tanh(scores / softcap) if softcap else scores
        query, key = np.indices((length, length))
        if kind.reach:
            scores += self.bias[:, (key - query).clip(-kind.reach, kind.reach) + kind.reach]
        hidden = (query - key if causal else abs(query - key)) >= (window or length)
        if causal:
            hidden |= key > (np.vectorize(last_seen)(query[:, :1], length) if sees_ahead else query)
        weights = np.where(hidden, 0, np.exp(scores))
        totals = weights.sum(axis=2, keepdims=True)
        totals += np.exp(self.sinks)[:, None, None] if kind.sinks else 0
        return (weights @ values / totals).transpose(1, 0, 2).reshape(length, -1)


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_attention_is_as_defined(make_backend, traits, random, kind):
    lengths = [1, 17, 290 if kind.heads < 50 else 40]
    scene = Scene(random, kind, traits.size(lengths, [1, 70 if kind.heads < 10 else 9]))
    actual = scene.run(make_backend(2, kind.dtype), scene.steps(150))
    expected = np.vstack([scene.expected(qkv) for qkv in scene.qkv])
    assert_allclose(actual, expected, atol=3e-5 + traits.slack(kind.dtype, expected))


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_bits_depend_on_no_chunk_company_block_or_thread(
    make_invariant_backend, traits, random, kind
):
    lengths = [3, 40, 530 if kind.heads < 10 else 270]
    scene = Scene(random, kind, traits.size(lengths, [3, 45 if kind.heads < 10 else 7]))
    whole = [[(index, 0, length)] for index, length in enumerate(scene.lengths)]
    alone = scene.run(make_invariant_backend(1, kind.dtype), whole)
    for threads, most in traits.size([(2, 20), (5, 100)], [(1, 30)]):
        backend = make_invariant_backend(threads, kind.dtype)
        assert_same_bits(scene.run(backend, scene.steps(most)), alone)


def test_a_sink_far_above_or_below_every_score_overflows_nothing(backend, traits, random):
    scene = Scene(random, Kind(2, 2, sinks=True), [5])
    scene.sinks[:] = 500, -500
    actual = scene.run(backend, [[(0, 0, 5)]])
    scene.sinks = scene.sinks.astype(np.float64)
    expected = scene.expected(scene.qkv[0])
    assert_allclose(actual, expected, atol=3e-5 + traits.slack("float16", expected))


def test_a_latent_cache_holds_only_the_latent(backend):
    assert backend.kv_block_bytes(1, 576, latent=512) == backend.block_size * 576 * 2


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("latent", [0, 20])
def test_rope_turns_and_scales_queries_with_or_without_keys(backend, random, interleaved, latent):
    rows, dim, width = 11, 32, 12
    heads, gain = normal(random, rows, 3 + (1 if latent else 2), dim), normal(random, dim)
    angles, scales = random.uniform(0, 7, (20, width // 2)), normal(random, 20)
    table = upload(backend, np.hstack([np.cos(angles), np.sin(angles)]))
    rotation = Rotation(table, interleaved=interleaved, query_scales=upload(backend, scales))
    norm = HeadNorm(upload(backend, gain), upload(backend, gain), 0.3, values=not latent)
    cache, batch = backend.new_kv_cache(1, 1, dim, latent), make_batch(Chunk([0] * rows, 4, [0]))
    qkv, queries = (
        upload_columns(backend, each.reshape(rows, -1)) for each in (heads, heads[:, :3])
    )
    cache.rope_and_store(batch, qkv, rotation, norm)
    cache.rope_queries(batch, queries, rotation, norm)

    expected = np.hstack([rms_normed(heads[:, :4], gain, 0.3), rms_normed(heads[:, 4:], 1, 0.3)])
    low, high = (
        np.arange(width).reshape(-1, 2).T if interleaved else np.arange(width).reshape(2, -1)
    )
    low, high = low + latent, high + latent
    turned = (expected[:, :4, low] + 1j * expected[:, :4, high]) * np.exp(1j * angles[4:15, None])
    expected[:, :4, low], expected[:, :4, high] = turned.real, turned.imag
    expected[:, :3] *= scales[4:15, None, None]
    assert_allclose(backend.read(qkv), expected.reshape(rows, -1), atol=1e-5)
    assert_allclose(backend.read(queries), expected[:, :3].reshape(rows, -1), atol=1e-5)
