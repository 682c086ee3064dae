"""A line for the log while there is work: this frontend's throughput, and the load of all cores."""

import asyncio
import logging

from engine_core.frontend.telemetry.stats import IterationStats
from engine_core.proto.messages import SchedulerStats

logger = logging.getLogger(__name__)


class ThroughputLog:
    """A `StatLogger` that has to be fed on a running loop."""

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._loads: dict[int, SchedulerStats] = {}
        self._unlogged: IterationStats | None = None

    def record(self, load: SchedulerStats, stats: IterationStats) -> None:
        self._loads[stats.engine_index] = load
        if not (stats.num_prompt_tokens or stats.num_generation_tokens):
            return
        if self._unlogged is None:  # only work sets the timer, so an idle server never wakes
            self._unlogged = IterationStats()
            asyncio.get_running_loop().call_later(self._interval, self._log, self._unlogged)
        self._unlogged.num_prompt_tokens += stats.num_prompt_tokens
        self._unlogged.num_cached_tokens += stats.num_cached_tokens
        self._unlogged.num_generation_tokens += stats.num_generation_tokens

    def _log(self, stats: IterationStats) -> None:
        self._unlogged = None
        loads = self._loads.values()
        logger.info(
            "Prompt %.0f tok/s, output %.0f tok/s; %d running, %d waiting; "
            "KV cache %.0f%% used, prefix hits %.0f%%",
            stats.num_prompt_tokens / self._interval,
            stats.num_generation_tokens / self._interval,
            sum(load.num_running_reqs for load in loads),
            sum(load.num_waiting_reqs for load in loads),
            100 * max(load.kv_cache_usage for load in loads),
            100 * stats.num_cached_tokens / max(1, stats.num_prompt_tokens),
        )
