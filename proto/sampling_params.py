"""How a request picks its tokens and when it stops."""

import enum
from typing import Any

import msgspec

from engine_core.proto import checks, limits
from engine_core.proto.structured_outputs import StructuredOutputsParams


class RequestOutputKind(enum.Enum):
    CUMULATIVE = 0  # each output holds everything so far
    DELTA = 1  # each output holds what is new
    FINAL_ONLY = 2  # one output, at the end


class SamplingParams(msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """Fields have vLLM's names and defaults; docs/sampling.md describes each.

    Values are checked on construction, and again when a request is made from them.
    """

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    min_tokens: int = 0
    max_tokens: int | None = 16
    thinking_token_budget: int | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    skip_special_tokens: bool = True
    detokenize: bool = True
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    tbt_deadline_ms: float | None = None
    ttft_deadline_ms: float | None = None

    def __post_init__(self) -> None:
        self._check_distribution()
        self._check_token_rules()
        self._check_ending()
        self._check_output()
        self.tbt_deadline_ms = _deadline("tbt_deadline_ms", self.tbt_deadline_ms)
        self.ttft_deadline_ms = _deadline("ttft_deadline_ms", self.ttft_deadline_ms)

    def clone(self, **changes: Any) -> "SamplingParams":
        """A checked copy that shares no list with this one."""
        return msgspec.structs.replace(self, **changes)

    @property
    def stops_at_eos(self) -> bool:
        """A complete grammar allows nothing but EOS, so there it cannot be ignored."""
        return not self.ignore_eos or self.structured_outputs is not None

    @property
    def stop_strings(self) -> list[str]:
        """Those that apply. JSON ends only when it is complete, since a part of it is not valid."""
        return [] if self._is_json else list(self.stop or ())

    @property
    def stop_tokens(self) -> list[int]:
        """Those of `stop_token_ids` that apply, as for `stop_strings`."""
        return [] if self._is_json else self.stop_token_ids or []

    @property
    def _is_json(self) -> bool:
        shape = self.structured_outputs
        return shape is not None and (shape.json_object or shape.json is not None)

    @property
    def streams(self) -> bool:
        """Whether anyone waits for each token, so that the gaps between them matter."""
        return self.output_kind is not RequestOutputKind.FINAL_ONLY

    def _check_distribution(self) -> None:
        self.n = checks.integer("n", self.n, 1, limits.MAX_N)
        self.temperature = checks.number("temperature", self.temperature, 0, 1e6)
        self.top_p = checks.number("top_p", self.top_p, 0, 1)
        self.top_k = checks.integer("top_k", self.top_k, -1)
        self.min_p = checks.number("min_p", self.min_p, 0, 1)
        if self.seed is not None:
            self.seed = checks.integer("seed", self.seed, -(2**63), 2**64 - 1)
        self.presence_penalty = checks.number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = checks.number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = checks.number(
            "repetition_penalty", self.repetition_penalty, 1e-6, 1e6
        )

    def _check_token_rules(self) -> None:
        if self.logit_bias is not None:
            if not isinstance(self.logit_bias, dict):
                checks.refuse("logit_bias", "a map from token ids to numbers", self.logit_bias)
            self.logit_bias = {
                checks.integer("logit_bias", token_id, 0): checks.number(
                    "logit_bias", bias, -100, 100
                )
                for token_id, bias in self.logit_bias.items()
            }
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = checks.token_ids("allowed_token_ids", self.allowed_token_ids)
            if not self.allowed_token_ids:
                checks.refuse("allowed_token_ids", "at least one token id", [])
        self.bad_words = checks.phrases("bad_words", self.bad_words, limits.MAX_BAD_WORDS) or None
        if (shape := self.structured_outputs) is not None:
            if not isinstance(shape, StructuredOutputsParams):
                checks.refuse("structured_outputs", "a StructuredOutputsParams", shape)
            if self.allowed_token_ids:
                wanted = "unset beside structured_outputs"
                checks.refuse("allowed_token_ids", wanted, self.allowed_token_ids)
            self.structured_outputs = msgspec.structs.replace(shape)

    def _check_ending(self) -> None:
        stop = [self.stop] if isinstance(self.stop, str) else self.stop
        if isinstance(stop, list | tuple):  # an empty string is how a blank form field arrives
            stop = [each for each in stop if each != ""]
        self.stop = checks.phrases("stop", stop, limits.MAX_STOP_STRINGS) or None
        if self.stop_token_ids is not None:
            self.stop_token_ids = checks.token_ids("stop_token_ids", self.stop_token_ids)
        checks.flag("ignore_eos", self.ignore_eos)
        self.min_tokens = checks.integer("min_tokens", self.min_tokens, 0)
        if self.max_tokens is not None:
            self.max_tokens = checks.integer("max_tokens", self.max_tokens, -1)
            if self.max_tokens == -1:  # llama.cpp's and LM Studio's clients say "no limit" so
                self.max_tokens = None
            elif self.min_tokens > self.max_tokens:
                wanted = f"at most max_tokens ({self.max_tokens})"
                checks.refuse("min_tokens", wanted, self.min_tokens)
        if (budget := self.thinking_token_budget) is not None:
            budget = checks.integer("thinking_token_budget", budget, -1)
            self.thinking_token_budget = None if budget == -1 else budget

    def _check_output(self) -> None:
        if self.logprobs is not None:
            self.logprobs = checks.integer("logprobs", self.logprobs, 0)
        if self.prompt_logprobs is not None:
            self.prompt_logprobs = checks.integer("prompt_logprobs", self.prompt_logprobs, 0)
        checks.flag("include_stop_str_in_output", self.include_stop_str_in_output)
        checks.flag("skip_special_tokens", self.skip_special_tokens)
        if not checks.flag("detokenize", self.detokenize) and self.stop:
            checks.refuse("stop", "empty when detokenize is false", self.stop)
        if not isinstance(self.output_kind, RequestOutputKind):
            checks.refuse("output_kind", "a RequestOutputKind", self.output_kind)


def _deadline(name: str, value: object) -> float | None:
    if value is None:
        return None
    return checks.number(name, value, 0, limits.MAX_DEADLINE_MS, exclude_low=True)
