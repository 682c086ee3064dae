"""How much memory an answer takes in a frontend, reckoned from its request before it is made.

The sizes are of Python's objects and of the JSON made from them, as measured and rounded up.
"""

from dataclasses import dataclass
from typing import cast

from engine_core.frontend.serving.dialect import Job, StreamedJob
from engine_core.proto.messages import CoreInfo, EngineCoreRequest

TOKEN_ID_BYTES = 64
"""Kept until the request ends, so that it can resume on another core."""

TOKEN_TEXT_BYTES = 96

HELD_LOGPROB_BYTES = 250
WRITTEN_LOGPROB_BYTES = 200
VECTOR_NUMBER_BYTES = 56

JSON_COPIES = 3
"""Of a text, on its way into an answer."""

USUAL_TOKENS = 1024
"""How long a sample is taken to be, if it may stop by itself."""


@dataclass(frozen=True, slots=True)
class AnswerSize:
    """Its extras are all but its tokens' ids and text: logprobs, echoed prompts and vectors. They
    can be a hundred times larger than those."""

    fixed_extras: int  # what does not depend on the output, in bytes
    extras_per_token: int = 0
    streamed: bool = False
    usual_tokens: int = 0  # over all of its samples
    asked_tokens: int = 0  # by max_tokens, or without that the usual number

    def extras(self, num_unsent: int) -> int:
        return self.fixed_extras + num_unsent * self.extras_per_token

    def whole(self, num_tokens: int, num_unsent: int) -> int:
        return self.extras(num_unsent) + num_tokens * TOKEN_ID_BYTES + num_unsent * TOKEN_TEXT_BYTES

    def unsent(self, num_tokens: int) -> int:
        """How many of its tokens it holds at its end, if its client keeps up."""
        return 0 if self.streamed else num_tokens


def answer_size(job: Job, info: CoreInfo) -> AnswerSize:
    requests = [each.request for each in job.requests]
    if pooling := requests[0].pooling_params:
        numbers = (pooling.dimensions or info.embedding_size) if pooling.task == "embed" else 1
        return AnswerSize(len(requests) * numbers * VECTOR_NUMBER_BYTES)
    params, echo = requests[0].sampling_params, cast(StreamedJob, job).echo()
    num_scores = _per_position(params.prompt_logprobs) * sum(
        len(each.prompt_token_ids) for each in requests
    )
    score_bytes = HELD_LOGPROB_BYTES + echo.logprob_copies * WRITTEN_LOGPROB_BYTES
    usual, asked = zip(*(_lengths(each, info.max_model_len) for each in requests), strict=True)
    return AnswerSize(
        num_scores * score_bytes + JSON_COPIES * echo.json_bytes,
        _per_position(params.logprobs) * (HELD_LOGPROB_BYTES + WRITTEN_LOGPROB_BYTES),
        params.streams,
        params.n * sum(usual),
        params.n * sum(asked),
    )


def _per_position(top: int | None) -> int:
    """The likeliest tokens, the one that stands there, and one more for what holds them."""
    return 0 if top is None else top + 2


def _lengths(request: EngineCoreRequest, max_model_len: int) -> tuple[int, int]:
    """A sample's usual length, and the length that was asked for."""
    params = request.sampling_params
    most = max_model_len - len(request.prompt_token_ids)
    if params.max_tokens is not None:
        most = min(most, params.max_tokens)
    usual = min(most, max(params.min_tokens, USUAL_TOKENS)) if params.stops_at_eos else most
    return usual, usual if params.max_tokens is None else most
