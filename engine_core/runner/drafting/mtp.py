"""Drafts from a model's own MTP head, or by n-grams for a sequence where those promise more.

The head caches a row for every row of the model, in the same step and the same blocks. So the
prefix cache and preemption serve both. A row is made with the token after it, so where two prompts
part exactly at a block's end, the last shared row has the other's. That can only spoil a guess.
"""

import dataclasses
from itertools import groupby
from typing import Any

import numpy as np

from engine_core.backends.batch import Batch, Ints, picked
from engine_core.backends.interface import Backend
from engine_core.models.interface import MtpModel
from engine_core.runner.batching import stateless_batch
from engine_core.runner.drafting.ngram import NgramDrafter
from engine_core.runner.drafting.passes import Passes
from engine_core.runner.drafting.pricing import (
    Guesses,
    HitRate,
    StepCost,
    Tries,
    worthwhile_lengths,
)
from engine_core.runner.sampler import Samplers
from engine_core.scheduling.plan import MAX_SPECULATING, Chunk, SequenceKey

GOOD_CHANCE = 0.8
"""How often a head is taken to be right, at first and when it is given another try."""


@dataclasses.dataclass(slots=True)
class _Row:
    """The row that gave a sequence's latest token."""

    position: int
    states: Any  # on the device: those of all such rows of its step
    index: int  # among those
    rope_position: Ints | int


