"""The workloads: which requests are sent when, and the figures that each workload reports.

Published figures depend on these definitions, so a different load takes a new name.
"""

import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta

from engine_core.tools.bench.summary import duration, worst_gap_ms
from engine_core.tools.bench.target import Deadlines
from engine_core.tools.bench.timing import Timing

Figures = dict[str, float | None]
"""Each name ends in its unit. A value is None if every answer came in one piece."""


class Request(NamedTuple):
    prompt_len: int
    output_len: int
    delay: float = 0.0  # seconds after the workload starts


@dataclass(frozen=True)
class Workload:
    name: str
    requests: Sequence[Request]
    figures: Callable[[Sequence[Timing]], Figures]  # given timings in the order of `requests`
    streams: int | None = None  # the most requests in flight; None for no limit
    shared_len: int = 0  # the length of the prefix that all prompts share
    takes_turns: bool = False  # each prompt begins with the one before it, and that one's answer
    deadlines: Deadlines = field(default_factory=Deadlines)  # sent with every request
    prompt_seed: int | None = None  # to repeat the prompts; the caller must then clear caches

    @property
    def context_len(self) -> int:
        return max(request.prompt_len + request.output_len for request in self.requests)


def _writing_speed(timings: Sequence[Timing]) -> Figures:
    return {"tok_s": max((1 / each.tpot for each in timings if each.tpot), default=None)}


def _reading_speed(timings: Sequence[Timing]) -> Figures:
    return {"tok_s": max(each.prompt_len / each.ttft for each in timings)}


def _both_speeds(timings: Sequence[Timing]) -> Figures:
    return _writing_speed(timings) | {"prefill_tok_s": _reading_speed(timings)["tok_s"]}


def _throughput(timings: Sequence[Timing]) -> Figures:
    return {"tok_s": sum(each.output_len for each in timings) / duration(timings)}


_WRITING = [Request(16, 160)] * 4
_LONG = [Request(1536, 4, delay=1.0)] * 2
_SHORT = [Request(32, 4, delay=1.1)] * 6


def _disturbance(timings: Sequence[Timing]) -> Figures:
    writing, arriving = timings[: len(_WRITING)], timings[len(_WRITING) :]
    long, short = arriving[: len(_LONG)], arriving[len(_LONG) :]
    return {
        "worst_gap_ms": worst_gap_ms(writing),
        "short_ttft_ms": 1e3 * statistics.median(each.ttft for each in short),
        "long_ttft_ms": 1e3 * max(each.ttft for each in long),
    }


# A turn adds 300 tokens, such as a tool's result, to 4,000 and to all the turns before it.
_TURNS = [Request(4000 + turn * (300 + 100) + 300, 100) for turn in range(10)]


def _waits_of_turns(timings: Sequence[Timing]) -> Figures:
    first, *later = timings
    speeds = [1 / each.tpot for each in timings if each.tpot]
    return _throughput(timings) | {
        "first_ttft_ms": 1e3 * first.ttft,
        "later_ttft_ms": 1e3 * statistics.median(each.ttft for each in later),
        "later_turn_ms": 1e3 * statistics.median(each.finished - each.sent for each in later),
        "decode_tok_s": statistics.median(speeds) if speeds else None,
    }


WARM_UP = Workload("warm-up", [Request(32, 8)], _throughput)

WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("decode", [Request(32, 128)] * 3, _writing_speed, streams=1),
        Workload("prefill", [Request(512, 1)] * 3, _reading_speed, streams=1),
        Workload("deep", [Request(2048, 128)], _both_speeds, streams=1),
        Workload("batch", [Request(128, 128)] * 32, _throughput, streams=16),
        Workload("prefix", [Request(1024 + 32, 32)] * 16, _throughput, streams=8, shared_len=1024),
        Workload("burst", _WRITING + _LONG + _SHORT, _disturbance),
        Workload("agent", _TURNS, _waits_of_turns, streams=1, takes_turns=True),
    )
}

DEFAULT_NAMES = [name for name in WORKLOADS if name != "agent"]
"""`agent` takes minutes on a CPU, and needs a context that many models do not have."""


class PoissonOptions(msgspec.Struct, frozen=True, kw_only=True):
    request_rate: Annotated[float, Meta(ge=1e-3, le=1e6, description="requests a second")] = 1.0
    num_prompts: Annotated[int, Meta(ge=1, le=100_000, description="requests in all")] = 32
    input_len: Annotated[int, Meta(ge=1, le=2**20, description="tokens in each prompt")] = 128
    output_len: Annotated[int, Meta(ge=1, le=2**20, description="tokens in each answer")] = 128
    seed: Annotated[int, Meta(ge=0, description="fixes the arrival times, not the prompts")] = 0


def poisson(options: PoissonOptions) -> Workload:
    """Arrivals do not wait for answers, so a slow server builds a queue, as it would in service."""
    chance = random.Random(options.seed)
    requests, delay = [], 0.0
    for _ in range(options.num_prompts):
        requests.append(Request(options.input_len, options.output_len, delay))
        delay += chance.expovariate(options.request_rate)
    return Workload("poisson", requests, _throughput)
