"""/v1/chat/completions: from OpenAI's messages and tools to a `Chat`, and from a reply's parts to
choices. An unstreamed message is worded as a stream's only delta would be."""

import secrets
import string
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

from engine_core.frontend.api.dialect import Body, NeedsImages, convert
from engine_core.frontend.api.errors import blaming
from engine_core.frontend.api.openai.generation import GenerationJob, by_token_id
from engine_core.frontend.api.openai.requests import (
    ChatPrompt,
    ChatRequest,
    Message,
    PastCall,
    read_job,
    sampling_fields,
)
from engine_core.frontend.api.served_model import ServedModel
from engine_core.frontend.chat.conversation import Chat, Tool, take_images
from engine_core.frontend.chat.readers import Call, Reader
from engine_core.frontend.outputs import CompletionOutput, RequestOutput
from engine_core.proto import checks
from engine_core.proto.errors import InvalidRequestError
from engine_core.proto.validation import check_takes_images

_EMPTY_MESSAGE: Body = {"role": "assistant", "content": "", "refusal": None}

_IMAGE_FIELDS = ("multi_modal_data", "image", "mm_features")

T = TypeVar("T")


class ChatJob(GenerationJob):
    ID_PREFIX = "chatcmpl-"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, model: ServedModel, body: Body, images: list[Any]) -> None:
        request = read_job(body, ChatRequest, ChatPrompt)
        super().__init__(model, request)
        sampling = sampling_fields(body, request) | _chat_sampling(model, request)
        chat = read_chat(convert(body, ChatPrompt), body, images)
        prompt = model.chat.prompt(chat)
        prompt["cache_salt"] = request.cache_salt
        changes, new_reader = model.chat.plan_reply(chat, prompt["prompt"], sampling)
        self.requests = model.prepare(
            self._id, [prompt], sampling | changes, None, request.priority, self._adapter
        )
        if chat.forced:
            self.grammar_field = "tools"
        self._return_prompt_text = request.return_prompt_text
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
        if self._return_prompt_text:
            fields["prompt_text"] = prompt.prompt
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


def with_images(
    route: Callable[[ServedModel, Body, list[Any]], T], model: ServedModel, body: Body
) -> T | NeedsImages[T]:
    """Call a route with the images taken out of the body's messages."""
    messages, images = take_images(body.get("messages"))
    if not images:
        return route(model, body, [])

    def resume(fetched: list[Any]) -> T:
        with blaming("messages", _IMAGE_FIELDS):
            return route(model, body | {"messages": messages}, fetched)

    check_takes_images(model.info, "messages")
    return NeedsImages(images, resume)


def read_chat(request: ChatPrompt, body: Body, images: list[Any]) -> Chat:
    """`body` has the fields that only a template knows, and in the order that they were sent."""
    tools = [
        Tool(tool.function.name, tool.function.parameters, {"type": "function"} | given)
        for tool, given in zip(request.tools, body.get("tools", ()), strict=True)
    ]
    variables = request.chat_template_kwargs
    if request.reasoning_effort:
        variables = {"reasoning_effort": request.reasoning_effort} | variables
    return Chat(
        messages=list(map(_message, request.messages, body["messages"])),
        tools=[] if request.tool_choice == "none" else tools,
        forced=_forced(request, tools),
        several_calls=request.parallel_tool_calls and isinstance(request.tool_choice, str),
        variables=variables,
        images=images,
        add_generation_prompt=request.add_generation_prompt,
        continue_final_message=request.continue_final_message,
        add_special_tokens=request.add_special_tokens,
        mm_processor_kwargs=request.mm_processor_kwargs,
    )


def _forced(request: ChatPrompt, tools: list[Tool]) -> list[Tool]:
    choice = request.tool_choice
    if choice == "required" and not tools:
        raise InvalidRequestError("tool_choice is 'required', but there are no tools.", "tools")
    if isinstance(choice, str):
        return tools if choice == "required" else []
    named = [tool for tool in tools if tool.name == choice.function.name]
    if not named:
        checks.refuse("tool_choice", "the name of one of the tools", choice.function.name)
    return named[:1]


def _message(message: Message, given: Body) -> Body:
    if message.content is None and message.role in ("system", "developer", "user"):
        raise InvalidRequestError(
            f"In messages, a {message.role} message has no content.", "messages"
        )
    return given | {"tool_calls": [_past_call(call) for call in message.tool_calls or ()]}


def _past_call(call: PastCall) -> Body:
    function = {"name": call.function.name, "arguments": call.function.arguments}
    return ({"id": call.id} if call.id else {}) | {"type": "function", "function": function}
