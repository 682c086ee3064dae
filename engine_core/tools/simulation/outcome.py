"""The figures of one simulated run. They are defined as in `engine-core bench`."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from engine_core.proto.messages import SchedulerStats
from engine_core.tools.bench.summary import Percentiles, percentiles_ms
from engine_core.tools.simulation.traffic import Arrival, DeadlineClass, Traffic

ROUNDING_SECONDS = 1e-9
"""A wait that is exactly its deadline must not miss it by the clock's rounding."""

Seconds = NDArray[np.float64]


class Record(NamedTuple):
    served: Sequence[Arrival]
    token_times: Sequence[Sequence[float]]  # for each of `served`
    busy_seconds: float  # over all cores
    totals: Sequence[SchedulerStats]  # each core's


class Waits(msgspec.Struct, frozen=True):
    ms: Percentiles
    worst_ms: float
    deadline_ms: float | None
    on_time: float | None  # the share that kept the deadline, if there is one


class ClassOutcome(msgspec.Struct, frozen=True):
    deadlines: DeadlineClass
    requests: int
    ttft: Waits | None  # None if there was none to time
    gap: Waits | None


class Outcome(msgspec.Struct, frozen=True, kw_only=True):
    policy: str
    cores: int
    request_rate: float | None  # as offered
    requests: int  # those served
    too_long: int  # those longer than the context
    prompt_tokens: int
    output_tokens: int
    seconds: float  # from the first request to the last token
    output_tok_s: float
    busy: float  # the share of that time that the cores spent in steps
    backlog: int  # the earlier requests that had no token yet when the last one came
    cache_hit_rate: float
    preemptions: int
    ttft_ms: Percentiles
    token_gap_ms: Percentiles | None
    classes: list[ClassOutcome]


def summarize(record: Record, traffic: Traffic, policy: str, cores: int) -> Outcome:
    served, totals = record.served, record.totals
    sent = np.array([each.time for each in served])
    first = np.array([times[0] for times in record.token_times])
    gaps = [np.diff(times) for times in record.token_times]
    class_of = np.array([each.class_index for each in served])
    classes = []
    for index, deadlines in enumerate(traffic.classes):
        [own] = np.nonzero(class_of == index)
        ttft = _waits((first - sent)[own], deadlines.ttft_deadline_ms)
        gap = _waits(np.concatenate([[], *(gaps[each] for each in own)]), deadlines.tbt_deadline_ms)
        classes.append(ClassOutcome(deadlines, len(own), ttft, gap))

    seconds = max(times[-1] for times in record.token_times) - served[0].time
    output_tokens = sum(map(len, record.token_times))
    queries = sum(each.prefix_cache_queries for each in totals)
    return Outcome(
        policy=policy,
        cores=cores,
        request_rate=traffic.rate,
        requests=len(served),
        too_long=len(traffic.arrivals) - len(served),
        prompt_tokens=sum(each.shape.prompt_len for each in served),
        output_tokens=output_tokens,
        seconds=seconds,
        output_tok_s=output_tokens / seconds,
        busy=record.busy_seconds / (seconds * cores),
        backlog=int(np.count_nonzero((sent < sent[-1]) & (first > sent[-1]))),
        cache_hit_rate=sum(each.prefix_cache_hits for each in totals) / queries,
        preemptions=sum(each.num_preemptions for each in totals),
        ttft_ms=percentiles_ms(first - sent),
        token_gap_ms=percentiles_ms(np.concatenate(gaps)) if output_tokens > len(served) else None,
        classes=classes,
    )


def _waits(seconds: Seconds, deadline_ms: float | None) -> Waits | None:
    if not seconds.size:
        return None
    on_time = None
    if deadline_ms is not None:
        on_time = float(np.mean(seconds <= deadline_ms / 1e3 + ROUNDING_SECONDS))
    return Waits(percentiles_ms(seconds), float(seconds.max() * 1e3), deadline_ms, on_time)
