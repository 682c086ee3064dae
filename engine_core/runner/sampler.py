"""Each sequence's parameters become the `Draw` for its next token."""

from concurrent.futures import Future
from typing import Any

from engine_core.backends.batch import Draw, LogitEdit
from engine_core.proto.messages import EngineCoreRequest
from engine_core.runner.grammars.cache import Grammars
from engine_core.runner.logits_processors import (
    AllowedTokens,
    Bans,
    LogitBias,
    LogitsProcessor,
    OutputPenalties,
    RepetitionPenalty,
)
from engine_core.scheduling.plan import SequenceKey

GREEDY_BELOW = 1e-5
"""Dividing by a lower temperature could overflow, and would pick the likeliest token anyway."""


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
