"""What completions and chat share: the object around their choices, usage, events and errors."""

import time
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import ClassVar

from engine_core.frontend.api.dialect import Echo
from engine_core.frontend.api.errors import StatusError
from engine_core.frontend.api.fields import Body
from engine_core.frontend.api.generation import Usage, event
from engine_core.frontend.api.openai.logprobs import LogprobWriter
from engine_core.frontend.api.openai.requests import GenerationRequest, StreamOptions
from engine_core.frontend.api.served_model import ServedModel
from engine_core.frontend.outputs import CompletionOutput, RequestOutput
from engine_core.frontend.pipeline.input_processor import PreparedRequest

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}

_TOKEN_ID_JSON_BYTES = len("123456,")


def error_body(error: StatusError) -> Body:
    usual = "invalid_request_error" if error.status < 500 else "server_error"
    kind = _ERROR_TYPES.get(error.status, usual)
    return {
        "error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}
    }


class GenerationJob(ABC):
    """A `StreamedJob`. A subclass sets `requests` and words each choice."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    CHUNK_OBJECT: ClassVar[str]

    requests: list[PreparedRequest]

    def __init__(self, model: ServedModel, request: GenerationRequest) -> None:
        name, _ = model.choose(request.model)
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
        self._counted = Usage()
        self.num_sent_tokens = 0

    def echo(self) -> Echo:
        """How much the answer repeats of its prompts, if it describes each prompt once."""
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
        self.num_sent_tokens = self._counted.output_tokens
        return b"".join(
            self._chunk(self._choice(position, self._prompts[position], completion))
            for completion in self._take(position, output)
        )

    def keep_alive(self) -> bytes:
        """A comment, which clients skip. Benchmarks would time a chunk as a token."""
        return b": keep-alive\n\n"

    def last_events(self, error: StatusError | None) -> bytes:
        last = b""
        if error:
            last = event(error_body(error))
        elif self._stream_options.include_usage:
            last = event(self._head | {"choices": [], "usage": self._usage()})
        return last + b"data: [DONE]\n\n"

    @abstractmethod
    def _choice(self, position: int, prompt: RequestOutput, completion: CompletionOutput) -> Body:
        """A whole choice, or when streamed its next piece."""

    def _chunk(self, choice: Body, **more: object) -> bytes:
        chunk = {**self._head, "choices": [choice], **more}
        if self._stream_options.continuous_usage_stats:
            chunk["usage"] = self._usage()
        return event(chunk)

    def _take(self, position: int, output: RequestOutput) -> list[CompletionOutput]:
        """Count an output, and return the completions that can be worded now."""
        completions = output.outputs
        self._counted.count(position, output)
        self._head |= self._counted.versions
        if position in self._prompts:
            return completions
        # A prompt's logprobs come with its first sample, which another may overtake. They never
        # come if the request is aborted before its prompt has been read.
        scored = self.requests[position].request.sampling_params.prompt_logprobs is not None
        if scored and output.prompt_logprobs is None and not output.finished:
            self._early.setdefault(position, []).extend(completions)
            return []
        self._prompts[position] = replace(output, outputs=[])
        return self._early.pop(position, []) + completions

    def _usage(self) -> Body:
        counted = self._counted
        usage: Body = {
            "prompt_tokens": counted.prompt_tokens,
            "completion_tokens": counted.output_tokens,
            "total_tokens": counted.prompt_tokens + counted.output_tokens,
            "prompt_tokens_details": {"cached_tokens": counted.cached_tokens},
        }
        if counted.reasoning_tokens:
            usage["completion_tokens_details"] = {"reasoning_tokens": counted.reasoning_tokens}
        return usage
