"""One request in the frontend: its `n` completions, and what its reader has not yet seen.

Nothing is queued for the reader. Outputs are made when they are taken, so a slow reader gets
fewer and larger ones, and costs no more memory than a quick one.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Generic, TypeVar

from engine_core.frontend.completion import Completion, position_logprobs
from engine_core.frontend.input_processor import PreparedRequest
from engine_core.frontend.outputs import (
    PositionLogprobs,
    RequestAbortedError,
    RequestMetrics,
    RequestOutput,
)
from engine_core.frontend.pooling_outputs import Pooled, PoolingOutput, PoolingRequestOutput
from engine_core.frontend.tokenizer import Tokenizer
from engine_core.proto.errors import EngineError
from engine_core.proto.messages import EngineCoreOutput, FinishReason, PrefillReport
from engine_core.proto.sampling_params import RequestOutputKind

Output = TypeVar("Output")


class RequestState(ABC, Generic[Output]):
    def __init__(
        self,
        prepared: PreparedRequest,
        tokenizer: Tokenizer | None,
        on_output: Callable[[], object] | None,
    ) -> None:
        """`on_output` is called whenever there is an output to take."""
        request, params = prepared.request, prepared.request.sampling_params
        self.request_id = request.request_id
        self.prompt_token_ids = request.prompt_token_ids
        self.metrics = RequestMetrics(prepared.arrival_time)
        self.num_cached_tokens = 0
        self.weights_version = self.first_weights_version = 0
        self.error: EngineError | None = None
        self.wants_updates = params.streams
        self.on_output = on_output or (lambda: None)
        self._prompt = prepared.prompt
        self._delta = params.output_kind is RequestOutputKind.DELTA
        self._tokenizer = tokenizer if params.detokenize else None
        self.completions = [
            Completion(i, request, self._tokenizer, prepared.new_turn) for i in range(params.n)
        ]
        self.running: dict[int, Completion] = {}  # by handle

    @property
    def finished(self) -> bool:
        return self.metrics.finished_time is not None

    @property
    def has_output(self) -> bool:
        if not (self.wants_updates or self.finished):
            return False
        return any(completion.has_news for completion in self.completions)

    def record_weights(self, version: int) -> None:
        if self.metrics.first_token_time is None:
            self.first_weights_version = version
        self.weights_version = version

    def record_prefill(self, report: PrefillReport) -> None:
        self.num_cached_tokens = report.num_cached_tokens
        self.metrics.time_in_queue = report.queued_seconds

    def update(self, completion: Completion, output: EngineCoreOutput) -> None:
        completion.update(output)

    def end(self, reason: FinishReason) -> list[int]:
        """End whichever completions still run, and return their handles."""
        running, self.running = self.running, {}
        for completion in running.values():
            completion.finish(reason)
        self.metrics.finished_time = time.time()
        return list(running)

    @abstractmethod
    def take(self) -> Output: ...


class GenerationState(RequestState[RequestOutput]):
    _prompt_logprobs: list[PositionLogprobs | None] | None = None

    def record_prefill(self, report: PrefillReport) -> None:
        super().record_prefill(report)
        if report.prompt_logprobs is not None:
            scored = zip(self.prompt_token_ids[1:], report.prompt_logprobs, strict=True)
            self._prompt_logprobs = [None]
            self._prompt_logprobs += (position_logprobs(*each, self._tokenizer) for each in scored)

    def take(self) -> RequestOutput:
        delta, times = self._delta, self.metrics
        output = RequestOutput(
            self.request_id,
            self._prompt,
            self.prompt_token_ids,
            self._prompt_logprobs,
            [each.take(delta) for each in self.completions if each.has_news or not delta],
            self.finished,
            RequestMetrics(
                times.arrival_time,
                times.time_in_queue,
                times.first_token_time,
                times.last_token_time,
                times.finished_time,
            ),
            self.num_cached_tokens,
            self.error,
            self.weights_version,
            self.first_weights_version,
        )
        if delta:
            self._prompt_logprobs = None
        return output


class PoolingState(RequestState[Pooled]):
    """Its one completion has no tokens, and only marks the end."""

    _pooled = b""

    def update(self, completion: Completion, output: EngineCoreOutput) -> None:
        super().update(completion, output)
        self._pooled = output.pooling_output or b""

    def take(self) -> Pooled:
        [completion] = self.completions
        completion.has_news = False
        error = self.error
        if completion.finish_reason == "abort":  # an empty vector must not pass for an answer
            error = RequestAbortedError("The request was aborted.")
        return PoolingRequestOutput(
            self.request_id,
            PoolingOutput.of(self._pooled),
            self.prompt_token_ids,
            self.num_cached_tokens,
            error=error,
            weights_version=self.weights_version,
        )
