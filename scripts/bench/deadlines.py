"""What the deadline policy gains on `burst` and costs on `batch`, as ratios to fifo.

    python -m scripts.bench.deadlines burst      # fifo, and deadline at 250 ms
    python -m scripts.bench.deadlines default    # burst again: fifo, and deadline with no flag
    python -m scripts.bench.deadlines batch      # fifo, and deadline with no flag

Each argument names a *part*: one workload under one setting. Parts with the same workload share
fifo's runs. A core of each policy takes turns on the same prompts, and their tokens and logprobs
must be equal. Neither core speculates, since random prompts would flatter speculation.
"""

import asyncio
import json
import statistics
import sys
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import uvloop

from engine_core import RequestOutput
from engine_core.tools.bench.core_target import CoreTarget
from engine_core.tools.bench.driver import drive
from engine_core.tools.bench.target import Deadlines
from engine_core.tools.bench.workloads import WARM_UP, WORKLOADS
from scripts.harness import SMOLLM2_360M, new_parser, positive
from scripts.rounds import alternate

Figures = dict[str, float]
Bits = dict[tuple[int, ...], tuple[list[int], float | None]]
"""By prompt: its tokens, and the sum of their logprobs."""


class Side(NamedTuple):
    workload: str
    policy: str
    tbt_deadline_ms: float | None = None


PARTS = {
    "burst": Side("burst", "deadline", 250),
    "default": Side("burst", "deadline"),
    "batch": Side("batch", "deadline"),
}

TARGETS: dict[str, dict[str, Callable[[float], bool]]] = {
    "burst": {
        "worst_gap_ms": lambda ms: ms <= 375,
        "short_times_sooner": lambda times: times >= 5,
        "long_times_later": lambda times: times <= 1.35,
    },
    "batch": {"throughput_ratio": lambda ratio: ratio > 0.95},
}


class RecordingTarget(CoreTarget):
    """A core that keeps its answers, so that the two policies' answers can be compared."""

    bits: Bits

    async def generate(self, *given: Any, **named: Any) -> AsyncGenerator[RequestOutput, None]:
        prompt, params = given
        token_ids: list[int] = []
        async for output in super().generate(prompt, params.clone(logprobs=0), **named):
            token_ids += output.outputs[0].token_ids
            yield output
        key = tuple(prompt["prompt_token_ids"])
        self.bits[key] = token_ids, output.outputs[0].cumulative_logprob


async def run_side(core: RecordingTarget, side: Side, seed: int) -> tuple[Figures, Bits]:
    token_ids = (await core.describe()).token_ids
    core.bits = {}
    await drive(core, WARM_UP, token_ids)
    await core.reset_prefix_cache()
    core.bits = {}
    deadlines = Deadlines(request_tbt_deadline_ms=side.tbt_deadline_ms)
    workload = replace(WORKLOADS[side.workload], deadlines=deadlines, prompt_seed=seed)
    figures = workload.figures(await drive(core, workload, token_ids))
    return {name: value for name, value in figures.items() if value is not None}, core.bits


def compare(ours: Figures, fifo: Figures) -> Figures:
    if "tok_s" in ours:
        ratios = {"throughput_ratio": ours["tok_s"] / fifo["tok_s"]}
    else:
        ratios = {
            "short_times_sooner": fifo["short_ttft_ms"] / ours["short_ttft_ms"],
            "long_times_later": ours["long_ttft_ms"] / fifo["long_ttft_ms"],
        }
    return ours | {f"fifo_{name}": value for name, value in fifo.items()} | ratios


def rounded(figures: Figures) -> Figures:
    return {name: round(value, 3 if value < 10 else 1) for name, value in figures.items()}


def race(cores: dict[str, RecordingTarget], parts: list[str], rounds: int) -> bool:
    """Print each run and each part's result. Return whether the policies gave equal outputs."""
    baseline = {part: Side(PARTS[part].workload, "fifo") for part in parts}
    sides = list(dict.fromkeys(side for part in parts for side in (baseline[part], PARTS[part])))
    bits: dict[Side, list[Bits]] = {side: [] for side in sides}

    def measure(side: Side, number: int) -> Figures:
        measured, made = loop.run(run_side(cores[side.policy], side, seed=number))
        bits[side].append(made)
        print(f"round {number + 1}", *side, rounded(measured), file=sys.stderr)
        return measured

    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as loop:
        figures = alternate(sides, rounds, measure)
    same = {part: bits[PARTS[part]] == bits[baseline[part]] for part in parts}
    for part in parts:
        each = list(map(compare, figures[PARTS[part]], figures[baseline[part]]))
        result = {name: statistics.median(one[name] for one in each) for name in each[0]}
        if "worst_gap_ms" in result:  # a bound holds in every round or not at all
            result["worst_gap_ms"] = max(one["worst_gap_ms"] for one in each)
        line = {"part": part, "rounds": rounds, **rounded(result), "same_bits": same[part]}
        if targets := TARGETS.get(part):
            line["missed"] = [name for name, holds in targets.items() if not holds(result[name])]
        print(json.dumps(line), flush=True)
    return all(same.values())


def main() -> None:
    parser = new_parser(__doc__, SMOLLM2_360M)
    parser.add_argument("parts", nargs="+", choices=list(PARTS))
    parser.add_argument("--rounds", type=positive, default=3)
    args = parser.parse_args()
    launch = partial(RecordingTarget, args.model, num_speculative_tokens=0)
    with launch(scheduling_policy="fifo") as fifo, launch(scheduling_policy="deadline") as deadline:
        cores = {"fifo": fifo, "deadline": deadline}
        if not race(cores, list(dict.fromkeys(args.parts)), args.rounds):
            sys.exit("The policy changed an output.")


if __name__ == "__main__":
    main()
