"""Drafts from a model's own MTP head, or by n-grams for a sequence where those promise more.

The head caches a row for every row of the model, in the same step and the same blocks. So the
prefix cache and preemption serve both. A row is made with the token after it, so where two prompts
part exactly at a block's end, the last shared row has the other's. That can only spoil a guess.
"""

import dataclasses
from typing import Any

import numpy as np

from engine_core.backends.batch import NO_TOKEN, Batch, Floats, Ints
from engine_core.backends.interface import Backend
from engine_core.models.interface import MtpModel
from engine_core.runner.batching import stateless_batch
from engine_core.runner.drafting.ngram import NgramDrafter
from engine_core.runner.drafting.pricing import Guesses, HitRate, worthwhile_lengths
from engine_core.runner.sampler import Samplers
from engine_core.scheduling.plan import Chunk, ChunkResult, SequenceKey

GOOD_CHANCE = 0.8
"""How often a head is taken to be right, at first and when it is given another try."""

LONGEST_REST = 64
"""A head that is not worth running gets another try after at most this many steps."""


@dataclasses.dataclass(slots=True)
class _Row:
    """The row that gave a sequence's latest token."""

    position: int
    state: Floats
    rope_position: Ints | int


class MtpDrafter:
    def __init__(
        self,
        head: MtpModel[Any],
        backend: Backend[Any],
        samplers: Samplers,
        fixed_cost: float,
        relative_size: float,
    ) -> None:
        self._head = head
        self._backend = backend
        self._samplers = samplers
        self._fixed_cost = fixed_cost
        self._relative_size = relative_size
        self._ngrams = NgramDrafter(fixed_cost)
        self._rows: dict[SequenceKey, _Row] = {}
        self._guesses: dict[SequenceKey, Guesses] = {}
        self._latest_chance = GOOD_CHANCE  # a new sequence starts from it
        self._rest = self._rested = 0

    def observe(
        self, chunks: list[Chunk], results: list[ChunkResult], batch: Batch, hidden: Any
    ) -> None:
        """Cache the rows of a step. Those of wrong guesses are overwritten, as the model's are."""
        following, starts = np.roll(batch.token_ids, -1), batch.row_starts.tolist()
        lasts: dict[SequenceKey, int] = {}
        for chunk, result, first in zip(chunks, results, starts, strict=False):
            row = first + chunk.end - chunk.start - 1
            if result.token_ids:
                lasts[chunk.key] = row = row + len(result.token_ids) - 1
                following[row] = result.token_ids[-1]
            else:
                following[row] = chunk.token_ids[min(chunk.end, len(chunk.token_ids) - 1)]
        states = self._head.follow(hidden, len(following))
        self._head.store(dataclasses.replace(batch, token_ids=following))
        rope = batch.positions if batch.rope_positions is None else batch.rope_positions
        for key, row in lasts.items():
            state = self._backend.read(states[row : row + 1])
            self._rows[key] = _Row(batch.positions.item(row), state, rope[row].copy())

    def propose(self, chunks: list[Chunk]) -> dict[int, list[int]]:
        drafts, chances = self._ngrams.offers(chunks)
        ready = {
            index: self._settled(chunk)
            for index, chunk in enumerate(chunks)
            if chunk.lookahead
            and (row := self._rows.get(chunk.key))
            and row.position == chunk.start - 1
        }
        if ready and (lengths := self._lengths(chunks, ready, chances)):
            self._guess(chunks, {index: ready[index] for index in lengths}, lengths)
            for index, length in lengths.items():
                own = ready[index].rate.chances(length)
                if sum(own) > sum(chances[index]):  # a try may be the poorer guess
                    drafts[index], chances[index] = ready[index].latest, own
        lengths = worthwhile_lengths(chances, chunks, self._fixed_cost)
        return {index: drafts[index][:length] for index, length in lengths.items()}

    def forget(self, key: SequenceKey) -> None:
        self._ngrams.forget(key)
        self._rows.pop(key, None)
        self._guesses.pop(key, None)

    def _settled(self, chunk: Chunk) -> Guesses:
        if (guesses := self._guesses.get(chunk.key)) is None:
            guesses = self._guesses[chunk.key] = Guesses(HitRate(self._latest_chance))
        if guesses.latest:
            if guesses.settle(chunk.token_ids):
                self._rest = 0
            self._latest_chance = guesses.rate.chance
        guesses.start = chunk.end
        return guesses

    def _lengths(
        self, chunks: list[Chunk], ready: dict[int, Guesses], by_ngrams: dict[int, list[float]]
    ) -> dict[int, int]:
        """How many guesses to make for each chunk. Unlike those of n-grams, each has a cost."""
        cost = 1 + self._relative_size * (1 + self._fixed_cost / len(ready))
        price = len(ready) / (self._fixed_cost + len(ready))  # of a row, in tokens

        def gain(chances: list[float], row_cost: float) -> float:
            return sum(max(chance - price * row_cost, 0) for chance in chances)

        def worthwhile(chances: dict[int, list[float]]) -> dict[int, int]:
            better = {i: c for i, c in chances.items() if gain(c, cost) > gain(by_ngrams[i], 1)}
            return worthwhile_lengths(better, chunks, self._fixed_cost, cost)

        chances = {i: each.rate.chances(chunks[i].lookahead) for i, each in ready.items()}
        if lengths := worthwhile(chances):
            return lengths
        # A poor rate recovers only if the head is tried. Each try that fails doubles the rest.
        self._rested += 1
        if self._rested > self._rest and (lengths := worthwhile({i: [GOOD_CHANCE] for i in ready})):
            self._rest, self._rested = min(2 * self._rest + 1, LONGEST_REST), 0
        return lengths

    def _guess(
        self, chunks: list[Chunk], guesses: dict[int, Guesses], lengths: dict[int, int]
    ) -> None:
        head, backend, live = self._head, self._backend, list(lengths)
        states = np.vstack([self._rows[chunks[index].key].state for index in live])
        backend.write(head.states(len(live)), states)
        token_ids = [chunks[index].token_ids[chunks[index].start] for index in live]
        for depth in range(max(lengths.values())):
            own = [chunks[index] for index in live]
            hidden = head.forward(self._batch(own, token_ids, depth))
            draws = [self._samplers[chunk.key].draw_at(chunk.end + depth) for chunk in own]
            picks = backend.sample(head.logits(hidden, range(len(live))), draws)()
            for index, token_id in zip(live, picks, strict=True):
                guesses[index].latest.append(0 if token_id == NO_TOKEN else token_id)
            if rows := [row for row, index in enumerate(live) if lengths[index] > depth + 1]:
                backend.take_rows(hidden, rows, head.states(len(rows)))
                live = [live[row] for row in rows]
                token_ids = [guesses[index].latest[-1] for index in live]

    def _batch(self, chunks: list[Chunk], token_ids: list[int], depth: int) -> Batch:
        rows = [self._rows[chunk.key] for chunk in chunks]
        batch = stateless_batch(chunks, token_ids, {}, [row.position + depth for row in rows])
        if not any(chunk.request.mm_features for chunk in chunks):
            return batch
        rope = np.array([np.broadcast_to(row.rope_position, 3) for row in rows], np.int32)
        return dataclasses.replace(batch, rope_positions=rope + depth)
