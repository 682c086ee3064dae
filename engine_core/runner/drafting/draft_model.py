"""Drafts from a smaller model with the same vocabulary, sampled with the same noise.

Its layers lie in the same blocks as the main model's, and it reads every chunk that the main model
does. So the prefix cache and preemption serve both models, and know of only one.
"""

from collections import defaultdict
from typing import Any

from engine_core.backends.batch import picked
from engine_core.backends.interface import Backend
from engine_core.kv_cache.layout import StateSpec
from engine_core.models.interface import Model
from engine_core.runner.batching import batch_of, chunks_from
from engine_core.runner.drafting.passes import Passes
from engine_core.runner.drafting.pricing import (
    Guesses,
    HitRate,
    StepCost,
    Tries,
    worthwhile_lengths,
)
from engine_core.runner.sampler import Samplers
from engine_core.scheduling.plan import Chunk, SequenceKey

FIRST_CHANCE = 0.6
"""How often the model is taken to be right, until a sequence shows otherwise."""


class ModelDrafter:
    def __init__(
        self,
        model: Model[Any],
        backend: Backend[Any],
        samplers: Samplers,
        cost: StepCost,
        relative_size: float,
    ) -> None:
        self._model = model
        self._backend = backend
        self._samplers = samplers
        self._cost = cost
        self._relative_size = relative_size
        # A state must have seen every guess that may come true: it cannot go back for the last.
        self._feeds_last = any(isinstance(each, StateSpec) for each in model.caches)
        self._tracks: defaultdict[SequenceKey, Guesses] = defaultdict(
            lambda: Guesses(HitRate(FIRST_CHANCE))
        )
        self._tries = Tries()

    def propose(self, chunks: list[Chunk], firsts: list[int]) -> dict[int, list[int]]:
        firsts, starts = firsts.copy(), [chunk.start for chunk in chunks]
        for index, chunk in enumerate(chunks):
            if self._owes_a_token(chunk):
                firsts[index], starts[index] = chunk.token_ids[chunk.start - 1], chunk.start - 1
        batch = chunks_from(chunks, firsts, starts)
        hidden = self._model.forward(batch)
        # Each gets one guess even if none is worth checking, or a poor rate could never recover.
        rows = {i: int(batch.row_starts[i + 1]) - 1 for i, c in enumerate(chunks) if c.lookahead}
        if not rows:
            return {}
        tracks = {index: self._tracks[chunks[index].key] for index in rows}
        chances = {i: track.rate.chances(chunks[i].lookahead) for i, track in tracks.items()}
        lengths = self._worthwhile(chances, chunks)
        for index, guesses in self._guess(chunks, hidden, rows, lengths).items():
            tracks[index].latest, tracks[index].start = guesses, chunks[index].end
        return {index: tracks[index].latest for index in lengths}

    def is_worth_a_wait(self, chunks: list[Chunk], most: int) -> bool:
        tracks = {i: self._settled(chunk)[0] for i, chunk in enumerate(chunks) if chunk.samples}
        if self._worthwhile({i: track.rate.chances(most) for i, track in tracks.items()}, chunks):
            return True
        hoped = dict.fromkeys(tracks, HitRate(FIRST_CHANCE).chances(most))
        if trying := self._tries.is_due() and bool(self._worthwhile(hoped, chunks)):
            self._tries.made()
        return trying

    def forget(self, key: SequenceKey) -> None:
        self._tracks.pop(key, None)

    def _settled(self, chunk: Chunk) -> tuple[Guesses, bool]:
        """And whether its latest draft has just come true."""
        track = self._tracks[chunk.key]
        if came_true := track.settle(chunk.token_ids):
            self._tries.succeeded()
        return track, came_true

    def _owes_a_token(self, chunk: Chunk) -> bool:
        """A draft's last token is not fed back to this model, and is owed if it came true."""
        came_true = self._settled(chunk)[1]
        return came_true and 0 < chunk.start < len(chunk.token_ids) and not self._feeds_last

    def _worthwhile(self, chances: dict[int, list[float]], chunks: list[Chunk]) -> dict[int, int]:
        row_cost = self._cost.drafted_row(self._relative_size, len(chunks))
        return worthwhile_lengths(chances, chunks, self._cost, row_cost)

    def _guess(
        self, chunks: list[Chunk], hidden: Any, rows: dict[int, int], lengths: dict[int, int]
    ) -> dict[int, list[int]]:
        """From each chunk's row of `hidden`. Every pass is queued before any guess is awaited."""
        passes = Passes()
        while rows:
            depth = len(passes)
            draws = [self._samplers[chunks[i].key].draw_at(chunks[i].end + depth) for i in rows]
            logits = self._model.logits(hidden, list(rows.values()))
            passes.add(list(rows), self._backend.sample(logits, draws))
            fed = {
                index: picked(row)
                for row, index in enumerate(rows)
                if depth + 1 < lengths.get(index, 0) + self._feeds_last
            }
            if fed:
                own = [chunks[index] for index in fed]
                batch = batch_of(own, list(fed.values()), {}, [c.end + depth for c in own])
                hidden = self._model.forward(batch)
            rows = {index: row for row, index in enumerate(fed) if depth + 1 < lengths[index]}
        return passes.wait()
