"""The two questions of capacity planning: how many cores for a load, and what load for the cores.

Each search finds the point at which a goal is just met. It assumes that more cores or less load
never hurts, which is nearly true, and it returns a run that did meet the goal.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated

import msgspec
from msgspec import Meta

from engine_core.proto.errors import ConfigError
from engine_core.tools.simulation.cluster import Cluster, simulate
from engine_core.tools.simulation.outcome import Outcome
from engine_core.tools.simulation.traffic import Traffic

MAX_CORES = 1024
IDLE = 0.01
"""If cores are busy for less than this share of the time and miss the goal, load is not why."""

FLOODED = 0.1
"""Arrivals that take this share of a run are one burst, and a higher rate would change little."""

Simulate = Callable[[Cluster, Traffic], Outcome]


class Goal(msgspec.Struct, frozen=True, kw_only=True):
    min_on_time: Annotated[
        float,
        Meta(gt=0, le=1, description="each class keeps this share of each of its deadlines"),
    ] = 0.99
    max_median_ttft_ms: (
        Annotated[float, Meta(gt=0, le=1e9, description="over all requests")] | None
    ) = None

    def met_by(self, outcome: Outcome) -> bool:
        prompt = outcome.ttft_ms.p50 <= (self.max_median_ttft_ms or math.inf)
        return prompt and min(_on_time(outcome), default=1) >= self.min_on_time

    def applies_to(self, outcome: Outcome) -> bool:
        return bool(self.max_median_ttft_ms or _on_time(outcome))

    def check_bounds_queue(self, traffic: Traffic) -> None:
        if not self.max_median_ttft_ms and not any(c.ttft_deadline_ms for c in traffic.classes):
            raise ConfigError(
                "With no limit on the first token, one core and an endless queue meet the goal. "
                "Give --ttft-deadline-ms or --max-median-ttft-ms."
            )


def _on_time(outcome: Outcome) -> list[float]:
    waits = [each for group in outcome.classes for each in (group.ttft, group.gap) if each]
    return [each.on_time for each in waits if each.on_time is not None]


def fewest_cores(
    cluster: Cluster, traffic: Traffic, goal: Goal, run: Simulate = simulate
) -> Outcome | None:
    """The search starts at the cluster's size. None if no number of cores is enough."""
    too_few, cores = 0, cluster.cores
    while not goal.met_by(best := run(replace(cluster, cores=cores), traffic)):
        if best.busy < IDLE or cores == MAX_CORES:
            return None
        too_few, cores = cores, min(2 * cores, MAX_CORES)
    while best.cores - too_few > 1:
        outcome = run(replace(cluster, cores=(too_few + best.cores) // 2), traffic)
        if goal.met_by(outcome):
            best = outcome
        else:
            too_few = outcome.cores
    return best


def highest_rate(
    cluster: Cluster,
    traffic: Traffic,
    goal: Goal,
    run: Simulate = simulate,
    precision: float = 0.01,
) -> Outcome | None:
    """The search starts at the traffic's own rate. None if no rate is low enough."""
    best, low, high, rate = None, 0.0, math.inf, traffic.known_rate()
    while high > low * (1 + precision):
        outcome = run(cluster, traffic.at_rate(rate))
        if goal.met_by(outcome):
            best, low = outcome, rate
            if len(traffic.arrivals) / rate < FLOODED * outcome.seconds:
                raise ConfigError(
                    f"These {len(traffic.arrivals)} requests meet the goal even in one burst, so "
                    "they cannot show a capacity. Give more requests, or a stricter goal."
                )
        elif outcome.busy < IDLE and best is None:
            return None
        else:
            high = rate
        rate = 2 * low if high == math.inf else math.sqrt(low * high) or high / 2
    return best
