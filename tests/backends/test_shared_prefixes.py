"""Sequences whose block tables begin alike attend together, and get the bits of a run alone."""

import numpy as np
import pytest

from engine_core.backends.cpu.backend import CpuBackend
from engine_core.backends.interface import Attention
from tests.backends.batches import Chunk, make_batch
from tests.backends.operations import assert_same_bits, empty_columns, normal, upload
from tests.backends.test_attention_variants import Kind

BLOCK = 16

KINDS = {
    "plain": Kind(),
    "one query a head": Kind(2, 2, dtype="float32"),
    "many queries a head": Kind(20, 1, 8),
    "8 bits": Kind(dtype="int8"),
    "latent": Kind(6, 1, 24, 16),
    "sinks and a cap": Kind(attention=Attention(0.2, softcap=3), sinks=True),
    "position bias": Kind(reach=300),
    "long window": Kind(attention=Attention(0.2, 600), sinks=True),
    "short window": Kind(attention=Attention(0.2, 40)),
}

# Each is (the sequence that it begins as, for how many tokens, its length, its rows in the step).
TREE = [
    (None, 0, 800, 1),
    (0, 768, 790, 4),
    (0, 768, 770, 2),
    (0, 768, 769, 1),
    (0, 528, 1040, 1),  # it parts within a segment, and shares a later one only with the next
    (4, 1024, 1030, 3),
    (0, 256, 300, 5),
    (0, 512, 515, 6),  # its first rows lie in the shared blocks
    (0, 240, 600, 1),
    (0, 512, 640, 110),  # a prompt
    (None, 0, 270, 1),
    (10, 256, 257, 1),
    (None, 0, 9, 1),
]


class Streams:
    def __init__(self, backend, random, kind, tree):
        self.kind, self.tables, self.chunks, blocks = kind, [], [], 1
        for parent, common, length, rows in tree:
            shared = self.tables[parent][: common // BLOCK] if common else []
            own = range(blocks, blocks := blocks + -(-length // BLOCK) - len(shared))
            self.tables.append([*shared, *own])
            # As in a core, a table has block 0 in place of those before a window.
            dropped = max(length - rows - (kind.attention.window or length) + 1, 0) // BLOCK
            table = [0] * dropped + self.tables[-1][dropped:]
            self.chunks.append(Chunk([0] * rows, length - rows, table))
        width = kind.kv_heads * (1 if kind.latent else 2) * kind.dim
        self.stored = normal(random, blocks * BLOCK, kind.kv_heads * kind.dim + width)
        self.stored[:BLOCK] = np.nan
        self.queries = [2 * normal(random, rows, kind.heads * kind.dim) for *_, rows in tree]
        self.sinks = normal(random, kind.heads) if kind.sinks else None
        self.bias = kind.reach and normal(random, kind.heads, 2 * kind.reach + 1)
        self.store(backend)

    def store(self, backend):
        kind, slots = self.kind, len(self.stored)
        self.backend = backend
        self.cache = backend.new_kv_cache(slots // BLOCK, kind.kv_heads, kind.dim, kind.latent)
        everywhere = make_batch(Chunk([0] * slots, 0, range(slots // BLOCK)))
        self.cache.rope_and_store(everywhere, upload(backend, self.stored), None)

    def attend(self, *sequences):
        kind, batch = self.kind, make_batch(*(self.chunks[i] for i in sequences))
        queries = upload(self.backend, np.vstack([self.queries[i] for i in sequences]))
        out = empty_columns(self.backend, len(queries), kind.heads * (kind.latent or kind.dim))
        self.cache.attend(batch, queries, kind.attention, out, self.sinks, self.bias)
        return self.backend.read(out)

    def each_alone(self, sequences):
        return np.vstack([self.attend(index) for index in sequences])


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_nested_prefixes_give_the_bits_of_runs_alone(make_invariant_backend, random, kind):
    streams = Streams(make_invariant_backend(1, kind.dtype), random, kind, TREE)
    alone = [streams.attend(index) for index in range(len(TREE))]
    assert np.isfinite(np.vstack(alone)).all()
    for threads in (1, 2, 9):
        streams.store(make_invariant_backend(threads, kind.dtype))
        order = random.permutation(len(TREE))
        assert_same_bits(streams.attend(*order), np.vstack([alone[index] for index in order]))


def test_tables_that_differ_in_one_block_do_not_share_its_segment(make_invariant_backend, random):
    tree = [(None, 0, 800, 1)] + [(0, 768, 800, 1)] * 4
    streams = Streams(make_invariant_backend(1), random, Kind(), tree)
    for chunk, block in zip(streams.chunks[1:], (0, 15, 23, 47), strict=True):
        chunk.block_ids[block] = chunk.block_ids[-2]
    assert_same_bits(streams.attend(*range(5)), streams.each_alone(range(5)))


def test_a_nan_in_a_shared_block_reaches_only_the_windows_that_hold_it(
    make_invariant_backend, random
):
    backend, kind = make_invariant_backend(1), Kind(attention=Attention(0.2, 600))
    tree = [(None, 0, 857, 1), (0, 768, 860, 1), (0, 768, 861, 6)]
    streams = Streams(backend, random, kind, tree)
    healthy = streams.attend(0, 1, 2)
    streams.stored[BLOCK + 258] = np.nan
    streams.store(backend)
    actual, seeing = streams.attend(0, 1, 2), np.array([1, 0, 1, 1, 1, 0, 0, 0], bool)
    assert np.isnan(actual[seeing]).all()
    assert_same_bits(actual[~seeing], healthy[~seeing])


@pytest.mark.parametrize(
    ("count", "length", "window"),
    [(100, 5_000, None), (9, 70_000, None), (9, 70_000, 65_000), (1, 500_000, None)],
    ids=["many streams", "a long prefix", "a long window", "one long stream"],
)
def test_partials_that_outgrow_their_memory_go_in_waves(random, count, length, window):
    """A partial of so small a head takes 192 bytes, so 8 MB hold about 44,000."""
    kind = Kind(24, 1, 2, attention=Attention(0.5, window))
    others = [(0, length - 300 * (i % 3), length + i, 1) for i in range(1, count)]
    streams = Streams(CpuBackend(1, "float16"), random, kind, [(None, 0, length, 1), *others])
    alone = streams.each_alone(range(count))
    streams.store(CpuBackend(2, "float16"))
    assert_same_bits(streams.attend(*range(count)), alone)
