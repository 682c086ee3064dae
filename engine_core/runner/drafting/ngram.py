"""Drafts from a sequence's own text: find its ending earlier on, and guess what followed there."""

from collections import defaultdict
from itertools import accumulate
from operator import mul

from engine_core.runner.drafting.drafts import Drafts
from engine_core.runner.drafting.pricing import HitRate, StepCost, keep_worthwhile
from engine_core.scheduling.plan import SequenceKey

FIRST_CHANCES = {1: 0.15, 2: 0.3, 3: 0.45, 4: 0.55, 5: 0.65, 6: 0.7, 7: 0.75, 8: 0.85}
"""By the length of the match, how often it is taken to go on, until a sequence shows otherwise."""

LONGEST_MATCH = max(FIRST_CHANCES)


class _History:
    def __init__(self) -> None:
        self._text = ""  # a character for each token, so that `rfind` does the searching
        self._rates = [HitRate(chance) for chance in FIRST_CHANCES.values()]
        self._guess: list[int] = []
        self._matched = 0

    def guess(self, token_ids: list[int], most: int) -> tuple[list[int], list[float]]:
        """A draft, and for each of its tokens the chance that it is right if those before are."""
        new = token_ids[len(self._text) :]
        if self._guess:
            self._learn(new)
        self._text += "".join(map(chr, new))
        self._matched, following = self._longest_match()
        if not self._matched:
            self._guess = []
            return [], []
        # A match that runs into the end of the text is a loop, so it goes round again.
        period = len(token_ids) - following
        self._guess = [token_ids[following + depth % period] for depth in range(most)]
        chances = [rate.chance for rate in self._rates[self._matched - 1 :]]
        return self._guess, (chances + chances[-1:] * most)[:most]

    def _learn(self, new: list[int]) -> None:
        """A guess can be marked whether or not it was checked, so a poor rate can recover."""
        for depth, (guessed, actual) in enumerate(zip(self._guess, new, strict=False)):
            self._rates[min(self._matched + depth, LONGEST_MATCH) - 1].record(guessed == actual)
            if guessed != actual:
                break

    def _longest_match(self) -> tuple[int, int]:
        """How much of the text's ending stands earlier too, and where it last ended there."""
        text, length, following = self._text, 0, len(self._text) - 1
        while length < LONGEST_MATCH and (at := text.rfind(text[-length - 1 :], 0, following)) >= 0:
            length += 1
            following = at + length
        return length, following


class NgramDrafter:
    def __init__(self, cost: StepCost) -> None:
        self.cost = cost
        self._histories: defaultdict[SequenceKey, _History] = defaultdict(_History)

    def propose(self, drafts: Drafts) -> None:
        self.offer(drafts)
        keep_worthwhile(drafts, self.cost)

    def offer(self, drafts: Drafts) -> None:
        """Fill in guesses at any price. They must get the tokens that are in flight right too."""
        for draft in drafts.values():
            known = draft.chunk.token_ids
            unknown = draft.start - len(known)
            guesses, chances = self._histories[draft.chunk.key].guess(known, unknown + draft.room)
            if guesses:
                carried = len(draft.carried)  # their own chance is the draft's `trust`
                draft.guesses = guesses[unknown:]
                draft.chances = list(accumulate(chances[carried:], mul))[unknown - carried :]
                draft.assumed = guesses[unknown - 1] if unknown else None

    def forget(self, key: SequenceKey) -> None:
        self._histories.pop(key, None)
