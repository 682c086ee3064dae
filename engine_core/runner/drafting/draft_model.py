"""Drafts from a smaller model with the same vocabulary, sampled with the same noise.

Its layers lie in the same blocks as the main model's, and it reads every chunk that the main model
does. So the prefix cache and preemption serve both models, and know of only one.
"""

from collections import defaultdict
from typing import Any

from engine_core.backends.batch import NO_TOKEN
from engine_core.backends.interface import Backend
from engine_core.kv_cache.layout import StateSpec
from engine_core.models.interface import Model
from engine_core.runner.batching import batch_of, known_tokens
from engine_core.runner.drafting.pricing import Guesses, HitRate, worthwhile_lengths
from engine_core.runner.sampler import Samplers
from engine_core.scheduling.plan import Chunk, SequenceKey


class ModelDrafter:
    def __init__(
        self,
        model: Model[Any],
        backend: Backend[Any],
        samplers: Samplers,
        fixed_cost: float,
        relative_size: float,
    ) -> None:
        self._model = model
        self._backend = backend
        self._samplers = samplers
        self._fixed_cost = fixed_cost
        self._relative_size = relative_size
        # A state must have seen every guess that may come true: it cannot go back for the last.
        self._feeds_last = any(isinstance(each, StateSpec) for each in model.caches)
        self._tracks: defaultdict[SequenceKey, Guesses] = defaultdict(lambda: Guesses(HitRate(0.6)))

    def propose(self, chunks: list[Chunk]) -> dict[int, list[int]]:
        batch = known_tokens(chunks, list(map(self._catch_up, chunks)))
        hidden = self._model.forward(batch)
        lengths = self._lengths(chunks)
        guesses = {i: self._tracks[c.key].latest for i, c in enumerate(chunks) if c.lookahead}
        # Each gets one guess even if none is worth checking, or a poor rate could never recover.
        live = list(guesses)
        rows = [int(batch.row_starts[index + 1]) - 1 for index in live]
        while live:
            self._extend(self._model.logits(hidden, rows), [chunks[index] for index in live])
            fed = [i for i in live if len(guesses[i]) < lengths.get(i, 0) + self._feeds_last]
            if fed:
                firsts = [guesses[index][-1] for index in fed]
                starts = [chunks[index].end + len(guesses[index]) - 1 for index in fed]
                batch = batch_of([chunks[index] for index in fed], firsts, {}, starts)
                hidden = self._model.forward(batch)
            rows = [row for row, index in enumerate(fed) if len(guesses[index]) < lengths[index]]
            live = [fed[row] for row in rows]
        return {index: guesses[index] for index in lengths}

    def forget(self, key: SequenceKey) -> None:
        self._tracks.pop(key, None)

    def _catch_up(self, chunk: Chunk) -> int:
        """The position from which this model reads the chunk."""
        # If a guess's last token was not fed back to this model and came true, it is owed.
        track = self._tracks[chunk.key]
        owed = track.settle(chunk.token_ids) and chunk.start > 0 and not self._feeds_last
        track.start = chunk.end
        return chunk.start - owed

    def _lengths(self, chunks: list[Chunk]) -> dict[int, int]:
        chances = {
            index: self._tracks[chunk.key].rate.chances(chunk.lookahead)
            for index, chunk in enumerate(chunks)
            if chunk.lookahead
        }
        own_cost = self._relative_size * (1 + self._fixed_cost / len(chunks))
        return worthwhile_lengths(chances, chunks, self._fixed_cost, 1 + own_cost)

    def _extend(self, logits: Any, chunks: list[Chunk]) -> None:
        guesses = [self._tracks[chunk.key].latest for chunk in chunks]
        draws = [
            self._samplers[chunk.key].draw_at(chunk.end + len(guess))
            for chunk, guess in zip(chunks, guesses, strict=True)
        ]
        for guess, token_id in zip(guesses, self._backend.sample(logits, draws)(), strict=True):
            guess.append(0 if token_id == NO_TOKEN else token_id)
