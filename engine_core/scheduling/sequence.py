"""One request's progress inside the core, and the rules for when it ends."""

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

from engine_core.kv_cache.manager import BlockTable
from engine_core.proto.messages import (
    EngineCoreOutput,
    EngineCoreRequest,
    PrefillReport,
    TokenLogprobs,
)
from engine_core.scheduling.plan import ChunkResult, SequenceKey

_NO_TOKENS: frozenset[int] = frozenset()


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
        self.token_ids = request.prompt_token_ids + request.output_token_ids
        self.num_prompt_tokens = len(request.prompt_token_ids)
        max_tokens = 0 if request.pooling_params else params.max_tokens
        self.max_len = terms.max_model_len
        if max_tokens is not None:
            self.max_len = min(self.max_len, self.num_prompt_tokens + max_tokens)

        self.num_computed = 0  # tokens that are planned or computed; while it waits, cached
        self.is_decoding = False  # its prompt has been planned to the end since it was admitted
        self.place = 0  # in the queue
        self.overtaken_by = self.read_in_front = 0  # prompt tokens, while it was the front

        self.arrived_at = now
        self.last_token_at = now  # the start of the step that made its last token
        self.last_output_at = now  # the end of that step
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
        self._eos = terms.eos_token_ids if params.stops_at_eos else _NO_TOKENS
        self._stops = self._eos.union(ids) if (ids := params.stop_token_ids) else self._eos

    @property
    def num_tokens(self) -> int:
        return len(self.token_ids)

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

    def extend(self, result: ChunkResult) -> EngineCoreOutput:
        """Take a step's tokens, as far as the first that ends the sequence."""
        known, new = self.token_ids, result.token_ids
        before = len(known)
        output = EngineCoreOutput(
            self.handle, before - self.num_prompt_tokens, new, result.logprobs
        )
        known += new
        if not self._stops.isdisjoint(new):
            self._cut_at_stop(output)
        elif len(known) >= self.max_len:  # a step is never allowed to run past it
            output.finish_reason = "length" if result.pooled is None else "stop"
            output.pooling_output = result.pooled
        elif len(new) > 1:
            self.num_computed = len(known) - 1  # guesses that came true were computed too
        return output

    def take_report(self) -> PrefillReport | None:
        """For its first output."""
        self.reported, self.first_token_due = True, math.inf
        return self.report

    def _cut_at_stop(self, output: EngineCoreOutput) -> None:
        new, logprobs = output.new_token_ids, output.new_logprobs
        count, stop = next((n, token) for n, token in enumerate(new, 1) if token in self._stops)
        del self.token_ids[self.num_prompt_tokens + output.start + count :]
        output.new_token_ids, output.new_logprobs = new[:count], logprobs and logprobs[:count]
        output.finish_reason, output.stop_reason = "stop", None if stop in self._eos else stop


def in_context(decoding: Collection[Sequence]) -> int:
    """How many tokens their next decodes attend to, in all."""
    return sum([each.num_computed for each in decoding]) + len(decoding)


def times_left(streams: Iterable[Sequence], now: float, default_gap: float) -> list[float]:
    """For each, how long until the token that has yet to be planned is late."""
    return [
        (each.allowed_gap or default_gap)
        - (now - each.last_output_at if each.num_computed < len(each.token_ids) else 0.0)
        for each in streams
    ]
