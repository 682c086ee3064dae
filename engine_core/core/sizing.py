"""How large the KV pool is, and how long a context that allows.

In a device's dedicated memory, the pool takes what is left of the core's share after the largest
step has run once. In the host's memory, it leaves room for other programs. Beside other models, it
keeps within an allowance that their launcher has worked out.
"""

import logging
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from engine_core.backends.batch import Add, Batch, Draw, StateMoves
from engine_core.backends.interface import Backend
from engine_core.kv_cache.layout import CacheLayout, CacheSpec, Footprint, num_tables, plan_layout
from engine_core.models.interface import Model, ModelDescription
from engine_core.models.pool import new_places
from engine_core.proto.config import EngineConfig, ResolvedConfig
from engine_core.proto.errors import ConfigError
from engine_core.runner.heads.interface import MAX_SCORED_ROWS
from engine_core.scheduling.plan import MAX_SPECULATING

logger = logging.getLogger(__name__)

DEFAULT_POOL_BYTES = 4 * 2**30
"""Cached prefixes fill any pool in time, so on a CPU it grows past this only for one context."""

SPARE_STATES = 48
"""Beside those of running sequences, a pool can use this many for snapshots and guesses."""

LONGEST_WHOLE_IMAGE = 1120
"""A chunk passes the step's budget by up to this much, to end an image that it may not split."""


class PoolSize(NamedTuple):
    num_pages: int
    max_model_len: int


class PoolPlan(NamedTuple):
    """All that is known of a pool before the free memory is."""

    context: int  # that it should hold
    step_tokens: int  # in the largest step
    layout: CacheLayout
    footprint: Footprint


def wanted_context(config: EngineConfig, model_context: int) -> int:
    if config.max_model_len is not None and config.max_model_len > model_context:
        raise ConfigError(
            f"max_model_len is {config.max_model_len}, but the model supports at most "
            f"{model_context} tokens."
        )
    return config.max_model_len or model_context


def plan_pool(
    config: ResolvedConfig,
    main: ModelDescription,
    caches: Sequence[CacheSpec],
    block_size: int,
    context: int,
) -> PoolPlan:
    step_tokens = max(config.max_num_batched_tokens, context if main.whole_prompts else 0)
    whole_images = main.image_tokens and main.image_tokens.see_each_other
    longest_chunk = step_tokens + (LONGEST_WHOLE_IMAGE if whole_images else 0)
    layout = plan_layout(caches, block_size, context)
    footprint = Footprint(layout.groups, block_size, longest_chunk)
    return PoolPlan(context, step_tokens, layout, footprint)


def reserve_pool(
    config: ResolvedConfig,
    backend: Backend[Any],
    models: Sequence[Model[Any]],
    plan: PoolPlan,
    *,
    free_memory: Callable[[], int],
    machine_shares: int,
    inherited: bool,
    allowance: int | None,
) -> PoolSize:
    """Sizes and makes the models' pool. Kernels that need it are also compiled and checked."""
    context, step_tokens, layout, footprint = plan
    if backend.compiles_kernels:
        logger.info("Running the largest step. The first start compiles kernels, and is slower.")
        longest = min(context, step_tokens)
        give_places(backend, models, layout, PoolSize(1, longest))
        for model in models:
            batch = _blank_batch(layout, step_tokens, longest, backend.block_size)
            _run_largest_step(config, backend, model, batch)

    dedicated = backend.dedicated_memory
    free_bytes = free_memory() // (1 if dedicated else machine_shares)
    sizes = context, footprint, layout.page_bytes, free_bytes
    size = size_pool(config, *sizes, dedicated=dedicated, inherited=inherited, allowance=allowance)
    backend.check_kernels(models[0].dtype)
    make_pool(backend, models, plan, size)
    return size


def make_pool(
    backend: Backend[Any], models: Sequence[Model[Any]], plan: PoolPlan, size: PoolSize
) -> None:
    give_places(backend, models, plan.layout, size)
    for model in models if backend.compiles_kernels else ():
        # The largest pass first, so that the rest fit in its scratch.
        for rows in sorted({min(rows, plan.step_tokens) for rows in backend.recorded_rows})[::-1]:
            model.forward(_blank_batch(plan.layout, rows, 1, backend.block_size))


def give_places(
    backend: Backend[Any], models: Sequence[Model[Any]], layout: CacheLayout, size: PoolSize
) -> None:
    """In new memory. The old is freed once all the models have let go of it."""
    places = new_places(backend, caches_of(models), layout, size.num_pages)
    left = iter(places)
    for model in models:
        model.reserve(list(islice(left, len(model.caches))), size.max_model_len)
    backend.attach_pool(places)


def caches_of(models: Sequence[Model[Any]]) -> list[CacheSpec]:
    return [spec for model in models for spec in model.caches]


