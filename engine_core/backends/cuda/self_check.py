"""A short comparison with the reference backend, so that a wrong kernel never serves.

Kernels are compiled on the user's machine, for a GPU and by a Triton that we may never have tried.
Each trial runs the same calls on both backends. Equal bits across tiles are checked too, since
NVIDIA does not document that its matrix instructions of different shapes round alike.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from engine_core.backends.batch import Add, Allow, Batch, Draw, Floats, Shrink, picked
from engine_core.backends.cuda.device import ceil_div
from engine_core.backends.cuda.linear import PackedUse
from engine_core.backends.cuda.matrix_trials import by_each_tile, distinct, mixture, packed_matrix
from engine_core.backends.cuda.trials import AttentionTrial, IndexedTrial, chunk, normal, tensor_of
from engine_core.backends.interface import Backend, LowRank, MatrixShape
from engine_core.backends.reference import ReferenceBackend
from engine_core.proto.errors import ConfigError

if TYPE_CHECKING:
    from engine_core.backends.cuda.backend import CudaBackend

_TOLERANCES = {"bfloat16": 0.03, "float16": 0.005, "float32": 0.001}  # of the largest value
_FP8_TOLERANCE = 0.2  # the reference holds float16
_WIDTH = 320
_GATED = MatrixShape(2 * _WIDTH, _WIDTH, True, "silu")


def check_kernels(backend: "CudaBackend", dtype: str) -> None:
    """Call it after a forward pass: it tries the kinds of layers that the pass has used."""
    fp8 = backend.kv_cache_dtype == "fp8"
    reference = ReferenceBackend(
        torch.get_num_threads(), "float16" if fp8 else backend.kv_cache_dtype
    )
    tolerance = max(_TOLERANCES[dtype], _TOLERANCES[reference.kv_cache_dtype])

    def demand(holds: bool, fault: str, remedy: str = "--device cpu") -> None:
        if not holds:
            raise ConfigError(
                f"The self-check failed with the kernels of revision {backend.kernel_version}: "
                f"{fault}. Install the Triton release that your torch asks for, or use {remedy}."
            )

    def demand_close(name: str, actual: Floats, expected: Floats, limit: float) -> None:
        error = np.abs(actual - expected).max() / np.abs(expected).max()
        demand(error <= limit, f"{name} is off by {error:.2g} of its size, past {limit:g}")

    def compare(name: str, trial: Callable[[Backend[Any]], Floats], limit: float) -> None:
        demand_close(name, trial(backend), trial(reference), limit)

    def demand_equal(name: str, first: Floats, second: Floats) -> None:
        same = np.array_equal(first, second) or not backend.batch_invariant
        demand(same, f"{name} depends on the batch", "--no-batch-invariant")

    # The trials add uses of their own.
    packed, mixtures = distinct(list(backend.layers.packed_uses)), list(backend.layers.mixture_uses)
    adapted = backend.adapter_limits.slots > 0
    compare("a recorded pass", partial(_recorded_pass, dtype=dtype, adapted=adapted), tolerance)
    compare("sampling", _sampling, 1e-5)
    for trial in sorted(backend.trials, key=repr):
        limit = max(_TOLERANCES[trial.dtype], _TOLERANCES[reference.kv_cache_dtype])
        if fp8 and isinstance(trial, AttentionTrial | IndexedTrial):
            limit = _FP8_TOLERANCE
        results, wanted = trial.run(backend), trial.run(reference)
        # Row by row, since attention's first rows are far larger than the rest.
        for actual, expected in zip(np.vstack(results), np.vstack(wanted), strict=True):
            demand_close(trial.name, actual, expected, limit)
        demand_equal(trial.name, results[0][-1], results[-1][-1])
    for matrix in [PackedUse((dtype,), False, dtype), *packed]:
        name = f"a linear layer in {' and '.join(dict.fromkeys(map(str, matrix.formats)))}"
        if matrix in packed:
            compare(name, partial(packed_matrix, use=matrix), _TOLERANCES[matrix.dtype])
        first, *others = by_each_tile(backend, matrix)
        for other in others:
            demand_equal(name, first, other)
    for experts in mixtures:
        compare("a mixture of experts", partial(mixture, use=experts), _TOLERANCES[experts.dtype])


def _recorded_pass(backend: Backend[Any], dtype: str, adapted: bool) -> Floats:
    matrix = backend.new_matrix(_GATED, dtype)
    matrix.write(0, normal(*_GATED[:2]) / _WIDTH**0.5)
    if adapted:
        matrix.adapt(0, [LowRank(_WIDTH, normal(1, _WIDTH), normal(_WIDTH, 1), 0.05)])
    gain, bias = tensor_of(backend, normal(_WIDTH)), tensor_of(backend, normal(2 * _WIDTH))
    hidden, normed = backend.empty(4, _WIDTH), backend.empty(4, _WIDTH, at_least=dtype)

    def forward(batch: Batch) -> None:
        matrix.embed(batch, hidden)
        backend.rms_norm(hidden, gain, 1e-6, normed)
        matrix.linear(
            normed, hidden, bias=bias, accumulate=True, adapted=batch if adapted else None
        )

    replay = backend.record(forward)
    replay(chunk([1, 2, 3, 4]))
    backend.sample(tensor_of(backend, normal(1, _WIDTH)), [Draw(0, 0, 0, 0, 0, 1, 0)])
    replay(chunk([9, picked(0), 7]))
    return backend.read(hidden[:3])


def _sampling(backend: Backend[Any]) -> Floats:
    """The picked tokens' logprobs, and those of the likeliest."""
    vocab_size, every_third = 5000, np.arange(0, 5000, 3, dtype=np.int32)
    edits = (
        Shrink(every_third, 1.5),
        Add(every_third, normal(len(every_third))),
        Allow(np.full(ceil_div(vocab_size, 32), 0x55555555, np.int32)),
    )
    draws = [
        Draw(1, 0, 0, 0, 0, 1, 0, edits),
        Draw(2, 0, 0, 1, 0, 1, 0),
        Draw(3, 0, 0, 0.8, 0, 0.5, 0.01),
        Draw(4, 0, 0, 2, 20, 0.9, 0),
    ]
    logits = tensor_of(backend, normal(len(draws), vocab_size))
    backend.sample(logits[:1], draws[:1])
    backend.sample(logits[1:], draws[1:], keep=1)
    scores = backend.score(logits, [picked(row) for row in range(len(draws))], 2)()
    return np.column_stack([scores.logprobs, scores.top_logprobs])
