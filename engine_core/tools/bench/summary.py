"""The statistics that every workload gets: throughput, percentiles and goodput."""

from collections.abc import Sequence
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from engine_core.tools.bench.timing import Timing


def _limit(description: str) -> Meta:
    return Meta(gt=0, le=1e9, description=description)


class LatencyLimits(msgspec.Struct, frozen=True, kw_only=True):
    max_ttft_ms: Annotated[float, _limit("the wait for the first token")] | None = None
    max_tpot_ms: Annotated[float, _limit("the mean time for each later token")] | None = None
    max_gap_ms: Annotated[float, _limit("the longest pause within an answer")] | None = None

    def met_by(self, timing: Timing) -> bool:
        pairs = (
            (timing.ttft, self.max_ttft_ms),
            (timing.tpot, self.max_tpot_ms),
            (timing.worst_gap, self.max_gap_ms),
        )
        return all(took is None or limit is None or took * 1e3 <= limit for took, limit in pairs)


class Percentiles(msgspec.Struct, frozen=True):
    p50: float
    p90: float
    p99: float


class Summary(msgspec.Struct, frozen=True, kw_only=True):
    """A gap is None if no answer had one, and goodput is None if no limit was stated."""

    requests: int
    prompt_tokens: int
    cached_tokens: int | None  # of those, if the target says
    output_tokens: int
    seconds: float  # from the first request to the last token
    requests_per_s: float
    output_tok_s: float
    tokens_per_delivery: float
    ttft_ms: Percentiles
    token_gap_ms: Percentiles | None
    worst_gap_ms: float | None
    good_requests: int | None
    goodput_per_s: float | None


def summarize(timings: Sequence[Timing], limits: LatencyLimits) -> Summary:
    seconds = duration(timings)
    output_tokens = sum(timing.output_len for timing in timings)
    gaps = [gap for timing in timings for gap in timing.token_gaps()]
    good = None if limits == LatencyLimits() else sum(map(limits.met_by, timings))
    cached = [timing.cached_len for timing in timings if timing.cached_len is not None]
    return Summary(
        requests=len(timings),
        prompt_tokens=sum(timing.prompt_len for timing in timings),
        cached_tokens=sum(cached) if cached else None,
        output_tokens=output_tokens,
        seconds=seconds,
        requests_per_s=len(timings) / seconds,
        output_tok_s=output_tokens / seconds,
        tokens_per_delivery=output_tokens / sum(len(timing.deliveries) for timing in timings),
        ttft_ms=percentiles_ms([timing.ttft for timing in timings]),
        token_gap_ms=percentiles_ms(gaps) if gaps else None,
        worst_gap_ms=worst_gap_ms(timings),
        good_requests=good,
        goodput_per_s=None if good is None else good / seconds,
    )


def duration(timings: Sequence[Timing]) -> float:
    return max(timing.finished for timing in timings) - min(timing.sent for timing in timings)


def worst_gap_ms(timings: Sequence[Timing]) -> float | None:
    return max((gap * 1e3 for timing in timings if (gap := timing.worst_gap)), default=None)


def percentiles_ms(seconds: Sequence[float] | NDArray[np.float64]) -> Percentiles:
    return Percentiles(*(np.percentile(seconds, (50, 90, 99)) * 1e3).tolist())