class MtpDrafter:
    def __init__(
        self,
        head: MtpModel[Any],
        backend: Backend[Any],
        samplers: Samplers,
        cost: StepCost,
        relative_size: float,
    ) -> None:
        self._head = head
        self._backend = backend
        self._samplers = samplers
        self._cost = cost
        self._relative_size = relative_size
        self._ngrams = NgramDrafter(cost)
        self._rows: dict[SequenceKey, _Row] = {}
        self._guesses: dict[SequenceKey, Guesses] = {}
        self._latest_chance = GOOD_CHANCE  # a new sequence starts from it
        self._tries = Tries()

    def observe(
        self, chunks: list[Chunk], made: list[list[int]], batch: Batch, hidden: Any
    ) -> None:
        """Cache the rows of a step. Those of wrong guesses are overwritten, as the model's are."""
        following, starts = np.roll(batch.token_ids, -1), batch.row_starts.tolist()
        lasts: dict[SequenceKey, int] = {}
        for chunk, token_ids, first in zip(chunks, made, starts, strict=False):
            row = first + chunk.end - chunk.start - 1
            if token_ids:
                lasts[chunk.key] = row = row + len(token_ids) - 1
                following[row] = token_ids[-1]
            else:
                following[row] = chunk.token_ids[min(chunk.end, len(chunk.token_ids) - 1)]
        states = self._head.follow(hidden, len(following))
        self._head.store(dataclasses.replace(batch, token_ids=following))
        if not 0 < len(lasts) <= MAX_SPECULATING:
            return
        kept = self._backend.empty(len(lasts), states.shape[1])
        self._backend.take_rows(states, list(lasts.values()), kept)
        rope = batch.positions if batch.rope_positions is None else batch.rope_positions
        for index, (key, row) in enumerate(lasts.items()):
            self._rows[key] = _Row(batch.positions.item(row), kept, index, rope[row].copy())

    def propose(self, chunks: list[Chunk], firsts: list[int]) -> dict[int, list[int]]:
        drafts, chances = self._ngrams.offers(chunks)
        ready = {
            index: self._settled(chunk)
            for index, chunk in enumerate(chunks)
            if chunk.lookahead
            and (row := self._rows.get(chunk.key))
            and row.position == chunk.start - 1
        }
        if ready and (lengths := self._lengths(chunks, ready, chances)):
            for index, guesses in self._guess(chunks, lengths).items():
                ready[index].latest, ready[index].start = guesses, chunks[index].end
                own = ready[index].rate.chances(len(guesses))
                if sum(own) > sum(chances[index]):  # a try may be the poorer guess
                    drafts[index], chances[index] = guesses, own
        lengths = worthwhile_lengths(chances, chunks, self._cost)
        return {index: drafts[index][:length] for index, length in lengths.items()}

    def is_worth_a_wait(self, chunks: list[Chunk], most: int) -> bool:
        by_ngrams = self._ngrams.is_worth_a_wait(chunks, most)
        rates = {i: self._settled(chunk).rate for i, chunk in enumerate(chunks) if chunk.samples}
        if by_ngrams or not rates:
            return by_ngrams
        cost = self._cost.drafted_row(self._relative_size, len(rates))
        chances = {index: rate.chances(most) for index, rate in rates.items()}
        if worthwhile_lengths(chances, chunks, self._cost, cost):
            return True
        hoped = dict.fromkeys(rates, HitRate(GOOD_CHANCE).chances(most))
        return self._tries.is_due() and bool(worthwhile_lengths(hoped, chunks, self._cost, cost))

    def forget(self, key: SequenceKey) -> None:
        self._ngrams.forget(key)
        self._rows.pop(key, None)
        self._guesses.pop(key, None)

    def _settled(self, chunk: Chunk) -> Guesses:
        if (guesses := self._guesses.get(chunk.key)) is None:
            guesses = self._guesses[chunk.key] = Guesses(HitRate(self._latest_chance))
        if guesses.latest:
            if guesses.settle(chunk.token_ids):
                self._tries.succeeded()
            self._latest_chance = guesses.rate.chance
        return guesses

    def _lengths(
        self, chunks: list[Chunk], ready: dict[int, Guesses], by_ngrams: dict[int, list[float]]
    ) -> dict[int, int]:
        """How many guesses to make for each chunk. Unlike those of n-grams, each has a cost."""
        cost = self._cost.drafted_row(self._relative_size, len(ready))
        price = len(ready) / (self._cost.fixed + len(ready))  # of a row, in tokens

        def gain(chances: list[float], row_cost: float) -> float:
            return sum(max(chance - price * row_cost, 0) for chance in chances)

        def worthwhile(chances: dict[int, list[float]], step: StepCost) -> dict[int, int]:
            better = {i: c for i, c in chances.items() if gain(c, cost) > gain(by_ngrams[i], 1)}
            return worthwhile_lengths(better, chunks, step, cost)

        chances = {i: each.rate.chances(chunks[i].lookahead) for i, each in ready.items()}
        if lengths := worthwhile(chances, self._cost):
            return lengths
        # A try need not be checked, and the step before it has been waited for already.
        hoped, unchecked = {i: [GOOD_CHANCE] for i in ready}, self._cost._replace(wait=0)
        if self._tries.is_due() and (lengths := worthwhile(hoped, unchecked)):
            self._tries.made()
        return lengths

    def _guess(self, chunks: list[Chunk], lengths: dict[int, int]) -> dict[int, list[int]]:
        """Every pass is queued before any guess is awaited."""
        head, backend, live, passes = self._head, self._backend, sorted(lengths), Passes()
        self._restore([self._rows[chunks[index].key] for index in live])
        token_ids = [chunks[index].token_ids[chunks[index].start] for index in live]
        for depth in range(max(lengths.values())):
            own = [chunks[index] for index in live]
            hidden = head.forward(self._batch(own, token_ids, depth))
            draws = [self._samplers[chunk.key].draw_at(chunk.end + depth) for chunk in own]
            passes.add(live, backend.sample(head.logits(hidden, range(len(live))), draws))
            if rows := [row for row, index in enumerate(live) if lengths[index] > depth + 1]:
                backend.take_rows(hidden, rows, head.states(len(rows)))
                live, token_ids = [live[row] for row in rows], list(map(picked, rows))
        return passes.wait()

    def _restore(self, rows: list[_Row]) -> None:
        """Fill the head's states. That is one copy, unless some sequence sat the last step out."""
        states, first = self._head.states(len(rows)), 0
        for _, run in groupby(rows, lambda row: id(row.states)):
            indices = [row.index for row in run]
            end = first + len(indices)
            self._backend.take_rows(rows[first].states, indices, states[first:end])
            first = end

    def _batch(self, chunks: list[Chunk], token_ids: list[int], depth: int) -> Batch:
        rows = [self._rows[chunk.key] for chunk in chunks]
        batch = stateless_batch(chunks, token_ids, {}, [row.position + depth for row in rows])
        if not any(chunk.request.mm_features for chunk in chunks):
            return batch
        rope = np.array([np.broadcast_to(row.rope_position, 3) for row in rows], np.int32)
        return dataclasses.replace(batch, rope_positions=rope + depth)
