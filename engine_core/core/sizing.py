"""How large the KV pool is, and how long a context that allows."""

import logging
from typing import NamedTuple

from engine_core.proto.config import EngineConfig
from engine_core.proto.errors import ConfigError

logger = logging.getLogger(__name__)

DEFAULT_POOL_BYTES = 4 * 2**30
"""Cached prefixes fill any pool in time, so by default it grows past this only for one context."""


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


def size_pool(
    config: EngineConfig, context: int, block_size: int, block_bytes: int, free_bytes: int
) -> PoolSize:
    """The pool always holds one whole context, so pressure on it never ends a request."""
    pool_bytes = config.kv_cache_memory_bytes
    if pool_bytes is None:
        context_bytes = -(-context // block_size) * block_bytes
        useful = min(config.max_num_seqs * context_bytes, DEFAULT_POOL_BYTES)
        pool_bytes = min(max(useful, context_bytes), free_bytes // 2)
    elif pool_bytes > free_bytes:
        raise ConfigError(
            f"kv_cache_memory_bytes is {pool_bytes:,}, but only {free_bytes:,} bytes are free "
            "after loading the model."
        )
    num_blocks = pool_bytes // block_bytes
    if not num_blocks:
        raise ConfigError(
            f"A KV pool of {pool_bytes:,} bytes is smaller than one block of {block_bytes:,}. "
            "Raise kv_cache_memory_bytes."
        )
    capacity = num_blocks * block_size
    if capacity < context:
        logger.warning(
            "max_model_len is capped from %d to %d tokens, which is all that the KV pool holds. "
            "Raise kv_cache_memory_bytes for more.",
            context,
            capacity,
        )
    return PoolSize(num_blocks, min(context, capacity))
