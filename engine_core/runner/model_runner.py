"""Runs a plan on a model: one forward pass, then logits for only the rows that need them."""

from collections import deque
from concurrent.futures import Future
from typing import Any

import numpy as np

from engine_core.backends.batch import NO_TOKEN, Draw, Scores
from engine_core.backends.interface import Backend
from engine_core.models.decoder import Decoder
from engine_core.proto.errors import RequestFailedError
from engine_core.proto.messages import EngineCoreRequest, TokenLogprobs
from engine_core.runner.batching import build_batch
from engine_core.runner.sampler import Samplers
from engine_core.scheduling.plan import Chunk, ChunkResult, Plan, SequenceKey

MAX_SCORED_ROWS = 64
"""A prompt is scored in pieces, since every row of logits is as wide as the vocabulary."""

_DISCARDED = Draw(seed=0, child=0, position=0, temperature=0, top_k=0, top_p=1, min_p=0)


class ModelRunner:
    def __init__(self, decoder: Decoder[Any], backend: Backend[Any], samplers: Samplers) -> None:
        self._decoder = decoder
        self._backend = backend
        self._samplers = samplers
        self._results: deque[list[ChunkResult]] = deque()

    def prepare(self, key: SequenceKey, request: EngineCoreRequest) -> Future[Any] | None:
        return self._samplers.prepare(key, request)

    def forget(self, key: SequenceKey) -> None:
        self._samplers.forget(key)

    def submit(self, plan: Plan) -> None:
        self._results.append(self._run(plan.chunks) if plan.chunks else [])

    def result(self) -> list[ChunkResult]:
        return self._results.popleft()

    def _run(self, chunks: list[Chunk]) -> list[ChunkResult]:
        batch = build_batch(chunks)
        hidden = self._decoder.forward(batch)
        row_starts = batch.row_starts.tolist()
        results = [ChunkResult() for _ in chunks]

        sampling = [index for index, chunk in enumerate(chunks) if chunk.samples]
        if sampling:
            logits = self._decoder.logits(hidden, [row_starts[index + 1] - 1 for index in sampling])
            self._sample(logits, [chunks[i] for i in sampling], [results[i] for i in sampling])
        for index, chunk in enumerate(chunks):
            if chunk.scored:
                self._score_prompt(hidden, row_starts[index] - chunk.start, chunk, results[index])
        return results

    def _sample(self, logits: Any, chunks: list[Chunk], results: list[ChunkResult]) -> None:
        draws = list(map(self._draw, chunks, results))
        token_ids = self._backend.sample(logits, draws)
        for token_id, result in zip(token_ids, results, strict=True):
            if token_id == NO_TOKEN:
                _spoil(result)
            else:
                result.token_ids.append(token_id)

        tops = [chunk.request.sampling_params.logprobs for chunk in chunks]
        if wanted := {row: top for row, top in enumerate(tops) if top is not None}:
            chosen = [max(token_id, 0) for token_id in token_ids]
            scores = self._backend.score(logits, chosen, max(wanted.values()))
            for row, top in wanted.items():
                results[row].logprobs = [_token_logprobs(scores, row, top)]

    def _score_prompt(self, hidden: Any, offset: int, chunk: Chunk, result: ChunkResult) -> None:
        top = chunk.request.sampling_params.prompt_logprobs or 0
        result.prompt_logprobs = []
        for first in range(0, len(chunk.scored), MAX_SCORED_ROWS):
            piece = chunk.scored[first : first + MAX_SCORED_ROWS]
            logits = self._decoder.logits(hidden, [offset + position for position in piece])
            following = chunk.token_ids[piece.start + 1 : piece.stop + 1]
            scores = self._backend.score(logits, following, top)
            if np.isnan(scores.logprobs).any():
                _spoil(result)
                return
            result.prompt_logprobs += [
                _token_logprobs(scores, row, top) for row in range(len(piece))
            ]

    def _draw(self, chunk: Chunk, result: ChunkResult) -> Draw:
        try:
            return self._samplers.get(chunk.key, chunk.request).draw(chunk.token_ids)
        except RequestFailedError as error:
            result.error = str(error)
            return _DISCARDED


def _spoil(result: ChunkResult) -> None:
    result.error = "The model's logits are not finite numbers. Its weights may be damaged."
    result.spoiled = True


def _token_logprobs(scores: Scores, row: int, top: int) -> TokenLogprobs:
    return TokenLogprobs(
        float(scores.logprobs[row]),
        int(scores.ranks[row]),
        scores.top_token_ids[row, :top].tolist(),
        scores.top_logprobs[row, :top].tolist(),
    )
