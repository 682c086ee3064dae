"""How large the KV pool is, and how long a context that allows.

In a device's dedicated memory, the pool takes what is left of the core's share after the largest
step has run once. In the host's memory, it leaves room for other programs.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from engine_core.backends.batch import Add, Batch, Draw
from engine_core.backends.interface import Backend
from engine_core.models.interface import Model
from engine_core.models.pool import plain_places
from engine_core.proto.config import EngineConfig, ResolvedConfig
from engine_core.proto.errors import ConfigError
from engine_core.runner.heads.interface import MAX_SCORED_ROWS

logger = logging.getLogger(__name__)

DEFAULT_POOL_BYTES = 4 * 2**30
"""Cached prefixes fill any pool in time, so on a CPU it grows past this only for one context."""


class PoolSize(NamedTuple):
    num_blocks: int
    max_model_len: int


def wanted_context(config: EngineConfig, model_context: int) -> int:
    if config.max_model_len is not None and config.max_model_len > model_context:
        raise ConfigError(
            f"max_model_len is {config.max_model_len}, but the model supports at most "
            f"{model_context} tokens."
        )
    return config.max_model_len or model_context


def reserve_pool(
    config: ResolvedConfig,
    backend: Backend[Any],
    models: Sequence[Model[Any]],
    context: int,
    machine_shares: int = 1,
    *,
    inherited: bool = False,
    whole_prompts: bool = False,
    free_memory: Callable[[], int] | None = None,
) -> PoolSize:
    """Sizes and makes the models' pool. Kernels that need it are also compiled and checked."""
    dedicated = backend.dedicated_memory
    step_tokens = max(config.max_num_batched_tokens, context if whole_prompts else 0)
    if backend.compiles_kernels:
        logger.info("Running the largest step. The first start compiles kernels, and is slower.")
        for model in models:
            _run_largest_step(config, backend, model, step_tokens, min(context, step_tokens))

    block_bytes = sum(spec[0] for model in models for spec in model.caches)
    free_bytes = (free_memory or backend.free_memory)() // (1 if dedicated else machine_shares)
    sizes = context, backend.block_size, block_bytes, free_bytes
    pool = size_pool(config, *sizes, dedicated=dedicated, inherited=inherited)
    backend.check_kernels(models[0].dtype)
    make_pool(backend, models, pool, step_tokens)
    return pool


def make_pool(
    backend: Backend[Any], models: Sequence[Model[Any]], pool: PoolSize, step_tokens: int
) -> None:
    for model in models:
        model.reserve(plain_places(backend, model.caches, pool.num_blocks), pool.max_model_len)
        if backend.compiles_kernels:  # the largest pass first, so that the rest fit in its scratch
            for rows in sorted({min(rows, step_tokens) for rows in backend.recorded_rows})[::-1]:
                model.forward(_blank_batch(rows, 1, backend.block_size))


def _run_largest_step(
    config: ResolvedConfig, backend: Backend[Any], model: Model[Any], tokens: int, longest: int
) -> None:
    """Afterwards the model's buffers have their full size, and every kernel has been compiled."""
    model.reserve(plain_places(backend, model.caches, 1), longest)
    hidden = model.forward(_blank_batch(tokens, longest, backend.block_size))
    if model.pooler is None:
        guesses = 0 if config.async_scheduling else config.num_speculative_tokens
        rows = min(max(config.max_num_seqs * (1 + guesses), MAX_SCORED_ROWS), tokens)
        logits = model.logits(hidden, range(rows))
        edit = Add(np.zeros(1, np.int32), np.zeros(1, np.float32))
        backend.sample(logits, [Draw(0, 0, 0, 0, 0, 1, 0, (edit,))] * rows)
        backend.score(logits[:1], [0], 1)()


def _blank_batch(rows: int, longest: int, block_size: int) -> Batch:
    """Sequences of token 0 that all write to block 0, which no request owns yet."""
    row_starts = np.append(np.arange(0, rows, longest), rows).astype(np.int32)
    return Batch(
        token_ids=np.zeros(rows, np.int32),
        positions=np.arange(rows, dtype=np.int32) % longest,
        row_starts=row_starts,
        block_ids=np.zeros(-(-longest // block_size), np.int32),
        block_starts=np.zeros(len(row_starts) - 1, np.int32),
        read_rows=row_starts[1:] - 1,
    )


def size_pool(
    config: ResolvedConfig,
    context: int,
    block_size: int,
    block_bytes: int,
    free_bytes: int,
    *,
    dedicated: bool = False,
    inherited: bool = False,
) -> PoolSize:
    """The pool always holds one whole context, so pressure on it never ends a request.

    It leaves half of any memory that is not `dedicated`, unless it needs that for a context that
    it has `inherited` from other cores, whose requests it must be able to take over.
    """
    pool_bytes, remedy = config.kv_cache_memory_bytes, "Raise kv_cache_memory_bytes"
    context_bytes = -(-context // block_size) * block_bytes
    if pool_bytes is None and dedicated:
        pool_bytes = min(config.max_num_seqs * context_bytes, free_bytes)
        remedy = (
            "That is what the weights and the largest step leave of gpu_memory_utilization "
            f"{config.gpu_memory_utilization:g}. Raise it, lower max_num_batched_tokens "
            f"({config.max_num_batched_tokens}) or max_num_seqs ({config.max_num_seqs}), stop "
            "other programs on the GPU, or choose a smaller model"
        )
    elif pool_bytes is None:
        useful = min(config.max_num_seqs * context_bytes, DEFAULT_POOL_BYTES)
        needed = min(context_bytes, free_bytes if inherited else free_bytes // 2)
        pool_bytes = max(min(useful, free_bytes // 2), needed)
    elif pool_bytes > free_bytes:
        raise ConfigError(
            f"kv_cache_memory_bytes is {pool_bytes:,}, but only {free_bytes:,} bytes are free "
            "after loading the model."
        )
    num_blocks = pool_bytes // block_bytes
    if not num_blocks:
        raise ConfigError(
            f"A KV pool of {pool_bytes:,} bytes is smaller than one block of {block_bytes:,}. "
            f"{remedy}."
        )
    capacity = num_blocks * block_size
    if capacity < context:
        logger.warning(
            "max_model_len is capped from %d to %d tokens, which is all that the KV pool holds. "
            "%s.",
            context,
            capacity,
            remedy,
        )
    return PoolSize(num_blocks, min(context, capacity))
