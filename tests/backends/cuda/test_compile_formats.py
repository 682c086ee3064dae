"""Packed weights compile for real GPUs at Llama-3.1-8B's widths, to the code that was meant."""

import re
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from engine_core.backends.cuda import tiles
from engine_core.backends.cuda.adapters import AdapterLimits
from engine_core.backends.cuda.backend import CudaBackend
from engine_core.backends.interface import Clamp, ExpertsShape, MatrixShape, Part, Routing
from engine_core.backends.interface.encodings import MXFP4_A16, Q4_K, Q5_K, Q6_K, integers
from tests.backends.batches import Chunk, make_batch
from tests.backends.cuda.compiler import Compiler, assert_no_spills
from tests.backends.cuda.conftest import EXHAUSTIVE
from tests.backends.encoded import ENCODINGS

USUAL = ("test_a_layer_compiles_once_and_fits[90-W4A16]",)

HIDDEN, INNER = 4096, 14336
SQUARE, QKV = MatrixShape(HIDDEN, HIDDEN), MatrixShape(6144, HIDDEN)
GATED, DOWN = MatrixShape(2 * INNER, HIDDEN, True, "silu"), MatrixShape(HIDDEN, INNER)
INT4, INT5 = (replace(each, column_scales=True, rotation=64) for each in (Q4_K, Q5_K))
# Between them they have every kind of plane, level, scale and part.
LAYERS = {
    "W4A16": (DOWN, integers(4, 128, "bfloat16"), "bfloat16"),
    "AWQ": (GATED, integers(4, 128, "float16", zero_points=True), "float16"),
    "Q4_K_M": (QKV, (Part(5120, Q4_K), Part(1024, Q6_K)), "bfloat16"),
    "beside floats": (
        QKV,
        (Part(5120, ENCODINGS["W4-by-row"]), Part(1024, "bfloat16")),
        "bfloat16",
    ),
    "Q3_K": (SQUARE, ENCODINGS["Q3_K"], "bfloat16"),
    "IQ4_XS": (SQUARE, ENCODINGS["IQ4_XS"], "bfloat16"),
    "FP8": (SQUARE, ENCODINGS["FP8"], "bfloat16"),
    "NVFP4": (SQUARE, ENCODINGS["NVFP4-over"], "bfloat16"),
    "one step": (MatrixShape(HIDDEN, 256), Q4_K, "bfloat16"),
    "int8": (SQUARE, "int8", "bfloat16"),
    "int4": (GATED, (Part(INNER, INT4), Part(INNER, INT5)), "bfloat16"),
}
each_gpu = pytest.mark.parametrize("capability", [90, 80, 100])


def new_backend(capability):
    return CudaBackend(Compiler(capability), "float16", AdapterLimits(8, 64))


def assert_as_meant(device):
    assert_no_spills(device)
    for kernel in device.kernels.values():
        if kernel.name not in ("_linear", "_multiply"):
            continue
        ptx, ir = kernel.asm["ptx"], kernel.asm["ttgir"]
        assert re.search(r"mma\.sync|wgmma|tcgen05\.mma", ptx)
        # With more, an instruction sums other inputs together, and the bits depend on the tile.
        assert set(re.findall(r"kWidth = (\d+)", ir)) <= {"2"}
        if "lop3" in ptx and "scf.for" in ir:  # a product of one step has nothing to load ahead
            assert "cp.async.cg" in ptx
            passes_through_shared_memory = re.search(r"ttg\.local_alloc %.*f16", ir)
            assert device.capability != 90 or not passes_through_shared_memory


@pytest.mark.parametrize(
    ("capability", "layer"), [*product([90, 80, 100], LAYERS), (86, "Q4_K_M"), (86, "FP8")]
)
def test_a_layer_compiles_once_and_fits(capability, layer, monkeypatch):
    if not EXHAUSTIVE:  # the smallest and the largest, to save time
        monkeypatch.setattr(tiles, "_PACKED_TILES", tiles._PACKED_TILES[::4])
        monkeypatch.setattr(tiles, "_TENSOR_CORE_TILES", tiles._TENSOR_CORE_TILES[-1:])
    backend, (shape, format, dtype) = new_backend(capability), LAYERS[layer]
    matrix, counts = backend.new_matrix(shape, format), set()
    for rows in 1, 17, 100, 1023, 1024, 40000:
        x = backend.empty(rows, shape.inputs, at_least=dtype)
        out = (
            backend.empty(rows, INNER, at_least=dtype)
            if shape.gated
            else backend.empty(rows, shape.outputs)
        )
        matrix.linear(x, out, accumulate=not shape.gated)
        counts.add(len(backend.device.kernels))
    assert len(counts) == 1
    assert_as_meant(backend.device)


@each_gpu
def test_adapters_embeddings_and_fitting_compile_and_fit(capability, monkeypatch):
    monkeypatch.setattr(tiles, "_PACKED_TILES", tiles._PACKED_TILES[::4])
    backend, batch = new_backend(capability), make_batch(Chunk([0], 0, [0]))
    x, out = backend.empty(1, HIDDEN, at_least="bfloat16"), backend.empty(1, HIDDEN)
    backend.new_matrix(SQUARE, LAYERS["W4A16"][1]).linear(x, out, adapted=batch)
    for encoding in Q6_K, ENCODINGS["Q4_K-transformed"]:
        backend.new_matrix(MatrixShape(128256, HIDDEN), encoding).embed(batch, out)
    backend.quantize(np.zeros((16, HIDDEN), np.float32), INT4, np.ones(HIDDEN, np.float32))
    assert_no_spills(backend.device)


@each_gpu
def test_experts_compile_and_fit(capability):
    """gpt-oss's experts, chosen as DeepSeek-V3 chooses its own."""
    backend = new_backend(capability)
    shape = ExpertsShape(256, 2880, 2880, 8, True, "silu", clamp=Clamp(7, 1.702))
    routing = Routing(True, backend.empty(256), 8, 4, 1e-20, 2.5, backend.empty(256))
    biases = {"up_bias": backend.empty(256 * 5760), "down_bias": backend.empty(256 * 2880)}
    x, logits = backend.empty(1, 2880, at_least="bfloat16"), backend.empty(1, 256)
    experts = backend.new_experts(shape, MXFP4_A16)
    experts.mix(x, logits, backend.empty(1, 2880), routing=routing, **biases)
    assert_as_meant(backend.device)
