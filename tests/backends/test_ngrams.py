"""Looking up hashed n-grams, and the scores that gate them."""

import dataclasses

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from engine_core.backends.batch import Draw, picked
from engine_core.backends.interface import NgramHashing
from engine_core.kv_cache.layout import KvSpec, StateSpec
from tests.backends.batches import interleave
from tests.backends.operations import empty_columns, normal, pack, upload, upload_columns
from tests.pools import Pool

LAST_ID = 2**24 - 1
HASHING = NgramHashing((2**39 - 1, 3**24, 5**16, 7**13), (11, 13, 17, 19, 23, 29), separator=3)
WIDTH = 5


class Lookup:
    def __init__(self, backend, random):
        self.backend, self.rows = backend, normal(random, sum(HASHING.sizes), WIDTH)
        self.table = pack(backend, self.rows, "float32")
        self.pool = Pool(backend, [KvSpec(64, 1), StateSpec(1, 3)], 2, 64)
        self.cache = backend.new_ngram_cache(self.pool.places[1], HASHING)

    def run(self, batch):
        out = empty_columns(self.backend, len(batch.token_ids) + 1, len(HASHING.sizes) * WIDTH)
        self.cache.embed(batch, self.table, out)
        return self.backend.read(out)[:-1]

    def expected(self, token_ids):
        """For the last of them."""
        *earlier, last = token_ids
        if HASHING.separator in earlier:
            earlier = earlier[len(earlier) - earlier[::-1].index(HASHING.separator) :]
        newest_first = [last, *earlier[::-1], *[HASHING.separator] * 3]
        terms = np.multiply(newest_first[:4], HASHING.multipliers)
        found = [
            sum(HASHING.sizes[:head]) + np.bitwise_xor.reduce(terms[: 2 + head // 2]) % size
            for head, size in enumerate(HASHING.sizes)
        ]
        return self.rows[found].ravel()


def test_an_ngram_ends_at_a_separator_and_not_at_a_chunks_edge(backend, random):
    lookup, ids = Lookup(backend, random), [0, 1, HASHING.separator, 500, LAST_ID]
    texts = random.choice(ids, (2, 60)).tolist()
    for step in interleave([60, 60], 9, random):
        actual = lookup.run(lookup.pool.batch([(i, texts[i][at:end], at) for i, at, end in step]))
        ends = [texts[i][: last + 1] for i, at, end in step for last in range(at, end)]
        assert_array_equal(actual, list(map(lookup.expected, ends)))


def test_a_token_that_was_just_picked_is_hashed_and_kept(backend, random):
    lookup = Lookup(backend, random)
    backend.sample(upload(backend, np.eye(10)[[7]]), [Draw(0, 0, 0, 0, 0, 1, 0)])
    batch = lookup.pool.batch([(0, [5, 0], 0)])
    lookup.run(dataclasses.replace(batch, token_ids=np.int32([5, picked(0)])))
    assert_array_equal(lookup.run(lookup.pool.batch([(0, [9], 2)])), [lookup.expected([5, 7, 9])])


def test_a_root_score_keeps_its_sign_and_has_a_least_size(backend, random):
    queries, keys = normal(random, 2, 4, 3 * 21)
    queries[2], queries[3] = 0, 1e-9 * queries[3]
    out = empty_columns(backend, 4, 3)
    backend.root_scores(upload_columns(backend, queries), upload_columns(backend, keys), out)
    scores = (queries.astype(np.float64) * keys).reshape(4, 3, 21).sum(axis=2) / 21**0.5
    assert_allclose(backend.read(out), np.sign(scores) * abs(scores).clip(1e-6) ** 0.5, rtol=1e-4)
