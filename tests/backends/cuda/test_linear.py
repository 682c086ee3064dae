"""The conformance suite on the cuda backend, and what it does beside: tiles, cuBLAS and graphs."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from engine_core.backends.cuda import staging
from engine_core.backends.interface import LowRank
from tests.backends.batches import Chunk, make_batch
from tests.backends.operations import assert_same_bits, linear, normal, pack
from tests.backends.test_adapters import batch_of
from tests.backends.test_linear import *  # noqa: F403


def test_every_band_of_tiles_is_computed(backend, random):
    weights, x = normal(random, 70, 16), normal(random, 600, 16)
    actual = linear(backend, pack(backend, weights, "float32"), x, 70)
    assert_allclose(actual, x @ weights.T, atol=1e-4)


@pytest.mark.parametrize("room", [21, 64])
def test_the_copy_engine_gives_the_bits_of_plain_loads_whatever_follows_the_rows(
    backend, device, random, room
):
    if device.capability < 90:
        pytest.skip("this GPU has no copy engine")
    matrix = pack(backend, normal(random, 70, 600), "float16")
    x, results = backend.empty(room, 600, at_least="float16"), []
    backend.write(x, np.full((room, 600), np.nan, np.float32))
    backend.write(x[1:21], normal(random, 20, 600))
    for device.capability in 90, 80:
        matrix.linear(x[1:21], out := backend.empty(20, 70))
        results.append(backend.read(out))
    assert np.isfinite(results[0]).all()
    assert_same_bits(*results)


@pytest.mark.parametrize("gated", [False, True])
def test_the_library_gives_the_same_layer(make_backend, random, gated):
    weights, x, width = normal(random, 1100, 24), normal(random, 3, 24), 1100 // (1 + gated)
    extras = (normal(random, 1100), normal(random, 3, width)) if gated else ()
    backends = make_backend(), make_backend(batch_invariant=False)
    own, library = (
        linear(each, pack(each, weights, "float32", gated), x, width, *extras) for each in backends
    )
    assert_allclose(library, own, atol=1e-3)
    assert backends[0].kernel_version != backends[1].kernel_version


@pytest.mark.parametrize("fault", [np.nan, 1e9])
def test_a_broken_up_factor_spares_the_rows_beside_it(backend, random, fault):
    matrix, x = pack(backend, normal(random, 20, 24), "float16"), normal(random, 2, 24)
    matrix.adapt(0, [LowRank(0, normal(random, 2, 24), np.full((20, 2), fault, np.float32))])
    actual = linear(backend, matrix, x, 20, adapted=batch_of([(1, 0), (1, -1)]))
    assert np.isnan(actual[0]).all()
    assert_same_bits(actual[1], linear(backend, matrix, x, 20)[1])


def test_a_graph_follows_a_table_that_outgrows_its_place(backend, random, monkeypatch):
    monkeypatch.setattr(staging, "_SMALLEST_TABLE", 2)
    weights, out = normal(random, 9, 16), backend.empty(8, 16)
    matrix = pack(backend, weights, "float32")
    replay = backend.record(lambda batch: matrix.embed(batch, out))
    for token_ids in [1], [2], [3, 4, 5, 6, 7], [8, 0]:
        replay(make_batch(Chunk(token_ids, 0, [0])))
        assert_array_equal(backend.read(out)[: len(token_ids)], weights[token_ids])
