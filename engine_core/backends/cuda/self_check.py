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
from engine_core.backends.cuda.adapters import Shrunk
from engine_core.backends.cuda.attention_plan import SEGMENT
from engine_core.backends.cuda.device import ceil_div
from engine_core.backends.cuda.kv_cache import AttentionUse
from engine_core.backends.cuda.tiles import tiles_for
from engine_core.backends.interface import Backend, ExpertsShape, LowRank, MatrixShape, Rotation
from engine_core.backends.reference import ReferenceBackend
from engine_core.proto.errors import ConfigError

if TYPE_CHECKING:
    from engine_core.backends.cuda.backend import CudaBackend

_TOLERANCES = {"bfloat16": 0.03, "float16": 0.005, "float32": 0.001}  # of the largest value
_WIDTH = 320
_GATED = MatrixShape(2 * _WIDTH, _WIDTH, True, "silu")
_CONTEXT = SEGMENT + 20


def check_kernels(backend: "CudaBackend", dtype: str) -> None:
    """Call it after a forward pass: it tries the kinds of attention that the pass has used."""
    reference = ReferenceBackend(torch.get_num_threads(), backend.kv_cache_dtype)
    tolerance = max(_TOLERANCES[dtype], _TOLERANCES[backend.kv_cache_dtype])

    def demand(holds: bool, fault: str, remedy: str = "--device cpu") -> None:
        if not holds:
            raise ConfigError(
                f"The self-check failed with the kernels of revision {backend.kernel_version}: "
                f"{fault}. Install the Triton release that your torch asks for, or use {remedy}."
            )

    def compare(name: str, trial: Callable[[Backend[Any]], Floats], limit: float) -> Floats:
        actual, expected = trial(backend), trial(reference)
        error = np.abs(actual - expected).max() / np.abs(expected).max()
        demand(error <= limit, f"{name} is off by {error:.2g} of its size, past {limit:g}")
        return actual

    def demand_equal(name: str, first: Floats, second: Floats) -> None:
        same = np.array_equal(first, second) or not backend.batch_invariant
        demand(same, f"{name} depends on the batch", "--no-batch-invariant")

    adapted = backend.adapter_limits.slots > 0
    compare("a recorded pass", partial(_recorded_pass, dtype=dtype, adapted=adapted), tolerance)
    compare("sampling", _sampling, 1e-5)
    if backend.has_experts:
        compare("a mixture of experts", partial(_experts, dtype=dtype), tolerance)
    for use in list(backend.attention_uses):
        results = compare("attention", partial(_attention, use=use), tolerance)
        if use.attention.causal:
            demand_equal("attention", results[-1], results[-2])
    first, *others = _linear_by_each_tile(backend, dtype)
    for other in others:
        demand_equal("a linear layer", first, other)


def _normal(*shape: int, seed: int = 0) -> Floats:
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def _tensor(backend: Backend[Any], values: Floats, dtype: str = "float32") -> Any:
    tensor = backend.empty(*values.shape, at_least=dtype)
    backend.write(tensor, values)
    return tensor


def _batch(token_ids: list[int], first_position: int = 0, blocks: int = 1) -> Batch:
    ints = partial(np.array, dtype=np.int32)
    positions = ints(range(first_position, first_position + len(token_ids)))
    table = ints(range(blocks)[::-1])
    return Batch(ints(token_ids), positions, ints([0, len(token_ids)]), table, ints([0]), ints([0]))


def _recorded_pass(backend: Backend[Any], dtype: str, adapted: bool) -> Floats:
    matrix = backend.new_matrix(_GATED, dtype)
    matrix.write(0, _normal(*_GATED[:2]) / _WIDTH**0.5)
    if adapted:
        matrix.adapt(0, [LowRank(_WIDTH, _normal(1, _WIDTH), _normal(_WIDTH, 1), 0.05)])
    gain, bias = _tensor(backend, _normal(_WIDTH)), _tensor(backend, _normal(2 * _WIDTH))
    hidden, normed = backend.empty(4, _WIDTH), backend.empty(4, _WIDTH, at_least=dtype)

    def forward(batch: Batch) -> None:
        matrix.embed(batch, hidden)
        backend.rms_norm(hidden, gain, 1e-6, normed)
        matrix.linear(
            normed, hidden, bias=bias, accumulate=True, adapted=batch if adapted else None
        )

    replay = backend.record(forward)
    replay(_batch([1, 2, 3, 4]))
    backend.sample(_tensor(backend, _normal(1, _WIDTH)), [Draw(0, 0, 0, 0, 0, 1, 0)])
    replay(_batch([9, picked(0), 7]))
    return backend.read(hidden[:3])


