"""The logprobs of a prompt's own tokens."""

from typing import Any

import numpy as np

from engine_core.backends.interface import Backend
from engine_core.models.interface import Model
from engine_core.runner.heads.interface import MAX_SCORED_ROWS, NOT_FINITE
from engine_core.runner.heads.picks import token_logprobs
from engine_core.scheduling.plan import Chunk, ChunkResult


class PromptScores:
    """Scoring of a chunk that begins at `first_row`. Making this queues it on the device."""

    def __init__(
        self, model: Model[Any], backend: Backend[Any], hidden: Any, first_row: int, chunk: Chunk
    ) -> None:
        self._top = chunk.request.sampling_params.prompt_logprobs or 0
        self._pieces = []
        for first in range(0, len(chunk.scored), MAX_SCORED_ROWS):
            piece = chunk.scored[first : first + MAX_SCORED_ROWS]
            logits = model.logits(hidden, [first_row + at - chunk.start for at in piece])
            following = chunk.token_ids[piece.start + 1 : piece.stop + 1]
            self._pieces.append(backend.score(logits, following, self._top))

    def wait_into(self, result: ChunkResult) -> None:
        result.prompt_logprobs = []
        for piece in self._pieces:
            scores = piece()
            if np.isnan(scores.logprobs).any():
                result.failure = NOT_FINITE
                return
            rows = range(len(scores.logprobs))
            result.prompt_logprobs += [token_logprobs(scores, row, self._top) for row in rows]
