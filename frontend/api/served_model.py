"""A model as its clients see it: its names, its template and the rules for preparing a request.

Any thread may use it: only `adapters` changes, and that is replaced whole.
"""

import reprlib
import time
from typing import Any

import msgspec

from engine_core.client.residency.link import Residence
from engine_core.frontend.api.config import ModelOptions, ServingConfig
from engine_core.frontend.api.errors import StatusError
from engine_core.frontend.api.fields import JobRequest
from engine_core.frontend.chat.conversation import Chat
from engine_core.frontend.chat.template import ChatTemplate
from engine_core.frontend.chat.turn import ChatModel
from engine_core.frontend.pipeline.input_processor import PreparedRequest, RawRequest
from engine_core.frontend.pipeline.pipeline import Pipeline
from engine_core.frontend.pipeline.prompts import PromptReader, TokensPrompt, with_fields
from engine_core.proto import checks
from engine_core.proto.errors import ConfigError, InvalidRequestError
from engine_core.proto.messages import AdapterRef
from engine_core.proto.pooling_params import PoolingParams
from engine_core.proto.sampling_params import SamplingParams

MAX_SEQUENCES = 4096
"""In one call: its prompts times its n."""

MAX_PARAMS_BYTES = 16 * 2**20
"""Each sequence carries its own copy of the token lists and the grammar."""


class ServedModel:
    def __init__(self, pipeline: Pipeline, serving: ServingConfig) -> None:
        options = serving.options
        self._client = pipeline.client
        self.info = pipeline.client.info
        self.names = options.names(self.info.model)
        self.name = self.names[0]  # in answers, metrics and messages
        self.adapters = serving.adapters
        self.created = int(time.time())
        self.inputs = pipeline.inputs
        self.prompts = pipeline.prompts
        self.tokenizer = pipeline.tokenizer
        self.chat = ChatModel(
            pipeline.prompts,
            serving.template,
            options.allow_control_tokens,
            options.tool_call_parser,
            options.reasoning_parser,
        )
        if self.info.labels:
            _try_pair_template(self.prompts, options)
        elif self.chat.template.exists:
            _try_template(self.chat.template, options)
            _ = self.chat.style  # learned now, so that a bad response template is found at start-up

    @property
    def residence(self) -> Residence:
        return self._client.residence

    def choose(self, asked: str | None) -> tuple[str, AdapterRef | None]:
        """What to call the model in an answer, and the adapter that this name stands for."""
        adapter = self.adapters.get(asked or "")
        if asked and not adapter and asked not in self.names:
            message = f"There is no model {reprlib.repr(asked)} here. Use {self.name!r}."
            raise StatusError(404, "model_not_found", message, "model")
        return asked or self.name, adapter

    def chat_token_ids(self, chat: Chat, cache_salt: str | None) -> list[int]:
        """Its prompt as the core would get it, even if that is too long to run."""
        prompt = self.chat.prompt(chat, self.prompts.for_counting())
        if not chat.images:
            return prompt["prompt_token_ids"]
        prompt["cache_salt"] = cache_salt  # each image takes as many tokens as its size makes
        return self.prompts.request_for(prompt, None, None).prompt_token_ids

    def prepare(
        self,
        label: str,
        request: JobRequest,
        prompts: list[TokensPrompt],
        sampling: dict[str, Any],
        default_max_tokens: int | None = None,
    ) -> list[PreparedRequest]:
        """Where `sampling` is silent the model's own advice applies. A `max_tokens` beyond the
        context is no error: the core ends the answer there, with the reason "length"."""
        defaults: dict[str, Any] = {"max_tokens": default_max_tokens} | self.inputs.model_defaults
        if (most := defaults["max_tokens"]) and isinstance(sampling.get("min_tokens"), int):
            defaults["max_tokens"] = max(most, sampling["min_tokens"])
        params = _capped(SamplingParams(**defaults | sampling), self.inputs.max_tokens_limit)
        _check_size(len(prompts) * params.n, params)
        _, adapter = self.choose(request.model)
        salted = (with_fields(prompt, cache_salt=request.cache_salt) for prompt in prompts)
        return [
            self.inputs.prepare(RawRequest(label, each, params, request.priority, adapter=adapter))
            for each in salted
        ]


def _capped(params: SamplingParams, limit: int | None) -> SamplingParams:
    if limit is None or (params.max_tokens is not None and params.max_tokens <= limit):
        return params
    if params.min_tokens > limit:
        checks.refuse("min_tokens", f"at most this server's limit of {limit}", params.min_tokens)
    return params.clone(max_tokens=limit)


def _check_size(num_sequences: int, params: SamplingParams) -> None:
    size = num_sequences * len(msgspec.json.encode(params))
    if num_sequences > MAX_SEQUENCES or size > MAX_PARAMS_BYTES:
        raise InvalidRequestError(
            f"The prompts times n make {num_sequences} sequences, with {size} bytes of sampling "
            f"parameters in all. The limits are {MAX_SEQUENCES} and {MAX_PARAMS_BYTES}, so split "
            "the request up.",
            "prompt",
        )


def _try_template(template: ChatTemplate, options: ModelOptions) -> None:
    """Find a broken --chat-template now."""
    question = "Is this a chat template?"
    try:
        messages = [{"role": "user", "content": question}]
        if question in template.render(messages, variables=options.default_chat_template_kwargs):
            return
        problem = "It leaves out the user's message. Is it a Jinja file, in UTF-8?"
    except InvalidRequestError as error:
        problem = str(error)
    if options.chat_template is not None:
        raise ConfigError(f"--chat-template {options.chat_template} does not work. {problem}")


def _try_pair_template(prompts: PromptReader, options: ModelOptions) -> None:
    """The same for a reranker, whose template takes a query and a document."""
    try:
        prompts.text_of({"prompt": "a", "text_pair": "b"}, PoolingParams(task="classify"), None)
    except InvalidRequestError as error:
        if options.chat_template is not None:
            message = f"--chat-template {options.chat_template} does not work. {error}"
            raise ConfigError(message) from None
