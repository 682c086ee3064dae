"""/v1/chat/completions: from OpenAI's messages and tools to a `Chat`, and from a reply's parts to
choices. An unstreamed message is worded as a stream's only delta would be."""

from collections import defaultdict
from functools import partial
from typing import Any

from engine_core.frontend.api.dialect import Job, Step
from engine_core.frontend.api.fields import Body, convert
from engine_core.frontend.api.generation import with_images
from engine_core.frontend.api.openai.generation import GenerationJob
from engine_core.frontend.api.openai.logprobs import by_token_id
from engine_core.frontend.api.openai.requests import (
    ChatPrompt,
    ChatRequest,
    Message,
    read_job,
    sampling_fields,
)
from engine_core.frontend.api.served_model import ServedModel
from engine_core.frontend.chat.conversation import Chat, Tool, past_call
from engine_core.frontend.outputs import CompletionOutput, ReplyPart, RequestOutput
from engine_core.proto import checks
from engine_core.proto.errors import InvalidRequestError
from engine_core.proto.validation import check_task

_EMPTY_MESSAGE: Body = {"role": "assistant", "content": "", "refusal": None}


def create_chat_completion(model: ServedModel, body: Body) -> Step[Job]:
    request = read_job(body, ChatRequest, ChatPrompt)
    model.choose(request.model)
    check_task("generate", model.info)
    chat = read_chat(convert(body, ChatPrompt), body)
    return with_images(model, "messages", chat, partial(ChatJob, model, request, body))


class ChatJob(GenerationJob):
    ID_PREFIX = "chatcmpl-"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def __init__(self, model: ServedModel, request: ChatRequest, body: Body, chat: Chat) -> None:
        super().__init__(model, request)
        sampling = sampling_fields(body, request) | _chat_sampling(model, request)
        self.requests = model.prepare(self._id, request, [model.chat.prompt(chat)], sampling)
        self._return_prompt_text = request.return_prompt_text
        self._top_logprobs = request.top_logprobs or 0
        self._deltas = defaultdict[int, _Deltas](lambda: _Deltas(request.include_reasoning))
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
        deltas = self._deltas[completion.index]
        reason: str | None = completion.finish_reason
        delta = deltas.of(completion.parts)
        choice: Body = {
            "index": completion.index,
            **({"delta": delta} if self.streamed else {"message": _as_message(delta)}),
            "logprobs": None,
            "finish_reason": "tool_calls" if deltas.num_calls and reason == "stop" else reason,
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


class _Deltas:
    """One choice's parts, as deltas. Clients join repeated strings, so ids and names go once."""

    def __init__(self, include_reasoning: bool) -> None:
        self.num_calls = 0
        self._include_reasoning = include_reasoning
        self._latest_call: int | None = None  # its index among the parts

    def of(self, parts: list[ReplyPart]) -> Body:
        delta: Body = {}
        for part in parts:
            if part.kind == "text":
                delta["content"] = delta.get("content", "") + part.text
            elif part.kind == "call":
                delta.setdefault("tool_calls", []).append(self._call(part))
            elif self._include_reasoning:
                reasoning = delta.get("reasoning", "") + part.text
                delta["reasoning"] = delta["reasoning_content"] = reasoning
        return delta or {"content": ""}

    def _call(self, part: ReplyPart) -> Body:
        function = {"arguments": part.text}
        if part.index == self._latest_call:
            return {"index": self.num_calls - 1, "function": function}
        self._latest_call = part.index
        self.num_calls += 1
        head = {"index": self.num_calls - 1, "id": part.call_id, "type": "function"}
        return head | {"function": {"name": part.name} | function}


def _as_message(delta: Body) -> Body:
    if "tool_calls" not in delta:
        return _EMPTY_MESSAGE | delta
    for call in delta["tool_calls"]:
        del call["index"]
    return _EMPTY_MESSAGE | {"content": None} | delta


def _chat_sampling(model: ServedModel, request: ChatRequest) -> dict[str, Any]:
    """The sampling parameters that chat has its own names for."""
    top = checks.integer("top_logprobs", request.top_logprobs or 0, 0, model.info.max_logprobs)
    if top and not request.logprobs:
        checks.refuse("top_logprobs", "unset unless logprobs is true", top)
    return {"logprobs": top} if request.logprobs else {}


def read_chat(request: ChatPrompt, body: Body) -> Chat:
    """`body` has the fields that only a template knows, and in the order that they were sent."""
    tools = [
        Tool(each.name, each.parameters, {"type": "function"} | given, bool(each.strict))
        for each, given in zip(
            (tool.function for tool in request.tools), body.get("tools", ()), strict=True
        )
    ]
    mode, names = _tool_choice(request)
    shape = request.response_format
    by_name = {tool.name: tool for tool in reversed(tools)}
    for name in names or ():
        if name not in by_name:
            checks.refuse("tool_choice", "the name of one of the tools", name)
    return Chat(
        messages=list(map(_message, request.messages, body["messages"])),
        tools=[] if mode == "none" else tools,
        callable_tools=None if names is None else [by_name[name] for name in names],
        must_call=mode in ("required", "named"),
        several_calls=request.parallel_tool_calls and mode != "named",
        answer_schema=shape.json_schema.schema if shape and shape.json_schema else None,
        reasoning_effort=request.reasoning_effort,
        variables=request.chat_template_kwargs,
        add_generation_prompt=request.add_generation_prompt,
        continue_final_message=request.continue_final_message,
        add_special_tokens=request.add_special_tokens,
        mm_processor_kwargs=request.mm_processor_kwargs,
    )


def _tool_choice(request: ChatPrompt) -> tuple[str, list[str] | None]:
    """Its mode, and the names that it is limited to."""
    if isinstance(choice := request.tool_choice, str):
        return choice, None
    if choice.type == "allowed_tools" and (allowed := choice.allowed_tools):
        return allowed.mode, [tool.function.name for tool in allowed.tools]
    if choice.type == "function" and choice.function:
        return "named", [choice.function.name]
    raise InvalidRequestError(f"This tool_choice needs the field {choice.type}.", "tool_choice")


def _message(message: Message, given: Body) -> Body:
    if message.content is None and message.role in ("system", "developer", "user"):
        raise InvalidRequestError(
            f"In messages, a {message.role} message has no content.", "messages"
        )
    calls = [
        past_call(call.id or None, call.function.name, call.function.arguments)
        for call in message.tool_calls or ()
    ]
    return given | {"tool_calls": calls}
