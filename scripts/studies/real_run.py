"""Checks the simulator against a real core, on the same arrivals and lengths.

    python -m scripts.studies.real_run                      # both loads, under deadline
    python -m scripts.studies.real_run flood --policy fifo

A core is profiled as `engine-core simulate --model` profiles it, and the simulator predicts each
load from that profile. A new core then serves each load. Neither core speculates.

`steady` leaves the core idle at times, so the arrivals set its throughput. `flood` brings more than
the core can serve, which tests the predicted throughput. The rates suit two CPU cores.
"""

import contextlib
import math
import random
import statistics
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec
import uvloop

from engine_core.client.core_client import CoreClient
from engine_core.proto.config import PoolConfig, make_config
from engine_core.tools.bench.core_target import CoreTarget
from engine_core.tools.bench.driver import drive
from engine_core.tools.bench.summary import LatencyLimits, summarize
from engine_core.tools.bench.timing import Delivery, Timing
from engine_core.tools.bench.workloads import WARM_UP, Request
from engine_core.tools.simulation.calibration import measure_profile
from engine_core.tools.simulation.cluster import Cluster, play
from engine_core.tools.simulation.traffic import DeadlineClass, Shape, Traffic, make_traffic
from scripts.harness import SMOLLM2_135M, new_parser

LOADS = {"steady": (31, 1.0), "flood": (61, 6.0)}
"""How many requests, and how many a second."""

PROMPT_LENS, OUTPUT_LENS = (32, 512), (16, 96)
TOLERANCE = 0.15

DRAWS = 9
"""A prediction is the median over this many draws of the steps' jitter."""


def draw_traffic(count: int, rate: float, seed: int) -> Traffic:
    chance = random.Random(f"lengths {seed}")

    def length(low: int, high: int) -> int:
        return round(math.exp(chance.uniform(math.log(low), math.log(high))))

    shapes = [Shape(length(*PROMPT_LENS), length(*OUTPUT_LENS)) for _ in range(count)]
    return make_traffic(shapes, None, [DeadlineClass()], seed).at_rate(rate)


def predict(cluster: Cluster, traffic: Traffic) -> list[Timing]:
    record = play(cluster, traffic)
    return [
        Timing(each.shape.prompt_len, each.time, [Delivery(t, n) for n, t in enumerate(times, 1)])
        for each, times in zip(record.served, record.token_times, strict=True)
    ]


async def serve(target: CoreTarget, traffic: Traffic) -> list[Timing]:
    token_ids = (await target.describe()).token_ids
    await drive(target, WARM_UP, token_ids)
    requests = [Request(*each.shape[:2], delay=each.time) for each in traffic.arrivals]
    return await drive(target, replace(WARM_UP, requests=requests), token_ids)


def figures(timings: Sequence[Timing]) -> dict[str, float]:
    summary = summarize(timings, LatencyLimits())
    assert summary.token_gap_ms
    return {
        "output_tok_s": summary.output_tok_s,
        "median_ttft_ms": summary.ttft_ms.p50,
        "median_gap_ms": summary.token_gap_ms.p50,
        "median_total_ms": 1e3 * statistics.median(each.finished - each.sent for each in timings),
    }


def main() -> None:
    parser = new_parser(__doc__, SMOLLM2_135M)
    parser.add_argument("loads", nargs="*", metavar="LOAD", help="steady, flood (default: both)")
    parser.add_argument("--policy", default="deadline", choices=["fifo", "slai", "deadline"])
    parser.add_argument("--speed-up", type=float, default=1, help="for a faster machine")
    parser.add_argument("--calibration-seconds", type=float, default=20)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if unknown := set(args.loads) - LOADS.keys():
        parser.error(f"there is no load {unknown.pop()!r}")
    options: dict[str, Any] = {"scheduling_policy": args.policy, "num_speculative_tokens": 0}
    config = make_config(model=args.model, num_speculative_tokens=0)
    with contextlib.closing(CoreClient.launch(config, PoolConfig())) as client:
        profile = measure_profile(client, args.calibration_seconds)
    print(msgspec.json.encode(profile).decode(), flush=True)

    worst = 0.0
    for name in args.loads or LOADS:
        count, rate = LOADS[name]
        traffic = draw_traffic(count, rate * args.speed_up, args.seed)
        clusters = [Cluster(profile, args.policy, seed=seed) for seed in range(DRAWS)]
        draws = [figures(predict(cluster, traffic)) for cluster in clusters]
        with CoreTarget(args.model, **options) as target:
            timings = uvloop.run(serve(target, traffic))
        for figure, real in figures(timings).items():
            drawn = [each[figure] for each in draws]
            simulated = statistics.median(drawn)
            error = simulated / real - 1
            worst = max(worst, abs(error))
            print(
                f"{name:<7}{figure:<16} real {real:9.1f}   simulated {simulated:9.1f}"
                f"   {error:+6.1%}   (draws: {min(drawn):.1f} to {max(drawn):.1f})"
            )
    if worst > TOLERANCE:
        sys.exit(f"The largest error is {worst:.0%}, over the {TOLERANCE:.0%} allowed.")


if __name__ == "__main__":
    main()
