import numpy as np
import pytest
from numpy.testing import assert_allclose

from engine_core.backends.interface import DTYPES, ExpertsShape
from tests.backends.definitions import activated, product
from tests.backends.operations import assert_same_bits, linear, normal, pack, upload
from tests.backends.traits import FORMATS

SHAPE = ExpertsShape(count=5, hidden=35, inner=21, chosen=3, normalize=True, activation="silu")


def make_weights(random, shape, dtype="float32"):
    sizes = [(2 * shape.inner, shape.hidden), (shape.hidden, shape.inner)]
    return [(normal(random, shape.count, *size) / 4).astype(DTYPES[dtype]) for size in sizes]


def mix(backend, shape, format, weights, x, logits, rows=None):
    """The experts' sum added to `x`, computed `rows` at a time."""
    experts = backend.new_experts(shape, format)
    for matrices, values in zip((experts.gate_and_up, experts.down), weights, strict=True):
        for matrix, own in zip(matrices, values, strict=True):
            matrix.write(shape.inner, own[shape.inner :])
            matrix.write(0, own[: shape.inner])
    results = []
    for first in range(0, len(x), rows or len(x)):
        piece = slice(first, rows and first + rows)
        out = upload(backend, x[piece])
        experts.mix(upload(backend, x[piece]), upload(backend, logits[piece]), out)
        results.append(backend.read(out))
    return np.vstack(results)


def routed(shape, logits):
    """The weight of every expert for every row."""
    weights = np.exp(logits.astype(np.float64))
    weights /= weights.sum(axis=1, keepdims=True)
    passed_over = np.argsort(-logits, axis=1, kind="stable")[:, shape.chosen :]
    np.put_along_axis(weights, passed_over, 0, axis=1)
    return weights / weights.sum(axis=1, keepdims=True) if shape.normalize else weights


@pytest.mark.parametrize(
    ("format", "rows", "shape"),
    [
        *((dtype, 40, SHAPE) for dtype in DTYPES),
        ("float32", 1, SHAPE._replace(chosen=5, activation="gelu_tanh")),
        ("float32", 7, SHAPE._replace(count=19, chosen=1, normalize=False)),
    ],
)
def test_the_likeliest_experts_are_weighted_and_added(backend, traits, random, format, rows, shape):
    traits.require(format)
    weights, x = make_weights(random, shape, format), normal(random, rows, shape.hidden)
    logits = normal(random, rows, shape.count).round()  # with many ties
    each = [
        product(activated(product(x, gate_and_up), True, shape.activation), down)
        for gate_and_up, down in zip(*weights, strict=True)
    ]
    expected = x + np.einsum("re,erh->rh", routed(shape, logits), each)
    actual = mix(backend, shape, format, weights, x, logits)
    assert_allclose(actual, expected, atol=5e-5 + traits.slack(format, expected))


@pytest.mark.parametrize("format", ["int8", "int12"])
def test_quantized_experts_are_quantized_matrices(make_invariant_backend, traits, random, format):
    traits.require(format)
    backend, weights = make_invariant_backend(), make_weights(random, SHAPE)
    x, logits = normal(random, 9, SHAPE.hidden), normal(random, 9, SHAPE.count)
    each = []
    for gate_and_up, down in zip(*weights, strict=True):
        inner = linear(backend, pack(backend, gate_and_up, format, True), x, SHAPE.inner)
        each.append(linear(backend, pack(backend, down, format), inner, SHAPE.hidden))
    expected = x + np.einsum("re,erh->rh", routed(SHAPE, logits), each)
    assert_allclose(mix(backend, SHAPE, format, weights, x, logits), expected, atol=1e-5)


@pytest.mark.parametrize("format", FORMATS)
def test_a_rows_bits_depend_on_no_other_row_or_thread(
    make_invariant_backend, traits, random, format
):
    traits.require(format)
    rows, weights = traits.size(400, 40), make_weights(random, SHAPE)
    x, logits = normal(random, rows, SHAPE.hidden), normal(random, rows, SHAPE.count)
    x[-1], logits[-2], logits[-3, 4] = np.nan, np.nan, np.nan
    together = mix(make_invariant_backend(3), SHAPE, format, weights, x, logits)
    assert np.isnan(together[-3:]).all()
    few = traits.size(24, 5)
    for threads, at_once in [(1, 1), (2, 7)]:
        backend = make_invariant_backend(threads)
        apart = mix(backend, SHAPE, format, weights, x[:few], logits[:few], at_once)
        assert_same_bits(apart, together[:few])