def _run_largest_step(
    config: ResolvedConfig, backend: Backend[Any], model: Model[Any], batch: Batch
) -> None:
    """Afterwards the model's buffers have their full size, and every kernel has been compiled."""
    hidden, tokens = model.forward(batch), len(batch.token_ids)
    if model.pooler is None:
        guessing = min(config.max_num_seqs, MAX_SPECULATING) * (1 + config.num_speculative_tokens)
        rows = min(max(config.max_num_seqs, guessing, MAX_SCORED_ROWS), tokens)
        logits = model.logits(hidden, range(rows))
        if config.num_speculative_tokens:  # the rows of guesses that hold are sampled from a copy
            copy = backend.empty(*logits.shape)
            backend.take_rows(logits, range(rows), copy)
        edit = Add(np.zeros(1, np.int32), np.zeros(1, np.float32))
        backend.sample(logits, [Draw(0, 0, 0, 0, 0, 1, 0, (edit,))] * rows)
        backend.score(logits[:1], [0], 1)()


def _blank_batch(layout: CacheLayout, rows: int, longest: int, block_size: int) -> Batch:
    """Sequences of token 0 that all write to page 0, which no request owns yet."""
    row_starts = np.append(np.arange(0, rows, longest), rows).astype(np.int32)
    sequences, last, states = len(row_starts) - 1, layout.groups[-1], None
    if last.kind == "state":
        none = np.full(rows, -1, np.int32)
        states = StateMoves(np.zeros((1, last.pages), np.int32), none[:sequences], none)
    return Batch(
        token_ids=np.zeros(rows, np.int32),
        positions=np.arange(rows, dtype=np.int32) % longest,
        row_starts=row_starts,
        block_ids=np.zeros(-(-longest // block_size), np.int32),
        block_starts=np.zeros(num_tables(layout.groups) * sequences, np.int32),
        read_rows=row_starts[1:] - 1,
        states=states,
    )


def wanted_pool_bytes(
    config: ResolvedConfig, context: int, footprint: Footprint, page_bytes: int, *, dedicated: bool
) -> int:
    """What a pool takes by default where memory is ample."""
    useful = page_bytes * _useful_pages(config, context, footprint)
    if dedicated:
        return useful
    return max(min(useful, DEFAULT_POOL_BYTES), page_bytes * footprint.pages(context))


def _useful_pages(config: ResolvedConfig, context: int, footprint: Footprint) -> int:
    # What windows let go of is still of use to the prefix cache.
    kept = footprint._replace(longest_chunk=context).pages(context)
    return config.max_num_seqs * kept + SPARE_STATES * _state_pages(footprint)


def _state_pages(footprint: Footprint) -> int:
    return sum(each.pages for each in footprint.groups if each.kind == "state")


def size_pool(
    config: ResolvedConfig,
    context: int,
    footprint: Footprint,
    page_bytes: int,
    free_bytes: int,
    *,
    dedicated: bool = False,
    inherited: bool = False,
    allowance: int | None = None,
) -> PoolSize:
    """The pool always holds one whole context, so pressure on it never ends a request.

    It leaves half of any memory that is not `dedicated`, unless it needs that for a context that
    it has `inherited` from other cores, whose requests it must be able to take over.
    """
    pool_bytes, remedy = config.kv_cache_memory_bytes, "Raise kv_cache_memory_bytes"
    context_bytes = footprint.pages(context) * page_bytes
    state_bytes = page_bytes * _state_pages(footprint)
    useful = page_bytes * _useful_pages(config, context, footprint)
    if pool_bytes is None and allowance is not None and allowance <= free_bytes:
        wanted = wanted_pool_bytes(config, context, footprint, page_bytes, dedicated=dedicated)
        pool_bytes = min(wanted, allowance)
        remedy = "That is its share beside the other models. To insist on more, set max_model_len"
    elif pool_bytes is None and dedicated:
        pool_bytes = min(useful, free_bytes)
        remedy = (
            "That is what the weights and the largest step leave of gpu_memory_utilization "
            f"{config.gpu_memory_utilization:g}. Raise it, lower max_num_batched_tokens "
            f"({config.max_num_batched_tokens}) or max_num_seqs ({config.max_num_seqs}), stop "
            "other programs on the GPU, or choose a smaller model"
        )
    elif pool_bytes is None:
        needed = min(context_bytes, free_bytes if inherited else free_bytes // 2)
        pool_bytes = max(min(useful, DEFAULT_POOL_BYTES, free_bytes // 2), needed)
    elif pool_bytes > free_bytes:
        raise ConfigError(
            f"kv_cache_memory_bytes is {pool_bytes:,}, but only {free_bytes:,} bytes are free "
            "after loading the model."
        )
    num_pages = pool_bytes // page_bytes
    if not (capacity := footprint.longest(num_pages, context)):
        states = f" and two states of {state_bytes:,}" if state_bytes else ""
        raise ConfigError(
            f"A KV pool of {pool_bytes:,} bytes is smaller than one block of "
            f"{num_tables(footprint.groups) * page_bytes:,}{states}. {remedy}."
        )
    if capacity < context:
        logger.warning(
            "max_model_len is capped from %d to %d tokens, which is all that the KV pool holds. "
            "%s.",
            context,
            capacity,
            remedy,
        )
    return PoolSize(num_pages, capacity)
