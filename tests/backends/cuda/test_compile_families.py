"""The kernels of each kind of layer compile for real GPUs, at the widths of real models."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from engine_core.backends.batch import StateMoves
from engine_core.backends.cuda.adapters import AdapterLimits
from engine_core.backends.cuda.backend import CudaBackend
from engine_core.backends.interface import (
    Attention,
    Decay,
    HeadNorm,
    IndexedShape,
    MatrixShape,
    NgramHashing,
    Rotation,
    StateShape,
)
from engine_core.backends.pages import KvPlace, StatePlace
from tests.backends.batches import Chunk, make_batch
from tests.backends.cuda.compiler import Compiler, assert_no_spills

AXES = np.arange(32, dtype=np.int32) % 3


class Step:
    """Makes operands, which begin at a row that differs from step to step."""

    def __init__(self, backend, rows):
        self.backend, self.rows, self.vector = backend, rows, backend.empty
        moves = StateMoves(np.int32([[0]]), np.int32([0]), np.zeros(rows, np.int32))
        self.batch = replace(make_batch(Chunk([0] * rows, 0, range(rows))), states=moves)

    def tensor(self, width, dtype="bfloat16"):
        return self.backend.empty(2 * self.rows, width, at_least=dtype)[self.rows :]

    def rotation(self, width, **options):
        return Rotation(self.backend.empty(262144, width), **options)

    def norm(self, dim, values=False):
        return HeadNorm(self.vector(dim), self.vector(dim), 1e-6, values)

    def places(self, sizes):
        memory = self.backend.new_pages(9, 2**21)
        return [StatePlace(memory, np.zeros((count, 2), np.int32), size) for count, size in sizes]

    def attend(self, heads, kv_heads, dim, attention, *turning, latent=0, **extras):
        cache = self.backend.new_kv_cache(9, kv_heads, dim, latent)
        qkv = self.tensor((heads + (1 if latent else 2) * kv_heads) * dim)
        cache.rope_and_store(self.batch, qkv, *turning)
        cache.attend(self.batch, qkv, attention, self.tensor(heads * (latent or dim)), **extras)
        return cache

    def convolve(self, shape, x, **options):
        cache = self.backend.new_state_cache(self.places(shape.sizes), shape)
        weights, out = self.vector(shape.taps, shape.channels), self.tensor(shape.channels)
        cache.convolve(self.batch, x, weights, out, **options)
        return cache, out


def gated_delta(step):
    """Qwen3.5-9B's."""
    projected, rates, mixed = step.tensor(12288), step.tensor(64, "float32"), step.tensor(4096)
    shape, decay = StateShape(8192, 4, 32, 128, 128), Decay(step.vector(32), step.vector(32))
    cache, qkv = step.convolve(shape, projected[:, :8192], activation="silu")
    cache.delta_rule(step.batch, qkv, rates[:, 32:], rates[:, :32], decay, mixed)
    gain, gate = step.vector(128), projected[:, 8192:]
    step.backend.grouped_norm(mixed, gain, 1e-6, mixed, groups=32, gate=gate)
    step.backend.multiply(mixed, gate, mixed, activation="sigmoid")


def mamba2(step):
    """Nemotron-Nano-9B-v2's."""
    projected, mixed, heads = step.tensor(22656), step.tensor(10240), step.vector(128)
    shape, bias = StateShape(12288, 4, 128, 128, 80), step.vector(12288)
    cache, xbc = step.convolve(shape, projected[:, 10240:-128], bias=bias, activation="silu")
    cache.mamba2(step.batch, xbc, projected[:, -128:], Decay(heads, heads), heads, mixed)
    gated = {"groups": 8, "gate": projected[:, :10240], "gate_first": True}
    step.backend.grouped_norm(mixed, step.vector(10240), 1e-5, mixed, **gated)


def short_convolution(step):
    step.convolve(StateShape(2048, 3), step.tensor(3 * 2048)[:, 4096:])


def latent(step, heads=128):
    """DeepSeek-V3's."""
    step.attend(heads, 1, 576, Attention(0.1), step.rotation(64, interleaved=True), latent=512)


