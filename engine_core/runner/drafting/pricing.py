"""How much of each draft is worth checking.

A step costs a fixed amount, for reading the weights, plus an amount for each row. Alone, a stream
can afford long shots. In a full batch a row costs almost what a token does, and few guesses pay.

With two steps in flight, guesses cost more, in one of two ways. Either the next step carries them,
which takes a second row for each, and loses its own guesses if any is wrong. Or the host reads
their result first, which costs a *wait*: the time for which the device stands idle while the host
prepares the next step. Each step takes the way that costs less.
"""

from operator import itemgetter
from typing import NamedTuple

from engine_core.runner.drafting.drafts import Drafts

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
    chances: dict[int, list[float]], drafts: Drafts, step: StepCost, row_cost: float = 1
) -> dict[int, int]:
    """The draft lengths that give a step the most tokens for its cost, leaving out zeros.

    `chances` are by chunk index, and each list is as a draft's own.
    """
    offers = [(drafts[i].trust * chance, i) for i, own in chances.items() for chance in own]
    offers.sort(reverse=True)
    rows = _num_rows(drafts)
    plain, wait = step.fixed + rows, step.waiting(len(drafts.chunks), rows)
    ways = [(rows / plain, {}), _take_offers(offers, rows, plain + wait, row_cost)]
    if wait:
        carriable = [each for each in offers if not drafts.needs_rounds(drafts.chunks[each[1]])]
        ways.append(_take_offers(carriable, rows, plain, row_cost + 1))
    return max(ways, key=itemgetter(0))[1]


def keep_worthwhile(drafts: Drafts, step: StepCost) -> None:
    """Cut guesses that have been made already to those that are worth checking."""
    if chances := {index: draft.chances for index, draft in drafts.items() if draft.chances}:
        lengths = worthwhile_lengths(chances, drafts, step)
        for index in chances:
            drafts[index].cut(lengths.get(index, 0))


def is_worth_a_wait(drafts: Drafts, step: StepCost) -> bool:
    """Whether carrying the guesses would cost more. The next step's are taken to be as good."""
    chances = [draft.chances for draft in drafts.values() if draft.chances]
    if not chances:
        return False
    rows, guesses = _num_rows(drafts), sum(map(len, chances))
    token_cost = (step.fixed + rows + guesses) / (rows + sum(map(sum, chances)))
    lost_tokens = sum((1 - own[-1]) * sum(own) for own in chances)
    return guesses + lost_tokens * token_cost > step.waiting(len(drafts.chunks), rows)


def _num_rows(drafts: Drafts) -> int:
    """Of the step without its guesses."""
    return sum([chunk.end - chunk.start for chunk in drafts.chunks])


def _take_offers(
    offers: list[tuple[float, int]], tokens: float, cost: float, row_cost: float
) -> tuple[float, dict[int, int]]:
    """While each raises the tokens for a unit of cost. Return that rate, and the lengths."""
    lengths: dict[int, int] = {}
    for chance, index in offers:
        if chance / row_cost <= tokens / cost:
            break
        lengths[index] = lengths.get(index, 0) + 1
        tokens, cost = tokens + chance, cost + row_cost
    return tokens / cost, lengths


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

    def mark(self, guesses: list[int], actual: list[int]) -> None:
        """A draft, as far as its first miss."""
        for guessed, token_id in zip(guesses, actual, strict=False):
            self.record(guessed == token_id)
            if guessed != token_id:
                break

    def chances(self, length: int) -> list[float]:
        """For each token of a draft, the chance that all is right up to there."""
        return [self.chance**depth for depth in range(1, length + 1)]
