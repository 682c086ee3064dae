"""From what a caller asks for to checked requests for the core.

It shares no list with the caller, and its only state has a lock, so it may run on any thread.
"""

import functools
import secrets
import threading
import time
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import xxhash

from engine_core.frontend.pipeline.lanes import charge
from engine_core.frontend.pipeline.prompts import UNSAMPLED, Prompt, PromptReader
from engine_core.frontend.pipeline.reading import Reading, TurnPrompt
from engine_core.frontend.pipeline.text_encoder import Encoded, Text
from engine_core.proto import checks, limits
from engine_core.proto.errors import InvalidRequestError
from engine_core.proto.generation_config import max_tokens_limit, sampling_defaults
from engine_core.proto.messages import AdapterRef, CoreInfo, EngineCoreRequest
from engine_core.proto.pooling_params import PoolingParams
from engine_core.proto.sampling_params import RequestOutputKind, SamplingParams
from engine_core.proto.validation import check_request, check_task

SIZE_PER_REQUEST = 64
"""About how many bytes take as long to tokenize as a request takes to check."""

T = TypeVar("T")


class RawRequest(NamedTuple):
    """One request, as its caller gave it."""

    request_id: str
    prompt: Prompt
    params: SamplingParams | PoolingParams | None
    priority: int = 0
    data_parallel_rank: int | None = None
    adapter: AdapterRef | None = None
    output_kind: RequestOutputKind | None = None  # replaces that of its params
    trace_headers: Mapping[str, str] | None = None

    @property
    def pooling(self) -> PoolingParams | None:
        params = self.params
        if params is None and isinstance(self.prompt, EngineCoreRequest):
            params = self.prompt.pooling_params
        return params if isinstance(params, PoolingParams) else None


@dataclass(frozen=True, slots=True)
class PreparedRequest:
    request: EngineCoreRequest  # with its seed resolved, and n and stop strings still in it
    prompt: str | None
    arrival_time: float
    trace_headers: dict[str, str]
    new_turn: bool = False  # its output's text is decoded without the prompt
    reading: Reading | None = None  # how to take a chat's reply apart


class Seeds:
    """Seeds for the requests that have none: random ones, unless the `seed` option is set.

    With that option a seed follows from the prompt, and from how often that prompt has come
    before. So a run is repeatable even if threads prepare its prompts in another order, and a
    prompt that is sent twice gets two samples.
    """

    NUM_COUNTERS = 2**18
    """Prompts that share a counter still get seeds of their own."""

    def __init__(self, seed: int | None) -> None:
        self._seed = seed
        self._counts = array("Q", [0]) * (0 if seed is None else self.NUM_COUNTERS)
        self._lock = threading.Lock()

    def draw(self, token_ids: list[int]) -> int:
        if self._seed is None:
            return secrets.randbits(63)
        prompt = xxhash.xxh3_64_intdigest(str(token_ids).encode(), self._seed)
        with self._lock:
            count = self._counts[prompt % self.NUM_COUNTERS]
            self._counts[prompt % self.NUM_COUNTERS] += 1
        return xxhash.xxh3_64_intdigest(str(count).encode(), prompt) >> 1


