"""Matrices that hold quantized weights as a file has them, whole or in parts."""

from dataclasses import replace
from itertools import accumulate, pairwise

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from engine_core.backends.cpu.backend import CpuBackend
from engine_core.backends.cpu.instruction_sets import UNFUSED, available_instruction_sets
from engine_core.backends.interface import (
    ExpertsShape,
    LowRank,
    MatrixShape,
    Part,
    QuantizedRows,
    widened,
)
from engine_core.backends.interface.encodings import E4M3, Q4_K, Q6_K, Q8_0, fp8, integers
from engine_core.backends.interface.quantized import rotate
from tests.backends.definitions import activated, product
from tests.backends.encoded import ENCODINGS, random_rows
from tests.backends.operations import assert_same_bits, embed, linear, normal, pack, upload
from tests.backends.test_adapters import batch_of, merged

each_encoding = pytest.mark.parametrize("encoding", ENCODINGS.values(), ids=ENCODINGS)
ORDERED = ENCODINGS["W4-ordered"]


def widths(encoding, *inputs):
    return [width + -width % (encoding.rotation or 1) for width in inputs]


def held(backend, rows, gated=False):
    return pack(backend, rows, rows.encoding, gated)


def roundable(random, rows, count):
    """Inputs that 8 bits hold exactly, once transformed. The first two rows are extreme."""
    inputs = rows.shape[1]
    x = random.integers(-127, 128, (count, inputs)).astype(np.float32)
    x[:, ::32], x[:1], x[1:2] = 127, 127, -127
    x *= 2.0 ** random.integers(-9, -5, x.shape).repeat(256, axis=1)[:, :inputs]
    if rows.encoding.rotation:
        x = rotate(x, rows.encoding.rotation)
    if rows.column_scales is not None:
        x /= rows.column_scales
    return x if rows.order is None else x[:, rows.order.argsort()]


@each_encoding
def test_weights_keep_their_values_through_any_writes(backend, random, encoding):
    for gated, inputs in zip((False, True, False), widths(encoding, 512, 330, 7), strict=True):
        rows = random_rows(random, encoding, 74, inputs)
        matrix = held(backend, random_rows(random, encoding, 74, inputs), gated)
        for first, end in [(30, 61), (0, 3), (61, 74), (3, 30)]:
            matrix.write(first, rows[first:end])
        assert_array_equal(embed(backend, matrix, range(74), inputs), rows.dequantize())


@pytest.mark.parametrize("name", ["FP8", "NVFP4-times", "MXFP4"])
def test_every_8_bit_float_is_held_exactly(backend, name):
    encoding = ENCODINGS[name]
    rows = random_rows(np.random.default_rng(0), encoding, 250, 256)
    if encoding.table == E4M3:
        rows.codes[:] = np.arange(256)
    else:
        finite = np.arange(250, dtype=np.uint8)
        rows.scales.view(np.uint8)[:] = np.where(finite == 0x7F, 0, finite)[:, None]
    assert_array_equal(embed(backend, held(backend, rows), range(250), 256), rows.dequantize())


@each_encoding
def test_the_product_is_that_of_the_weights_values(backend, random, encoding):
    for count, inputs in zip((1, 2, 9), widths(encoding, 512, 40, 600), strict=True):
        rows = random_rows(random, encoding, 45, inputs)
        x, weights = roundable(random, rows, count), rows.dequantize()
        errors = linear(backend, held(backend, rows), x, 45) - product(x, weights)
        # A shift is added apart from the codes, so even a weight of 0 has float32's error.
        assert (np.abs(errors) <= 2e-5 * product(np.abs(x), np.abs(weights) + 0.01)).all()


@each_encoding
def test_inputs_are_rounded_no_more_than_the_encoding_allows(backend, random, encoding):
    rows, x = random_rows(random, encoding, 34, 320)[2:], normal(random, 8, 320)
    expected = product(x, rows.dequantize())
    errors = linear(backend, held(backend, rows), x, 32) - expected
    # The largest of a few hundred normal inputs is about 3, and an error is uniform within a step.
    step = 3 / 2 ** (encoding.input_bits - 1)
    assert errors.std() < 1.3 * step / 12**0.5 * expected.std()


@each_encoding
def test_a_rows_bits_depend_on_no_other_row_or_thread(make_invariant_backend, random, encoding):
    rows, x = random_rows(random, encoding, 70, 320), normal(random, 210, 320)
    many, one = make_invariant_backend(3), make_invariant_backend(1)
    x[-1, 300], x[-2, 5] = np.nan, np.inf
    together = linear(many, held(many, rows, gated=True), x, 35)
    assert not np.isfinite(together[-2:]).any()
    matrix = held(one, rows, gated=True)
    for count in range(1, 15):
        own = slice(13 * count, 14 * count)
        assert_same_bits(linear(one, matrix, x[own], 35), together[own])


@each_encoding
def test_instruction_sets_give_the_same_bits(random, encoding):
    names = [name for name in available_instruction_sets() if name != UNFUSED]
    if len(names) < 2:
        pytest.skip("Only one instruction set is built.")
    rows, x = random_rows(random, encoding, 70, 320), normal(random, 9, 320)
    backends = [CpuBackend(1, "float16", name) for name in names]
    for one, other in pairwise(linear(each, held(each, rows), x, 70) for each in backends):
        assert_same_bits(one, other)


