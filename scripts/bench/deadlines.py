"""What the deadline policy gains on `burst` and costs on `batch`, as ratios to fifo.

    python scripts/bench_deadlines.py burst      # fifo, and deadline at 250 ms
    python scripts/bench_deadlines.py default    # burst again: fifo, and deadline with no flag
    python scripts/bench_deadlines.py batch      # fifo, and deadline with no flag

Parts that are named together share fifo's runs. A core of each policy takes turns on the same
prompts, so both see the same machine. A ratio is the median of each round's own. Tokens and
logprobs must be equal. Neither core speculates, since random prompts would flatter that.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import uvloop

from engine_core.proto.sampling_params import RequestOutputKind, SamplingParams
from engine_core.tools.bench.core_target import CoreTarget
from engine_core.tools.bench.driver import drive
from engine_core.tools.bench.target import Answer, Deadlines
from engine_core.tools.bench.timing import Chunk
from engine_core.tools.bench.workloads import WARM_UP, WORKLOADS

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


class Witness(CoreTarget):
    """A target that keeps what it was answered."""

    bits: Bits

    async def complete(self, prompt: list[int], output_len: int, deadlines: Deadlines) -> Answer:
        params = SamplingParams(
            max_tokens=output_len,
            temperature=0,
            ignore_eos=True,
            logprobs=0,
            output_kind=RequestOutputKind.DELTA,
        ).clone(**deadlines.as_params())
        chunks: list[Chunk] = []
        token_ids: list[int] = []
        async for output in self.generate({"prompt_token_ids": prompt}, params):
            token_ids += output.outputs[0].token_ids
            chunks.append(Chunk(time.perf_counter(), len(token_ids)))
        self.bits[tuple(prompt)] = token_ids, output.outputs[0].cumulative_logprob
        return Answer(chunks, len(token_ids))


async def run_side(core: Witness, side: Side, seed: int) -> tuple[Figures, Bits]:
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


async def race(cores: dict[str, Witness], parts: list[str], rounds: int) -> bool:
    """Print each run and each part's result. Return whether all outputs kept their bits."""
    baseline = {part: Side(PARTS[part].workload, "fifo") for part in parts}
    sides = list(dict.fromkeys(side for part in parts for side in (baseline[part], PARTS[part])))
    figures: dict[Side, list[Figures]] = {side: [] for side in sides}
    bits: dict[Side, list[Bits]] = {side: [] for side in sides}
    for turn in range(rounds):
        for side in sides[:: -1 if turn % 2 else 1]:
            measured, made = await run_side(cores[side.policy], side, seed=turn)
            figures[side].append(measured)
            bits[side].append(made)
            print(f"round {turn + 1}", *side, rounded(measured), file=sys.stderr)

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
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=list(PARTS))
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    args = parser.parse_args()
    with (
        Witness(args.model, scheduling_policy="fifo", num_speculative_tokens=0) as fifo,
        Witness(args.model, scheduling_policy="deadline", num_speculative_tokens=0) as deadline,
    ):
        cores = {"fifo": fifo, "deadline": deadline}
        if not uvloop.run(race(cores, list(dict.fromkeys(args.parts)), args.rounds)):
            sys.exit("The policy changed an output.")


if __name__ == "__main__":
    main()
