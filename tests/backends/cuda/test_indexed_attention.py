"""The conformance suite on the cuda backend, and scores that take several slabs and pieces."""

import triton.language as tl
from numpy.testing import assert_allclose

from engine_core.backends.cuda import indexed_attention
from tests.backends.cuda.conftest import ON_GPU
from tests.backends.operations import normal
from tests.backends.test_indexed_attention import *  # noqa: F403
from tests.backends.test_indexed_attention import Cache, Layer

USUAL = ("test_scores_may_take_several_slabs_and_pieces",)


def test_scores_may_take_several_slabs_and_pieces(make_backend, random, monkeypatch):
    length = 2100 if ON_GPU else 70
    if not ON_GPU:  # a compiled kernel keeps the constants that it first saw
        monkeypatch.setattr(indexed_attention, "_PIECE", tl.constexpr(64))
    monkeypatch.setattr(indexed_attention, "_MOST_SCORES", 2 * length)
    layer = Layer(random, 2, 1, (1, 8, 8, 1, 50), length)  # about half of the scores tie at 0
    x, cache = (
        normal(random, length, layer.inputs),
        Cache(make_backend(1, "float32"), layer, random),
    )
    with monkeypatch.context() as patch:
        patch.setattr(cache.cache, "attend", lambda *_: None)
        cache.run((0, x[:-3], 0))
    assert_allclose(cache.run((0, x[-3:], length - 3))[0], layer.expected(x)[0][-3:], atol=1e-4)
