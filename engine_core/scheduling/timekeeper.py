"""The scheduler's sense of time, from the moments that it is told of: what steps cost, when those
in flight will end, and what gap a stream may expect if it sets no deadline."""

from collections import deque

from engine_core.scheduling.plan import Plan
from engine_core.scheduling.sequence import Sequence, in_context
from engine_core.scheduling.step_time import StepLoad, StepTimes

DEFAULT_GAP_STEPS = 8
"""The default deadline, in plain decode steps. Prompts then get seven eighths of a busy core."""

SHORTEST_DEFAULT_GAP = 0.025
"""No reader gains from less, and below it a step's time is mostly noise."""


class Timekeeper:
    def __init__(self, step_times: StepTimes) -> None:
        self.default_gap = SHORTEST_DEFAULT_GAP
        self._step_times = step_times
        self._in_flight: deque[tuple[float, StepLoad]] = deque()  # when planned, and how large
        self._last_ended_at = -float("inf")

    def next_start(self, now: float) -> float:
        """When a step that is planned now will begin."""
        free_at = self._last_ended_at
        for planned_at, load in self._in_flight:
            free_at = max(free_at, planned_at) + self._step_times.model.seconds(load)
        return max(now, free_at)

    def decode_step(self, active: list[Sequence]) -> float:
        """What a step of these alone would take. The default gap follows it."""
        model = self._step_times.model
        seconds = model.fixed + model.decoding(len(active) or 1, in_context(active))
        self.default_gap = max(DEFAULT_GAP_STEPS * seconds, SHORTEST_DEFAULT_GAP)
        return seconds

    def planned(self, load: StepLoad, now: float) -> None:
        self._in_flight.append((now, load))

    def ended(self, plan: Plan, guessed: int, now: float) -> None:
        planned_at, load = self._in_flight.popleft()
        seconds, self._last_ended_at = now - max(planned_at, self._last_ended_at), now
        if guessed:
            pairs = load.pairs + guessed * load.context // len(plan.chunks)
            load = StepLoad(load.tokens + guessed, load.samples + guessed, pairs, load.context)
        if not plan.encode:  # the vision tower's time would be charged to the tokens
            self._step_times.observe(load, seconds)
