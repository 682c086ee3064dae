import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from engine_core.backends.interface import DTYPES, MatrixShape
from tests.backends.batches import Chunk, make_batch
from tests.backends.definitions import ACTIVATIONS, activated, product
from tests.backends.operations import assert_same_bits, embed, linear, normal, pack, upload
from tests.backends.traits import FORMATS


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"),
    [(1, 1, 1), (1, 64, 128), (3, 33, 17), (7, 50, 131), (230, 97, 70)],
)
def test_linear_is_the_matrix_product(backend, traits, random, dtype, rows, outputs, inputs):
    traits.require(dtype)
    weights, x = normal(random, outputs, inputs).astype(DTYPES[dtype]), normal(random, rows, inputs)
    actual = linear(backend, pack(backend, weights, dtype), x, outputs)
    expected = product(x, weights)
    assert_allclose(actual, expected, atol=5e-5 + traits.slack(dtype, expected))


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(
    ("width", "activation"),
    [(5, "silu"), (32, "silu"), (41, "silu"), (41, "gelu"), (9, "gelu_tanh")],
)
def test_linear_applies_bias_then_gate_then_residual(backend, random, gated, width, activation):
    outputs = 2 * width if gated else width
    weights, bias = normal(random, outputs, 24), normal(random, outputs)
    x, residual = normal(random, 9, 24), normal(random, 9, width)
    x[0] *= 40  # far into both tails of the activation
    matrix = pack(backend, weights, "float32", gated, activation)
    actual = linear(backend, matrix, x, width, bias, residual)
    expected = activated(product(x, weights) + bias, gated, activation) + residual
    assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("activation", [None, "silu", "gelu", "gelu_tanh"])
def test_an_activation_is_accurate_everywhere(backend, activation):
    x = np.hstack([np.linspace(-12, 12, 1001), [1e-20, -100, 100, -1e30, 1e30, np.nan]])
    x = x.astype(np.float32)[:, None]
    matrix = pack(backend, x, "float32", activation=activation)
    actual = linear(backend, matrix, np.ones((1, 1)), len(x))
    with np.errstate(invalid="ignore"):
        expected = ACTIVATIONS[activation](x.T.astype(np.float64))
    assert_allclose(actual, expected, rtol=1e-6, atol=2e-6)


def test_embedding_scales_and_adds_for_the_batchs_rows(backend, random):
    weights, before = normal(random, 20, 37), normal(random, 4, 37)
    out, batch = upload(backend, before), make_batch(Chunk([19, 0, 19], 0, [0]))
    pack(backend, weights, "float32").embed(batch, out, scale=2.5, accumulate=True)
    assert_allclose(backend.read(out)[:3], before[:3] + 2.5 * weights[[19, 0, 19]], atol=1e-6)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_embedding_widens_every_16_bit_value_exactly(backend, traits, dtype):
    traits.require(dtype)
    weights = np.arange(2**16, dtype=np.uint16).view(DTYPES[dtype]).reshape(-1, 128)
    token_ids = np.arange(len(weights))[::-1]
    actual = embed(backend, pack(backend, weights, dtype), token_ids, 128)
    assert_array_equal(actual, weights[token_ids].astype(np.float32))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("gated", [False, True])
def test_weights_can_be_overwritten_in_any_pieces(
    make_invariant_backend, traits, random, format, gated
):
    traits.require(format)
    backend = make_invariant_backend()
    weights = normal(random, 74, 83)
    matrix = backend.new_matrix(MatrixShape(74, 83, gated, "silu" if gated else None), format)
    matrix.write(0, normal(random, 74, 83))
    for first, end in [(30, 61), (0, 3), (61, 74), (3, 30)]:
        matrix.write(first, weights[first:end])
    expected = embed(backend, pack(backend, weights, format), range(74), 83)
    assert_same_bits(embed(backend, matrix, range(74), 83), expected)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("gated", [False, True])
def test_a_rows_bits_depend_on_no_other_row_or_thread(
    make_invariant_backend, traits, random, format, gated
):
    traits.require(format)
    weights, bias, x = (
        normal(random, 150, 139),
        normal(random, 150),
        normal(random, traits.size(420, 140), 139),
    )

    def run(threads, rows):
        backend = make_invariant_backend(threads)
        matrix = pack(backend, weights, format, gated)
        pieces = np.split(x, range(rows, len(x), rows))
        return np.vstack([linear(backend, matrix, x, 75 if gated else 150, bias) for x in pieces])

    together = run(threads=3, rows=len(x))
    x = x[: traits.size(30, 5)]
    for rows in traits.size(range(1, 15), [1, 5]):
        assert_same_bits(run(1 + rows % 3, rows), together[: len(x)])
    x = np.vstack([x[:1], np.full_like(x[:4], np.nan)])
    assert_same_bits(run(2, 5)[0], together[0])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_a_broken_activation_breaks_its_row(make_invariant_backend, traits, random, format, fault):
    traits.require(format)
    backend, x = make_invariant_backend(), normal(random, 2, 100)
    x[1, 70] = fault
    result = linear(backend, pack(backend, normal(random, 20, 100), format), x, 20)
    assert np.isfinite(result[0]).all()
    assert not np.isfinite(result[1]).any()
