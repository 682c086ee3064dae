"""Drafts from a model's own MTP head, or by n-grams for a sequence where those promise more.

The head caches a row for every row of the model, in the same step and the same blocks. So the
prefix cache and preemption serve both. A row is made with the token after it, so where two prompts
part exactly at a block's end, the last shared row has the other's. That can only spoil a guess.
"""

import dataclasses
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from engine_core.backends.batch import Batch, Ints
from engine_core.backends.interface import Backend
from engine_core.models.interface import MtpModel
from engine_core.runner.batching import stateless_batch
from engine_core.runner.drafting.drafts import Draft, Drafts
from engine_core.runner.drafting.ngram import NgramDrafter
from engine_core.runner.drafting.pricing import (
    HitRate,
    StepCost,
    Tries,
    keep_worthwhile,
    worthwhile_lengths,
)
from engine_core.runner.sampler import Samplers
from engine_core.scheduling.plan import MAX_SPECULATING, Chunk, SequenceKey

GOOD_CHANCE = 0.8
"""How often a head is taken to be right, at first and when it is given another try."""


class _Rows(NamedTuple):
    """The rows of a sequence's latest step that may have given it a token."""

    positions: range
    states: Any  # on the device: those of all such rows of that step
    first: int  # among those
    rope_shift: Ints | int  # a row's rope position, less its position

    def index_of(self, position: int) -> int:
        return self.first + self.positions.index(position)


