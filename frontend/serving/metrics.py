"""Prometheus metrics under vLLM's names, and a line for the log while there is work.

Gauges describe the whole core. Counters and histograms describe this frontend's requests, so that
they add up over several frontends.
"""

import asyncio
import logging

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)

from engine_core.frontend.stats import FinishedRequestStats, IterationStats
from engine_core.proto.messages import CoreInfo, SchedulerStats

logger = logging.getLogger(__name__)


def _one_two_five(low_power: int, high_power: int) -> list[float]:
    return [float(f"{lead}e{power}") for power in range(low_power, high_power) for lead in "125"]


_SECONDS = _one_two_five(-3, 4)
_TOKENS = _one_two_five(0, 6)


class Metrics:
    """A `StatLogger`. With a `log_interval`, it has to be fed on a running loop."""

    def __init__(self, info: CoreInfo, model_name: str, log_interval: float) -> None:
        self._registry = CollectorRegistry()
        self._labels = {"model_name": model_name, "engine": "0"}
        self._log_interval = log_interval
        self._load = SchedulerStats(0, 0, 0.0, 0)
        self._unlogged: IterationStats | None = None
        self._preemptions_seen: int | None = None
        disable_created_metrics()  # type: ignore[no-untyped-call]
        ProcessCollector(registry=self._registry)
        self._add_gauges(info)

        count = self._counter
        self._prompt_tokens = count("prompt_tokens", "Prompt tokens read, cached or not.")
        self._generation_tokens = count("generation_tokens", "Tokens generated.")
        self._cache_queries = count("prefix_cache_queries", "Prompt tokens looked up in the cache.")
        self._cache_hits = count("prefix_cache_hits", "Prompt tokens found in the cache.")
        self._preemptions = count("num_preemptions", "Sequences that the core preempted.")
        names = [*self._labels, "finished_reason"]
        ended = Counter("vllm:request_success", "Sequences ended.", names, registry=self._registry)
        self._ended = {
            reason: ended.labels(**self._labels, finished_reason=reason)
            for reason in ("stop", "length", "abort", "error")
        }

        times = self._histogram
        self._first_token = times("time_to_first_token_seconds", "Arrival to the first token.")
        self._token_gap = times("inter_token_latency_seconds", "One output to the next.")
        self._latency = times("e2e_request_latency_seconds", "Arrival to the end.")
        self._queue = times("request_queue_time_seconds", "Waiting in the core's queue.")
        self._prefill = times("request_prefill_time_seconds", "The queue to the first token.")
        self._decode = times("request_decode_time_seconds", "The first token to the last.")
        self._prompt_sizes = times("request_prompt_tokens", "Tokens in a prompt.", _TOKENS)
        self._output_sizes = times("request_generation_tokens", "Tokens in an answer.", _TOKENS)

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def record_load(self, load: SchedulerStats) -> None:
        self._load = load
        if self._preemptions_seen is not None:  # those from before we attached are not news
            self._preemptions.inc(max(0, load.num_preemptions - self._preemptions_seen))
        self._preemptions_seen = max(load.num_preemptions, self._preemptions_seen or 0)

    def record(self, scheduler_stats: SchedulerStats, iteration_stats: IterationStats) -> None:
        self.record_load(scheduler_stats)
        self._generation_tokens.inc(iteration_stats.num_generation_tokens)
        if iteration_stats.num_prompt_tokens:
            self._prompt_tokens.inc(iteration_stats.num_prompt_tokens)
            self._cache_queries.inc(iteration_stats.num_prompt_tokens)
            self._cache_hits.inc(iteration_stats.num_cached_tokens)
        for seconds in iteration_stats.time_to_first_tokens:
            self._first_token.observe(seconds)
        for seconds in iteration_stats.inter_token_latencies:
            self._token_gap.observe(seconds)
        for request in iteration_stats.finished_requests:
            self._record_finished(request)
        if self._log_interval:
            self._note_for_log(iteration_stats)

    def _record_finished(self, request: FinishedRequestStats) -> None:
        for reason in request.finish_reasons:
            self._ended[reason].inc()
        times = request.metrics
        if times.first_token_time and times.last_token_time and times.finished_time:
            queued = times.time_in_queue or 0.0
            self._latency.observe(times.finished_time - times.arrival_time)
            self._queue.observe(queued)
            self._prefill.observe(max(0.0, times.first_token_time - times.arrival_time - queued))
            self._decode.observe(times.last_token_time - times.first_token_time)
            self._prompt_sizes.observe(request.num_prompt_tokens)
            self._output_sizes.observe(request.num_generation_tokens)

    def _note_for_log(self, stats: IterationStats) -> None:
        if not (stats.num_prompt_tokens or stats.num_generation_tokens):
            return
        if self._unlogged is None:  # only work sets the timer, so an idle server never wakes
            self._unlogged = IterationStats()
            asyncio.get_running_loop().call_later(self._log_interval, self._log, self._unlogged)
        self._unlogged.num_prompt_tokens += stats.num_prompt_tokens
        self._unlogged.num_cached_tokens += stats.num_cached_tokens
        self._unlogged.num_generation_tokens += stats.num_generation_tokens

    def _log(self, stats: IterationStats) -> None:
        self._unlogged = None
        logger.info(
            "Prompt %.0f tok/s, output %.0f tok/s; %d running, %d waiting; "
            "KV cache %.0f%% used, prefix hits %.0f%%",
            stats.num_prompt_tokens / self._log_interval,
            stats.num_generation_tokens / self._log_interval,
            self._load.num_running_reqs,
            self._load.num_waiting_reqs,
            100 * self._load.kv_cache_usage,
            100 * stats.num_cached_tokens / max(1, stats.num_prompt_tokens),
        )

    def _add_gauges(self, info: CoreInfo) -> None:
        running = self._gauge("num_requests_running", "Sequences that the core is running.")
        running.set_function(lambda: self._load.num_running_reqs)
        waiting = self._gauge("num_requests_waiting", "Sequences in the core's queue.")
        waiting.set_function(lambda: self._load.num_waiting_reqs)
        usage = self._gauge("kv_cache_usage_perc", "The share of KV blocks in use, from 0 to 1.")
        usage.set_function(lambda: self._load.kv_cache_usage)
        self._gauge(
            "cache_config_info",
            "The KV cache's shape, as labels.",
            block_size=str(info.block_size),
            num_gpu_blocks=str(info.num_blocks),
            enable_prefix_caching=str(info.enable_prefix_caching),
        ).set(1)

    def _gauge(self, name: str, meaning: str, **more: str) -> Gauge:
        labels = self._labels | more
        return Gauge(f"vllm:{name}", meaning, labels, registry=self._registry).labels(**labels)

    def _counter(self, name: str, meaning: str) -> Counter:
        family = Counter(f"vllm:{name}", meaning, self._labels, registry=self._registry)
        return family.labels(**self._labels)

    def _histogram(self, name: str, meaning: str, buckets: list[float] = _SECONDS) -> Histogram:
        family = Histogram(
            f"vllm:{name}", meaning, self._labels, registry=self._registry, buckets=buckets
        )
        return family.labels(**self._labels)
