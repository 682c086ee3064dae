"""One sample of one request, as its tokens arrive: text, logprobs and the end.

Tokens are taken one by one, so the result does not depend on how the core grouped them. At a stop
string everything is cut at the token that completed it, however far the core ran on.
"""

from engine_core.frontend.detokenizer import Detokenizer
from engine_core.frontend.outputs import CompletionOutput, Logprob, PositionLogprobs
from engine_core.frontend.stop_strings import StopStrings
from engine_core.frontend.tokenizer import Tokenizer
from engine_core.proto.messages import (
    EngineCoreOutput,
    EngineCoreRequest,
    FinishReason,
    TokenLogprobs,
)


class Completion:
    def __init__(
        self,
        index: int,
        request: EngineCoreRequest,
        tokenizer: Tokenizer | None,
        new_turn: bool = False,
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
            tokenizer, context, params.skip_special_tokens
        )
        stops = params.stop_strings
        self._stops = StopStrings(stops, params.include_stop_str_in_output) if stops else None

    @property
    def num_produced(self) -> int:
        return self._num_resumed + len(self.token_ids)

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
                self._write(self._detokenizer.push(token_id))
                if self.finish_reason:
                    return
        if output.finish_reason:
            self.finish(output.finish_reason, output.stop_reason)

    def finish(self, reason: FinishReason, stop_reason: int | None = None) -> None:
        self.has_news = True
        if self._detokenizer:
            self._write(self._detokenizer.flush())
        if not self.finish_reason:
            self._pieces.append(self._stops.flush() if self._stops else "")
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
        self.has_news = False
        self._pieces = [] if delta else [text]
        self._logprobs = [] if delta else self._logprobs
        self._num_taken = len(self.token_ids) if delta else 0
        return output

    def _write(self, text: str) -> None:
        if self._stops:
            text, stop = self._stops.push(text, armed=self.num_produced > self._params.min_tokens)
            if stop is not None:
                self.finish_reason, self._stop_reason = "stop", stop
        self._pieces.append(text)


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
