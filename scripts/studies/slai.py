"""The three policies in the setting of the SLAI paper (arXiv 2508.01002), simulated.

    python -m scripts.studies.slai sharegpt_lengths.csv --plot docs/policies.svg
    python -m scripts.studies.slai sharegpt_lengths.csv --quick

docs/simulation.md gives the source of each constant. They were fixed before any policy was run.
"""

import random
import sys
import time
from pathlib import Path

import msgspec
import numpy as np
from rich.console import Console

from engine_core.proto.errors import EngineError
from engine_core.scheduling.step_time import StepLoad
from engine_core.tools.simulation.cluster import Cluster, simulate
from engine_core.tools.simulation.outcome import Outcome
from engine_core.tools.simulation.planning import Goal, highest_rate
from engine_core.tools.simulation.profile import CoreProfile
from engine_core.tools.simulation.tables import print_outcomes
from engine_core.tools.simulation.traces import read_trace
from engine_core.tools.simulation.traffic import DeadlineClass, Traffic, make_traffic
from scripts.harness import new_parser

MEASURED_MS = {64: 22.7, 128: 24.1, 256: 28.8, 512: 46.5, 1024: 74.7}
"""The authors' mean step times, by tokens in the step, for Mistral-7B on an RTX 6000 Ada."""

KV_READ_SECONDS = 131e3 / 800e9
"""For each token of context: its bytes over the memory's bandwidth."""

PROFILE = CoreProfile(
    max_num_seqs=128, max_num_batched_tokens=512, max_model_len=8192, kv_cache_tokens=200_000
)
CLASSES = [DeadlineClass(0.05, tbt_deadline_ms=100), DeadlineClass(0.95, tbt_deadline_ms=500)]
GOAL = Goal(min_on_time=0.99, max_median_ttft_ms=500)
POLICIES = ["fifo", "slai", "deadline"]

PAPER_TTFT_CUT, PAPER_CAPACITY_GAIN = 0.53, 0.26
LOADS = [0.5, 0.75, 0.9, 1.0, 1.1, 1 + PAPER_CAPACITY_GAIN]
COMPARED_LOADS = [1.0, 1 + PAPER_CAPACITY_GAIN]
"""As multiples of fifo's capacity. The second is where the paper's scheduler reaches its own."""

SECONDS_BY_TOKENS = (
    np.interp(range(max(MEASURED_MS) + 1), list(MEASURED_MS), list(MEASURED_MS.values())) / 1e3
).tolist()


def step_seconds(load: StepLoad) -> float:
    """Straight lines between the measured points, level below the first, plus the KV reads.

    The scheduler's own model is one straight line, so it cannot fit this exactly.
    """
    return float(SECONDS_BY_TOKENS[load.tokens] + KV_READ_SECONDS * load.context)


def draw_traffic(lengths: Path, count: int, seed: int) -> Traffic:
    shapes = random.Random(f"lengths {seed}").choices(read_trace(lengths).shapes, k=count)
    return make_traffic(shapes, None, CLASSES, seed)


def find_capacities(
    clusters: list[Cluster], traffic: Traffic, precision: float
) -> dict[str, Outcome]:
    found = {}
    for cluster in clusters:
        outcome = highest_rate(cluster, traffic.at_rate(2), GOAL, precision=precision)
        if outcome is None:
            sys.exit(f"{cluster.policy} meets the goal at no rate.")
        found[cluster.policy] = outcome
    return found


def print_verdict(capacities: dict[str, Outcome], runs: list[Outcome]) -> None:
    base = capacities["fifo"].request_rate or 0
    print(f"Capacity (the paper: {PAPER_CAPACITY_GAIN:+.0%})")
    for policy, outcome in capacities.items():
        rate = outcome.request_rate or 0
        print(
            f"  {policy:<9}{rate:.2f} requests a second, {rate / base - 1:+.1%}; there the "
            f"first token's p99 is {outcome.ttft_ms.p99:,.0f} ms and the backlog {outcome.backlog}"
        )
    for load in COMPARED_LOADS:
        print(f"First token at {load:g} times fifo's capacity (the paper: {-PAPER_TTFT_CUT:+.0%})")
        same = [each for each in runs if np.isclose(each.request_rate or 0, load * base)]
        for each in same:
            ours, fifo = each.ttft_ms, same[0].ttft_ms
            print(
                f"  {each.policy:<9}median {ours.p50:,.0f} ms, {ours.p50 / fifo.p50 - 1:+.1%}; "
                f"p99 {ours.p99:,.0f} ms, {ours.p99 / fifo.p99 - 1:+.1%}"
            )


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("lengths", type=Path, help="the ShareGPT lengths of the paper's repository")
    parser.add_argument("--quick", action="store_true", help="fewer requests and rates, for tuning")
    parser.add_argument("--requests", type=int, help="(default: 2,000, or 300 with --quick)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--policies", nargs="+", choices=POLICIES[1:], default=POLICIES[1:])
    parser.add_argument("--rates", type=float, nargs="+", help="run only these, with no search")
    parser.add_argument("--plot", type=Path, help="an .svg or a .png file")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    traffic = draw_traffic(args.lengths, args.requests or (300 if args.quick else 2000), args.seed)
    clusters = [Cluster(PROFILE, policy, 1, step_seconds) for policy in ["fifo", *args.policies]]
    capacities, rates = {}, args.rates
    if not rates:
        capacities = find_capacities(clusters, traffic, 0.03 if args.quick else 0.01)
        base = capacities["fifo"].request_rate or 0
        rates = [base * load for load in (COMPARED_LOADS if args.quick else LOADS)]
    runs = [simulate(cluster, traffic.at_rate(rate)) for rate in rates for cluster in clusters]

    print_outcomes(runs, GOAL, Console())
    if capacities:
        print_verdict(capacities, runs)
    print(f"{len(traffic.arrivals)} requests a run; {time.process_time():.0f} CPU-seconds in all")
    if args.json:
        args.json.write_bytes(msgspec.json.encode({"capacities": capacities, "runs": runs}))
    if args.plot:
        from engine_core.tools.simulation.plot import plot  # an extra

        plot(runs, GOAL.max_median_ttft_ms, args.plot)


if __name__ == "__main__":
    try:
        main()
    except EngineError as error:
        sys.exit(str(error))
