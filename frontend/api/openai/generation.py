"""What completions and chat share: the object around their choices, usage, events and errors."""

import time
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import ClassVar

import msgspec

from engine_core.frontend.input_processor import PreparedRequest
from engine_core.frontend.openai.logprobs import LogprobWriter
from engine_core.frontend.openai.requests import GenerationRequest, StreamOptions
from engine_core.frontend.outputs import CompletionOutput, RequestOutput
from engine_core.frontend.serving.dialect import Echo
from engine_core.frontend.serving.errors import StatusError
from engine_core.frontend.serving.json_body import Body
from engine_core.frontend.serving.served_model import ServedModel
from engine_core.proto.validation import check_task

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}

_TOKEN_ID_JSON_BYTES = len("123456,")

_encode = msgspec.json.Encoder().encode


def error_body(error: StatusError) -> Body:
    usual = "invalid_request_error" if error.status < 500 else "server_error"
    kind = _ERROR_TYPES.get(error.status, usual)
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    }


class Envelope(ABC):
    """A `StreamedJob`. A subclass sets `requests` and words each choice."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    requests: list[PreparedRequest]

    def __init__(self, model: ServedModel, request: GenerationRequest) -> None:
        name, self._adapter = model.choose(request.model)
        check_task("generate", model.info)
        self.streamed = request.stream
        self.grammar_field = request.grammar_field
        self._id = request.label(self.ID_PREFIX)
        self._head: Body = {
            "id": self._id,
            "object": self.CHUNK_OBJECT if request.stream else self.OBJECT,
            "created": int(time.time()),
            "model": name,
        }
        self._stream_options = request.stream_options or StreamOptions()
        self._logprobs = LogprobWriter(model.tokenizer, request.return_tokens_as_token_ids)
        self._return_token_ids = request.return_token_ids
        self._prompts: dict[int, RequestOutput] = {}  # the output that describes each prompt
        self._early: dict[int, list[CompletionOutput]] = {}
        self._num_prompt_tokens = self._num_output_tokens = self.num_sent_tokens = 0
        self._num_cached_tokens: dict[int, int] = {}

    def echo(self) -> Echo:
        """For an answer that describes each prompt once."""
        tokens = sum(len(each.request.prompt_token_ids) for each in self.requests)
        return Echo(tokens * _TOKEN_ID_JSON_BYTES if self._return_token_ids else 0, 1)

    def answer(self, outputs: list[RequestOutput]) -> Body:
        choices = [
            self._choice(position, output, completion)
            for position, output in enumerate(outputs)
            for completion in self._take(position, output)
        ]
        return self._head | {"choices": choices, "usage": self._usage()}

    def events(self, position: int, output: RequestOutput) -> bytes:
        self.num_sent_tokens = self._num_output_tokens
        return b"".join(
            self._chunk(self._choice(position, self._prompts[position], completion))
            for completion in self._take(position, output)
        )

    def last_events(self, error: StatusError | None) -> bytes:
        last = b""
        if error:
            last = _event(error_body(error))
        elif self._stream_options.include_usage:
            last = _event(self._head | {"choices": [], "usage": self._usage()})
        return last + b"data: [DONE]\n\n"

    @abstractmethod
    def _choice(self, position: int, prompt: RequestOutput, completion: CompletionOutput) -> Body:
        """A whole choice, or when streamed its next piece."""

    def _chunk(self, choice: Body, **more: object) -> bytes:
        chunk = {**self._head, "choices": [choice], **more}
        if self._stream_options.continuous_usage_stats:
            chunk["usage"] = self._usage()
        return _event(chunk)

    def _take(self, position: int, output: RequestOutput) -> list[CompletionOutput]:
        """Count an output, and return the completions that can be worded now."""
        completions = output.outputs
        head = self._head
        first = head.setdefault("first_weights_version", output.first_weights_version)
        head["first_weights_version"] = min(first, output.first_weights_version)
        head["weights_version"] = max(head.get("weights_version", 0), output.weights_version)
        self._num_cached_tokens[position] = output.num_cached_tokens
        for completion in completions:
            self._num_output_tokens += len(completion.token_ids)
        if position in self._prompts:
            return completions
        # A prompt's logprobs come with its first sample, which another may overtake.
        scored = self.requests[position].request.sampling_params.prompt_logprobs is not None
        if scored and output.prompt_logprobs is None:
            self._early.setdefault(position, []).extend(completions)
            return []
        self._prompts[position] = replace(output, outputs=[])
        self._num_prompt_tokens += len(output.prompt_token_ids)
        return self._early.pop(position, []) + completions

    def _usage(self) -> Body:
        return {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": self._num_output_tokens,
            "total_tokens": self._num_prompt_tokens + self._num_output_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._num_cached_tokens.values())},
        }


def _event(body: Body) -> bytes:
    return b"data: %b\n\n" % _encode(body)
