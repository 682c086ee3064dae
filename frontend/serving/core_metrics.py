"""The metrics that describe a whole core. They are read off its last report at each scrape, so
they count once however many server processes there are, and go when the core is removed."""

from collections import Counter
from collections.abc import Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from engine_core.client.member import CoreStatus
from engine_core.proto.messages import SchedulerStats

LABELS = ("model_name", "engine")

_LOADS: dict[str, tuple[str, Callable[[SchedulerStats], float]]] = {
    "num_requests_running": ("Sequences that the core is running.", lambda s: s.num_running_reqs),
    "num_requests_waiting": ("Sequences in the core's queue.", lambda s: s.num_waiting_reqs),
    "kv_cache_usage_perc": ("The share of KV blocks in use, 0 to 1.", lambda s: s.kv_cache_usage),
}


def core_gauges(model_name: str, cores: list[CoreStatus]) -> Iterator[Metric]:
    up = GaugeMetricFamily("vllm:engine_up", "1 while the core is ready, else 0.", labels=LABELS)
    shape = GaugeMetricFamily(
        "vllm:cache_config_info",
        "The KV cache's shape, as labels.",
        labels=(*LABELS, "block_size", "num_gpu_blocks", "enable_prefix_caching"),
    )
    for core in cores:
        up.add_metric([model_name, str(core.rank)], core.state == "ready")
        if info := core.info:
            facts = (core.rank, info.block_size, info.num_blocks, info.enable_prefix_caching)
            shape.add_metric([model_name, *map(str, facts)], 1)
    yield from (up, shape)
    for name, (meaning, read) in _LOADS.items():
        gauge = GaugeMetricFamily(f"vllm:{name}", meaning, labels=LABELS)
        for core in cores:
            gauge.add_metric([model_name, str(core.rank)], read(core.stats or SchedulerStats()))
        yield gauge


def preemptions(model_name: str, cores: list[CoreStatus], by_boot: Metric | None) -> Metric:
    """`by_boot` has the highest total that any server has seen of each run of each core. Their
    sum never falls: not at a restart, and not if the server that is asked has an older report."""
    totals = Counter[str]({str(core.rank): 0 for core in cores})
    for sample in by_boot.samples if by_boot else ():
        totals[sample.labels["engine"]] += int(sample.value)
    family = CounterMetricFamily("vllm:num_preemptions", "Sequences preempted.", labels=LABELS)
    for engine, total in totals.items():
        family.add_metric([model_name, engine], total)
    return family
