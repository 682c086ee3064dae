"""The conformance suite, on the cuda backend."""

import pytest
from numpy.testing import assert_allclose

from engine_core.backends.interface import MatrixShape, widened
from tests.backends import test_gates as shared
from tests.backends.definitions import product
from tests.backends.encoded import ENCODINGS, random_rows
from tests.backends.operations import normal, upload
from tests.backends.test_gates import *  # noqa: F403

USUAL = (
    "test_rows_are_multiplied_by_rows_a_column_or_a_number[sigmoid]",
    "test_a_recorded_pass_sees_a_factor_that_is_written_later",
    "test_each_group_is_normed_by_itself[3-21-1-last]",
    "test_each_group_is_normed_by_itself[4-32-4-first]",
    "test_each_head_has_its_own_matrix_and_adapter[1-6]",
)


@pytest.mark.parametrize("format", ["bfloat16", "float16"])
def test_a_head_has_the_bits_of_its_matrix_alone(make_backend, traits, random, format):
    shared.test_a_head_has_the_bits_of_its_matrix_alone(make_backend, traits, random, format)


def test_a_quantized_head_is_held_in_float16(backend, traits, random):
    encoding, x = ENCODINGS["Q8_0"], normal(random, 3, 64)
    heads, rows = (
        backend.new_head_matrices(1, MatrixShape(40, 64), encoding),
        random_rows(random, encoding, 40, 64),
    )
    heads.matrices[0].write(0, rows)
    heads.linear(upload(backend, x), out := backend.empty(3, 40))
    expected = product(x, widened(rows))
    assert_allclose(backend.read(out), expected, atol=traits.slack("float16", expected))
