"""Runs one operation of a backend from numpy arrays to a numpy array."""

import numpy as np

from engine_core.backends.interface import MatrixShape
from tests.backends.batches import Chunk, make_batch


def normal(random, *shape):
    return random.standard_normal(shape, np.float32)


def upload(backend, values):
    tensor = backend.empty(*np.shape(values))
    backend.write(tensor, np.asarray(values, np.float32))
    return tensor


def upload_columns(backend, values):
    """As a view into the middle of a wider tensor, whose other columns hold NaN."""
    wider = np.pad(np.asarray(values, np.float32), [(0, 0), (3, 2)], constant_values=np.nan)
    return upload(backend, wider)[:, 3:-2]


def empty_columns(backend, rows, width):
    return upload_columns(backend, np.full((rows, width), np.nan))


def pack(backend, weights, format, gated=False, activation=None):
    shape = MatrixShape(*weights.shape, gated, activation or ("silu" if gated else None))
    matrix = backend.new_matrix(shape, format)
    matrix.write(0, weights)
    return matrix


def embed(backend, matrix, token_ids, width):
    out = backend.empty(len(token_ids), width)
    matrix.embed(make_batch(*(Chunk([token_id], 0, [0]) for token_id in token_ids)), out)
    return backend.read(out)


def linear(backend, matrix, x, width, bias=None, residual=None, adapted=None):
    out = upload(backend, np.full((len(x), width), np.nan) if residual is None else residual)
    bias = None if bias is None else upload(backend, bias)
    matrix.linear(
        upload(backend, x), out, bias=bias, accumulate=residual is not None, adapted=adapted
    )
    return backend.read(out)


def assert_same_bits(actual, expected):
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(actual.view(np.int32), expected.view(np.int32))
