"""What a launcher of several models asks before it loads any: the memory that each would take.

It writes a `SurveyOrder` to a core's process, in place of a `Launch`. The process reads no weight,
answers with one `Survey` line, and exits.
"""

import msgspec

from engine_core.proto.config import EngineConfig

HOST = "cpu"
"""The device that stands for the host's memory."""


class SurveyOrder(msgspec.Struct, tag=True):
    models: list[tuple[EngineConfig, int]]  # each with its number of cores


class Estimate(msgspec.Struct, frozen=True, kw_only=True):
    """One model's, in bytes. A core has a process for each rank, and a rank is on one device."""

    rank_bytes: int  # all that a rank takes of its device, but for its KV pool
    least_pool_bytes: int  # a rank's, if the model is to share the memory and not wait for it
    wanted_pool_bytes: int  # a rank's, where memory is ample
    is_pool_fixed: bool = False  # by kv_cache_memory_bytes
    mapped_bytes: int = 0  # of the host's memory, which all of its cores share
    host_bytes: int = 0  # what a rank on a GPU also takes of the host's
    ranks: int = 1
    first_gpu: int | None = None
    gpu_memory_utilization: float = 1.0

    def devices(self, seat: int) -> list[str]:
        """Of each rank of the core in that seat."""
        if self.first_gpu is None:
            return [HOST] * self.ranks
        first = self.first_gpu + seat * self.ranks
        return [f"cuda:{index}" for index in range(first, first + self.ranks)]


class Memory(msgspec.Struct, frozen=True):
    free: int
    total: int


class Survey(msgspec.Struct):
    estimates: list[Estimate] = []
    memories: dict[str, Memory] = {}  # by device
    processors: int = 1
    error: str | None = None  # about the first model that has no estimate
