"""/v1/chat/completions. An unstreamed message is worded as a stream's only delta would be."""

import secrets
import string
from collections import defaultdict
from typing import Any

from engine_core.frontend.chat.parts import Call, Reader
from engine_core.frontend.openai.conversation import chat_prompt, read_chat
from engine_core.frontend.openai.envelope import Envelope
from engine_core.frontend.openai.logprobs import by_token_id
from engine_core.frontend.openai.requests import (
    ChatPrompt,
    ChatRequest,
    read_job,
    sampling_fields,
)
from engine_core.frontend.outputs import CompletionOutput, RequestOutput
from engine_core.frontend.serving.json_body import Body, convert
from engine_core.frontend.serving.served_model import ServedModel
from engine_core.proto import checks

_EMPTY_MESSAGE: Body = {"role": "assistant", "content": "", "refusal": None}


class ChatJob(Envelope):
    ID_PREFIX = "chatcmpl-"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, model: ServedModel, body: Body, images: list[Any]) -> None:
        request = read_job(body, ChatRequest, ChatPrompt)
        super().__init__(model, request)
        sampling = sampling_fields(body, request) | _chat_sampling(model, request)
        described = convert(body, ChatPrompt)
        chat = read_chat(described, body)
        prompt = chat_prompt(model, model.prompts, described, chat, images)
        prompt["cache_salt"] = request.cache_salt
        changes, new_reader = model.chat_style.plan_reply(chat, prompt["prompt"], sampling)
        self.requests = model.prepare(
            self._id, [prompt], sampling | changes, None, request.priority, self._adapter
        )
        if chat.forced:
            self.grammar_field = "tools"
        self._top_logprobs = request.top_logprobs or 0
        self._replies = defaultdict[int, _Reply](
            lambda: _Reply(new_reader(), chat.several_calls, request.include_reasoning)
        )
        self._opened = False

    def answer(self, outputs: list[RequestOutput]) -> Body:
        return super().answer(outputs) | self._about_prompt()

    def events(self, position: int, output: RequestOutput) -> bytes:
        events = super().events(position, output)
        if self._opened or not events:
            return events
        # The roles wait for the first token, which clients time. They go in order and in chunks
        # of their own, or the SDK's accumulator mixes up choices and counts logprobs twice.
        self._opened = True
        first, *others = (
            {"index": index, "delta": _EMPTY_MESSAGE, "logprobs": None, "finish_reason": None}
            for index in range(self.requests[0].request.sampling_params.n)
        )
        opening = self._chunk(first, **self._about_prompt())
        return b"".join([opening, *map(self._chunk, others), events])

    def _choice(self, position: int, prompt: RequestOutput, completion: CompletionOutput) -> Body:
        reply = self._replies[completion.index]
        reason: str | None = completion.finish_reason
        delta = reply.read(completion.text, last=reason is not None)
        choice: Body = {
            "index": completion.index,
            **({"delta": delta} if self.streamed else {"message": _as_message(delta)}),
            "logprobs": None,
            "finish_reason": "tool_calls" if reply.num_calls and reason == "stop" else reason,
            "stop_reason": completion.stop_reason,
        }
        if completion.logprobs is not None:
            scores = completion.token_ids, completion.logprobs
            choice["logprobs"] = self._logprobs.for_chat(*scores, self._top_logprobs)
        if self._return_token_ids:
            choice["token_ids"] = completion.token_ids
        return choice

    def _about_prompt(self) -> Body:
        prompt = self._prompts[0]
        fields: Body = {}
        if self._return_token_ids:
            fields["prompt_token_ids"] = prompt.prompt_token_ids
        if prompt.prompt_logprobs is not None:
            fields["prompt_logprobs"] = by_token_id(prompt.prompt_logprobs)
        return fields


class _Reply:
    """One choice's text, as deltas. Clients join repeated strings, so an id or a name goes once."""

    def __init__(self, reader: Reader, several_calls: bool, include_reasoning: bool) -> None:
        self.num_calls = 0
        self._reader = reader
        self._several_calls = several_calls
        self._include_reasoning = include_reasoning

    def read(self, text: str, last: bool) -> Body:
        delta: Body = {}
        calls: list[Body] = []
        for part in self._reader.read(text, last):
            if isinstance(part, Call):
                self._add_call(part, calls)
            elif not part.is_reasoning:
                delta["content"] = delta.get("content", "") + part.text
            elif self._include_reasoning:
                reasoning = delta.get("reasoning", "") + part.text
                delta["reasoning"] = delta["reasoning_content"] = reasoning
        if calls:
            delta["tool_calls"] = calls
        return delta or {"content": ""}

    def _add_call(self, part: Call, calls: list[Body]) -> None:
        function = {"arguments": part.arguments}
        if part.name is None:
            calls.append({"index": self.num_calls - 1, "function": function})
        elif self._several_calls or not self.num_calls:
            head = {"index": self.num_calls, "id": _call_id(), "type": "function"}
            calls.append(head | {"function": {"name": part.name} | function})
            self.num_calls += 1


def _as_message(delta: Body) -> Body:
    if "tool_calls" not in delta:
        return _EMPTY_MESSAGE | delta
    for call in delta["tool_calls"]:
        del call["index"]
    return _EMPTY_MESSAGE | {"content": None} | delta


def _call_id() -> str:
    """Nine letters and digits, since Mistral's templates refuse any other id that comes back."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


def _chat_sampling(model: ServedModel, request: ChatRequest) -> dict[str, Any]:
    """The sampling parameters that chat has its own names for."""
    top = checks.integer("top_logprobs", request.top_logprobs or 0, 0, model.info.max_logprobs)
    if top and not request.logprobs:
        checks.refuse("top_logprobs", "unset unless logprobs is true", top)
    return {"logprobs": top} if request.logprobs else {}
