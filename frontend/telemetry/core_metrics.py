"""The metrics that describe a whole core. They are read off its last report at each scrape, so
they count once however many server processes there are, and go when the core is removed."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from engine_core.client.pool import AWAY, CoreStatus
from engine_core.proto.messages import AdapterRef, SchedulerStats

LABELS = ("model_name", "engine")

_LOADS: dict[str, tuple[str, Callable[[SchedulerStats], float]]] = {
    "num_requests_running": ("Sequences that the core is running.", lambda s: s.num_running_reqs),
    "num_requests_waiting": ("Sequences in the core's queue.", lambda s: s.num_waiting_reqs),
    "kv_cache_usage_perc": ("The share of KV blocks in use, 0 to 1.", lambda s: s.kv_cache_usage),
}

COUNTERS = {
    "num_preemptions": "Sequences preempted.",
    "tbt_deadlines_met": "Gaps between tokens that were within their deadline.",
    "tbt_deadlines_missed": "Gaps between tokens that were longer than their deadline.",
    "ttft_deadlines_met": "First tokens that came within their deadline.",
    "ttft_deadlines_missed": "First tokens that came after their deadline.",
    "external_prefix_cache_queries": "Tokens that the KV pool lacked, if there is a block store.",
    "external_prefix_cache_hits": "Tokens loaded from the block store.",
    "kv_store_saved_bytes": "Bytes saved to the block store.",
    "kv_store_errors": "Damaged entries in the block store, and times that it failed.",
}
"""By their names in `SchedulerStats`."""


class ModelCores(NamedTuple):
    """One model, as a scrape finds it."""

    name: str
    cores: list[CoreStatus]
    adapters: Mapping[str, AdapterRef]


def core_gauges(models: Sequence[ModelCores]) -> Iterator[Metric]:
    cores = [([model.name, str(core.rank)], core) for model in models for core in model.cores]
    up = GaugeMetricFamily("vllm:engine_up", "1 while the core is ready, else 0.", labels=LABELS)
    shape = GaugeMetricFamily(
        "vllm:cache_config_info",
        "The KV cache's shape, as labels.",
        labels=(*LABELS, "block_size", "num_gpu_blocks", "enable_prefix_caching"),
    )
    for labels, core in cores:
        up.add_metric(labels, core.state == "ready")
        if info := core.info:
            facts = (info.block_size, info.num_blocks, info.enable_prefix_caching)
            shape.add_metric([*labels, *map(str, facts)], 1)
    yield from (up, shape)
    if len(models) > 1:
        meaning = "0 while the model is unloaded or loading, else 1."
        loaded = GaugeMetricFamily("vllm:model_loaded", meaning, labels=LABELS[:1])
        for model in models:
            loaded.add_metric([model.name], all(core.state not in AWAY for core in model.cores))
        yield loaded
    for name, (meaning, read) in _LOADS.items():
        gauge = GaugeMetricFamily(f"vllm:{name}", meaning, labels=LABELS)
        for labels, core in cores:
            gauge.add_metric(labels, read(core.stats or SchedulerStats()))
        yield gauge


def core_counters(models: Sequence[ModelCores], by_boot: Metric | None) -> Iterator[Metric]:
    """Each core's counters, summed over its restarts. For each run of a core, `by_boot` has the
    highest total that any server process has seen. So the sum never falls, even if the process that
    is scraped has an older report."""
    zeros = {(model.name, str(core.rank)): 0 for model in models for core in model.cores}
    totals = {name: Counter[tuple[str, str]](zeros) for name in COUNTERS}
    for sample in by_boot.samples if by_boot else ():
        said = sample.labels
        totals[said["counter"]][said["model_name"], said["engine"]] += int(sample.value)
    for name, meaning in COUNTERS.items():
        family = CounterMetricFamily(f"vllm:{name}", meaning, labels=LABELS)
        for labels, total in totals[name].items():
            family.add_metric(labels, total)
        yield family


def adapters_in_use(models: Sequence[ModelCores]) -> Metric:
    """One series for all models and cores, whose value is the time: gateways take the newest that
    they see."""
    most, running, waiting = 0, list[str](), list[str]()
    for _, cores, adapters in models:
        most += max((core.info.max_loras for core in cores if core.info), default=0)
        reports = [core.stats for core in cores if core.stats]
        for name, adapter in adapters.items():
            if any(adapter.digest in stats.running_adapters for stats in reports):
                running.append(name)
            if any(adapter.digest in stats.waiting_adapters for stats in reports):
                waiting.append(name)
    gauge = GaugeMetricFamily(
        "vllm:lora_requests_info",
        "The adapters that requests use, as labels.",
        labels=("max_lora", "running_lora_adapters", "waiting_lora_adapters"),
    )
    if most:
        gauge.add_metric([str(most), ",".join(running), ",".join(waiting)], time.time())
    return gauge
