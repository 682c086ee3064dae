"""One request's progress inside the core, and the rules for when it ends."""

from engine_core.kv_cache.manager import BlockTable
from engine_core.proto.messages import (
    EngineCoreOutput,
    EngineCoreRequest,
    PrefillReport,
    TokenLogprobs,
)
from engine_core.scheduling.plan import SequenceKey


class Sequence:
    def __init__(
        self,
        key: SequenceKey,
        request: EngineCoreRequest,
        table: BlockTable,
        now: float,
        max_model_len: int,
        eos_token_ids: frozenset[int],
    ) -> None:
        params = request.sampling_params
        self.key = key
        self.request = request
        self.table = table
        self.priority = request.priority
        self.token_ids = request.prompt_token_ids + request.output_token_ids
        self.num_prompt_tokens = len(request.prompt_token_ids)
        self.max_len = max_model_len
        if params.max_tokens is not None:
            self.max_len = min(max_model_len, self.num_prompt_tokens + params.max_tokens)

        self.num_computed = 0  # tokens whose keys and values are in the table's blocks
        self.is_decoding = False  # it has made a token since it was last admitted
        self.arrived_at = now
        self.last_token_at = now  # the start of the step that made its last token
        self.report: PrefillReport | None = None  # made on first admission
        self.reported = False

        # A resumed request was given its prompt's logprobs with its first token.
        scoring = params.prompt_logprobs is not None and not request.output_token_ids
        self.prompt_logprobs: list[TokenLogprobs] | None = [] if scoring else None
        self._stop_reasons: dict[int, int | None] = {i: i for i in params.stop_token_ids or ()}
        if params.stops_at_eos:
            self._stop_reasons |= dict.fromkeys(eos_token_ids)

    @property
    def num_tokens(self) -> int:
        return len(self.token_ids)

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

    def extend(
        self, token_ids: list[int], logprobs: list[TokenLogprobs] | None
    ) -> EngineCoreOutput:
        """Take a step's tokens, as far as the first that ends the sequence."""
        known = self.token_ids
        before = len(known)
        output = EngineCoreOutput(self.key[1], before - self.num_prompt_tokens, token_ids, logprobs)
        if not self.reported:
            output.prefill, self.reported = self.report, True
        for token_id in token_ids:
            known.append(token_id)
            if token_id in self._stop_reasons:
                output.finish_reason, output.stop_reason = "stop", self._stop_reasons[token_id]
                output.new_token_ids = known[before:]
                output.new_logprobs = logprobs and logprobs[: len(known) - before]
                return output
        if len(known) >= self.max_len:  # a step is never allowed to run past it
            output.finish_reason = "length"
        self.num_computed = len(known) - 1  # guesses that came true were computed too
        return output
