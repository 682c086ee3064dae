"""How much of each draft is worth checking.

A step costs a fixed amount, for reading the weights, plus an amount for each row. Alone, a stream
can afford long shots. In a full batch a row costs almost what a token does, and few guesses pay.

A step that checks guesses overlaps no other. So where steps otherwise would, it also costs a
*wait*: the time for which the device stands idle while the host prepares the next step.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from engine_core.scheduling.plan import Chunk

CPU_ROWS_PER_WEIGHT_BYTE = 3.0
"""A CPU multiplies a weight by about this many rows in the time that it reads one byte of it."""

GPU_ROWS_PER_WEIGHT_BYTE = 50.0
"""The same for a GPU: an A100's tensor cores at about 60% of their peak. Newer ones manage more."""

WAIT_BYTES = 3e9
"""What a GPU could have read during a wait: 1 ms at 3 TB/s."""

SEQUENCES_PER_WAIT = 16
"""This many sequences take the host as long as the rest of a wait does."""

LONGEST_REST = 64
"""A model that is not worth running gets another try after at most this many steps."""


class StepCost(NamedTuple):
    """In rows."""

    fixed: float
    wait: float = 0.0

    def with_experts(self, routed_share: float) -> "StepCost":
        """In a small step each row reads experts of its own, so that share is not a fixed cost."""
        row = 1 + self.fixed * routed_share
        return StepCost(self.fixed * (1 - routed_share) / row, self.wait / row)

    def waiting(self, sequences: int, rows: int) -> float:
        """A step that is shorter than the host's work would have stood idle for the difference."""
        return min(self.wait * (1 + sequences / SEQUENCES_PER_WAIT), self.fixed + rows)

    def drafted_row(self, relative_size: float, sequences: int) -> float:
        """Making a guess with a smaller model, and checking it. The host must launch that model's
        pass, which takes about half as long as a wait."""
        one_pass = max(relative_size * self.fixed, min(self.wait, self.fixed) / 2)
        return 1 + relative_size + one_pass / sequences


def step_cost(weights: float, bits: float, *, gpu: bool, waits: bool) -> StepCost:
    """`weights` are those that one device multiplies a token by."""
    rows_per_byte = GPU_ROWS_PER_WEIGHT_BYTE if gpu else CPU_ROWS_PER_WEIGHT_BYTE
    return StepCost(rows_per_byte * bits / 8, waits * rows_per_byte * WAIT_BYTES / weights)


def worthwhile_lengths(
    chances: dict[int, list[float]], chunks: Collection[Chunk], step: StepCost, row_cost: float = 1
) -> dict[int, int]:
    """The draft lengths that give a step the most tokens for its cost, leaving out zeros.

    `chances[i][j]` is the chance that chunk i's draft is right up to and including token j.
    """
    rows = sum(chunk.end - chunk.start for chunk in chunks)
    tokens, cost = float(rows), step.fixed + rows + step.waiting(len(chunks), rows)
    lengths: dict[int, int] = {}
    offers = [(chance, index) for index, draft in chances.items() for chance in draft]
    for chance, index in sorted(offers, reverse=True):
        if chance / row_cost <= tokens / cost:
            break
        lengths[index] = lengths.get(index, 0) + 1
        tokens, cost = tokens + chance, cost + row_cost
    return lengths if tokens / cost > rows / (step.fixed + rows) else {}


class Tries:
    """A poor rate recovers only if the model is tried. Each try that fails doubles the rest."""

    def __init__(self) -> None:
        self._rest = self._rested = 0

    def is_due(self) -> bool:
        """Ask in each step for which the model is not worth running."""
        self._rested += 1
        return self._rested > self._rest

    def made(self) -> None:
        self._rest, self._rested = min(2 * self._rest + 1, LONGEST_REST), 0

    def succeeded(self) -> None:
        self._rest = 0


class HitRate:
    """How often a kind of guess has been right of late."""

    __slots__ = ("chance",)

    def __init__(self, chance: float) -> None:
        self.chance = chance

    def record(self, right: bool) -> None:
        self.chance += (right - self.chance) / 12

    def chances(self, length: int) -> list[float]:
        """For each token of a draft, the chance that all is right up to there."""
        return [self.chance**depth for depth in range(1, length + 1)]


@dataclass(slots=True)
class Guesses:
    """A model's latest draft for one sequence, and how its earlier ones fared."""

    rate: HitRate
    latest: list[int] = field(default_factory=list)
    start: int = 0  # the position of the draft's first token

    def settle(self, token_ids: list[int]) -> bool:
        """Mark the draft and drop it, once its first token is known. Return whether all of it came
        true."""
        if len(token_ids) <= self.start:
            return False
        draft, self.latest = self.latest, []
        actual = token_ids[self.start : self.start + len(draft)]
        for guessed, token_id in zip(draft, actual, strict=False):
            self.rate.record(guessed == token_id)
            if guessed != token_id:
                break
        return bool(draft) and draft == actual
