"""Turns the engine's options into a block store. Only the chosen kind is imported."""

import re

from engine_core.kv_store.folder import FolderStore
from engine_core.kv_store.interface import BlockStore
from engine_core.proto.config import EngineConfig
from engine_core.proto.errors import ConfigError
from engine_core.proto.extras import missing

_LIKE_A_URL = re.compile(r"\s*(rediss?|valkeys?):|.*://", re.IGNORECASE)


def open_store(config: EngineConfig) -> BlockStore | None:
    """It refuses bad options, and does not touch the store. No error repeats what may be a URL."""
    if (where := config.kv_store) is None:
        return None
    if not config.enable_prefix_caching:
        raise ConfigError("kv_store would never be used, since enable_prefix_caching is off.")
    if where.startswith(("redis://", "rediss://")):
        if obstacle := missing("redis", "redis"):
            raise ConfigError(f"kv_store is a Redis URL, but {obstacle}")
        from engine_core.kv_store.redis_store import RedisStore

        return RedisStore(where)
    if _LIKE_A_URL.match(where) or "\0" in where:
        raise ConfigError(
            "kv_store must be a folder, or a URL that begins with redis:// or rediss://. Those "
            "reach a Valkey server too."
        )
    return FolderStore(where, config.kv_store_bytes)
