"""The conformance suite on the cuda backend, with split contexts and an FP8 cache."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from engine_core.backends.interface import Attention
from tests.backends.batches import Chunk, make_batch
from tests.backends.cuda.conftest import ON_GPU
from tests.backends.operations import assert_same_bits, normal, upload
from tests.backends.test_attention_variants import *  # noqa: F403
from tests.backends.test_attention_variants import KINDS, Kind, Scene

USUAL = (
    "test_attention_is_as_defined[ragged latent]",
    "test_attention_is_as_defined[narrow two-sided window]",
    "test_attention_is_as_defined[position bias]",
    "test_attention_is_as_defined[images and a window]",
    "test_rope_turns_and_scales_queries_with_or_without_keys[0-False]",
    "test_rope_turns_and_scales_queries_with_or_without_keys[20-True]",
    "test_a_split_context_gives_the_bits_of_a_whole_one[sinks]",
    "test_an_fp8_cache_is_attended_to_as_it_was_rounded[ragged latent]",
    "test_fp8_storage_rounds_to_even",
    "test_a_token_that_does_not_fit_gives_nan_to_all_that_see_it_and_no_other[float16-2-3]",
    "test_a_token_that_does_not_fit_gives_nan_to_all_that_see_it_and_no_other[fp8-0-5]",
)

E4M3 = ml_dtypes.float8_e4m3fn


class Fp8Scene(Scene):
    def stored(self, heads):
        parts = np.split(heads, [self.kind.latent] if self.kind.latent else 1, axis=-1)
        scales = [abs(part).max(axis=-1, keepdims=True) / 448 for part in parts]
        pairs = zip(parts, scales, strict=True)
        return np.dstack(
            [(x / scale).astype(E4M3).astype(np.float64) * scale for x, scale in pairs]
        )


SPLIT = {
    "sinks": Kind(2, 1, 16, sinks=True),
    "latent": Kind(2, 1, 20, 16),
    "images": Kind(2, 1, 16, attention=Attention(0.2, 99, sees_ahead=True)),
    "two-sided": Kind(1, 1, 16, attention=Attention(0.2, 33, causal=False), reach=21),
    "fp8": Kind(2, 1, 16, dtype="fp8"),
}


@pytest.mark.parametrize("kind", SPLIT.values(), ids=SPLIT)
def test_a_split_context_gives_the_bits_of_a_whole_one(make_backend, device, random, kind):
    scene = (Fp8Scene if kind.dtype == "fp8" else Scene)(random, kind, [275])
    backend, device.processors = make_backend(1, kind.dtype), 1  # so that nothing is split
    whole = scene.run(backend, [[(0, 0, 275)]])
    assert_allclose(whole, scene.expected(scene.qkv[0]), atol=5e-3)
    device.processors = 64
    steps = [[(0, 0, 240)], [(0, 240, 274)], [(0, 274, 275)]]
    assert_same_bits(scene.run(backend, steps if kind.attention.causal else [[(0, 0, 275)]]), whole)


@pytest.mark.parametrize("name", ["ragged latent", "sinks and a window", "position bias"])
def test_an_fp8_cache_is_attended_to_as_it_was_rounded(make_backend, traits, random, name):
    scene = Fp8Scene(random, replace(KINDS[name], dtype="fp8"), [1, 70])
    for qkv in scene.qkv:
        qkv[::2, scene.kind.heads * scene.kind.dim :] /= 50
    actual = scene.run(make_backend(1, "fp8"), scene.steps(50))
    expected = np.vstack([scene.expected(qkv) for qkv in scene.qkv])
    assert_allclose(actual, expected, atol=traits.slack("float16", expected))


@pytest.mark.parametrize("has_instruction", [False, True])
def test_fp8_storage_rounds_to_even(make_backend, device, has_instruction):
    if not (ON_GPU and has_instruction):
        device.capability = 90 if has_instruction else 80
    codes = np.arange(127, dtype=np.uint8).view(E4M3).astype(np.float32)
    ties = (codes[:-1] + codes[1:]) / 2
    values = np.hstack([codes, -codes, ties, -ties * 0.999, ties * 1.001]) / 256
    # With 448 in each, a scale is exactly 1. A first token's result is its stored value.
    values = np.column_stack([np.resize(values, (5, 127)), [448 / 256] * 5]).astype(np.float32)
    backend, batch = make_backend(1, "fp8"), make_batch(*(Chunk([0], 0, [i]) for i in range(5)))
    cache, out = backend.new_kv_cache(5, 1, 128), backend.empty(5, 128)
    cache.rope_and_store(batch, qkv := upload(backend, np.tile(values, 3)), None)
    cache.attend(batch, qkv, Attention(0.01), out)
    assert_allclose(backend.read(out) * 256, (values * 256).astype(E4M3).astype(float), rtol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "latent", "column"),
    [("float16", 2, 3), ("float16", 2, 5), ("fp8", 2, 5), ("fp8", 0, 5), ("fp8", 0, 8)],
)
def test_a_token_that_does_not_fit_gives_nan_to_all_that_see_it_and_no_other(
    make_backend, random, dtype, latent, column
):
    backend, batch = make_backend(1, dtype), make_batch(Chunk([0] * 9, 0, [0]))

    def attend(rows):
        cache, qkv = backend.new_kv_cache(1, 1, 3, latent), upload(backend, rows)
        cache.rope_and_store(batch, qkv, None)
        cache.attend(batch, qkv, Attention(1.0, 4), out := backend.empty(9, latent or 3))
        return backend.read(out)

    rows = normal(random, 9, 6 if latent else 9)
    healthy, rows[3, column] = attend(rows), -65520
    actual, seeing = attend(rows), np.isin(range(9), range(3, 7))
    assert_array_equal(np.isnan(actual).any(axis=1), seeing)
    assert_same_bits(actual[~seeing], healthy[~seeing])


def test_an_fp8_block_takes_a_byte_a_number_and_two_scales_a_head(make_backend):
    assert make_backend(1, "fp8").kv_block_bytes(8, 128) == 64 * 8 * (2 * 128 + 8)
