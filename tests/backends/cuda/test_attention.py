"""The conformance suite on the cuda backend, and contexts that are long enough to be split."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from engine_core.backends.cuda.attention_plan import (
    HEADER,
    MERGE_FIELDS,
    MOST_PARTS,
    SEGMENT,
    TASK_FIELDS,
    Division,
    plan_attention,
)
from engine_core.backends.interface import Attention
from tests.backends.batches import Chunk, make_batch
from tests.backends.operations import assert_same_bits, upload
from tests.backends.test_attention import *  # noqa: F403
from tests.backends.test_attention import Scene


@pytest.mark.parametrize(("dtype", "window"), [("float16", None), ("float32", 290)])
def test_a_split_context_gives_the_bits_of_a_whole_one(make_backend, device, random, dtype, window):
    scene, backend = Scene(random, (1, 1, 16), [530], window=window), make_backend(1, dtype)
    device.processors = 1  # so that nothing is split
    whole = scene.run(backend, scene.whole())
    assert_allclose(whole, scene.expected(dtype), atol=5e-3 if dtype == "float16" else 3e-5)
    device.processors = 4  # so that the short chunks are
    steps = [[(0, 0, 510)], [(0, 510, 515)], [(0, 515, 529)], [(0, 529, 530)]]
    assert_same_bits(scene.run(backend, steps), whole)


def test_a_query_that_does_not_fit_the_caches_type_gives_nan_to_its_row_alone(backend):
    batch, rows = make_batch(Chunk([0] * 3, 0, [0])), np.full((3, 6), 1e-3)
    rows[1, 0] = 7e4
    cache, qkv, out = backend.new_kv_cache(1, 1, 2), upload(backend, rows), backend.empty(3, 2)
    cache.rope_and_store(batch, qkv, None)
    cache.attend(batch, qkv, Attention(1.0), out)
    assert np.isnan(backend.read(out)).any(axis=1).tolist() == [False, True, False]


@given(
    st.lists(st.tuples(st.integers(0, 200_000), st.integers(1, 40)), min_size=1, max_size=6),
    st.sampled_from([None, 1, 700]),
    st.sampled_from([1, 33]),
)
def test_a_plan_gives_each_row_its_keys_once_and_in_order(chunks, window, lanes):
    batch = make_batch(*(Chunk([0] * rows, start, [7]) for start, rows in chunks))
    plan = plan_attention(batch, Division(16, 64, window, True, lanes))
    tasks = plan[HEADER : plan[2]].reshape(plan[0], TASK_FIELDS).tolist()
    merges = plan[plan[2] :][: plan[1] * MERGE_FIELDS].reshape(-1, MERGE_FIELDS).tolist()
    runs, parts = {}, {}
    for first_row, rows, position, table, begin, end, first_part, count in tasks:
        assert (position, plan[table], begin % 64) == (batch.positions[first_row], 7, 0)
        for row in range(rows):
            if count:
                assert begin // SEGMENT == (end - 1) // SEGMENT
                assert parts.setdefault(first_part + row * count, (begin, end)) == (begin, end)
            else:
                runs[first_row + row] = [(begin, end)]
    assert max(parts, default=0) < MOST_PARTS
    for row, first_part, count in merges:
        assert row not in runs
        runs[row] = [parts.pop(first_part + index) for index in range(count)]
    assert not parts
    for row, position in enumerate(batch.positions):
        begins, ends = np.transpose(runs[row])
        assert begins[0] <= max(position + 1 - (window or 10**9), 0) and ends[-1] > position
        assert (begins[1:] == ends[:-1]).all()


def test_one_long_context_is_spread_over_the_gpu_and_a_full_batch_is_not():
    division = Division(16, 64, None, True, lanes=33)
    assert plan_attention(make_batch(Chunk([0], 1023, [0])), division)[:2].tolist() == [4, 1]
    assert plan_attention(make_batch(*[Chunk([0], 1023, [0])] * 99), division)[1] == 0
