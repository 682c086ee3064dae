"""Generation for scripts and notebooks: many prompts at once, a conversation, or one stream."""

import logging
from collections.abc import Iterator, Sequence
from itertools import count
from numbers import Integral
from typing import Any, TypeVar, cast

from engine_core.client.core_client import CoreClient
from engine_core.frontend.base import BlockingFrontend
from engine_core.frontend.chat_template import Conversation
from engine_core.frontend.input_processor import PreparedRequest, Prompt
from engine_core.frontend.outputs import RequestOutput
from engine_core.frontend.request_state import RequestState
from engine_core.frontend.stats import StatLogger
from engine_core.proto import checks
from engine_core.proto.errors import InvalidRequestError
from engine_core.proto.sampling_params import RequestOutputKind, SamplingParams

logger = logging.getLogger(__name__)

T = TypeVar("T")


class LLM(BlockingFrontend):
    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        priority: int | Sequence[int] = 0,
        data_parallel_rank: int | None = None,
    ) -> list[RequestOutput]:
        """One output for each prompt, in order. Give params and priority once, or for each.

        If any prompt is invalid, none is run. One that fails while running has its `error` set,
        and costs the others nothing.
        """
        batch = _as_batch(prompts)
        params = _for_each("sampling_params", sampling_params, len(batch))
        priorities = _for_each("priority", priority, len(batch))
        prepared = []
        for index, arguments in enumerate(zip(batch, params, priorities, strict=True)):
            try:
                prepared.append(
                    self._prepare(*arguments, data_parallel_rank, RequestOutputKind.FINAL_ONLY)
                )
            except InvalidRequestError as error:
                if len(batch) == 1:
                    raise
                raise type(error)(f"{error} (Prompt {index}.)", error.param) from None
        return self._run_all(prepared, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        **template_options: Any,
    ) -> list[RequestOutput]:
        """`generate` for one conversation or several. `render_chat` lists the other options."""
        several = bool(messages) and isinstance(messages[0], list | tuple)
        conversations = cast(Sequence[Conversation], messages if several else [messages])
        prompts = [self.render_chat(each, **template_options) for each in conversations]
        return self.generate(prompts, sampling_params, use_tqdm=use_tqdm)

    def stream(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        priority: int = 0,
        data_parallel_rank: int | None = None,
    ) -> Iterator[RequestOutput]:
        """Yield what is new, as it is made. Dropping the iterator aborts the request."""
        return self._follow(
            self._prepare(
                prompt, sampling_params, priority, data_parallel_rank, RequestOutputKind.DELTA
            )
        )

    def _attach(self, client: CoreClient, stat_logger: StatLogger | None) -> None:
        self._request_ids = count()
        super()._attach(client, stat_logger)

    def _prepare(
        self,
        prompt: Prompt,
        params: SamplingParams | None,
        priority: int,
        rank: int | None,
        kind: RequestOutputKind,
    ) -> PreparedRequest:
        request_id = str(next(self._request_ids))
        return self._pipeline.inputs.prepare(
            request_id, prompt, params, priority, rank, output_kind=kind
        )

    def _run_all(self, prepared: list[PreparedRequest], use_tqdm: bool) -> list[RequestOutput]:
        from tqdm import tqdm  # a slow import

        states: list[RequestState] = []
        with tqdm(
            total=len(prepared), desc="Generating", unit="prompt", disable=not use_tqdm
        ) as bar:
            try:
                with self._lock:
                    for request in prepared:
                        states.append(self._pipeline.submit(request, bar.update))
                for state in states:
                    while not state.finished:
                        with self._lock:
                            if not state.finished:  # another thread may have pumped for us
                                self._pipeline.pump(block=True)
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


def _for_each(name: str, value: T | Sequence[T], size: int) -> Sequence[T]:
    if not isinstance(value, list | tuple):
        return [cast(T, value)] * size
    if len(value) != size:
        checks.refuse(name, f"one value, or one for each of the {size} prompts", len(value))
    return value
