"""One request in the frontend: its `n` completions, and what its reader has not yet seen.

Nothing is queued for the reader. Outputs are made when they are taken, so a slow reader gets
fewer and larger ones, and costs no more memory than a quick one.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy
from typing import Generic, TypeVar

from engine_core.frontend.outputs import (
    CompletionOutput,
    Logprob,
    Pooled,
    PoolingOutput,
    PoolingRequestOutput,
    PositionLogprobs,
    RequestAbortedError,
    RequestMetrics,
    RequestOutput,
)
from engine_core.frontend.pipeline.detokenizer import Detokenizer, StopStrings
from engine_core.frontend.pipeline.input_processor import PreparedRequest
from engine_core.frontend.pipeline.reading import Reading
from engine_core.frontend.pipeline.tokenizer import Tokenizer
from engine_core.frontend.telemetry.stats import FinishedRequestStats
from engine_core.proto.errors import EngineError
from engine_core.proto.messages import (
    EngineCoreOutput,
    EngineCoreRequest,
    FinishReason,
    PrefillReport,
    TokenLogprobs,
)
from engine_core.proto.sampling_params import RequestOutputKind

Output = TypeVar("Output")


class Completion:
    """One sample, as its tokens arrive: text, logprobs and the end.

    Tokens are taken one by one, so the result does not depend on how the core grouped them. At a
    stop string everything is cut at the token that completed it, however far the core ran on.
    """

    def __init__(
        self,
        index: int,
        request: EngineCoreRequest,
        tokenizer: Tokenizer | None,
        new_turn: bool = False,
        reading: Reading | None = None,
    ) -> None:
        """With no tokenizer there is no text."""
        params = request.sampling_params
        self.index = index
        self.token_ids: list[int] = []
        self.finish_reason: FinishReason | None = None
        self.has_news = False
        self.last_token_time: float | None = None
        self._params = params
        self._tokenizer = tokenizer
        self._num_resumed = len(request.output_token_ids)
        self._stop_reason: int | str | None = None
        self._logprobs: list[PositionLogprobs] = []  # not yet taken as a delta
        self._cumulative_logprob = 0.0
        self._pieces: list[str] = []  # the text not yet taken as a delta
        self._num_taken = 0
        # A new turn is a text of its own, which SentencePiece opens without a space. A grammar has
        # judged every byte, so there the space stays.
        alone = new_turn and not params.structured_outputs
        context = ([] if alone else request.prompt_token_ids) + request.output_token_ids
        self._detokenizer = tokenizer and Detokenizer(
            tokenizer, context, params.skip_special_tokens, reading.markers if reading else ()
        )
        stops = params.stop_strings
        self._stops = StopStrings(stops, params.include_stop_str_in_output) if stops else None
        self._reply = reading.new_reader(self._stops) if reading and tokenizer else None

    @property
    def num_produced(self) -> int:
        return self._num_resumed + len(self.token_ids)

    @property
    def _is_armed(self) -> bool:
        return self.num_produced > self._params.min_tokens

    def update(self, output: EngineCoreOutput) -> None:
        self.has_news = True
        # The core says "stop" only for a stop token, whose text is left out unless asked for.
        hide_last = output.finish_reason == "stop" and not self._params.include_stop_str_in_output
        for count, token_id in enumerate(output.new_token_ids, 1):
            self.token_ids.append(token_id)
            if output.new_logprobs:
                scores = output.new_logprobs[count - 1]
                self._logprobs.append(position_logprobs(token_id, scores, self._tokenizer))
                self._cumulative_logprob += scores.logprob
            if self._detokenizer and not (hide_last and count == len(output.new_token_ids)):
                self._write(self._detokenizer.push(token_id), token_id)
                if self.finish_reason:
                    return
        if output.finish_reason:
            self.finish(output.finish_reason, output.stop_reason)

    def finish(self, reason: FinishReason, stop_reason: int | None = None) -> None:
        self.has_news = True
        if self._detokenizer and (last := self._detokenizer.flush()):
            self._write(last)
        if self._reply and not self.finish_reason:
            self._show(*self._reply.flush(cut_short=reason != "stop"))
        elif self._stops and not self.finish_reason:
            self._pieces.append(self._stops.flush())
        if not self.finish_reason:
            self.finish_reason, self._stop_reason = reason, stop_reason

    def take(self, delta: bool) -> CompletionOutput:
        """Everything so far, or with `delta` what is new since the last call."""
        text = "".join(self._pieces)
        scored = self._params.logprobs is not None
        output = CompletionOutput(
            self.index,
            text,
            self.token_ids[self._num_taken :],
            self._cumulative_logprob if scored else None,
            list(self._logprobs) if scored else None,
            self.finish_reason,
            self._stop_reason,
        )
        if self._reply:
            output.parts = self._reply.take(delta)
            output.num_reasoning_tokens = self._reply.num_reasoning_tokens
        self.has_news = False
        self._pieces = [] if delta else [text]
        self._logprobs = [] if delta else self._logprobs
        self._num_taken = len(self.token_ids) if delta else 0
        return output

    def _write(self, text: str, token_id: int | None = None) -> None:
        if self._reply:
            self._show(*self._reply.push(text, self._is_armed, token_id))
        elif self._stops:
            self._show(*self._stops.push(text, self._is_armed))
        else:
            self._pieces.append(text)

    def _show(self, text: str, stop: int | str | None) -> None:
        self._pieces.append(text)
        if stop is not None:
            self.finish_reason, self._stop_reason = "stop", stop


def position_logprobs(
    token_id: int, scores: TokenLogprobs, tokenizer: Tokenizer | None
) -> PositionLogprobs:
    def entry(token_id: int, logprob: float, rank: int) -> Logprob:
        return Logprob(logprob, rank, tokenizer.token_text(token_id) if tokenizer else None)

    entries = {token_id: entry(token_id, scores.logprob, scores.rank)}
    top = zip(scores.top_token_ids, scores.top_logprobs, strict=True)
    for rank, (top_id, logprob) in enumerate(top, 1):
        entries[top_id] = entry(top_id, logprob, rank)
    return entries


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
            Completion(index, request, self._tokenizer, prepared.new_turn, prepared.reading)
            for index in range(params.n)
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
        """Keep the oldest and the newest version. Samples may run on several cores, whose outputs
        are not read in the order that they were made."""
        if self.metrics.first_token_time is None:
            self.first_weights_version = version
        self.first_weights_version = min(self.first_weights_version, version)
        self.weights_version = max(self.weights_version, version)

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

    def summary(self) -> FinishedRequestStats:
        return FinishedRequestStats(
            tuple(each.finish_reason or "abort" for each in self.completions),
            len(self.prompt_token_ids),
            sum(len(each.token_ids) for each in self.completions),
            copy(self.metrics),
            self.num_cached_tokens,
        )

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
