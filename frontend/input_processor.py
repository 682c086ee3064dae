"""From a caller's prompt and parameters to checked requests for the core.

It changes no state and shares no list with the caller, so it may run on any thread.
"""

import functools
import secrets
import time
from collections.abc import Mapping, Sized
from dataclasses import dataclass
from typing import Any, NotRequired, TypedDict

from msgspec.structs import replace

from engine_core.frontend.tokenizer import Tokenizer
from engine_core.proto import checks
from engine_core.proto.errors import ContextLengthError, InvalidRequestError
from engine_core.proto.messages import CoreInfo, EngineCoreRequest
from engine_core.proto.sampling_params import SamplingParams
from engine_core.proto.validation import check_context, check_request

MAX_CHARS_PER_TOKEN = 32
MIN_CHARS_LIMIT = 2**18
"""A text longer than both limits is refused unread. Real text has about 4 characters a token."""


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str | None]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # only echoed in the output
    cache_salt: NotRequired[str | None]


Prompt = str | list[int] | TextPrompt | TokensPrompt | EngineCoreRequest


@dataclass(frozen=True, slots=True)
class PreparedRequest:
    request: EngineCoreRequest  # with its seed resolved, and n and stop strings still in it
    prompt: str | None
    arrival_time: float

    def children(self) -> list[EngineCoreRequest]:
        """One request for each sample, holding only what the core acts on."""
        parent = self.request
        first = parent.sampling_params.clone(n=1, stop=None, bad_words=None)
        children = [replace(parent, sampling_params=first)]
        if (n := parent.sampling_params.n) > 1:
            others = first.clone(prompt_logprobs=None)  # so that they can share the first's blocks
            indices = range(parent.child_index + 1, parent.child_index + n)
            children += (replace(parent, sampling_params=others, child_index=i) for i in indices)
        return children


class InputProcessor:
    def __init__(
        self, info: CoreInfo, tokenizer: Tokenizer | None, generation_config: dict[str, Any]
    ) -> None:
        self._info = info
        self._tokenizer = tokenizer
        self._max_chars = max(MIN_CHARS_LIMIT, MAX_CHARS_PER_TOKEN * info.max_model_len)
        self._spelled = functools.lru_cache(8)(self._spell_bad_words)  # prompts often share them
        self.model_defaults = _sampling_defaults(generation_config)

    def prepare(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams | None,
        priority: int = 0,
        data_parallel_rank: int | None = None,
        **overrides: Any,
    ) -> PreparedRequest:
        """Raise `InvalidRequestError` unless the core will accept it. `overrides` change params."""
        arrival_time = time.time()
        if isinstance(prompt, EngineCoreRequest):
            request, text = self._copy_request(prompt), None
            params = prompt.sampling_params if params is None else params
        else:
            request, text = self._read_prompt(prompt)
            params = SamplingParams(**self.model_defaults) if params is None else params
        if not isinstance(params, SamplingParams):
            checks.refuse("sampling_params", "a SamplingParams", params)

        params = params.clone(**overrides)
        if params.seed is None:
            params.seed = secrets.randbits(63)
        if params.stop:
            self.require_tokenizer("stop")
        request.request_id = request_id
        request.sampling_params = params
        request.priority = checks.integer("priority", priority, -(2**63)) or request.priority
        if data_parallel_rank is not None:
            request.data_parallel_rank = checks.integer("data_parallel_rank", data_parallel_rank, 0)
        request.bad_words_token_ids += self._spelled(tuple(params.bad_words or ()))
        check_request(request, self._info)
        return PreparedRequest(request, text, arrival_time)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if isinstance(text, str) and len(text) > self._max_chars:
            raise ContextLengthError(
                f"This model's maximum context length is {self._info.max_model_len} tokens, but "
                f"the prompt has {len(text)} characters; at most {self._max_chars} are read.",
                "prompt",
            )
        # An empty text must stay empty, and not become a lone BOS.
        if not checks.text("prompt", text):
            return []
        return self.require_tokenizer("prompt").encode(text, add_special_tokens)

    def require_tokenizer(self, param: str) -> Tokenizer:
        if self._tokenizer is None:
            message = f"This model has no tokenizer, so {param} cannot be text. Give token ids."
            raise InvalidRequestError(message, param)
        return self._tokenizer

    def _read_prompt(self, prompt: Any) -> tuple[EngineCoreRequest, str | None]:
        if not isinstance(prompt, Mapping):
            prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        known = TokensPrompt.__annotations__.keys()
        if prompt.keys() - known or not prompt.keys() - {"cache_salt"}:
            checks.refuse("prompt", f"a dict of {', '.join(known)}", list(prompt))
        if "prompt_token_ids" in prompt:
            token_ids = self._copy_prompt_ids(prompt["prompt_token_ids"])
        else:
            token_ids = self.encode(prompt["prompt"])
        request = EngineCoreRequest("", token_ids, cache_salt=prompt.get("cache_salt"))
        return request, prompt.get("prompt")

    def _copy_request(self, request: EngineCoreRequest) -> EngineCoreRequest:
        words = request.bad_words_token_ids
        return replace(
            request,
            prompt_token_ids=self._copy_prompt_ids(request.prompt_token_ids),
            output_token_ids=checks.token_ids("output_token_ids", request.output_token_ids),
            bad_words_token_ids=[checks.token_ids("bad_words", word) for word in words],
        )

    def _copy_prompt_ids(self, token_ids: Any) -> list[int]:
        if isinstance(token_ids, Sized):  # before the time that a copy takes
            check_context(len(token_ids), 0, self._info.max_model_len)
        return checks.token_ids("prompt", token_ids)

    def _spell_bad_words(self, words: tuple[str, ...]) -> list[list[int]]:
        """A word has other tokens after a space than at the start of a line."""
        spellings = [lead + word.lstrip(" ") for word in words for lead in ("", " ")]
        encoded = (self.require_tokenizer("bad_words").encode(each, False) for each in spellings)
        return [token_ids for token_ids in encoded if token_ids]


def _sampling_defaults(generation_config: dict[str, Any]) -> dict[str, Any]:
    """The model's own advice, under `SamplingParams`' names."""
    names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
    renamed = {name: name for name in names} | {"max_new_tokens": "max_tokens"}
    return {
        ours: generation_config[theirs]
        for theirs, ours in renamed.items()
        if generation_config.get(theirs) is not None
    }
