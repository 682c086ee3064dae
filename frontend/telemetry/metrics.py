"""Prometheus metrics under vLLM's names, for each core of each model.

Counters and histograms describe this frontend's requests, so that they add up over several
frontends. Processes that share a port keep theirs in files, and each scrape reads all of those.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.multiprocess import MultiProcessCollector

from engine_core.client.pool import CoreStatus
from engine_core.frontend.telemetry.core_metrics import (
    COUNTERS,
    LABELS,
    ModelCores,
    adapters_in_use,
    core_counters,
    core_gauges,
)
from engine_core.frontend.telemetry.stats import FinishedRequestStats, IterationStats
from engine_core.proto.messages import FinishReason, SchedulerStats

logger = logging.getLogger(__name__)

FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
"""If it is set as prometheus_client is imported, that keeps every value in a file there."""


def _one_two_five(low_power: int, high_power: int) -> list[float]:
    return [float(f"{lead}e{power}") for power in range(low_power, high_power) for lead in "125"]


_SECONDS = _one_two_five(-3, 4)
_TOKENS = _one_two_five(0, 6)

_COUNTERS = {
    "prompt_tokens": "Prompt tokens read, cached or not.",
    "generation_tokens": "Tokens generated.",
    "prefix_cache_queries": "Prompt tokens looked up in the cache.",
    "prefix_cache_hits": "Prompt tokens found in the cache.",
}
_HISTOGRAMS = {
    "time_to_first_token_seconds": ("Arrival to the first token.", _SECONDS),
    "inter_token_latency_seconds": ("One output to the next.", _SECONDS),
    "e2e_request_latency_seconds": ("Arrival to the end.", _SECONDS),
    "request_queue_time_seconds": ("Waiting in the core's queue.", _SECONDS),
    "request_prefill_time_seconds": ("The queue to the first token.", _SECONDS),
    "request_decode_time_seconds": ("The first token to the last.", _SECONDS),
    "request_prompt_tokens": ("Tokens in a prompt.", _TOKENS),
    "request_generation_tokens": ("Tokens in an answer.", _TOKENS),
}
_COUNTS_BY_BOOT = "counts_by_boot"


@dataclass(frozen=True, slots=True)
class _Series:
    """One core's metrics. Counters and histograms are keyed by name, and `ended` by finish
    reason."""

    counters: dict[str, Counter]
    histograms: dict[str, Histogram]
    ended: dict[str, Counter]

    def record(self, stats: IterationStats) -> None:
        self.counters["generation_tokens"].inc(stats.num_generation_tokens)
        if stats.num_prompt_tokens:
            self.counters["prompt_tokens"].inc(stats.num_prompt_tokens)
            self.counters["prefix_cache_queries"].inc(stats.num_prompt_tokens)
            self.counters["prefix_cache_hits"].inc(stats.num_cached_tokens)
        for seconds in stats.time_to_first_tokens:
            self.histograms["time_to_first_token_seconds"].observe(seconds)
        for seconds in stats.inter_token_latencies:
            self.histograms["inter_token_latency_seconds"].observe(seconds)
        for request in stats.finished_requests:
            self._record_finished(request)

    def _record_finished(self, request: FinishedRequestStats) -> None:
        for reason in request.finish_reasons:
            self.ended[reason].inc()
        times = request.metrics
        if times.first_token_time and times.last_token_time and times.finished_time:
            queued, first = times.time_in_queue or 0.0, times.first_token_time
            for name, value in {
                "e2e_request_latency_seconds": times.finished_time - times.arrival_time,
                "request_queue_time_seconds": queued,
                "request_prefill_time_seconds": max(0.0, first - times.arrival_time - queued),
                "request_decode_time_seconds": times.last_token_time - first,
                "request_prompt_tokens": request.num_prompt_tokens,
                "request_generation_tokens": request.num_generation_tokens,
            }.items():
                self.histograms[name].observe(value)


@dataclass(frozen=True, slots=True)
class _Scrape:
    families: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families


class Metrics:
    def __init__(self, shared_folder: Path | None) -> None:
        """`shared_folder` is what `FOLDER_VARIABLE` names, if other processes share the port."""
        self._counts_heard: dict[tuple[str, str, int, str], int] = {}
        self._shared_folder = shared_folder
        self._series: dict[tuple[str, int], _Series] = {}
        disable_created_metrics()  # type: ignore[no-untyped-call]
        registry = self._registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._counters = {
            name: Counter(f"vllm:{name}", meaning, LABELS, registry=registry)
            for name, meaning in _COUNTERS.items()
        }
        self._histograms = {
            name: Histogram(f"vllm:{name}", meaning, LABELS, registry=registry, buckets=buckets)
            for name, (meaning, buckets) in _HISTOGRAMS.items()
        }
        labels = (*LABELS, "finished_reason")
        self._ended = Counter("vllm:request_success", "Sequences ended.", labels, registry=registry)
        self._core_counts = Gauge(
            _COUNTS_BY_BOOT,
            "",
            ("counter", *LABELS, "boot"),
            registry=registry,
            multiprocess_mode="max",
        )

    def record(self, model: str, cores: list[CoreStatus], stats: IterationStats) -> None:
        rank = stats.engine_index
        self._series_of(model, rank).record(stats)
        # Now, since another process may answer the next scrape.
        self._observe(model, (core for core in cores if core.rank == rank))

    def _observe(self, model: str, cores: Iterable[CoreStatus]) -> None:
        for core in cores:
            self._series_of(model, core.rank)  # so that an unused core shows zeros
            if not (core.info and core.stats):
                continue
            for name in COUNTERS:
                labels = (name, model, core.rank, core.info.boot_id)
                if (count := getattr(core.stats, name)) != self._counts_heard.get(labels, 0):
                    self._counts_heard[labels] = count
                    self._core_counts.labels(*labels).set(count)

    def render(self, models: Sequence[ModelCores]) -> bytes:
        for model in models:
            self._observe(model.name, model.cores)
        kept = {family.name: family for family in self._collect()}
        counters = core_counters(models, kept.pop(_COUNTS_BY_BOOT, None))
        gauges = [*core_gauges(models), adapters_in_use(models)]
        return generate_latest(_Scrape([*gauges, *counters, *kept.values()]))

    def _collect(self) -> Iterable[Metric]:
        if self._shared_folder is None:
            return self._registry.collect()
        # A process that was stopped as it made a file left it empty, which `merge` cannot read.
        paths = [path for path in self._shared_folder.iterdir() if path.stat().st_size]
        return MultiProcessCollector.merge(paths)  # type: ignore[no-untyped-call,no-any-return]

    def _series_of(self, model: str, rank: int) -> _Series:
        if (labels := (model, rank)) not in self._series:
            self._series[labels] = _Series(
                {name: family.labels(*labels) for name, family in self._counters.items()},
                {name: family.labels(*labels) for name, family in self._histograms.items()},
                {reason: self._ended.labels(*labels, reason) for reason in get_args(FinishReason)},
            )
        return self._series[labels]


class ThroughputLog:
    """Logs a line while a model has work: this frontend's throughput, and the load of all of the
    model's cores. It has to be fed on a running loop."""

    def __init__(self, interval: float, prefix: str, cores: Callable[[], list[CoreStatus]]) -> None:
        self._interval, self._prefix, self._cores = interval, prefix, cores
        self._unlogged: IterationStats | None = None

    def record(self, stats: IterationStats) -> None:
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
        loads = [core.stats for core in self._cores() if core.stats]
        logger.info(
            "%sPrompt %.0f tok/s, output %.0f tok/s; %d running, %d waiting; "
            "KV cache %.0f%% used, prefix hits %.0f%%",
            self._prefix,
            stats.num_prompt_tokens / self._interval,
            stats.num_generation_tokens / self._interval,
            sum(load.num_running_reqs for load in loads),
            sum(load.num_waiting_reqs for load in loads),
            100 * max((load.kv_cache_usage for load in loads), default=0),
            100 * stats.num_cached_tokens / max(1, stats.num_prompt_tokens),
        )


@dataclass(frozen=True, slots=True)
class ModelStatLogger:
    """One model's `StatLogger`, which feeds the server's metrics and the model's log line."""

    metrics: Metrics
    name: str
    cores: Callable[[], list[CoreStatus]]
    log: ThroughputLog | None

    def record(self, scheduler_stats: SchedulerStats, iteration_stats: IterationStats) -> None:
        self.metrics.record(self.name, self.cores(), iteration_stats)
        if self.log:
            self.log.record(iteration_stats)
