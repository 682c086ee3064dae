"""Turns the engine's options into a backend. Only the chosen one is imported."""

from typing import Any

from engine_core.backends.host import usable_cores
from engine_core.backends.interface import Backend
from engine_core.proto.config import EngineConfig


def create_backend(config: EngineConfig) -> Backend[Any]:
    threads = config.threads or usable_cores()
    kv_cache_dtype = "float16" if config.kv_cache_dtype == "auto" else config.kv_cache_dtype
    if config.backend == "reference":
        from engine_core.backends.reference import ReferenceBackend

        return ReferenceBackend(threads, kv_cache_dtype)

    from engine_core.backends.cpu.backend import CpuBackend

    return CpuBackend(threads, kv_cache_dtype)
