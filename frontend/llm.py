"""For scripts and notebooks: many prompts at once, a conversation, one stream, or embeddings."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from numbers import Integral
from typing import Any, Literal, TypeAlias, TypeVar, cast

from engine_core.frontend.base import BlockingFrontend
from engine_core.frontend.chat.conversation import Conversation
from engine_core.frontend.outputs import (
    ClassificationRequestOutput,
    EmbeddingRequestOutput,
    Pooled,
    RequestOutput,
    ScoringRequestOutput,
)
from engine_core.frontend.pipeline.input_processor import RawRequest, check_kind
from engine_core.frontend.pipeline.lora import LoRARequest
from engine_core.frontend.pipeline.prompts import (
    Prompt,
    as_fields,
    images_of,
    text_pairs,
    with_fields,
)
from engine_core.frontend.pipeline.request_state import RequestState
from engine_core.proto import checks
from engine_core.proto.pooling_params import PoolingParams, PoolingTask
from engine_core.proto.sampling_params import RequestOutputKind, SamplingParams
from engine_core.proto.validation import check_task

logger = logging.getLogger(__name__)

T = TypeVar("T")
OneOrEach: TypeAlias = T | Sequence[T]


class LLM(BlockingFrontend):
    def generate(
        self,
        prompts: OneOrEach[Prompt],
        sampling_params: OneOrEach[SamplingParams | None] = None,
        *,
        use_tqdm: bool = True,
        lora_request: OneOrEach[LoRARequest | None] = None,
        priority: OneOrEach[int] | None = None,
        data_parallel_rank: int | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """One output for each prompt, in order. Give params, adapter and priority once, or for
        each. `mm_processor_kwargs` are for the prompts with images that have none of their own.

        If any prompt is invalid, none is run. One that fails while running has its `error` set,
        and costs the others nothing.
        """
        batch = [_with_image_options(each, mm_processor_kwargs) for each in _as_batch(prompts)]
        params = _for_each("sampling_params", sampling_params, len(batch))
        for each in params:
            check_kind(each, SamplingParams)
        raws = self._raw_requests(batch, params, lora_request, priority, data_parallel_rank)
        return self._run_all(raws, "Generating", use_tqdm)

    def chat(
        self,
        messages: OneOrEach[Conversation],
        sampling_params: OneOrEach[SamplingParams | None] = None,
        *,
        use_tqdm: bool = True,
        lora_request: OneOrEach[LoRARequest | None] = None,
        priority: OneOrEach[int] | None = None,
        chat_template_content_format: Literal["auto", "string"] = "auto",
        **template_options: Any,
    ) -> list[RequestOutput]:
        """`generate` for one conversation or several. `render_chat` lists the other options."""
        check_task("generate", self._pipeline.client.info)
        if chat_template_content_format not in ("auto", "string"):
            wanted = "'auto' or 'string', since a template gets text unless it takes only parts"
            checks.refuse("chat_template_content_format", wanted, chat_template_content_format)
        first = messages[0] if isinstance(messages, Sequence) and messages else None
        several = isinstance(first, list | tuple)
        conversations = cast(Sequence[Conversation], messages if several else [messages])
        prompts = [self.render_chat(each, **template_options) for each in conversations]
        return self.generate(
            prompts,
            sampling_params,
            use_tqdm=use_tqdm,
            lora_request=lora_request,
            priority=priority,
        )

    def stream(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        data_parallel_rank: int | None = None,
    ) -> Iterator[RequestOutput]:
        """Yield what is new, as it is made. Dropping the iterator aborts the request."""
        check_kind(sampling_params, SamplingParams)
        [raw] = self._raw_requests(
            [prompt], [sampling_params], lora_request, priority, data_parallel_rank
        )
        streamed = raw._replace(output_kind=RequestOutputKind.DELTA)
        return self._follow(self._pipeline.inputs.prepare(streamed))

    def encode(
        self,
        prompts: OneOrEach[Prompt],
        pooling_params: OneOrEach[PoolingParams | None] = None,
        *,
        pooling_task: PoolingTask | None = None,
        truncate_prompt_tokens: int | None = None,
        prompt: str | None = None,
        prompt_name: str | None = None,
        chat_template: str | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        use_tqdm: bool = True,
        lora_request: OneOrEach[LoRARequest | None] = None,
        priority: OneOrEach[int] | None = None,
        data_parallel_rank: int | None = None,
    ) -> list[Pooled]:
        """As `generate`, but each prompt is pooled. `pooling_task`, `truncate_prompt_tokens`,
        `prompt`, `prompt_name` and `chat_template` replace those of the params. vLLM's
        `tokenization_kwargs` may hold `truncate_prompt_tokens` instead."""
        if truncate_prompt_tokens is None:
            truncate_prompt_tokens = _truncation(tokenization_kwargs)
        elif tokenization_kwargs:
            wanted = "unset beside truncate_prompt_tokens"
            checks.refuse("tokenization_kwargs", wanted, tokenization_kwargs)
        given = {
            "task": pooling_task,
            "truncate_prompt_tokens": truncate_prompt_tokens,
            "chat_template": chat_template,
        }
        changes: dict[str, Any] = {
            name: value for name, value in given.items() if value is not None
        }
        if prompt is not None or prompt_name is not None:
            changes |= {"prompt": prompt, "prompt_name": prompt_name}
        batch, params = _as_batch(prompts), []
        for each in _for_each("pooling_params", pooling_params, len(batch)):
            check_kind(each, PoolingParams)
            params.append((each or PoolingParams()).clone(**changes))
        raws = self._raw_requests(batch, params, lora_request, priority, data_parallel_rank)
        return self._run_all(raws, "Encoding", use_tqdm)

    def embed(self, prompts: OneOrEach[Prompt], **options: Any) -> list[EmbeddingRequestOutput]:
        """A vector for each prompt. The options are those of `encode`."""
        outputs = self.encode(prompts, pooling_task="embed", **options)
        return list(map(EmbeddingRequestOutput.from_base, outputs))

    def classify(
        self, prompts: OneOrEach[Prompt], **options: Any
    ) -> list[ClassificationRequestOutput]:
        """The probability of each of `labels`, for each prompt. The options are those of
        `encode`."""
        outputs = self.encode(prompts, pooling_task="classify", **options)
        return [ClassificationRequestOutput.from_base(each, self.labels) for each in outputs]

    def score(
        self, queries: OneOrEach[str], documents: OneOrEach[str], /, **options: Any
    ) -> list[ScoringRequestOutput]:
        """A cross-encoder's score for each document, against the one query or against its own.
        The options are those of `encode`."""
        outputs = self.encode(text_pairs(queries, documents), pooling_task="score", **options)
        return list(map(ScoringRequestOutput.from_base, outputs))

    def _start(self) -> None:
        super()._start()
        self._request_ids = count()

    def _raw_requests(
        self,
        prompts: Sequence[Prompt],
        params: Sequence[SamplingParams | PoolingParams | None],
        lora_request: OneOrEach[LoRARequest | None],
        priority: OneOrEach[int] | None,
        rank: int | None,
    ) -> list[RawRequest]:
        priorities = _for_each("priority", 0 if priority is None else priority, len(prompts))
        adapters = self._adapters(_for_each("lora_request", lora_request, len(prompts)))
        kind = RequestOutputKind.FINAL_ONLY
        return [
            RawRequest(str(next(self._request_ids)), prompt, own, level, rank, adapter, kind)
            for prompt, own, level, adapter in zip(
                prompts, params, priorities, adapters, strict=True
            )
        ]

    def _run_all(self, raws: list[RawRequest], activity: str, use_tqdm: bool) -> list[Any]:
        from tqdm import tqdm  # a slow import

        prepared = self._pipeline.inputs.prepare_all(raws)
        states: list[RequestState[Any]] = []
        with tqdm(total=len(prepared), desc=activity, unit="prompt", disable=not use_tqdm) as bar:
            try:
                with self._lock:
                    for request in prepared:
                        states.append(self._pipeline.submit(request, bar.update))
                for state in states:
                    while not state.finished:
                        with self._lock:
                            if not state.finished:  # another thread may have pumped for us
                                self._pump()
            finally:
                bar.close()  # so that it does not count what is aborted
                with self._lock:
                    for state in states:
                        self._pipeline.abort(state)
        for index, state in enumerate(states):
            if state.error:
                logger.warning("Prompt %d failed: %s", index, state.error)
        return [state.take() for state in states]


def _as_batch(prompts: Any) -> Sequence[Prompt]:
    # An empty list could be no prompts or no tokens. Either is a mistake, so it is one prompt.
    several = isinstance(prompts, list | tuple) and prompts and not isinstance(prompts[0], Integral)
    return cast(Sequence[Prompt], prompts if several else [prompts])


def _with_image_options(prompt: Prompt, options: Mapping[str, Any] | None) -> Prompt:
    if not options or not images_of(prompt) or as_fields(prompt).get("mm_processor_kwargs"):
        return prompt
    return with_fields(prompt, mm_processor_kwargs=options)


def _truncation(options: Mapping[str, Any] | None) -> int | None:
    name = "truncate_prompt_tokens"
    if options is not None and (not isinstance(options, Mapping) or options.keys() - {name}):
        checks.refuse("tokenization_kwargs", f"a dict whose one key is {name!r}", options)
    return options.get(name) if options else None


def _for_each(name: str, value: OneOrEach[T], size: int) -> Sequence[T]:
    if not isinstance(value, list | tuple):
        return [cast(T, value)] * size
    if len(value) != size:
        checks.refuse(name, f"one value, or one for each of the {size} prompts", len(value))
    return value
