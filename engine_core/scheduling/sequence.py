"""One request's progress inside the core, and the rules for when it ends."""

from engine_core.kv_cache.manager import BlockTable
from engine_core.proto.messages import EngineCoreRequest, FinishReason, PrefillReport, TokenLogprobs
from engine_core.scheduling.plan import SequenceKey


class Sequence:
    def __init__(
        self,
        key: SequenceKey,
        request: EngineCoreRequest,
        table: BlockTable,
        now: float,
        max_model_len: int,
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
        self._stop_token_ids = frozenset(params.stop_token_ids or ())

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

    def append(
        self, token_id: int, eos_token_ids: frozenset[int]
    ) -> tuple[FinishReason | None, int | None]:
        """Take one more token. Return the finish reason and stop reason, if that ends it."""
        self.token_ids.append(token_id)
        if token_id in eos_token_ids and self.request.sampling_params.stops_at_eos:
            return "stop", None
        if token_id in self._stop_token_ids:
            return "stop", token_id
        return ("length" if len(self.token_ids) >= self.max_len else None), None
