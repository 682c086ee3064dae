"""One request's progress inside the core, and the rules for when it ends."""

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

from engine_core.kv_cache.table import BlockTable
from engine_core.proto.messages import (
    EngineCoreOutput,
    EngineCoreRequest,
    PrefillReport,
    TokenLogprobs,
)
from engine_core.scheduling.plan import Chunk, ChunkResult, SequenceKey


class Terms(NamedTuple):
    """What a core sets for all of its requests."""

    max_model_len: int
    eos_token_ids: frozenset[int]
    tbt_deadline_ms: float | None
    ttft_deadline_ms: float | None


class Sequence:
    def __init__(
        self,
        key: SequenceKey,
        request: EngineCoreRequest,
        table: BlockTable,
        now: float,
        terms: Terms,
    ) -> None:
        params = request.sampling_params
        self.key = key
        self.client, self.handle = key
        self.request = request
        self.table = table
        self.adapter = request.adapter.digest if request.adapter else None
        self.priority = request.priority
        self.token_ids = request.prompt_token_ids  # which a prompt's samples share until they start
        if request.output_token_ids:
            self.token_ids = self.token_ids + request.output_token_ids
        self.num_prompt_tokens = len(request.prompt_token_ids)
        max_tokens = 0 if request.pooling_params else params.max_tokens
        self.max_len = terms.max_model_len
        if max_tokens is not None:
            self.max_len = min(self.max_len, self.num_prompt_tokens + max_tokens)
        self.num_made = len(request.output_token_ids)
        self._max_made = self.max_len - self.num_prompt_tokens

        self.num_computed = 0  # tokens that are planned or computed; while it waits, cached
        self.is_decoding = False  # its prompt has been planned to the end since it was admitted
        self.place = 0  # in the queue
        self.overtaken_by = self.read_in_front = 0  # prompt tokens, while it was the front

        self.arrived_at = now
        self.last_token_at = now  # the start of the step that made its last token
        self.last_output_at = now  # the end of that step, kept up only for a stream
        tbt, ttft = params.tbt_deadline_ms, params.ttft_deadline_ms
        tbt, ttft = tbt or terms.tbt_deadline_ms, ttft or terms.ttft_deadline_ms
        self.streams = params.streams  # if not, no gap between its tokens is too long
        self.allowed_gap = tbt and tbt / 1000  # None for the default
        resumed = bool(request.output_token_ids)
        self.first_token_due = now + ttft / 1000 if ttft and not resumed else math.inf

        self.report: PrefillReport | None = None  # made on first admission
        self.reported = False
        # A resumed request was given its prompt's logprobs with its first token.
        scoring = params.prompt_logprobs is not None and not (resumed or request.pooling_params)
        self.prompt_logprobs: list[TokenLogprobs] | None = [] if scoring else None
        self._stop_reasons: dict[int, int | None] = {i: i for i in params.stop_tokens}
        if params.stops_at_eos:
            self._stop_reasons |= dict.fromkeys(terms.eos_token_ids)

    @property
    def num_tokens(self) -> int:
        return len(self.token_ids)

    @property
    def is_new(self) -> bool:
        """As against one that was preempted, or lost its core, after it had given a token."""
        return not self.num_made

    @property
    def num_unread(self) -> int:
        return len(self.token_ids) - self.num_computed

    @property
    def awaits_token(self) -> bool:
        """Whether a step in flight is making its next token."""
        return self.num_computed == len(self.token_ids)

    @property
    def unscored(self) -> range:
        """The positions whose logits are still needed for the prompt's logprobs."""
        if self.prompt_logprobs is None:
            return range(0)
        return range(len(self.prompt_logprobs), self.num_prompt_tokens - 1)

    @property
    def max_cached(self) -> int:
        """How many tokens may come from the cache, which holds no logits."""
        unscored = self.unscored
        return unscored.start if unscored else len(self.token_ids) - 1

    def start(self, report: PrefillReport) -> None:
        """On first admission. From here on its tokens and its blocks' keys are its own."""
        self.report = report
        self.token_ids, self.table.keys = self.token_ids.copy(), self.table.keys.copy()

    def extend(self, result: ChunkResult) -> EngineCoreOutput:
        """Take a step's tokens, as far as the first that ends the sequence."""
        output = EngineCoreOutput(self.handle, self.num_made, result.token_ids, result.logprobs)
        for token_id in result.token_ids:
            self.token_ids.append(token_id)
            self.num_made += 1
            if token_id in self._stop_reasons or self.num_made == self._max_made:
                self._finish(output, token_id)
                break
        return output

    def take_prompt_chunk(self, chunk: Chunk, result: ChunkResult) -> bool:
        """Keep its logprobs, and return whether it was the last."""
        if result.prompt_logprobs and self.prompt_logprobs is not None:
            self.prompt_logprobs += result.prompt_logprobs
        return chunk.end == len(self.token_ids)

    def first_output(self, result: ChunkResult, now: float) -> EngineCoreOutput:
        output = self.extend(result)
        output.prefill, self.reported = self.report, True
        self.first_token_due, self.last_output_at = math.inf, now
        if output.start >= self._max_made:  # it asked only for its prompt to be read
            output.finish_reason = "length" if result.pooled is None else "stop"
            output.pooling_output = result.pooled
        return output

    def _finish(self, output: EngineCoreOutput, last: int) -> None:
        count, logprobs = self.num_made - output.start, output.new_logprobs
        output.new_token_ids = output.new_token_ids[:count]
        output.new_logprobs = logprobs and logprobs[:count]
        output.finish_reason = "stop" if last in self._stop_reasons else "length"
        output.stop_reason = self._stop_reasons.get(last)


def in_context(decoding: Collection[Sequence]) -> int:
    """How many tokens their next decodes attend to, in all."""
    return sum([each.num_computed for each in decoding]) + len(decoding)


def times_left(decoding: Iterable[Sequence], now: float, default_gap: float) -> list[float]:
    """For each that streams, how long until the token that has yet to be planned is late."""
    return [
        (each.allowed_gap or default_gap)
        - (now - each.last_output_at if each.num_computed < len(each.token_ids) else 0.0)
        for each in decoding
        if each.streams
    ]
