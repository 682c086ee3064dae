from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_array_less

from engine_core.backends.interface.encodings import Q4_K, Q5_K, Q6_K
from tests.backends.operations import embed, linear, pack


@pytest.fixture
def backend(make_invariant_backend):
    return make_invariant_backend()


def held(backend, weights, format):
    """The values that the quantized weights stand for."""
    matrix = pack(backend, weights.astype(np.float32), format)
    return embed(backend, matrix, range(len(weights)), weights.shape[1]).astype(np.float64)


def test_int8_is_within_half_a_step_of_each_weight(backend, random):
    weights = random.standard_t(3, (40, 4, 64)) * 10.0 ** random.integers(-6, 4, (40, 4, 1))
    # A step is the least bfloat16 with which the run's largest weight fits in a byte.
    mantissa, exponent = np.frexp(np.abs(weights).max(axis=2, keepdims=True) / 127)
    step = np.ldexp(np.ceil(mantissa * 256) / 256, exponent)
    misses = held(backend, weights.reshape(40, -1), "int8").reshape(weights.shape) - weights
    assert_array_less(np.abs(misses) / step, 0.501)


def quantize(backend, weights, encoding=Q4_K, rotation=0, scales=None):
    scales = np.ones(weights.shape[1]) if scales is None else scales
    own = replace(encoding, column_scales=True, rotation=rotation)
    return backend.quantize(weights.astype(np.float32), own, scales.astype(np.float32))


@pytest.mark.parametrize("encoding", [Q4_K, Q5_K], ids=str)
@pytest.mark.parametrize("size", [1e-4, 0.02, 30])
@pytest.mark.parametrize("degrees", [4, 100])
def test_fitted_levels_are_closer_than_levels_that_span_each_run(
    backend, random, encoding, size, degrees
):
    """Those levels would need one more bit for each weight, to store their two ends."""
    runs = size * random.standard_t(degrees, (61, 18, 32))
    low = runs.min(axis=2, keepdims=True)
    step = np.ptp(runs, axis=2, keepdims=True) / (2**encoding.bits - 1)
    spanning = low + step * np.round((runs - low) / step)
    ours = quantize(backend, runs.reshape(61, -1), encoding).dequantize().reshape(runs.shape)
    assert np.square(ours - runs).mean() < 0.95 * np.square(spanning - runs).mean()


@pytest.mark.parametrize(("inputs", "rotation"), [(3, 0), (300, 0), (64, 64), (576, 64)])
def test_a_row_is_fitted_by_itself(make_invariant_backend, random, inputs, rotation):
    scales = random.uniform(1 / 32, 1, inputs)
    weights = random.standard_normal((37, inputs)) * scales
    fit = partial(quantize, rotation=rotation, scales=scales)
    together = fit(make_invariant_backend(3), weights).dequantize()
    assert np.square((together - weights) / scales).mean() < 0.006
    assert_array_equal(fit(make_invariant_backend(1), weights[21:22]).dequantize(), together[21:22])


def test_what_cannot_be_fitted_is_refused(backend):
    with pytest.raises(ValueError, match="cannot be rounded to Q6_K"):
        quantize(backend, np.ones((2, 256)), Q6_K)
    with pytest.raises(ValueError, match="rotation does not fit"):
        quantize(backend, np.ones((2, 96)), rotation=64)


def test_zeros_stay_zero(backend):
    zeros = np.zeros((3, 70), np.float32)
    assert_array_equal(held(backend, zeros, "int8"), 0)
    assert_array_equal(linear(backend, pack(backend, zeros + 1, "int8"), zeros, 3), 0)


@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 64, 128), (2, 5, 3), (29, 45, 200)])
def test_the_product_is_that_of_the_rounded_operands(backend, random, rows, outputs, inputs):
    format, run, levels = "int8", 64, 32767
    weights = random.standard_normal((outputs, inputs), np.float32)
    weights[0], weights[1] = 1, -1
    # Whole numbers of a step that differs from run to run, which rounding leaves as they are.
    steps = 2.0 ** random.integers(-3, 3, (rows, inputs)).repeat(run, axis=1)[:, :inputs] / levels
    counts = random.integers(-levels, levels + 1, (rows, inputs))
    counts[:, ::run] = levels
    counts[0] = levels  # with the first two outputs, the largest sums there can be
    nudges = random.uniform(-0.4, 0.4, counts.shape) * (np.abs(counts) < levels)
    actual = linear(backend, pack(backend, weights, format), (counts + nudges) * steps, outputs)
    expected = (counts * steps) @ held(backend, weights, format).T
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-4)
