"""Every kernel compiles for real GPUs, at a real model's sizes, from the launchers' own calls."""

import re
from pathlib import Path

import numpy as np
import pytest

from engine_core.backends import cuda
from engine_core.backends.batch import Allow, Draw
from engine_core.backends.cuda import tiles
from engine_core.backends.cuda.adapters import AdapterLimits
from engine_core.backends.cuda.backend import CudaBackend
from engine_core.backends.interface import Attention, ExpertsShape, HeadNorm, MatrixShape, Rotation
from tests.backends.batches import Chunk, make_batch
from tests.backends.cuda.compiler import Compiler, assert_no_spills
from tests.backends.cuda.conftest import EXHAUSTIVE

HIDDEN, INNER, VOCAB = 4096, 14336, 128256
COMPILED_ELSEWHERE = {"fitting", "transforms", "weights"}  # by the other test_compile files
COMPILED_ELSEWHERE |= {"convolution", "recurrences", "gates", "head_matrices"}
COMPILED_ELSEWHERE |= {"indexed_attention", "ngrams"}
DRAW = Draw(0, 0, 0, 1, 0, 1, 0, (Allow(np.zeros(VOCAB // 32, np.int32)),))


def run_step(device, dtype, rows):
    """One call of every operation, on tensors that begin at different rows."""
    backend = CudaBackend(device, "float16", AdapterLimits(8, 64))
    library = CudaBackend(device, "float16", AdapterLimits(8, 64), batch_invariant=False)
    batch = make_batch(Chunk([0] * rows, 0, range(rows)))

    def tensor(width, at_least="float32"):
        return backend.empty(2 * rows, width, at_least=at_least)[rows:]

    hidden, normed, logits = tensor(HIDDEN), tensor(HIDDEN, dtype), tensor(VOCAB)
    backend.new_matrix(MatrixShape(VOCAB, HIDDEN), dtype).embed(batch, hidden)
    backend.rms_norm(hidden, backend.empty(HIDDEN), 1e-5, normed)
    cache, qkv = backend.new_kv_cache(9, 8, 128), tensor(48 * 128, dtype)
    norm = HeadNorm(backend.empty(128), backend.empty(128), 1e-6)
    cache.rope_and_store(batch, qkv, Rotation(backend.empty(99, 128), np.zeros(64, np.int32)), norm)
    cache.attend(batch, qkv, Attention(128**-0.5), normed)
    gated, inner = MatrixShape(2 * INNER, HIDDEN, True, "silu"), tensor(INNER, dtype)
    backend.new_matrix(gated, dtype).linear(normed, inner, adapted=batch)
    library.new_matrix(gated, dtype).linear(normed, inner)
    mixture = backend.new_experts(ExpertsShape(128, HIDDEN, 768, 8, True, "silu"), dtype)
    mixture.mix(normed, tensor(128), hidden)
    backend.softcap(logits, 30.0)
    backend.sample(logits, [DRAW] * rows)
    backend.score(logits, [0] * rows, top=rows % 20)


@pytest.mark.parametrize("capability", [90, 80, pytest.param(100, marks=pytest.mark.exhaustive)])
def test_every_kernel_compiles_once_and_fits(capability, monkeypatch):
    if not EXHAUSTIVE:  # one of the shortest and the largest, to save time
        monkeypatch.setattr(tiles, "_TENSOR_CORE_TILES", tiles._TENSOR_CORE_TILES[1::5])
    device, dtype = Compiler(capability), "bfloat16"
    run_step(device, dtype, rows=1)
    compiled = dict(device.kernels)
    for rows in 3, 16, 8192:
        run_step(device, dtype, rows)
    assert device.kernels.keys() == compiled.keys()

    assert {kernel.name for kernel in compiled.values()} == declared_kernels()
    assert_no_spills(device)
    for kernel in compiled.values():
        if kernel.name in {"_linear", "_multiply", "_shrink", "_attend"}:
            ptx = kernel.asm["ptx"]
            by_tiles = capability >= 90 and kernel.name == "_linear"
            wide_loads_ahead = "cp.async.bulk.tensor" if by_tiles else "cp.async.cg"
            assert wide_loads_ahead in ptx, kernel.name
            assert re.search(r"mma\.sync|wgmma|tcgen05\.mma", ptx), kernel.name


def test_float32_stays_off_the_tensor_cores():
    device = Compiler(90)
    backend = CudaBackend(device, "float32", AdapterLimits(0, 0))
    matrix = backend.new_matrix(MatrixShape(1536, 384, False, "gelu"), "float32")
    matrix.linear(backend.empty(1, 384), backend.empty(1, 1536), bias=backend.empty(1536))
    attention, batch = Attention(0.2, window=9, softcap=50.0), make_batch(Chunk([0], 0, [0]))
    qkv, out = backend.empty(1, 96), backend.empty(1, 32)
    backend.new_kv_cache(1, 1, 32).attend(batch, qkv, attention, out)
    assert len(device.kernels) == 4
    assert not any("tf32" in kernel.asm["ptx"] for kernel in device.kernels.values())


@pytest.mark.parametrize("added", ["bias", "out"])
def test_a_product_of_one_step_starts_from_zero_as_a_longer_one_does(added, monkeypatch):
    monkeypatch.setattr(tiles, "_TENSOR_CORE_TILES", [tiles.Tile(16, 32, 32, 4, 4)])
    backend = CudaBackend(Compiler(90), "float16", AdapterLimits(0, 0))
    x, out = backend.empty(1, 32, at_least="bfloat16"), backend.empty(1, 32)
    terms = {"bias": backend.empty(32)} if added == "bias" else {"accumulate": True}
    backend.new_matrix(MatrixShape(32, 32), "bfloat16").linear(x, out, **terms)
    [ir] = (kernel.asm["ttir"] for kernel in backend.device.kernels.values())
    [start] = re.findall(r"tt\.dot %\w+, %\w+, (%\w+)", ir)
    assert f"{start} = arith.constant dense<0.000000e+00>" in ir


def declared_kernels():
    paths = Path(cuda.__file__).parent.glob("*.py")
    sources = (path.read_text() for path in paths if path.stem not in COMPILED_ELSEWHERE)
    return {name for source in sources for name in re.findall(r"@Kernel\ndef (\w+)", source)}
