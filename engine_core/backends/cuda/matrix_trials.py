"""What the self-check runs for the packed matrices and the experts that a model has used."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from itertools import accumulate, cycle
from typing import TYPE_CHECKING, Any

import numpy as np

from engine_core.backends.batch import Floats
from engine_core.backends.cuda.device import round_up
from engine_core.backends.cuda.experts import MixtureUse
from engine_core.backends.cuda.layouts import encoding_of
from engine_core.backends.cuda.linear import PackedUse, Product
from engine_core.backends.cuda.tiles import tiles_of
from engine_core.backends.cuda.transforms import transformed
from engine_core.backends.cuda.trials import chunk, normal, tensor_of
from engine_core.backends.interface import (
    Backend,
    Encoding,
    HostArray,
    MatrixShape,
    Part,
    QuantizedRows,
    Writable,
)
from engine_core.backends.interface.encodings import SCALE_TYPES

if TYPE_CHECKING:
    from engine_core.backends.cuda.backend import CudaBackend

_ROWS, _OUTPUTS = 20, 48  # of a part
_INPUTS = 576  # more than the deepest tile, and no multiple of any


def distinct(uses: list[PackedUse]) -> list[PackedUse]:
    """A few that have every format between them, and halves if any has. Each is slow to compile."""
    kept: list[PackedUse] = []
    met: set[Hashable] = set()
    for use in sorted(uses, key=lambda use: (not use.halves, -len(set(use.formats)))):
        if not (own := {(each, use.dtype) for each in use.formats}) <= met:
            kept.append(use)
            met |= own
    return kept


def packed_matrix(backend: Backend[Any], use: PackedUse) -> Floats:
    """A product, beside some of the matrix's rows."""
    matrix, x, out, bias = _matrix(backend, use)
    backend.write(out, normal(*out.shape))
    matrix.linear(x, out, bias=bias, accumulate=True)
    looked_up = backend.empty(_ROWS, x.shape[1])
    tokens = np.linspace(0, len(use.formats) * _OUTPUTS - 1, _ROWS).astype(int).tolist()
    matrix.embed(chunk(tokens), looked_up)
    results = backend.read(out), backend.read(looked_up)
    return np.hstack([each / np.abs(each).max() for each in results]) * np.abs(results[0]).max()


def by_each_tile(backend: "CudaBackend", use: PackedUse) -> list[Floats]:
    """One product, in every way that the size of a batch may choose."""
    matrix, x, out, bias = _matrix(backend, use)
    layout, results = matrix.weights.layout, []
    ways = [(tile, False) for tile in tiles_of(layout, x.dtype, backend.device)]
    if not layout.floats:
        ways.append((tiles_of(layout.widened(use.dtype), x.dtype, backend.device)[-1], True))
    if layout.transforms:
        x = transformed(backend.device, layout, matrix.weights.memory, x)
    product = Product(x, out, bias, True)
    backend.device.compile([partial(matrix.multiply, *way, 0, product) for way in ways])
    for way in ways:
        backend.write(out, normal(*out.shape))
        matrix.multiply(*way, _ROWS, product)
        results.append(backend.read(out))
    return results


def mixture(backend: Backend[Any], use: MixtureUse) -> Floats:
    """The model's own number of experts and its own routing, with narrow experts."""
    shape = use.shape._replace(hidden=128, inner=64)
    outputs = shape.gate_and_up.outputs // len(use.up_formats)
    ups, down = [Part(outputs, _given(each)) for each in use.up_formats], _given(use.down_format)
    experts = backend.new_experts(shape, tuple(ups), down)
    for matrices, parts, inputs in (
        (experts.gate_and_up, ups, shape.hidden),
        (experts.down, [Part(shape.hidden, down)], shape.inner),
    ):
        kinds = [_random_parts(parts, inputs, seed) for seed in range(5)]
        for matrix, pieces in zip(matrices, cycle(kinds)):
            _write(matrix, pieces)
    widths = {"up_bias": shape.gate_and_up.outputs, "down_bias": shape.hidden}
    vectors = {
        name: tensor_of(
            backend, normal(shape.count * widths.get(name, 1), seed=seed) / np.float32(4)
        )
        for seed, name in enumerate(use.vectors)
    }
    biases = {name: vectors.pop(name, None) for name in widths}
    x, out = tensor_of(backend, normal(9, shape.hidden), use.dtype), backend.empty(9, shape.hidden)
    logits, routing = tensor_of(backend, normal(9, shape.count)), replace(use.routing, **vectors)
    experts.mix(x, logits, out, routing=routing, accumulate=False, **biases)
    return backend.read(out)


