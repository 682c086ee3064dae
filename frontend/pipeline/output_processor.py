"""Routes the core's outputs to their requests. It has no I/O: it returns the handles to abort.

A handle is never used twice, so an output for one that has ended is simply dropped.
"""

import logging
import time
from collections import defaultdict, deque
from itertools import count
from typing import Any

from engine_core.frontend.pipeline.request_state import Completion, RequestState
from engine_core.frontend.telemetry.stats import (
    IterationStats,
    PrefixCacheMetrics,
    StatLogger,
)
from engine_core.frontend.telemetry.tracing import RequestTracer
from engine_core.proto import wire
from engine_core.proto.errors import EngineError, RequestFailedError
from engine_core.proto.messages import EngineCoreOutput, EngineCoreOutputs, FinishReason

logger = logging.getLogger(__name__)

PREFIX_CACHE_WINDOW = 1000


class PrefixCacheWindow:
    def __init__(self) -> None:
        self._recent: deque[tuple[int, int]] = deque(maxlen=PREFIX_CACHE_WINDOW)

    def record(self, queries: int, hits: int) -> None:
        self._recent.append((queries, hits))

    def metrics(self) -> PrefixCacheMetrics:
        queries = sum(queries for queries, _ in self._recent)
        return PrefixCacheMetrics(len(self._recent), queries, sum(hits for _, hits in self._recent))


class OutputProcessor:
    def __init__(self, stat_logger: StatLogger | None, tracer: RequestTracer | None = None) -> None:
        self.requests: dict[int, RequestState[Any]] = {}  # by the handle of each running completion
        self.prefix_cache = PrefixCacheWindow()
        self._handles = count()
        self._stat_logger = stat_logger
        self._tracer = tracer
        self._unlogged = defaultdict[int, IterationStats](IterationStats)  # by rank
        self._last_rank = 0

    def register(self, state: RequestState[Any]) -> list[int]:
        """Give each completion a handle. Do this before the core hears of it."""
        for completion in state.completions:
            handle = next(self._handles)
            state.running[handle] = completion
            self.requests[handle] = state
        return list(state.running)

    def abort(self, state: RequestState[Any], rank: int | None) -> list[int]:
        """End a request, and return the handles to abort in the cores. The statistics count it with
        the next report of core `rank`, or with no rank, of the core that reported last."""
        if state.finished:
            return []
        return self._end(state, "abort", self._stats_of(self._last_rank if rank is None else rank))

    def process(self, rank: int, message: EngineCoreOutputs) -> list[int]:
        """Return the handles of completions that ended here and still run in the core."""
        now = time.time()
        stats, self._last_rank = self._stats_of(rank), rank
        unwanted: list[int] = []
        version = message.state.weights_version if message.state else 0
        for output in message.outputs:
            if state := self.requests.get(output.handle):
                if output.finish_reason not in ("abort", "error"):
                    state.record_weights(version)
                unwanted += self._apply(state, output, stats, now)
        if self._stat_logger is not None and stats:
            del self._unlogged[rank]
            stats.engine_index = rank
            try:
                self._stat_logger.record(message.stats, stats)
            except Exception:
                logger.exception("The stat logger failed.")
        return unwanted

    def _stats_of(self, rank: int) -> IterationStats | None:
        return None if self._stat_logger is None else self._unlogged[rank]

    def _apply(
        self,
        state: RequestState[Any],
        output: EngineCoreOutput,
        stats: IterationStats | None,
        now: float,
    ) -> list[int]:
        completion = state.running[output.handle]
        if error := _error_in(output, completion):
            state.error = error
            return self._end(state, "error", stats)

        if output.prefill and completion.index == 0:
            state.record_prefill(output.prefill)
            self.prefix_cache.record(len(state.prompt_token_ids), state.num_cached_tokens)
        before = len(completion.token_ids)
        state.update(completion, output)
        if stats:
            _count(stats, state, completion, output, before)
        if output.new_token_ids or output.finish_reason != "abort":  # a bare abort is no token
            _time(stats, state, completion, now)

        if completion.finish_reason:
            del self.requests[output.handle], state.running[output.handle]
        if not state.running:
            self._end(state, "abort", stats)  # none is left to abort
        elif state.wants_updates:
            state.on_output()
        return [output.handle] if completion.finish_reason and not output.finish_reason else []

    def _end(
        self, state: RequestState[Any], reason: FinishReason, stats: IterationStats | None
    ) -> list[int]:
        handles = state.end(reason)
        for handle in handles:
            del self.requests[handle]
        if stats:
            stats.finished_requests.append(state.summary())
        if self._tracer:
            self._tracer.end(state)
        state.on_output()
        return handles


def _error_in(output: EngineCoreOutput, completion: Completion) -> EngineError | None:
    if output.failure:
        return wire.to_error(output.failure)
    if output.start != completion.num_produced:
        # An interrupt between reading a message and processing it loses that message.
        return RequestFailedError("Part of this request's output was lost to an interrupt.")
    return None


def _count(
    stats: IterationStats,
    state: RequestState[Any],
    completion: Completion,
    output: EngineCoreOutput,
    tokens_before: int,
) -> None:
    stats.num_generation_tokens += len(completion.token_ids) - tokens_before
    if output.prefill and completion.index == 0:
        stats.num_prompt_tokens += len(state.prompt_token_ids)
        stats.num_cached_tokens += state.num_cached_tokens


def _time(
    stats: IterationStats | None, state: RequestState[Any], completion: Completion, now: float
) -> None:
    times = state.metrics
    if stats and times.first_token_time is None:
        stats.time_to_first_tokens.append(now - times.arrival_time)
    if stats and completion.last_token_time is not None:
        stats.inter_token_latencies.append(now - completion.last_token_time)
    completion.last_token_time = times.last_token_time = now
    times.first_token_time = times.first_token_time or now
