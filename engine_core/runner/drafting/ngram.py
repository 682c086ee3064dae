"""Drafts from a sequence's own text: find its ending earlier on, and guess what followed there."""

from collections import defaultdict

from engine_core.runner.drafting.pricing import HitRate, StepCost, worthwhile_lengths
from engine_core.scheduling.plan import Chunk, SequenceKey

FIRST_CHANCES = {1: 0.15, 2: 0.3, 3: 0.45, 4: 0.55, 5: 0.65, 6: 0.7, 7: 0.75, 8: 0.85}
"""By the length of the match, how often it is taken to go on, until a sequence shows otherwise."""

LONGEST_MATCH = max(FIRST_CHANCES)


class _History:
    def __init__(self) -> None:
        self._text = ""  # a character for each token, so that `rfind` does the searching
        self._rates = {length: HitRate(chance) for length, chance in FIRST_CHANCES.items()}
        self._guess: list[int] = []
        self._matched = 0

    def guess(self, token_ids: list[int], most: int) -> tuple[list[int], list[float]]:
        """A draft, and for each of its tokens the chance that all is right up to there."""
        new = token_ids[len(self._text) :]
        self._learn(new)
        self._text += "".join(map(chr, new))
        self._matched, following = self._longest_match()
        if not self._matched:
            self._guess = []
            return [], []
        # A match that runs into the end of the text is a loop, so it goes round again.
        period = len(token_ids) - following
        self._guess = [token_ids[following + depth % period] for depth in range(most)]
        chances = [1.0]
        for depth in range(most):
            chances.append(chances[-1] * self._rate(depth).chance)
        return self._guess, chances[1:]

    def _learn(self, new: list[int]) -> None:
        """A guess can be marked whether or not it was checked, so a poor rate can recover."""
        for depth, (guessed, actual) in enumerate(zip(self._guess, new, strict=False)):
            self._rate(depth).record(guessed == actual)
            if guessed != actual:
                break

    def _rate(self, depth: int) -> HitRate:
        return self._rates[min(self._matched + depth, LONGEST_MATCH)]

    def _longest_match(self) -> tuple[int, int]:
        """How much of the text's ending stands earlier too, and where it last ended there."""
        text, length, following = self._text, 0, len(self._text) - 1
        while length < LONGEST_MATCH and (at := text.rfind(text[-length - 1 :], 0, following)) >= 0:
            length += 1
            following = at + length
        return length, following


class NgramDrafter:
    def __init__(self, cost: StepCost) -> None:
        self._cost = cost
        self._histories: defaultdict[SequenceKey, _History] = defaultdict(_History)

    def propose(self, chunks: list[Chunk], firsts: list[int]) -> dict[int, list[int]]:
        drafts, chances = self.offers(chunks)
        if not any(chances.values()):
            return {}
        lengths = worthwhile_lengths(chances, chunks, self._cost)
        return {index: drafts[index][:length] for index, length in lengths.items()}

    def is_worth_a_wait(self, chunks: list[Chunk], most: int) -> bool:
        """A guess must get the token in flight right too, and gains nothing by that one."""
        chances = {
            index: self._histories[chunk.key].guess(chunk.token_ids, 1 + most)[1][1:]
            for index, chunk in enumerate(chunks)
            if chunk.samples
        }
        return bool(worthwhile_lengths(chances, chunks, self._cost))

    def offers(self, chunks: list[Chunk]) -> tuple[dict[int, list[int]], dict[int, list[float]]]:
        """The drafts before they are priced, and their chances."""
        drafts, chances = {}, {}
        for index, chunk in enumerate(chunks):
            if chunk.lookahead:
                history = self._histories[chunk.key]
                drafts[index], chances[index] = history.guess(chunk.token_ids, chunk.lookahead)
        return drafts, chances

    def forget(self, key: SequenceKey) -> None:
        self._histories.pop(key, None)