def _matrix(backend: Backend[Any], use: PackedUse) -> tuple[Any, Any, Any, Any]:
    """A matrix, its input, its output and its bias."""
    formats, gated, dtype = use
    parts = [Part(_OUTPUTS, _given(each)) for each in formats]
    rotations = [own.rotation for _, own in parts if isinstance(own, Encoding)]
    outputs, inputs = len(parts) * _OUTPUTS, round_up(_INPUTS, max([1, *rotations]))
    shape = MatrixShape(outputs, inputs, gated, "silu" if gated else None)
    _write(matrix := backend.new_matrix(shape, tuple(parts)), _random_parts(parts, inputs, 0))
    x = tensor_of(backend, normal(_ROWS, inputs), dtype)
    out, bias = backend.empty(_ROWS, outputs // (1 + gated)), tensor_of(backend, normal(outputs))
    return matrix, x, out, bias


def _given(format: str | Encoding) -> str | Encoding:
    """The reference backend has no "int8", but takes the encoding that stands for it."""
    return encoding_of(format) or format


def _write(matrix: Writable, pieces: list[HostArray | QuantizedRows]) -> None:
    for first, piece in zip(accumulate(map(len, pieces), initial=0), pieces, strict=False):
        matrix.write(first, piece)


def _random_parts(parts: list[Part], inputs: int, seed: int) -> list[HostArray | QuantizedRows]:
    """Weights that leave the size of a row about as it was."""
    random, size = np.random.default_rng(seed), inputs**-0.5
    return [
        size * random.standard_normal((outputs, inputs), np.float32)
        if isinstance(format, str)
        else _random_rows(random, format, outputs, inputs, size)
        for outputs, format in parts
    ]


def _random_rows(
    random: np.random.Generator, encoding: Encoding, outputs: int, inputs: int, size: float
) -> QuantizedRows:
    runs, blocks = (outputs, encoding.runs(inputs)), (outputs, encoding.blocks(inputs))
    levels = np.array(encoding.table or np.arange(2**encoding.bits))
    factors = 2**encoding.factor_bits
    least = 0 if encoding.offsets else -factors // 2

    def about(middle: float, *shape: int, dtype: Any = np.float32) -> HostArray:
        return (middle * random.uniform(0.5, 2, shape)).astype(dtype)

    step, scale_type = 2 * size / np.ptp(levels) / factors, SCALE_TYPES[encoding.scale_type]
    of_blocks, of_rows = (1, step) if encoding.row_scales else (step, 1)
    arrays: dict[str, Any] = {"scales": about(of_blocks, *blocks, dtype=scale_type)}
    if encoding.row_scales:
        arrays["row_scales"] = about(
            1 / of_rows if encoding.row_scales == "divide" else of_rows, outputs
        )
    if encoding.offsets:
        arrays["offsets"] = about(-size / factors, *blocks, dtype=scale_type)
    for name in ("factors", "offset_factors")[: bool(encoding.block) * (1 + encoding.offsets)]:
        arrays[name] = random.integers(least, least + factors, runs, np.int8)
    if encoding.zero_points:
        arrays["zero_points"] = random.integers(0, len(levels), runs, np.uint8)
    if encoding.ordered:
        arrays["order"] = random.permutation(inputs).astype(np.int32)
    if encoding.column_scales:
        arrays["column_scales"] = about(0.5, inputs)
    codes = random.integers(0, len(levels), (outputs, inputs), np.uint8)
    return QuantizedRows(encoding, codes, **arrays)
