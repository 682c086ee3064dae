"""Sampling: each sequence's parameters become the `Draw` for its next token, the backend picks the
tokens of a step, and their logprobs are reported."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from engine_core.backends.batch import NO_TOKEN, Draw, Floats, LogitEdit, Scores, picked
from engine_core.backends.interface import Backend
from engine_core.proto import wire
from engine_core.proto.errors import InvalidRequestError
from engine_core.proto.messages import EngineCoreRequest, Failure, TokenLogprobs
from engine_core.runner.grammars.cache import Grammars
from engine_core.runner.heads.interface import NOT_FINITE
from engine_core.runner.heads.processed_logprobs import changes_logprobs, processed_logprobs
from engine_core.runner.logits_processors import (
    AllowedTokens,
    Bans,
    LogitBias,
    LogitsProcessor,
    OutputPenalties,
    RepetitionPenalty,
)
from engine_core.scheduling.plan import Chunk, ChunkResult, SequenceKey

GREEDY_BELOW = 1e-5
"""Dividing by a lower temperature could overflow, and would pick the likeliest token anyway."""

_DISCARDED = Draw(seed=0, child=0, position=0, temperature=0, top_k=0, top_p=1, min_p=0)


class Sampler:
    def __init__(
        self, request: EngineCoreRequest, vocab_size: int, processors: list[LogitsProcessor]
    ) -> None:
        params = request.sampling_params
        self.num_logprobs = params.logprobs
        self._seed = (params.seed or 0) % 2**64
        self._child = request.child_index
        self._temperature = params.temperature if params.temperature >= GREEDY_BELOW else 0.0
        self._top_k = params.top_k if 0 < params.top_k < vocab_size else 0
        self._top_p, self._min_p = params.top_p, params.min_p
        self._processors = processors
        # If not, a draw can be made before the tokens up to its position are known.
        self.reads_tokens = not all(isinstance(p, LogitBias | AllowedTokens) for p in processors)

    def draw(self, token_ids: list[int], position: int | None = None) -> Draw:
        """By default, for the position after the tokens."""
        edits: tuple[LogitEdit, ...] = ()
        for processor in self._processors:
            edits += tuple(processor.edits(token_ids))
        return self.draw_at(position or len(token_ids), edits)

    def draw_at(self, position: int, edits: tuple[LogitEdit, ...] = ()) -> Draw:
        return Draw(
            self._seed,
            self._child,
            position,
            self._temperature,
            self._top_k,
            self._top_p,
            self._min_p,
            edits,
        )


class Samplers(dict[SequenceKey, Sampler]):
    """Each sequence's sampler, made at its first token so that a long queue costs little."""

    def __init__(
        self, model_files: dict[str, bytes], vocab_size: int, eos_token_ids: frozenset[int]
    ) -> None:
        self._vocab_size = vocab_size
        self._eos_token_ids = eos_token_ids
        self.grammars = Grammars(model_files, vocab_size, eos_token_ids)
        self._prepared: dict[SequenceKey, EngineCoreRequest] = {}

    def prepare(self, key: SequenceKey, request: EngineCoreRequest) -> Future[Any] | None:
        self._prepared[key] = request
        return self.grammars.prepare(key, request)

    def forget(self, key: SequenceKey) -> None:
        self._prepared.pop(key, None)
        self.pop(key, None)
        self.grammars.forget(key)

    def __missing__(self, key: SequenceKey) -> Sampler:
        request = self._prepared.pop(key)
        mask = self.grammars.mask(key, request)
        processors = _processors(request, self._vocab_size, self._eos_token_ids, mask)
        self[key] = Sampler(request, self._vocab_size, processors)
        return self[key]


def _processors(
    request: EngineCoreRequest,
    vocab_size: int,
    eos_token_ids: frozenset[int],
    mask: LogitsProcessor | None,
) -> list[LogitsProcessor]:
    """`mask` is the request's grammar, if it has one."""
    params = request.sampling_params
    processors: list[LogitsProcessor] = []
    if params.logit_bias:
        processors.append(LogitBias(params.logit_bias))
    if params.repetition_penalty != 1:
        processors.append(RepetitionPenalty(params.repetition_penalty))
    if params.frequency_penalty or params.presence_penalty:
        processors.append(
            OutputPenalties(
                params.frequency_penalty, params.presence_penalty, len(request.prompt_token_ids)
            )
        )

    if params.allowed_token_ids:
        mask = AllowedTokens(params.allowed_token_ids, vocab_size)
    if params.min_tokens or request.bad_words_token_ids:
        stops = {*params.stop_tokens, *(eos_token_ids if params.stops_at_eos else ())}
        mask = Bans(mask, request, stops, vocab_size)
    return [*processors, mask] if mask else processors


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