@pytest.mark.parametrize("name", [name for name in ENCODINGS if name != "no-kernel"])
def test_a_matrix_takes_about_the_bytes_of_its_file(name):
    encoding = ENCODINGS[name]
    matrix = CpuBackend(1, "float16").new_matrix(MatrixShape(1024, 3072), encoding)
    assert len(matrix.packed[0]) <= 1.02 * 1024 * encoding.row_bytes(3072)


def in_parts(backend, random, parts, inputs, gated):
    """A matrix, and the rows of each part."""
    outputs = sum(size for size, _ in parts)
    shape = MatrixShape(outputs, inputs, gated, "silu" if gated else None)
    matrix = backend.new_matrix(shape, tuple(Part(*part) for part in parts))
    pieces = [
        normal(random, size, inputs).astype(np.float16)
        if isinstance(format, str)
        else random_rows(random, format, size + 2, inputs)[2:]
        for size, format in parts
    ]
    for first, piece in zip(accumulate(map(len, pieces), initial=0), pieces, strict=False):
        matrix.write(first, piece)
    return matrix, pieces


MIXTURES = {
    "query, key and value": ([(64, Q4_K), (32, Q4_K), (32, Q6_K)], False),
    "ragged": ([(21, Q6_K), (3, "float16"), (50, ORDERED), (32, ORDERED)], False),
    "gate and up": ([(53, Q4_K), (53, Q8_0)], True),
    "two orders": ([(40, ORDERED), (40, ORDERED)], True),
    "a float gate": ([(48, "float16"), (48, Q6_K)], True),
}


@pytest.mark.parametrize(("parts", "gated"), MIXTURES.values(), ids=MIXTURES)
@pytest.mark.parametrize("count", [1, 110])
def test_parts_act_as_one_matrix(backend, random, parts, gated, count):
    matrix, pieces = in_parts(backend, random, parts, 288, gated)
    weights = np.vstack([widened(piece) for piece in pieces]).astype(np.float32)
    outputs, width = len(weights), len(weights) // (1 + gated)
    assert_array_equal(embed(backend, matrix, range(outputs), 288), weights)

    x = random.choice([-0.125, 0, 0.125], (count, 288))  # no rounding changes these
    bias, residual = normal(random, outputs), normal(random, count, width)
    updates = [
        LowRank(first, normal(random, 4, 288) / 4, normal(random, end - first, 4))
        for first, end in [(0, 7), (9, outputs - 5)]
    ]
    matrix.adapt(0, updates)
    actual = linear(backend, matrix, x, width, bias, residual, batch_of([(count, 0)]))
    y = product(x, merged(weights, updates)) + bias
    expected = activated(y, gated, "silu" if gated else None) + residual
    assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def test_each_expert_has_its_own_orders_and_each_matrix_its_own_encoding(backend, random):
    shape = ExpertsShape(4, hidden=96, inner=40, chosen=2, normalize=True, activation="silu")
    down = integers(8, 32, "float16", ordered=True)
    experts = backend.new_experts(shape, (Part(40, ORDERED), Part(40, fp8(0, "float32"))), down)
    plain = backend.new_experts(shape, "float32")
    for index in range(shape.count):
        for name, first, encoding, size in [
            ("gate_and_up", 0, ORDERED, (40, 96)),
            ("gate_and_up", 40, fp8(0, "float32"), (40, 96)),
            ("down", 0, down, (96, 40)),
        ]:
            rows = random_rows(random, encoding, *size)
            for each in (experts, plain):
                getattr(each, name)[index].write(first, rows)
    x, logits = upload(backend, normal(random, 9, 96) / 8), upload(backend, normal(random, 9, 4))
    actual, expected = backend.empty(9, 96), backend.empty(9, 96)
    experts.mix(x, logits, actual, accumulate=False)
    plain.mix(x, logits, expected, accumulate=False)
    expected = backend.read(expected)
    assert_allclose(backend.read(actual), expected, atol=1e-4 * np.abs(expected).max())


def test_rows_that_do_not_fit_an_encoded_matrix_are_refused(make_invariant_backend, random):
    backend, rows = make_invariant_backend(), random_rows(random, Q4_K, 4, 512)
    matrix = held(backend, rows)
    for mistake in [
        lambda: matrix.write(1, rows),
        lambda: matrix.write(0, rows.columns(0, 256)),
        lambda: matrix.write(0, rows.dequantize()),
        lambda: matrix.write(0, random_rows(random, Q6_K, 4, 512)),
        lambda: backend.new_matrix(MatrixShape(4, 96), replace(Q4_K, rotation=64)),
        lambda: backend.new_matrix(MatrixShape(4, 256), (Part(1, Q4_K), Part(2, Q6_K))),
        lambda: backend.new_matrix(MatrixShape(4, 256, True), (Part(1, Q4_K), Part(3, Q6_K))),
        lambda: replace(rows, factors=None),
    ]:
        with pytest.raises(ValueError):
            mistake()


@each_encoding
def test_rows_can_be_picked_joined_and_cut(random, encoding):
    rows = random_rows(random, encoding, 6, 832)
    weights, picked = rows.dequantize(), np.array([5, 0, 3])
    joined = QuantizedRows.concatenate([rows[picked], rows[1:3]])
    assert_array_equal(joined.dequantize(), weights[[5, 0, 3, 1, 2]])
    if encoding.ordered:
        assert not rows.can_cut(0, 768)
        return
    assert rows.can_cut(0, 100) == (encoding.run == 0)
    for first, end in [(0, 768), (768, 832)]:
        assert_array_equal(rows.columns(first, end).dequantize(), weights[:, first:end])
