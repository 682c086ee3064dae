"""One question put to the simulator: the runs that it takes, and its answer in words."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Literal

import msgspec
from tqdm import tqdm

from engine_core.tools.simulation.cluster import Cluster, simulate
from engine_core.tools.simulation.outcome import Outcome
from engine_core.tools.simulation.planning import Goal, fewest_cores, highest_rate
from engine_core.tools.simulation.profile import CoreProfile
from engine_core.tools.simulation.traffic import Traffic

Search = Literal["cores", "capacity"]


class Answer(msgspec.Struct, frozen=True):
    """The result of one search. The value searched for is None if nothing meets the goal."""

    policy: str
    cores: int | None
    request_rate: float | None


class Report(msgspec.Struct, frozen=True):
    profile: CoreProfile
    goal: Goal
    find: Search | None
    answers: list[Answer]
    runs: list[Outcome]  # including those that a search tried


def study(
    profile: CoreProfile,
    policies: Sequence[str],
    sizes: Sequence[int],
    loads: Sequence[Traffic],
    goal: Goal,
    find: Search | None,
) -> Report:
    """Run every policy at every size and load. A search starts from each of those."""
    answers, runs = [], []
    with tqdm(desc="simulating", unit=" runs", leave=False, disable=None) as bar:

        def run(cluster: Cluster, traffic: Traffic) -> Outcome:
            runs.append(simulate(cluster, traffic))
            bar.update()
            return runs[-1]

        for policy, cores, traffic in product(policies, sizes, loads):
            cluster = Cluster(profile, policy, cores)
            if find == "cores":
                best = fewest_cores(cluster, traffic, goal, run)
                answers.append(Answer(policy, best.cores if best else None, traffic.rate))
            elif find == "capacity":
                best = highest_rate(cluster, traffic, goal, run)
                answers.append(Answer(policy, cores, best.request_rate if best else None))
            else:
                run(cluster, traffic)
    runs.sort(key=lambda each: (each.request_rate or 0, each.cores))
    return Report(profile, goal, find, answers, runs)


def conclusions(report: Report) -> Iterator[str]:
    sample = report.runs[0]
    if sample.too_long:
        yield (
            f"{sample.too_long:,} of {sample.too_long + sample.requests:,} requests exceed the "
            f"context of {report.profile.context:,} tokens. They count as refused, and are in no "
            "other figure. Raise --max-model-len, or --kv-cache-tokens, which caps it."
        )
    for answer in report.answers:
        cores = f"{answer.cores} core" + "s" * (answer.cores != 1)
        rate = f"{answer.request_rate or 0:.4g} requests a second"
        load = rate if answer.request_rate else "this burst"
        if report.find == "capacity":
            found = f"up to {rate}" if answer.request_rate else "no rate meets the goal"
            yield f"{answer.policy} on {cores}: {found}."
        else:
            found = cores if answer.cores else "no number of cores meets the goal"
            yield f"{answer.policy} at {load}: {found}."
