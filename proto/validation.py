"""Whether a core can run a request. The frontend asks before sending, and the core asks again."""

from itertools import chain

from engine_core.proto import checks, limits
from engine_core.proto.errors import ContextLengthError, InvalidRequestError
from engine_core.proto.messages import AdapterRef, CoreInfo, EngineCoreRequest
from engine_core.proto.multimodal import check_features
from engine_core.proto.pooling_params import PoolingParams
from engine_core.proto.reply_format import Turn


def check_request(request: EngineCoreRequest, info: CoreInfo) -> None:
    """Raise `InvalidRequestError` unless the request is valid. Its params checked themselves."""
    checks.phrase("request_id", request.request_id)
    checks.integer("priority", request.priority, -(2**63))
    checks.integer("child_index", request.child_index, 0, limits.MAX_N - request.sampling_params.n)
    if request.data_parallel_rank is not None:
        checks.integer("data_parallel_rank", request.data_parallel_rank, 0)
    if request.cache_salt is not None:
        checks.phrase("cache_salt", request.cache_salt)
    if not request.prompt_token_ids:
        raise InvalidRequestError("The prompt is empty: it needs at least one token.", "prompt")
    if request.pooling_params is None:
        _check_generation(request, info)
    else:
        _check_pooling(request, request.pooling_params, info)
    checks.within_vocabulary("prompt", request.prompt_token_ids, info.vocab_size)
    if request.token_type_ids is not None:
        _check_token_types(request.token_type_ids, len(request.prompt_token_ids), info)
    if request.adapter is not None:
        _check_adapter(request.adapter, info)
    if request.mm_features:
        check_takes_images(info, "mm_features")
        n = request.sampling_params.n
        check_features(request.mm_features, len(request.prompt_token_ids), n)


def can_do(task: str, info: CoreInfo) -> bool:
    """A model that scores also classifies, with one label."""
    enough = {task, "score"} if task == "classify" else {task}
    return not enough.isdisjoint(info.supported_tasks)


def check_task(task: str, info: CoreInfo) -> None:
    if not can_do(task, info):
        can = " and ".join(map(repr, info.supported_tasks))
        remedy = "Use a model that is made for it, or choose with the runner option."
        raise InvalidRequestError(
            f"{info.model} does not support the task {task!r}, only {can}. {remedy}", "model"
        )


def check_takes_adapters(info: CoreInfo) -> None:
    if not info.max_loras:
        raise InvalidRequestError(
            "This core takes no LoRA adapters. Start it with enable_lora.", "lora_request"
        )


def check_takes_images(info: CoreInfo, field: str) -> None:
    if info.image_token_id is None:
        message = f"{info.model} takes no images. Send {field} without any, or use a vision model."
        if info.no_images_cause:
            message = f"{info.model} takes no images here, since {info.no_images_cause}."
        raise InvalidRequestError(message, field)


def check_for_core(request: EngineCoreRequest) -> None:
    """Refuse what only a frontend can carry out, so that a raw client is not silently ignored."""
    params = request.sampling_params
    if params.stop:
        checks.refuse("stop", "unset at a core: watch the text and abort", params.stop)
    if params.bad_words:
        checks.refuse("bad_words", "unset at a core: send bad_words_token_ids", params.bad_words)
    if request.pooling_params and (kept := request.pooling_params.truncate_prompt_tokens):
        checks.refuse("truncate_prompt_tokens", "unset at a core: send a shorter prompt", kept)
    if request.pooling_params:
        request.pooling_params.check_no_text("unset at a core: send its tokens")


def check_context(
    num_prompt_tokens: int,
    num_output_tokens: int,
    max_model_len: int,
    remedy: str = "Shorten the request, or raise max_model_len.",
) -> None:
    if num_prompt_tokens + num_output_tokens > max_model_len:
        output = f" and the output needs {num_output_tokens} more" if num_output_tokens else ""
        raise ContextLengthError(
            f"This model's maximum context length is {max_model_len} tokens, but the prompt has "
            f"{num_prompt_tokens}{output}. {remedy}",
            "prompt",
        )


