"""One sequence's sampling parameters, as the `Draw` for its next token."""

from concurrent.futures import Future

from engine_core.backends.batch import Draw, LogitEdit
from engine_core.proto.messages import EngineCoreRequest
from engine_core.runner.grammars import Grammar, Grammars
from engine_core.runner.logits_processors import LogitsProcessor, create_processors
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

    def draw(self, token_ids: list[int]) -> Draw:
        edits: tuple[LogitEdit, ...] = ()
        for processor in self._processors:
            edits += tuple(processor.edits(token_ids))
        return self.draw_at(len(token_ids), edits)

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

    def prepare(self, key: SequenceKey, request: EngineCoreRequest) -> Future[Grammar] | None:
        shape = request.sampling_params.structured_outputs
        self._prepared[key] = request
        return self.grammars.prepare(key, shape, request.cache_salt) if shape else None

    def forget(self, key: SequenceKey) -> None:
        self._prepared.pop(key, None)
        self.pop(key, None)
        self.grammars.forget(key)

    def __missing__(self, key: SequenceKey) -> Sampler:
        request = self._prepared.pop(key)
        mask = self.grammars.mask(key, len(request.prompt_token_ids))
        processors = create_processors(request, self._vocab_size, self._eos_token_ids, mask)
        self[key] = Sampler(request, self._vocab_size, processors)
        return self[key]