class InputProcessor:
    def __init__(
        self, info: CoreInfo, prompts: PromptReader, generation_config: dict[str, Any]
    ) -> None:
        self._prompts = prompts
        self.model_defaults = sampling_defaults(generation_config)
        self.max_tokens_limit = max_tokens_limit(generation_config)
        self._seeds = Seeds(prompts.config.seed)
        self._info = info
        self._spelled = functools.lru_cache(8)(self._spell_bad_words)  # prompts often share them

    def prepare(self, raw: RawRequest) -> PreparedRequest:
        """Raise `InvalidRequestError` unless the core will accept it."""
        return self.prepare_all([raw])[0]

    def prepare_all(self, raws: Sequence[RawRequest]) -> list[PreparedRequest]:
        """Their texts are tokenized together. The error for one of several gives its index."""
        arrival_time = time.time()
        for task in {each.pooling.task if each.pooling else "generate" for each in raws}:
            check_task(task, self._info)
        charge(SIZE_PER_REQUEST * len(raws))
        texts = _for_each(lambda at: self._text(raws[at]), len(raws))
        encoded = self._prompts.encode_all([text for text in texts if text])

        def prepare(at: int) -> PreparedRequest:
            request = self._request(raws[at], next(encoded) if texts[at] else None)
            prompt, reading = raws[at].prompt, None
            if isinstance(prompt, TurnPrompt) and not request.pooling_params:
                reading = prompt.plan.apply(request)
            check_request(request, self._info)
            headers = read_trace_headers(raws[at].trace_headers)
            return PreparedRequest(
                request, _echo(prompt), arrival_time, headers, _new_turn(prompt), reading
            )

        return _for_each(prepare, len(raws))

    def _text(self, raw: RawRequest) -> Text | None:
        return self._prompts.text_of(raw.prompt, raw.pooling, self._most_tokens(raw))

    def _request(self, raw: RawRequest, encoded: Encoded | None) -> EngineCoreRequest:
        request = self._prompts.request_for(raw.prompt, encoded, self._most_tokens(raw))
        if pooling := raw.pooling:
            request.pooling_params = self._prompts.pooling_for(pooling, encoded)
            request.sampling_params = UNSAMPLED
        else:
            request.pooling_params = None
            params = request.sampling_params = self._sampling(raw)
            if params.seed is None:
                params.seed = self._seeds.draw(request.prompt_token_ids)
            request.bad_words_token_ids += self._spelled(tuple(params.bad_words or ()))
            lists = params.allowed_token_ids, params.logit_bias, params.stop_token_ids
            charge(sum(len(ids or ()) for ids in (*lists, *request.bad_words_token_ids)))
        request.request_id = raw.request_id
        request.priority = checks.integer("priority", raw.priority, -(2**63)) or request.priority
        request.adapter = raw.adapter or request.adapter
        if (rank := raw.data_parallel_rank) is not None:
            request.data_parallel_rank = checks.integer("data_parallel_rank", rank, 0)
        return request

    def _sampling(self, raw: RawRequest) -> SamplingParams:
        params = raw.params
        if params is None and isinstance(raw.prompt, EngineCoreRequest):
            params = raw.prompt.sampling_params
        elif params is None:
            params = SamplingParams(**self.model_defaults)
        if not isinstance(params, SamplingParams):
            checks.refuse("sampling_params", "a SamplingParams", params)
        params = params.clone(output_kind=raw.output_kind or params.output_kind)
        if params.stop:
            self._prompts.require_tokenizer("stop")
        return params

    def _most_tokens(self, raw: RawRequest) -> int | None:
        """How many tokens its prompt is cut to, if it asks for that."""
        if not raw.pooling or (most := raw.pooling.truncate_prompt_tokens) is None:
            return None
        checks.integer("truncate_prompt_tokens", most, -1, self._info.max_model_len)
        return self._info.max_model_len if most == -1 else most

    def _spell_bad_words(self, words: tuple[str, ...]) -> list[list[int]]:
        """Tokenize each word twice, since it has other tokens after a space than at the start of a
        line."""
        spellings = [lead + word.lstrip(" ") for word in words for lead in ("", " ")]
        charge(sum(SIZE_PER_REQUEST + len(each.encode()) for each in spellings))
        spelled, num_tokens = [], 0
        for each in spellings:
            if token_ids := self._prompts.require_tokenizer("bad_words").encode(each, False):
                spelled.append(token_ids)
            if (num_tokens := num_tokens + len(token_ids)) > limits.MAX_BAD_WORD_TOKENS:
                break  # the request will be refused
        return spelled


def read_trace_headers(headers: Mapping[str, str] | None) -> dict[str, str]:
    """Pick out the W3C Trace Context headers, and ignore any others."""
    if headers is None:
        return {}
    if not isinstance(headers, Mapping):
        checks.refuse("trace_headers", "a mapping of headers, such as traceparent", headers)
    named = ((str(name).lower(), value) for name, value in headers.items())
    wanted = ("traceparent", "tracestate")
    return {name: checks.text("trace_headers", value) for name, value in named if name in wanted}


def check_kind(params: object, kind: type[SamplingParams | PoolingParams]) -> None:
    """Refuse sampling parameters given to a pooling method, and the reverse."""
    if params is not None and not isinstance(params, kind):
        name = "pooling_params" if kind is PoolingParams else "sampling_params"
        checks.refuse(name, f"a {kind.__name__}", params)


def _for_each(work: Callable[[int], T], count: int) -> list[T]:
    results: list[T] = []
    try:
        for index in range(count):
            results.append(work(index))
    except InvalidRequestError as error:
        if count == 1:
            raise
        raise type(error)(f"{error} (Prompt {len(results)}.)", error.param) from None
    return results


def _echo(prompt: Any) -> str | None:
    text = prompt.get("prompt") if isinstance(prompt, Mapping) else prompt
    return text if isinstance(text, str) else None


def _new_turn(prompt: Any) -> bool:
    return isinstance(prompt, Mapping) and checks.flag("new_turn", prompt.get("new_turn", False))
