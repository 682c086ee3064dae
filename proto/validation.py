"""Whether a core can run a request. The frontend asks before sending, and the core asks again."""

from itertools import chain

from engine_core.proto import checks, limits
from engine_core.proto.errors import ContextLengthError, InvalidRequestError
from engine_core.proto.messages import CoreInfo, EngineCoreRequest


def check_request(request: EngineCoreRequest, info: CoreInfo) -> None:
    """Raise `InvalidRequestError` unless the request is valid. Its params checked themselves."""
    checks.phrase("request_id", request.request_id)
    checks.integer("priority", request.priority, -(2**63))
    checks.integer("child_index", request.child_index, 0, limits.MAX_N - request.sampling_params.n)
    if request.data_parallel_rank is not None:
        checks.integer("data_parallel_rank", request.data_parallel_rank, 0)
    if request.cache_salt is not None:
        checks.phrase("cache_salt", request.cache_salt)
    _check_lengths(request, info.max_model_len)
    _check_token_ids(request, info.vocab_size)

    params = request.sampling_params
    for name, count in (("logprobs", params.logprobs), ("prompt_logprobs", params.prompt_logprobs)):
        if count is not None:
            checks.integer(name, count, 0, info.max_logprobs)


def check_single_sequence(request: EngineCoreRequest) -> None:
    """Refuse what only a frontend can carry out, so that a raw client is not silently ignored."""
    params = request.sampling_params
    if params.n != 1:
        checks.refuse("n", "1 at a core: add one request for each child_index", params.n)
    if params.stop:
        checks.refuse("stop", "unset at a core: watch the text and abort", params.stop)
    if params.bad_words:
        checks.refuse("bad_words", "unset at a core: send bad_words_token_ids", params.bad_words)


def check_context(num_prompt_tokens: int, num_output_tokens: int, max_model_len: int) -> None:
    if num_prompt_tokens + num_output_tokens > max_model_len:
        output = f" and the output needs {num_output_tokens} more" if num_output_tokens else ""
        raise ContextLengthError(
            f"This model's maximum context length is {max_model_len} tokens, but the prompt has "
            f"{num_prompt_tokens}{output}. Shorten the request, or raise max_model_len.",
            "prompt",
        )


def _check_lengths(request: EngineCoreRequest, max_model_len: int) -> None:
    max_tokens = request.sampling_params.max_tokens
    produced = len(request.output_token_ids)
    known = len(request.prompt_token_ids) + produced
    if not request.prompt_token_ids:
        raise InvalidRequestError("The prompt is empty: it needs at least one token.", "prompt")
    check_context(known, 0 if max_tokens == 0 else 1, max_model_len)
    if produced and max_tokens is not None and produced >= max_tokens:
        checks.refuse("output_token_ids", f"fewer than max_tokens ({max_tokens})", produced)


def _check_token_ids(request: EngineCoreRequest, vocab_size: int) -> None:
    params = request.sampling_params
    words = request.bad_words_token_ids
    if not all(words) or sum(map(len, words)) > limits.MAX_BAD_WORD_TOKENS:
        wanted = f"non-empty, and at most {limits.MAX_BAD_WORD_TOKENS} tokens in all"
        checks.refuse("bad_words", wanted, words)
    checks.within_vocabulary("prompt", request.prompt_token_ids, vocab_size)
    checks.within_vocabulary("output_token_ids", request.output_token_ids, vocab_size)
    checks.within_vocabulary("bad_words", list(chain.from_iterable(words)), vocab_size)
    checks.within_vocabulary("logit_bias", params.logit_bias or (), vocab_size)
    checks.within_vocabulary("allowed_token_ids", params.allowed_token_ids or (), vocab_size)
    checks.within_vocabulary("stop_token_ids", params.stop_token_ids or (), vocab_size)