class MtpDrafter:
    def __init__(
        self,
        head: MtpModel[Any],
        backend: Backend[Any],
        samplers: Samplers,
        cost: StepCost,
        relative_size: float,
    ) -> None:
        self.cost = cost
        self._head = head
        self._backend = backend
        self._samplers = samplers
        self._relative_size = relative_size
        self._ngrams = NgramDrafter(cost)
        self._rows: dict[SequenceKey, _Rows] = {}
        self._rates: dict[SequenceKey, HitRate] = {}
        self._latest_chance = GOOD_CHANCE  # a new sequence starts from it
        self._tries = Tries()

    def observe(
        self, chunks: list[Chunk], made: list[list[int]], batch: Batch, hidden: Any
    ) -> None:
        """Cache the rows of a step. Those of wrong guesses are overwritten, as the model's are."""
        # What was `picked` when the step was laid out is known by now, or is in a wrong row.
        following, starts = np.roll(batch.token_ids, -1).clip(0), batch.row_starts.tolist()
        makers: dict[SequenceKey, range] = {}
        for chunk, token_ids, first, end in zip(chunks, made, starts, starts[1:], strict=False):
            row = first + chunk.end - chunk.start - 1
            after = chunk.token_ids[chunk.end : chunk.end + end - row] + token_ids
            stop = row + len(after)
            following[row:stop] = after
            if token_ids:
                makers[chunk.key] = range(stop - len(token_ids), stop)
        states = self._head.follow(hidden, len(following))
        self._head.store(dataclasses.replace(batch, token_ids=following))
        if 0 < len(makers) <= MAX_SPECULATING:
            self._keep(makers, batch, states)

    def propose(self, drafts: Drafts) -> None:
        self._ngrams.offer(drafts)
        rates = {index: self._rate(d.chunk.key) for index, d in drafts.items() if self._is_ready(d)}
        if rates and (lengths := self._lengths(drafts, rates)):
            for index, guesses in self._guess(drafts, lengths).items():
                draft, chances = drafts[index], rates[index].chances(len(guesses))
                draft.tried, draft.learn = guesses, partial(self._learn, rates[index])
                if sum(chances) > sum(draft.chances):  # a try may be the poorer guess
                    draft.guesses, draft.chances, draft.assumed = guesses.copy(), chances, None
        keep_worthwhile(drafts, self.cost)

    def forget(self, key: SequenceKey) -> None:
        self._ngrams.forget(key)
        self._rows.pop(key, None)
        self._rates.pop(key, None)

    def _keep(self, makers: dict[SequenceKey, range], batch: Batch, states: Any) -> None:
        taken = [row for rows in makers.values() for row in rows]
        kept, first = self._backend.empty(len(taken), states.shape[1]), 0
        self._backend.take_rows(states, taken, kept)
        for key, rows in makers.items():
            start, rope = batch.positions.item(rows.start), batch.rope_positions
            shift = 0 if rope is None else rope[rows.start] - start
            self._rows[key] = _Rows(range(start, start + len(rows)), kept, first, shift)
            first += len(rows)

    def _is_ready(self, draft: Draft) -> bool:
        rows = self._rows.get(draft.chunk.key)
        return bool(draft.room and rows and _origin(draft) in rows.positions)

    def _rate(self, key: SequenceKey) -> HitRate:
        return self._rates.setdefault(key, HitRate(self._latest_chance))

    def _learn(self, rate: HitRate, guesses: list[int], actual: list[int]) -> None:
        rate.mark(guesses, actual)
        self._latest_chance = rate.chance
        if guesses == actual[: len(guesses)]:
            self._tries.succeeded()

    def _lengths(self, drafts: Drafts, rates: dict[int, HitRate]) -> dict[int, int]:
        """How many guesses to make for each chunk. Unlike those of n-grams, each has a cost."""
        cost = self.cost.drafted_row(self._relative_size, len(rates))
        price = len(rates) / (self.cost.fixed + len(rates))  # of a row, in tokens

        def gain(chances: list[float], row_cost: float) -> float:
            return sum(max(chance - price * row_cost, 0) for chance in chances)

        def worthwhile(chances: dict[int, list[float]], step: StepCost) -> dict[int, int]:
            better = {
                i: c for i, c in chances.items() if gain(c, cost) > gain(drafts[i].chances, 1)
            }
            return worthwhile_lengths(better, drafts, step, cost)

        chances = {index: rate.chances(drafts[index].room) for index, rate in rates.items()}
        if lengths := worthwhile(chances, self.cost):
            return lengths
        # A try need not be checked, so nothing has to carry it or to wait for it.
        hoped, unchecked = {i: [GOOD_CHANCE] for i in rates}, self.cost._replace(wait=0)
        if self._tries.is_due() and (lengths := worthwhile(hoped, unchecked)):
            self._tries.made()
        return lengths

    def _guess(self, drafts: Drafts, lengths: dict[int, int]) -> dict[int, list[int]]:
        head, live = self._head, sorted(lengths)
        guesses: dict[int, list[int]] = {index: [] for index in live}
        self._restore([drafts[index] for index in live])
        token_ids = [(drafts.firsts[index], *drafts[index].carried)[-1] for index in live]
        for depth in range(max(lengths.values())):
            own = [drafts[index] for index in live]
            hidden = head.forward(self._batch(own, token_ids, depth))
            draws = [self._samplers[each.chunk.key].draw_at(each.start + depth) for each in own]
            picks = drafts.sample(head.logits(hidden, range(len(live))), draws)
            for index, pick in zip(live, picks, strict=True):
                guesses[index].append(pick)
            if rows := [row for row, index in enumerate(live) if lengths[index] > depth + 1]:
                self._backend.take_rows(hidden, rows, head.states(len(rows)))
                live, token_ids = [live[row] for row in rows], [picks[row] for row in rows]
        return guesses

    def _restore(self, drafts: list[Draft]) -> None:
        """Fill the head's states. That is one copy, unless some sequence sat the last step out."""
        states, first = self._head.states(len(drafts)), 0
        kept = [(self._rows[draft.chunk.key], _origin(draft)) for draft in drafts]
        for _, run in groupby(kept, lambda each: id(each[0].states)):
            indices = [rows.index_of(position) for rows, position in run]
            end = first + len(indices)
            self._backend.take_rows(kept[first][0].states, indices, states[first:end])
            first = end

    def _batch(self, drafts: list[Draft], token_ids: list[int], depth: int) -> Batch:
        chunks = [draft.chunk for draft in drafts]
        batch = stateless_batch(chunks, token_ids, {}, [_origin(each) + depth for each in drafts])
        if not any(chunk.request.mm_features for chunk in chunks):
            return batch
        shifts = [np.broadcast_to(self._rows[chunk.key].rope_shift, 3) for chunk in chunks]
        rope = np.array(shifts, np.int32) + batch.positions[:, None]
        return dataclasses.replace(batch, rope_positions=rope)


def _origin(draft: Draft) -> int:
    """The position of the row that gives the token before a draft's guesses."""
    return draft.start - 2