def _linear_by_each_tile(backend: "CudaBackend", dtype: str) -> list[Floats]:
    matrix = backend.new_matrix(_GATED, dtype)
    matrix.write(0, _normal(*_GATED[:2]))
    x, bias = _tensor(backend, _normal(20, _WIDTH), dtype), _tensor(backend, _normal(2 * _WIDTH))
    results = []
    for tile in tiles_for(x.dtype):
        out = _tensor(backend, _normal(20, _WIDTH))
        matrix.multiply(tile, len(x), x, out, bias, True, Shrunk())
        results.append(backend.read(out))
    return results


def _attention(backend: Backend[Any], use: AttentionUse) -> Floats:
    """A prompt's rows and, if it is causal, its last token again as a step of decoding."""
    heads, kv_heads, head_dim, attention, held = use
    dtype, blocks = str(held).removeprefix("torch."), ceil_div(_CONTEXT, backend.block_size)
    cache = backend.new_kv_cache(blocks, kv_heads, head_dim)
    inputs = _normal(_CONTEXT, (heads + 2 * kv_heads) * head_dim)
    inputs[:, : heads * head_dim] /= attention.scale * head_dim**0.5
    angles = _normal(_CONTEXT, head_dim // 2)
    rotation = Rotation(_tensor(backend, np.hstack([np.cos(angles), np.sin(angles)])))
    results = []
    for first in (0, _CONTEXT - 1) if attention.causal else (0,):
        batch = _batch([0] * (_CONTEXT - first), first, blocks)
        qkv = _tensor(backend, inputs[first:], dtype)
        out = backend.empty(_CONTEXT - first, heads * head_dim, at_least=dtype)
        cache.rope_and_store(batch, qkv, rotation)
        cache.attend(batch, qkv, attention, out)
        results.append(backend.read(out))
    return np.vstack(results)


def _experts(backend: Backend[Any], dtype: str) -> Floats:
    experts = backend.new_experts(ExpertsShape(4, 64, 32, 2, True, "silu"), dtype)
    for index, (widen, narrow) in enumerate(zip(experts.gate_and_up, experts.down, strict=True)):
        widen.write(0, _normal(64, 64, seed=index) / 8)
        narrow.write(0, _normal(64, 32, seed=index))
    x, out = _tensor(backend, _normal(9, 64), dtype), _tensor(backend, _normal(9, 64, seed=1))
    experts.mix(x, _tensor(backend, _normal(9, 4)), out)
    return backend.read(out)


def _sampling(backend: Backend[Any]) -> Floats:
    """The picked tokens' logprobs, and those of the likeliest."""
    vocab_size, every_third = 5000, np.arange(0, 5000, 3, dtype=np.int32)
    edits = (
        Shrink(every_third, 1.5),
        Add(every_third, _normal(len(every_third))),
        Allow(np.full(ceil_div(vocab_size, 32), 0x55555555, np.int32)),
    )
    draws = [
        Draw(1, 0, 0, 0, 0, 1, 0, edits),
        Draw(2, 0, 0, 1, 0, 1, 0),
        Draw(3, 0, 0, 0.8, 0, 0.5, 0.01),
        Draw(4, 0, 0, 2, 20, 0.9, 0),
    ]
    logits = _tensor(backend, _normal(len(draws), vocab_size))
    backend.sample(logits, draws)
    scores = backend.score(logits, [picked(row) for row in range(len(draws))], 2)()
    return np.column_stack([scores.logprobs, scores.top_logprobs])
