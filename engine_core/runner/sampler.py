"""One sequence's sampling parameters, as the `Draw` for its next token."""

from concurrent.futures import Future

from llguidance import LLMatcher

from engine_core.backends.batch import Draw
from engine_core.proto.messages import EngineCoreRequest
from engine_core.runner.grammars import GrammarCompiler, GrammarMask
from engine_core.runner.logits_processors import LogitsProcessor, create_processors
from engine_core.scheduling.plan import SequenceKey

GREEDY_BELOW = 1e-5
"""Dividing by a lower temperature could overflow, and would pick the likeliest token anyway."""


class Sampler:
    def __init__(
        self, request: EngineCoreRequest, vocab_size: int, processors: list[LogitsProcessor]
    ) -> None:
        params = request.sampling_params
        self._seed = (params.seed or 0) % 2**64
        self._child = request.child_index
        self._shape = (
            params.temperature if params.temperature >= GREEDY_BELOW else 0.0,
            params.top_k if 0 < params.top_k < vocab_size else 0,
            params.top_p,
            params.min_p,
        )
        self._processors = processors

    def draw(self, token_ids: list[int]) -> Draw:
        draw = self.unedited(len(token_ids))
        if not self._processors:
            return draw
        edits = [edit for processor in self._processors for edit in processor.edits(token_ids)]
        return draw._replace(edits=tuple(edits))

    def unedited(self, position: int) -> Draw:
        return Draw(self._seed, self._child, position, *self._shape)


class Samplers:
    """Each sequence's sampler, made at its first token so that a long queue costs nothing."""

    def __init__(
        self, model_files: dict[str, bytes], vocab_size: int, eos_token_ids: frozenset[int]
    ) -> None:
        self._vocab_size = vocab_size
        self._eos_token_ids = eos_token_ids
        self._compiler = GrammarCompiler(model_files, vocab_size, eos_token_ids)
        self._grammars: dict[SequenceKey, Future[LLMatcher]] = {}
        self._samplers: dict[SequenceKey, Sampler] = {}

    def prepare(self, key: SequenceKey, request: EngineCoreRequest) -> Future[LLMatcher] | None:
        if shape := request.sampling_params.structured_outputs:
            self._grammars[key] = self._compiler.compile(shape)
        return self._grammars.get(key)

    def get(self, key: SequenceKey, request: EngineCoreRequest) -> Sampler:
        if key not in self._samplers:
            mask = None
            if grammar := self._grammars.pop(key, None):
                mask = GrammarMask(
                    grammar.result(), len(request.prompt_token_ids), self._vocab_size
                )
            processors = create_processors(request, self._vocab_size, self._eos_token_ids, mask)
            self._samplers[key] = Sampler(request, self._vocab_size, processors)
        return self._samplers[key]

    def forget(self, key: SequenceKey) -> None:
        self._grammars.pop(key, None)
        self._samplers.pop(key, None)
