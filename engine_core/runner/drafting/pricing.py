"""How much of each draft is worth checking.

A step costs a fixed amount, for reading the weights, plus an amount for each row. Alone, a stream
can afford long shots. In a full batch a row costs almost what a token does, and few guesses pay.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from engine_core.scheduling.plan import Chunk

CPU_ROWS_PER_WEIGHT_BYTE = 3.0
"""A CPU multiplies a weight by about this many rows in the time that it reads one byte of it."""

GPU_ROWS_PER_WEIGHT_BYTE = 50.0
"""The same for a GPU: an A100's tensor cores at about 60% of their peak. Newer ones manage more."""


def fixed_step_cost(weight_bits: float, *, gpu: bool) -> float:
    """In rows."""
    rows_per_byte = GPU_ROWS_PER_WEIGHT_BYTE if gpu else CPU_ROWS_PER_WEIGHT_BYTE
    return rows_per_byte * weight_bits / 8


def with_experts(fixed_cost: float, routed_share: float) -> float:
    """In a small step each row reads experts of its own, so that share is not a fixed cost."""
    return fixed_cost * (1 - routed_share) / (1 + fixed_cost * routed_share)


def worthwhile_lengths(
    chances: dict[int, list[float]], chunks: Iterable[Chunk], fixed_cost: float, row_cost: float = 1
) -> dict[int, int]:
    """The draft lengths that give a step the most tokens for its cost, leaving out zeros.

    `chances[i][j]` is the chance that chunk i's draft is right up to and including token j.
    """
    rows = sum(chunk.end - chunk.start for chunk in chunks)
    tokens, cost = float(rows), fixed_cost + rows
    lengths: dict[int, int] = {}
    offers = [(chance, index) for index, draft in chances.items() for chance in draft]
    for chance, index in sorted(offers, reverse=True):
        if chance / row_cost <= tokens / cost:
            break
        lengths[index] = lengths.get(index, 0) + 1
        tokens, cost = tokens + chance, cost + row_cost
    return lengths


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
        """Mark the draft and drop it. Return whether all of it came true."""
        draft, self.latest = self.latest, []
        actual = token_ids[self.start : self.start + len(draft)]
        for guessed, token_id in zip(draft, actual, strict=False):
            self.rate.record(guessed == token_id)
            if guessed != token_id:
                break
        return bool(draft) and draft == actual
