"""Which backend has which type of cache, and the CPU's 8-bit one."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose

from engine_core.backends.cpu.backend import CpuBackend
from engine_core.backends.interface import Attention
from engine_core.backends.select import create_backend
from engine_core.proto.config import make_config
from engine_core.proto.errors import ConfigError
from tests.backends.operations import assert_same_bits
from tests.backends.test_attention_variants import Kind, Scene

KINDS = {
    "plain": Kind(6, 2, 64, dtype="int8"),
    "uneven heads": Kind(2, 2, 80, dtype="int8"),
    "odd heads": Kind(7, 1, 5, dtype="int8"),
    "window, cap and sinks": Kind(attention=Attention(0.2, 30, 3), sinks=True, dtype="int8"),
    "position bias": Kind(attention=Attention(0.2, causal=False), reach=21, dtype="int8"),
    "images": Kind(attention=Attention(0.2, sees_ahead=True), dtype="int8"),
}


def rotation(dim):
    """Hadamard matrices along the diagonal, as large as fit. It is its own inverse."""
    square = np.ones((1, 1))
    while dim % (2 * len(square)) == 0:
        square = np.kron([[1, 1], [1, -1]], square) / np.sqrt(2)
    return np.kron(np.eye(dim // len(square)), square)


def expected(scene, rounding):
    kind, results = scene.kind, []
    exact = Scene(scene.random, dataclasses.replace(kind, dtype="float64"), [1])
    exact.sinks, exact.bias = scene.sinks, scene.bias
    for qkv in scene.qkv:
        heads = qkv.reshape(len(qkv), -1, kind.dim).astype(float)
        heads[:, kind.heads :] = rounding(heads[:, kind.heads :])
        results.append(exact.expected(heads.reshape(qkv.shape)))
    return np.vstack(results)


def test_a_backend_refuses_a_type_that_it_lacks_and_names_its_own():
    config = make_config(model="unread", backend="reference", kv_cache_dtype="int8")
    with pytest.raises(ConfigError, match=r"'int8', which the reference .* from float16, float32"):
        create_backend(config)


def test_a_block_holds_a_byte_for_each_number_and_two_for_each_scale():
    assert CpuBackend(1, "int8").kv_block_bytes(5, 64) == 16 * 5 * 2 * (64 + 2)


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_attention_is_over_the_rounded_keys_and_values(make_invariant_backend, random, kind):
    scene, turn = Scene(random, kind, [1, 17, 290]), rotation(kind.dim)
    for qkv in scene.qkv:  # No number lies near a tie, which float64 could round the other way.
        shape = len(qkv), 2 * kind.kv_heads, kind.dim
        codes = random.integers(-126, 127, shape) + random.uniform(-0.4, 0.4, shape)
        codes[..., 3] = -126.7
        heads = codes * random.integers(128, 256, (*shape[:2], 1)) / 2**13 @ turn
        qkv[:, kind.heads * kind.dim :] = heads.reshape(len(qkv), -1)

    def as_held(heads):  # bfloat16 has steps of 2**-13 where these scales lie
        scales = np.ceil(abs(heads @ turn).max(axis=-1, keepdims=True) / 127 * 2**13) / 2**13
        return np.rint(heads @ turn / scales) * scales @ turn

    actual = scene.run(make_invariant_backend(2, "int8"), scene.steps(150))
    assert_allclose(actual, expected(scene, as_held), atol=3e-5)


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_bits_depend_on_no_chunk_company_block_or_thread(make_invariant_backend, random, kind):
    scene = Scene(random, kind, [3, 40, 300])
    whole = [[(index, 0, length)] for index, length in enumerate(scene.lengths)]
    alone = scene.run(make_invariant_backend(1, "int8"), whole)
    assert_same_bits(scene.run(make_invariant_backend(3, "int8"), scene.steps(20)), alone)


def test_a_large_channel_of_the_keys_costs_less_than_it_would_without_the_rotation(random):
    def plainly(heads):
        scales = abs(heads).max(axis=-1, keepdims=True) / 127
        return np.rint(heads / scales) * scales

    scene = Scene(random, Kind(1, 1, 64, dtype="int8"), [200])
    scene.qkv[0][:, 64 + 7] += 100
    actual, exact = scene.run(CpuBackend(1, "int8"), [[(0, 0, 200)]]), expected(scene, np.array)
    assert (actual - exact).std() < (expected(scene, plainly) - exact).std() / 3


@pytest.mark.parametrize("column", [30, 50], ids=["key", "value"])
@pytest.mark.parametrize("size", [np.nan, -np.inf])
def test_a_number_that_is_not_finite_reaches_only_the_tokens_that_see_it(
    make_invariant_backend, random, column, size
):
    scene = Scene(random, Kind(1, 1, attention=Attention(0.2, 4), dtype="int8"), [60])
    backend, seeing = make_invariant_backend(1, "int8"), np.isin(range(60), range(14, 18))
    healthy, scene.qkv[0][14, column] = scene.run(backend, [[(0, 0, 60)]]), size
    actual = scene.run(backend, [[(0, 0, 60)]])
    assert np.isnan(actual[seeing]).all()
    assert_same_bits(actual[~seeing], healthy[~seeing])


@pytest.mark.parametrize("size", [0, 1e-6, 1e20])
def test_values_of_any_size_fit(make_invariant_backend, random, size):
    scene = Scene(random, Kind(1, 1, dtype="int8"), [1])
    scene.qkv[0][:, 48:] *= size
    actual = scene.run(make_invariant_backend(1, "int8"), [[(0, 0, 1)]])
    assert_allclose(actual, scene.qkv[0][:, 48:], atol=0.04 * size)
