"""Elementwise gates, grouped norms, and operations on some of a tensor's columns."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from engine_core.backends.interface import LowRank, MatrixShape
from tests.backends.batches import Chunk, make_batch
from tests.backends.definitions import ACTIVATIONS, product, rms_normed
from tests.backends.operations import (
    assert_same_bits,
    empty_columns,
    linear,
    normal,
    pack,
    upload,
    upload_columns,
)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_rows_are_multiplied_by_rows_a_column_or_a_number(backend, random, activation):
    x, rows = normal(random, 19, 37), 4 * normal(random, 19, 37)
    for values, factor in [
        (rows, upload_columns(backend, rows)),
        (rows[:, :1], upload_columns(backend, rows[:, :1])),
        (rows[0, :1], upload(backend, rows[0, :1])),
        (np.float32(0.22), 0.22),
    ]:
        expected = x * ACTIVATIONS[activation](values.astype(np.float64))
        tensor, total = upload_columns(backend, x), upload_columns(backend, np.ones_like(x))
        backend.multiply(tensor, factor, total, activation=activation, accumulate=True)
        backend.multiply(tensor, factor, tensor, activation=activation)
        assert_allclose(backend.read(tensor), expected, rtol=1e-5, atol=1e-5)
        assert_allclose(backend.read(total), expected + 1, rtol=1e-5, atol=1e-5)


def test_a_recorded_pass_sees_a_factor_that_is_written_later(backend):
    x, factor = upload(backend, [[1, 2]]), upload(backend, [3])
    replay = backend.record(lambda batch: backend.multiply(x, factor, x))
    replay(make_batch(Chunk([0], 0, [0])))
    backend.write(factor, np.float32([5]))
    replay(make_batch(Chunk([0], 0, [0])))
    assert_array_equal(backend.read(x), [[15, 30]])


@pytest.mark.parametrize("activation", ["relu", "relu2", "sigmoid"])
def test_a_linear_layer_activates_and_keeps_nan(backend, random, activation):
    weights, x = normal(random, 21, 9), normal(random, 5, 9)
    x[2] = np.nan
    actual = linear(backend, pack(backend, weights, "float32", activation=activation), x, 21)
    with np.errstate(invalid="ignore"):
        assert_allclose(actual, ACTIVATIONS[activation](product(x, weights)), atol=5e-5)


@pytest.mark.parametrize("gating", [None, "first", "last"])
@pytest.mark.parametrize(("groups", "width", "gains"), [(3, 21, 1), (4, 32, 4), (1, 5, 1)])
def test_each_group_is_normed_by_itself(backend, random, gating, groups, width, gains):
    x, gate = 3 * normal(random, 2, 19, groups, width)
    gain, opening = normal(random, gains, width), ACTIVATIONS["silu"](gate.astype(np.float64))
    expected = rms_normed(x * opening if gating == "first" else x, gain, 0.1)
    expected *= opening if gating == "last" else 1
    tensor = upload_columns(backend, x.reshape(19, -1))
    gate = upload_columns(backend, gate.reshape(19, -1)) if gating else None
    options = {"groups": groups, "gate": gate, "gate_first": gating == "first"}
    backend.grouped_norm(tensor, upload(backend, gain.ravel()), 0.1, tensor, **options)
    assert_allclose(backend.read(tensor), expected.reshape(19, -1), rtol=1e-5, atol=1e-6)


def test_a_rows_bits_depend_on_no_other_row_or_thread(make_invariant_backend, random):
    (x, gate), gain = normal(random, 2, 40, 203), normal(random, 29)

    def run(threads, rows):
        backend = make_invariant_backend(threads)
        tensor, gates = upload(backend, x[rows]), upload(backend, gate[rows])
        backend.multiply(tensor, gates, tensor, activation="sigmoid")
        backend.multiply(tensor, gates[:, :1], tensor, activation="gelu", accumulate=True)
        backend.grouped_norm(tensor, upload(backend, gain), 1e-5, tensor, groups=7, gate=gates)
        return backend.read(tensor)

    assert_same_bits(run(1, slice(11, 12)), run(3, slice(None))[11:12])


def test_operations_on_columns_touch_no_others(backend, random):
    weights, gain, x = normal(random, 20, 20), normal(random, 20), normal(random, 13, 64)
    matrix, tensor = pack(backend, weights, "float32"), upload(backend, x)
    first, second, third = tensor[:, 1:21], tensor[:, 22:42], tensor[:, 43:63]
    matrix.embed(make_batch(Chunk(range(13), 0, [0])), first)
    backend.rms_norm(first, upload(backend, gain), 0.1, second)
    matrix.linear(second, third, accumulate=True)
    x[:, 1:21], x[:, 22:42] = weights[:13], rms_normed(weights[:13], gain, 0.1)
    x[:, 43:63] += product(x[:, 22:42], weights)
    assert_allclose(backend.read(tensor), x, atol=1e-5)


@pytest.mark.parametrize(("rows", "rest"), [(1, 6), (120, 6), (9, 0)])
def test_each_head_has_its_own_matrix_and_adapter(backend, random, rows, rest):
    weights, x = normal(random, 3, 37, 20), normal(random, rows, 3, 20 + rest)
    heads = backend.new_head_matrices(3, MatrixShape(37, 20), "float32")
    for matrix, own in zip(heads.matrices, weights, strict=True):
        matrix.write(0, own)
    down, up = normal(random, 2, 20), normal(random, 37, 2)
    heads.matrices[1].adapt(0, [LowRank(0, down, up)])
    batch = dataclasses.replace(
        make_batch(Chunk([0] * rows, 0, range(8))), adapter_slots=np.int32([0])
    )
    for adapted in (None, batch):
        out = empty_columns(backend, rows, 3 * (37 + rest))
        heads.linear(upload_columns(backend, x.reshape(rows, -1)), out, adapted=adapted)
        weights[1] += up @ down if adapted else 0
        expected = np.dstack([np.einsum("rhi,hoi->rho", x[..., :20], weights), x[..., 20:]])
        assert_allclose(backend.read(out), expected.reshape(rows, -1), atol=5e-5)


@pytest.mark.parametrize("format", ["bfloat16", "float16", "int8", "int12"])
def test_a_head_has_the_bits_of_its_matrix_alone(make_invariant_backend, traits, random, format):
    traits.require(format)
    backend, x = make_invariant_backend(3), normal(random, 30, 2 * 70)
    heads, out = backend.new_head_matrices(2, MatrixShape(40, 70), format), backend.empty(30, 80)
    for matrix in heads.matrices:
        matrix.write(0, weights := normal(random, 40, 70))
    heads.linear(upload(backend, x), out)
    alone = linear(backend, pack(backend, weights, format), x[7:8, 70:], 40)
    assert_same_bits(alone, backend.read(out)[7:8, 40:])