def _check_generation(request: EngineCoreRequest, info: CoreInfo) -> None:
    check_task("generate", info)
    _check_lengths(request, info.max_model_len)
    _check_token_ids(request, info.vocab_size)
    params = request.sampling_params
    for name, count in (("logprobs", params.logprobs), ("prompt_logprobs", params.prompt_logprobs)):
        if count is not None:
            checks.integer(name, count, 0, info.max_logprobs)
    if (turn := request.turn) is not None:
        if not isinstance(turn, Turn):
            checks.refuse("turn", "a Turn", turn)
        checks.within_vocabulary("turn", turn.marker_token_ids, info.vocab_size)
        if params.allowed_token_ids:
            wanted = "unset beside a forced call or a thinking_token_budget"
            checks.refuse("allowed_token_ids", wanted, params.allowed_token_ids)
    elif (budget := params.thinking_token_budget) is not None:
        checks.refuse("thinking_token_budget", "unset unless the prompt is a chat", budget)


def _check_pooling(request: EngineCoreRequest, params: PoolingParams, info: CoreInfo) -> None:
    check_task(params.task, info)
    remedy = "Shorten it, or set truncate_prompt_tokens to -1 to have it cut."
    check_context(len(request.prompt_token_ids), 0, info.max_model_len, remedy)
    if request.output_token_ids:
        checks.refuse("output_token_ids", "empty beside pooling_params", request.output_token_ids)
    if params.dimensions is not None:
        checks.integer("dimensions", params.dimensions, 1, info.embedding_size)
    checks.integer("skip_tokens", params.skip_tokens, 0, len(request.prompt_token_ids) - 1)


def _check_token_types(types: list[int], num_prompt_tokens: int, info: CoreInfo) -> None:
    if not info.num_token_types:
        checks.refuse("token_type_ids", "unset for a model that has no token types", types)
    if len(types) != num_prompt_tokens:
        checks.refuse("token_type_ids", f"as many as the prompt's {num_prompt_tokens}", len(types))
    checks.within_vocabulary("token_type_ids", types, info.num_token_types)


def _check_adapter(adapter: AdapterRef, info: CoreInfo) -> None:
    check_takes_adapters(info)
    if not isinstance(adapter, AdapterRef):
        checks.refuse("adapter", "an AdapterRef", adapter)
    checks.phrase("adapter", adapter.path)
    checks.phrase("adapter", adapter.digest)


def _check_lengths(request: EngineCoreRequest, max_model_len: int) -> None:
    max_tokens = request.sampling_params.max_tokens
    produced = len(request.output_token_ids)
    known = len(request.prompt_token_ids) + produced
    check_context(known, 0 if max_tokens == 0 else 1, max_model_len)
    if produced and max_tokens is not None and produced >= max_tokens:
        checks.refuse("output_token_ids", f"fewer than max_tokens ({max_tokens})", produced)


def _check_token_ids(request: EngineCoreRequest, vocab_size: int) -> None:
    params = request.sampling_params
    words = request.bad_words_token_ids
    if not all(words) or sum(map(len, words)) > limits.MAX_BAD_WORD_TOKENS:
        wanted = f"non-empty, and at most {limits.MAX_BAD_WORD_TOKENS} tokens in all"
        checks.refuse("bad_words", wanted, words)
    checks.within_vocabulary("output_token_ids", request.output_token_ids, vocab_size)
    checks.within_vocabulary("bad_words", list(chain.from_iterable(words)), vocab_size)
    checks.within_vocabulary("logit_bias", params.logit_bias or (), vocab_size)
    checks.within_vocabulary("allowed_token_ids", params.allowed_token_ids or (), vocab_size)
    checks.within_vocabulary("stop_token_ids", params.stop_token_ids or (), vocab_size)
