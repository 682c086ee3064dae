"""The policy that predicts: each step is sized to end before the first stream would be late.

Streams that have time to spare yield to prompts, as in the SLAI paper (arXiv 2508.01002). Prompts
go shortest first, except that the queue's front keeps a share and a first token that is nearly
due jumps the line.
"""

import math
from bisect import bisect_left
from itertools import chain, islice
from operator import attrgetter, itemgetter

from engine_core.scheduling.policies import Forecast, Pace, SchedulingPolicy
from engine_core.scheduling.queues import WaitingQueue
from engine_core.scheduling.sequence import Sequence, in_context, times_left

CRITICAL_STEPS = 3
"""A stream may sit a step out until its deadline is this many steps away."""

CROWDED_POOL = 0.75
"""Past this share in use, prompts wait for blocks more than for time, and decodes free blocks."""

HEADROOM_TOKENS = 32
"""A prompt starts only if every decode can still grow by this much, so that few are preempted."""

OVERTAKING_RATIO = 7
"""Shorter prompts may read this many tokens for each one that the front reads."""

URGENT_RATIO = 2
"""A first token is nearly due when less than this many times its work is left."""

MOST_URGENT = 32
"""How many of the waiting requests with the earliest first-token deadlines a step looks at."""


class DeadlinePolicy(SchedulingPolicy):
    name = "deadline"
    requeues_deferred = False  # or short prompts would push a long one back for ever

    def pace(self, now: float, active: list[Sequence], forecast: Forecast) -> Pace:
        model, margin = forecast.model, forecast.margin
        left = times_left(active, now, forecast.default_gap)
        soonest = min(left, default=math.inf)
        nothing_to_yield_to = not forecast.full_chunk and forecast.decode_step * margin <= soonest
        if not left or nothing_to_yield_to:
            return Pace(active, [], soonest / margin)

        streams = [each for each in active if each.streams]
        ranked = sorted(zip(left, streams, strict=True), key=itemgetter(0))
        left, by_urgency = [each[0] for each in ranked], [each[1] for each in ranked]
        full_step = (forecast.decode_step + model.reading(0, forecast.full_chunk)) * margin
        step = max(min(soonest, full_step), model.fixed)
        critical = bisect_left(left, CRITICAL_STEPS * step)
        first, relaxed = by_urgency[:critical], by_urgency[critical:]
        # Whoever sits this step out must still have time for the next.
        allowed = min(soonest, left[critical] / 2) if relaxed else soonest

        base = model.fixed + model.decoding(len(first), in_context(first))
        # A step pays its base whatever it reads. Slices far thinner than that slow prompts
        # down and hardly shorten a gap, least of all one that is late already.
        least = base if allowed < base else base / 4
        spare = max(allowed / margin - base, least)

        offline = [each for each in active if not each.streams]
        sharing = sorted(offline, key=attrgetter("last_token_at"))
        if forecast.pool_usage > CROWDED_POOL:
            sharing, relaxed = sharing + relaxed, []
        taken = _fitting(sharing, spare / 2, forecast)
        return Pace(first + sharing[:taken], relaxed + sharing[taken:], base + spare)

    def line_up(
        self,
        now: float,
        started: list[Sequence],
        pending: WaitingQueue,
        capacity: int,
        forecast: Forecast,
    ) -> list[Sequence]:
        front = pending.front_among(started)
        owed = front.overtaken_by > OVERTAKING_RATIO * front.read_in_front + forecast.full_chunk
        nearly_due = {
            each
            for each in chain(started, islice(pending.due_after(now), MOST_URGENT))
            if _is_nearly_due(each, now, forecast)
        }

        def place(each: Sequence) -> tuple[float, ...]:
            if each.streams and not each.is_new:  # it was preempted, or lost its core
                return each.priority, 0, each.last_output_at
            if each is front and owed:
                return each.priority, 1
            if each in nearly_due:
                return each.priority, 2, each.first_token_due, each.num_unread, each.arrived_at
            return each.priority, 3, each.num_unread

        resumed = islice((each for each in pending.resuming() if each.streams), capacity)
        shortest = islice(pending.least_unread_first(), capacity)
        candidates = dict.fromkeys(chain(started, shortest, [front], resumed, nearly_due))
        headroom = forecast.footprint(HEADROOM_TOKENS) - forecast.footprint(0)
        room = forecast.free_tokens - headroom * forecast.num_decoding
        line = []
        for each in sorted(candidates, key=place):
            # Once one does not fit none after it starts, or it could be overtaken for ever.
            if each not in pending or (room := room - forecast.footprint(each.num_unread)) >= 0:
                line.append(each)
        return line


def _fitting(decodes: list[Sequence], seconds: float, forecast: Forecast) -> int:
    """How many can decode in that time. At least one does, so that none starves."""
    for count, each in enumerate(decodes):
        seconds -= forecast.model.decoding(1, each.num_computed + 1)
        if count and seconds < 0:
            return count
    return len(decodes)


def _is_nearly_due(sequence: Sequence, now: float, forecast: Forecast) -> bool:
    """One that can no longer be on time takes its usual turn, and does not make others late."""
    work = forecast.model.reading(sequence.num_computed, sequence.num_tokens)
    steps = 1 + sequence.num_unread // max(forecast.full_chunk, 1)
    work += steps * forecast.model.fixed
    full_step = forecast.decode_step + forecast.model.reading(0, forecast.full_chunk)
    return work <= sequence.first_token_due - now < URGENT_RATIO * (work + full_step)