def head_matrices(step):
    for shape, rest, adapted in (
        (MatrixShape(512, 128), 64, None),
        (MatrixShape(128, 512), 0, step.batch),
    ):
        x, out = (step.tensor(128 * (width + rest)) for width in (shape.inputs, shape.outputs))
        step.backend.new_head_matrices(128, shape, "bfloat16").linear(x, out, adapted=adapted)


def qwen3_5(step):
    step.attend(16, 4, 256, Attention(1 / 16), step.rotation(64, axes=AXES), step.norm(256))


def gpt_oss(step):
    step.attend(64, 8, 64, Attention(1 / 8, 128), step.rotation(64), sinks=step.vector(64))


def gemma3(step):
    attention = Attention(0.1, 1024, sees_ahead=True)
    step.attend(32, 16, 128, attention, step.rotation(128), step.norm(128))


def gemma4(step):
    turning = step.rotation(512), step.norm(512, values=True)
    cache = step.attend(32, 4, 512, Attention(1.0), *turning)
    cache.rope_queries(step.batch, step.tensor(32 * 512), *turning)


def ministral3(step):
    step.attend(32, 8, 128, Attention(0.1), step.rotation(128, query_scales=step.vector(262144)))


def modernbert(step):
    step.attend(12, 12, 64, Attention(1 / 8, 65, causal=False), step.rotation(64))


def mpnet(step):
    step.attend(
        12, 12, 64, Attention(1 / 8, causal=False), None, position_bias=step.vector(12, 257)
    )


def indexed(step):
    shape, backend = IndexedShape(4, 256, 256, 4, 512), step.backend
    place = KvPlace(backend.new_pages(9, backend.indexed_block_bytes(shape)))
    cache, qkv = backend.new_indexed_cache(place, shape), step.tensor(24 * 256)
    index, norm = step.tensor(17 * 256, "float32"), step.norm(256)
    cache.rope_and_store(step.batch, qkv, index, step.rotation(64, axes=AXES), norm, norm)
    cache.attend(step.batch, qkv, index, 1 / 16, step.tensor(16 * 256))


def ngrams(step):
    backend, hashing = step.backend, NgramHashing((3, 5, 7), (20_000_003,) * 16, 248044)
    cache = backend.new_ngram_cache(*step.places([(1, 2)]), hashing)
    table = backend.new_matrix(MatrixShape(sum(hashing.sizes), 160), "bfloat16")
    cache.embed(step.batch, table, step.tensor(2560))
    streams, scores = step.tensor(4 * 2560), step.tensor(4, "float32")
    backend.root_scores(streams, streams, scores)
    backend.multiply(streams[:, :2560], scores[:, 1:2], streams[:, 2560:5120], activation="sigmoid")
    step.convolve(StateShape(4 * 2560, 4, dilation=3), streams, activation="silu")


_WITH_A_CACHE = [latent, qwen3_5, gpt_oss, gemma3, gemma4, ministral3, modernbert, mpnet, indexed]
_WITHOUT = [gated_delta, mamba2, short_convolution, head_matrices, ngrams]
LAYERS = {layer.__name__: (layer, "float16") for layer in _WITH_A_CACHE + _WITHOUT}
LAYERS["glm_latent"] = partial(latent, heads=20), "float16"
LAYERS |= {
    f"{layer.__name__}_fp8": (layer, "fp8")
    for layer in (latent, qwen3_5, gpt_oss, gemma4, ministral3, indexed)
}

USUAL = [
    f"test_a_layers_kernels_compile_once_and_fit[{case}]"
    for case in ("gated_delta-90", "latent-90", "indexed_fp8-80", "ngrams-100")
]


def run_layer(device, name, rows):
    layer, kv_cache_dtype = LAYERS[name]
    layer(Step(CudaBackend(device, kv_cache_dtype, AdapterLimits(8, 64)), rows))


@pytest.mark.parametrize("capability", [80, 90, 100])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layers_kernels_compile_once_and_fit(name, capability):
    run_layer(device := Compiler(capability), name, rows=1)
    compiled = set(device.kernels)
    for rows in 3, 16, 8192:
        run_layer(device, name, rows)
    assert device.kernels.keys() == compiled
    assert_no_spills(device)
    for kernel in device.kernels.values():
        if kernel.name in {"_attend", "_score_groups", "_multiply_heads"}:
            assert "cp.async.cg" in kernel.asm["ptx"], kernel.name
            assert "mma" in kernel.asm["ptx"], kernel.name
