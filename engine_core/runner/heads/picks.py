"""The backend picks a token from each row of logits, and its logprobs are reported."""

from collections.abc import Callable, Mapping
from typing import Any

from engine_core.backends.batch import NO_TOKEN, Draw, Floats, Scores, picked
from engine_core.backends.interface import Backend
from engine_core.proto import wire
from engine_core.proto.errors import InvalidRequestError
from engine_core.proto.messages import Failure, TokenLogprobs
from engine_core.runner.heads.interface import NOT_FINITE
from engine_core.runner.heads.processed_logprobs import changes_logprobs, processed_logprobs
from engine_core.runner.sampler import Samplers
from engine_core.scheduling.plan import Chunk, ChunkResult

_DISCARDED = Draw(seed=0, child=0, position=0, temperature=0, top_k=0, top_p=1, min_p=0)


class Picks:
    """Sampling for each chunk from its row of the logits. Making this queues it on the device."""

    on_device = True  # a row costs the host next to nothing

    def __init__(
        self,
        backend: Backend[Any],
        samplers: Samplers,
        logits: Any,
        chunks: list[Chunk],
        positions: Mapping[int, int],
    ) -> None:
        """A row that is not in `positions` is for the position after its chunk's tokens."""
        self._failures: dict[int, Failure] = {}
        self._tops: dict[int, int] = {}  # for the rows that want logprobs
        self._scores: Callable[[], Scores] | None = None
        draws = []
        for row, chunk in enumerate(chunks):
            sampler = samplers[chunk.key]
            if sampler.num_logprobs is not None:
                self._tops[row] = sampler.num_logprobs
            try:
                draws.append(sampler.draw(chunk.token_ids, positions.get(row)))
            except InvalidRequestError as error:
                self._failures[row] = wire.to_failure(error)
                draws.append(_DISCARDED)
        self._token_ids = backend.sample(logits, draws)
        self._draws = draws
        if self._tops:
            chosen = list(map(picked, range(max(self._tops) + 1)))
            self._scores = backend.score(logits[: len(chosen)], chosen, max(self._tops.values()))

    def wait(self) -> list[ChunkResult]:
        token_ids = self._token_ids()
        results = [ChunkResult([token_id]) for token_id in token_ids]
        if self._scores:
            scores = self._scores()
            for row, top in self._tops.items():
                results[row].logprobs = [token_logprobs(scores, row, top)]
        failures = self._failures
        if NO_TOKEN in token_ids:
            broken = (row for row, token_id in enumerate(token_ids) if token_id == NO_TOKEN)
            failures = failures | dict.fromkeys(broken, NOT_FINITE)
        for row, failure in failures.items():
            results[row] = ChunkResult([], failure=failure)
        return results


class ProcessedPicks(Picks):
    """Its logprobs are those that it samples by. Where they differ, it waits for the logits."""

    on_device = False

    def __init__(
        self,
        backend: Backend[Any],
        samplers: Samplers,
        logits: Any,
        chunks: list[Chunk],
        positions: Mapping[int, int],
    ) -> None:
        super().__init__(backend, samplers, logits, chunks, positions)
        self._logits: dict[int, Floats] = {
            row: backend.read(logits[row : row + 1])[0]
            for row in self._tops
            if changes_logprobs(self._draws[row])
        }

    def wait(self) -> list[ChunkResult]:
        results = super().wait()
        for row, logits in self._logits.items():
            if not (result := results[row]).failure:
                draw, [token_id] = self._draws[row], result.token_ids
                result.logprobs = [processed_logprobs(logits, draw, token_id, self._tops[row])]
        return results


def token_logprobs(scores: Scores, row: int, top: int) -> TokenLogprobs:
    return TokenLogprobs(
        float(scores.logprobs[row]),
        int(scores.ranks[row]),
        scores.top_token_ids[row, :top].tolist(),
        scores.top_logprobs[row, :top].tolist(),
    )
