"""One sequence's sampling parameters, as the `Draw` for its next token."""

from engine_core.backends.batch import Draw
from engine_core.proto.messages import EngineCoreRequest
from engine_core.runner.logits_processors import create_processors

GREEDY_BELOW = 1e-5
"""Dividing by a lower temperature could overflow, and would pick the likeliest token anyway."""


class Sampler:
    def __init__(
        self, request: EngineCoreRequest, vocab_size: int, eos_token_ids: frozenset[int]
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
        self._processors = create_processors(request, vocab_size, eos_token_ids)

    def draw(self, token_ids: list[int]) -> Draw:
        edits = [edit for processor in self._processors for edit in processor.edits(token_ids)]
        return Draw(self._seed, self._child, len(token_ids), *self._shape, tuple(edits))
