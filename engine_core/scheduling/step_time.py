"""How long a step takes: a linear model of its load, fitted to the steps just run."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from engine_core.scheduling.plan import Chunk, Plan
from engine_core.scheduling.sequence import Sequence, in_context

KEPT_OF_EACH_KIND = 12
"""Steps are kept by the powers of two of their size and their depth in the context, so that a run
of one kind never crowds out what the others showed."""

REFIT_EVERY = 64
"""Steps. A surprise, or a kind that is still rare, refits at once."""

USUAL_PER_TOKEN = (8, 8192, 1024)
"""About this many samples, pairs or context tokens cost what one token does. The fit leans on
these only while the steps so far cannot tell those costs apart."""

UNMEASURED_ENCODING = 4
"""Until a vision tower has been timed, its arithmetic counts as this many times the decoder's."""

DEFAULT_GAP_STEPS = 8
"""The default deadline, in plain decode steps. Prompts then get seven eighths of a busy core."""

SHORTEST_DEFAULT_GAP = 0.025
"""No reader gains from less, and below it a step's time is mostly noise."""


class StepLoad(NamedTuple):
    tokens: int
    samples: int  # rows of logits
    pairs: int  # of a query and a key, which attention multiplies
    context: int  # keys, which attention reads once for each chunk


def load_of(chunks: Iterable[Chunk]) -> StepLoad:
    tokens = samples = twice_pairs = context = 0
    for chunk in chunks:
        start, end = chunk.start, chunk.end
        tokens += end - start
        samples += chunk.samples + len(chunk.scored)
        twice_pairs += (end - start) * (end + start + 1)
        context += end
    return StepLoad(tokens, samples, twice_pairs // 2, context)


class StepTimeModel(Struct, frozen=True):
    """All in seconds."""

    fixed: float = 0.0
    per_token: float = 0.0
    per_sample: float = 0.0
    per_pair: float = 0.0
    per_context_token: float = 0.0
    per_encoded_token: float = 0.0  # for the vision tower to do a prompt token's arithmetic

    def seconds(self, load: StepLoad) -> float:
        attention = self.per_pair * load.pairs + self.per_context_token * load.context
        return (
            self.fixed + self.per_token * load.tokens + self.per_sample * load.samples + attention
        )

    def decoding(self, count: int, context: int) -> float:
        """What `count` decodes add to a step, with `context` tokens behind them in all."""
        attention = (self.per_pair + self.per_context_token) * context
        return (self.per_token + self.per_sample) * count + attention

    def reading(self, start: int, end: int) -> float:
        """What tokens `start` to `end` of a prompt add to a step."""
        per_token = self.per_token + self.per_pair * (start + end + 1) / 2
        return per_token * (end - start) + self.per_context_token * end + self.per_sample

    def encoding(self, cost: float) -> float:
        """What slices of images add to a step."""
        return (self.per_encoded_token or UNMEASURED_ENCODING * self.per_token) * cost

    def scoring(self) -> "StepTimeModel":
        """The model for a prompt whose logprobs are wanted: each token has a row of logits."""
        return replace(self, per_token=self.per_token + self.per_sample)

    def reach(self, start: int, end: int, seconds: float) -> int:
        """How far towards `end` a prompt can be read in that time."""
        if self.reading(start, end) <= seconds:
            return end
        spare = seconds - self.reading(start, start)
        if spare <= 0:
            return start
        slope = self.per_token + self.per_pair * (start + 0.5) + self.per_context_token
        return start + int(2 * spare / (slope + math.sqrt(slope**2 + 2 * self.per_pair * spare)))


class StepTimes:
    """The model of this core's steps, and how far to trust it. Until told of one, they are free."""

    def __init__(self) -> None:
        self.model = StepTimeModel()
        # Running means, in which long steps count more. The fit is slow to follow a machine that
        # has slowed down, since it keeps old steps of other kinds; the margin follows at once.
        self._drift = 1.0  # time taken over time predicted
        self._error = 0.08  # the relative error that is left after the drift
        self._mean_seconds = 0.0
        self._kept: defaultdict[tuple[int, int], deque[tuple[float, ...]]] = defaultdict(
            lambda: deque(maxlen=KEPT_OF_EACH_KIND)
        )
        self._since_fit = 0
        self._encoding_seconds = self._encoding_cost = 0.0  # sums in which old steps fade

    @property
    def margin(self) -> float:
        """Few steps take longer than their prediction times this."""
        return max(self._drift, 1) * (1.02 + 3 * self._error)

    def recent_steps(self) -> list[tuple[float, ...]]:
        """Those that the model is fitted to: each one's load, and then its seconds."""
        return [step for kept in self._kept.values() for step in kept]

    def observe(self, load: StepLoad, seconds: float) -> None:
        if seconds <= 0:
            return
        predicted = self.model.seconds(load) or seconds
        ratio = min(max(seconds / predicted, self._drift / 1.5), self._drift * 1.5)
        error = abs(ratio / self._drift - 1)
        surprising = abs(ratio - 1) > 2 * self._error + 0.02
        self._mean_seconds += (predicted - self._mean_seconds) / 16
        weight = min(predicted / self._mean_seconds, 2)
        self._drift += (ratio - self._drift) * weight / 8
        self._error += (error - self._error) * weight / 32
        kept = self._kept[load.tokens.bit_length(), (load.pairs // load.tokens >> 8).bit_length()]
        rare = len(kept) < 3
        kept.append((*load, seconds))
        self._since_fit += 1
        # A fit takes a few tenths of a millisecond, which a run of quick steps would feel.
        if rare or self._since_fit >= REFIT_EVERY or (surprising and seconds > 0.05):
            self._fit()

    def observe_encoding(self, load: StepLoad, cost: float, seconds: float) -> None:
        """Of a step that ran the vision tower, which is charged what the tokens do not explain."""
        own = max(seconds - self.model.seconds(load), seconds / 16)
        self._encoding_seconds = self._encoding_seconds * 3 / 4 + own
        self._encoding_cost = self._encoding_cost * 3 / 4 + cost
        rate = self._encoding_seconds / self._encoding_cost
        self.model = replace(self.model, per_encoded_token=rate)

    def _fit(self) -> None:
        recent = np.array(self.recent_steps())
        # Divided by the time taken, so that errors are relative and a stall counts for little.
        steps = np.insert(recent[:, :-1], 0, 1, axis=1) / recent[:, -1:]
        leanings = np.zeros((3, 5))
        leanings[:, 1], leanings[:, 2:] = -1, np.diag(USUAL_PER_TOKEN)
        best_rate = steps[:, 1].max()  # in tokens a second
        leanings *= (0.01 + self._error) * best_rate
        wanted = np.concatenate([np.ones(len(steps)), np.zeros(3)])
        fitted = StepTimeModel(*_solve_nonnegative(np.vstack([steps, leanings]), wanted))
        self.model = replace(fitted, per_encoded_token=self.model.per_encoded_token)
        self._since_fit = 0


def _solve_nonnegative(rows: NDArray[np.float64], wanted: NDArray[np.float64]) -> list[float]:
    """Least squares, dropping the most negative term until none is."""
    scale = np.linalg.norm(rows, axis=0)
    rows = rows / scale
    while (terms := np.linalg.lstsq(rows, wanted)[0]).min() < -1e-9:
        rows[:, terms.argmin()] = 0
    solution: list[float] = (terms.clip(min=0) / scale).tolist()
    return solution


class Timekeeper:
    """The scheduler's sense of time, from the moments that it is told of: what steps cost, when
    those in flight will end, and what gap a stream may expect if it sets no deadline."""

    def __init__(self, step_times: StepTimes) -> None:
        self.default_gap = SHORTEST_DEFAULT_GAP
        self._step_times = step_times
        # When each was planned, its load, and the cost of what it encodes.
        self._in_flight: deque[tuple[float, StepLoad, float]] = deque()
        self._last_ended_at = -float("inf")

    def next_start(self, now: float) -> float:
        """When a step that is planned now will begin."""
        free_at, model = self._last_ended_at, self._step_times.model
        for planned_at, load, encoded in self._in_flight:
            free_at = max(free_at, planned_at) + model.seconds(load) + model.encoding(encoded)
        return max(now, free_at)

    def decode_step(self, active: list[Sequence]) -> float:
        """What a step of these alone would take. The default gap follows it."""
        model = self._step_times.model
        seconds = model.fixed + model.decoding(len(active) or 1, in_context(active))
        self.default_gap = max(DEFAULT_GAP_STEPS * seconds, SHORTEST_DEFAULT_GAP)
        return seconds

    def planned(self, load: StepLoad, encoded: float, now: float) -> None:
        self._in_flight.append((now, load, encoded))

    def ended(self, plan: Plan, guessed: int, now: float) -> None:
        planned_at, load, encoded = self._in_flight.popleft()
        seconds, self._last_ended_at = now - max(planned_at, self._last_ended_at), now
        if guessed:
            pairs = load.pairs + guessed * load.context // len(plan.chunks)
            load = StepLoad(load.tokens + guessed, load.samples + guessed, pairs, load.context)
        if encoded:
            self._step_times.observe_encoding(load, encoded, seconds)
        else:
            self._step_times.observe(load, seconds)
