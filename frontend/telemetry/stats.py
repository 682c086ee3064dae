"""What the frontend measures: prefix cache hits always, and the rest only for a stat logger."""

from dataclasses import dataclass, field
from typing import Protocol

from engine_core.frontend.outputs import RequestMetrics
from engine_core.proto.messages import FinishReason, SchedulerStats


@dataclass(frozen=True, slots=True)
class PrefixCacheMetrics:
    """Over the most recent requests, in prompt tokens."""

    requests: int
    queries: int
    hits: int

    @property
    def hit_rate(self) -> float:
        return self.hits / self.queries if self.queries else 0.0


@dataclass(frozen=True, slots=True)
class FinishedRequestStats:
    finish_reasons: tuple[FinishReason, ...]  # one for each of its n samples
    num_prompt_tokens: int
    num_generation_tokens: int
    metrics: RequestMetrics
    num_cached_tokens: int = 0


@dataclass(slots=True)
class IterationStats:
    """What happened to this frontend's requests since the last record. Times are in seconds."""

    engine_index: int = 0  # the rank of the core that reported
    num_prompt_tokens: int = 0
    num_cached_tokens: int = 0
    num_generation_tokens: int = 0
    time_to_first_tokens: list[float] = field(default_factory=list)
    inter_token_latencies: list[float] = field(default_factory=list)
    finished_requests: list[FinishedRequestStats] = field(default_factory=list)


class StatLogger(Protocol):
    def record(self, scheduler_stats: SchedulerStats, iteration_stats: IterationStats) -> None:
        """Called once for each message of outputs. What it raises is logged and goes no further."""
