"""The format `int12`, in which a 16-bit checkpoint runs by default."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_array_less

from engine_core.backends.interface import DTYPES, MatrixShape
from tests.backends.operations import embed, linear, pack

RUN = 64
LONGEST_INPUTS = 2**14 - 8


@pytest.fixture
def backend(make_invariant_backend):
    return make_invariant_backend()


def held(backend, weights):
    matrix = pack(backend, weights.astype(np.float32), "int12")
    return embed(backend, matrix, range(len(weights)), weights.shape[1]).astype(np.float64)


def lengths(values):
    """For each value, the Euclidean length of its run."""
    starts = np.arange(0, values.shape[1], RUN)
    squares = np.add.reduceat(np.square(values, dtype=np.float64), starts, axis=1)
    return np.sqrt(squares).repeat(RUN, axis=1)[:, : values.shape[1]]


def test_each_weight_is_within_half_a_step_of_12_bits(backend, random):
    runs = random.standard_t(3, (40, RUN)) * 10.0 ** random.integers(-9, 9, (40, 1))
    runs[:8] = random.uniform(-1, 1, (8, RUN))  # so even that their lengths set their steps
    runs[8], runs[9] = 1, -1
    step = np.maximum(np.abs(runs).max(axis=1, keepdims=True), lengths(runs) / 4) / 2047
    # A weight is first rounded to a sixteenth of a step, and the step up to a bfloat16.
    assert_array_less(np.abs(held(backend, runs) - runs) / step, (0.5 + 1 / 32) * 1.01)


def test_the_errors_of_weights_lean_to_neither_side(backend, random):
    weights = random.standard_normal((64, 2048), np.float32)
    misses = held(backend, weights) - weights
    assert abs(misses.mean()) < 0.01 * misses.std()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_rows_give_the_same_bits_in_any_type_and_any_pieces(backend, random, dtype):
    weights = random.standard_normal((45, 200)).astype(DTYPES[dtype])
    matrix = backend.new_matrix(MatrixShape(45, 200), "int12")
    matrix.write(0, np.full(weights.shape, np.nan, np.float32))
    for first, end in [(20, 45), (0, 3), (3, 20)]:
        matrix.write(first, weights[first:end])
    assert_array_equal(embed(backend, matrix, range(45), 200), held(backend, weights))


@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 64, 128), (2, 5, 3), (29, 45, 200)])
def test_the_product_is_that_of_the_rounded_operands(backend, random, rows, outputs, inputs):
    weights = random.standard_normal((outputs, inputs), np.float32)
    sizes = 10.0 ** random.integers(-2, 2, (rows, inputs)).repeat(RUN, axis=1)[:, :inputs]
    x = (random.standard_normal((rows, inputs)) * sizes).astype(np.float32)
    # The identity shows how the inputs are rounded, but for the errors of its own weights.
    identity = np.eye(inputs, dtype=np.float32)
    seen = linear(backend, pack(backend, identity, "int12"), x, inputs)
    step = lengths(x) / LONGEST_INPUTS
    counts = np.round(np.linalg.solve(held(backend, identity), seen.T).T / step)
    assert_array_less(np.abs(counts - x / step), 0.51)
    actual = linear(backend, pack(backend, weights, "int12"), x, outputs)
    expected = (counts * step) @ held(backend, weights).T
    assert_allclose(actual / sizes.max(), expected / sizes.max(), rtol=0, atol=2e-5)


def test_the_largest_sums_do_not_overflow(backend, random):
    """They come from inputs that are parallel to the weights, however many are not zero."""
    weights = np.tri(RUN, dtype=np.float32) * random.choice([-1, 1], RUN).astype(np.float32)
    weights = np.vstack([weights, weights * random.uniform(0.5, 1, (RUN, RUN)).astype(np.float32)])
    x = np.vstack([weights, -weights])
    actual = linear(backend, pack(backend, weights, "int12"), x, len(weights))
    assert_allclose(actual, x @ weights.T, atol=0.05)


def test_zeros_stay_zero(backend):
    zeros = np.zeros((3, 70), np.float32)
    assert_array_equal(held(backend, zeros), 0)
    assert_array_equal(linear(backend, pack(backend, zeros + 1, "int12"), zeros, 3), 0)


@pytest.mark.parametrize("broken", [np.nan, np.inf, -1e20])
def test_a_value_that_cannot_be_held_spoils_its_own_results_and_no_others(backend, broken):
    weights, x = np.ones((3, 70), np.float32), np.ones((4, 70), np.float32)
    weights[1, 5] = x[2, 66] = broken
    expected = np.full((4, 3), 70.0)
    expected[2] = expected[:, 1] = np.nan
    assert_allclose(linear(backend, pack(backend, weights, "int12"), x, 3), expected, rtol=1e-3)
