"""Drafts from a smaller model with the same vocabulary, sampled with the same noise.

Its layers lie in the same blocks as the main model's, and it reads every chunk that the main model
does. So the prefix cache and preemption serve both models, and know of only one.
"""

from collections import defaultdict
from functools import partial
from typing import Any

from engine_core.kv_cache.layout import StateSpec
from engine_core.models.interface import Model
from engine_core.runner.batching import batch_of, rests_of
from engine_core.runner.drafting.drafts import Drafts
from engine_core.runner.drafting.pricing import HitRate, StepCost, worthwhile_lengths
from engine_core.runner.sampler import Samplers
from engine_core.scheduling.plan import SequenceKey

FIRST_CHANCE = 0.6
"""How often the model is taken to be right, until a sequence shows otherwise."""


class ModelDrafter:
    def __init__(
        self, model: Model[Any], samplers: Samplers, cost: StepCost, relative_size: float
    ) -> None:
        self.cost = cost
        self._model = model
        self._samplers = samplers
        self._relative_size = relative_size
        # A state must have seen every guess that may come true: it cannot go back for the last.
        self._feeds_last = any(isinstance(each, StateSpec) for each in model.caches)
        self._unfed: dict[SequenceKey, int] = {}  # otherwise, the position of that last guess
        self._rates: defaultdict[SequenceKey, HitRate] = defaultdict(partial(HitRate, FIRST_CHANCE))

    def propose(self, drafts: Drafts) -> None:
        hidden, ends = self._read(drafts)
        rates = {i: self._rates[draft.chunk.key] for i, draft in drafts.items() if draft.room}
        if not rates:
            return
        chances = {index: rate.chances(drafts[index].room) for index, rate in rates.items()}
        row_cost = self.cost.drafted_row(self._relative_size, len(drafts.chunks))
        lengths = worthwhile_lengths(chances, drafts, self.cost, row_cost)
        # Each gets one guess even if none is worth checking, or a poor rate could never recover.
        rows = {index: ends[index] - 1 for index in rates}
        for index, guesses in self._guess(drafts, hidden, rows, lengths).items():
            draft, length = drafts[index], lengths.get(index, 0)
            draft.guesses, draft.chances = guesses[:length], chances[index][:length]
            draft.tried, draft.learn = guesses, rates[index].mark
            if length and not self._feeds_last:
                self._unfed[draft.chunk.key] = draft.start + length - 1

    def forget(self, key: SequenceKey) -> None:
        self._rates.pop(key, None)
        self._unfed.pop(key, None)

    def _read(self, drafts: Drafts) -> tuple[Any, list[int]]:
        """Run the step's rows up to the new guesses. Return their hidden states, and where each
        chunk's rows end."""
        chunks, firsts = drafts.chunks, drafts.firsts.copy()
        starts = [chunk.start for chunk in chunks]
        rests = rests_of(chunks) | {i: list(draft.carried) for i, draft in drafts.items()}
        for index, chunk in enumerate(chunks):
            if self._unfed.pop(chunk.key, None) == chunk.start - 1:  # that guess came true
                rests[index] = [firsts[index], *rests.get(index, ())]
                firsts[index], starts[index] = chunk.token_ids[chunk.start - 1], chunk.start - 1
        batch = batch_of(chunks, firsts, rests, starts)
        return self._model.forward(batch), batch.row_starts[1:].tolist()

    def _guess(
        self, drafts: Drafts, hidden: Any, rows: dict[int, int], lengths: dict[int, int]
    ) -> dict[int, list[int]]:
        """From each chunk's row of `hidden`."""
        guesses: dict[int, list[int]] = {index: [] for index in rows}
        depth = 0
        while rows:
            live = [drafts[index] for index in rows]
            draws = [self._samplers[each.chunk.key].draw_at(each.start + depth) for each in live]
            picks = drafts.sample(self._model.logits(hidden, list(rows.values())), draws)
            for index, pick in zip(rows, picks, strict=True):
                guesses[index].append(pick)
            if fed := [i for i in rows if depth + 1 < lengths.get(i, 0) + self._feeds_last]:
                chunks, firsts = [drafts[i].chunk for i in fed], [guesses[i][-1] for i in fed]
                starts = [drafts[index].start + depth for index in fed]
                hidden = self._model.forward(batch_of(chunks, firsts, {}, starts))
            depth += 1
            rows = {index: row for row, index in enumerate(fed) if depth < lengths[index]}
        return guesses
