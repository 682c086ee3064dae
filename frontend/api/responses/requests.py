"""The fields of a request, and the conversation that it stands for once its history is at hand."""

# ruff: noqa: RUF012 (msgspec copies an empty default; ruff cannot see that these are structs)

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeVar

import msgspec

from engine_core.frontend.api.dialect import NeedsStore, Step
from engine_core.frontend.api.errors import StatusError, blaming
from engine_core.frontend.api.fields import (
    SAMPLING_FIELDS,
    Body,
    Fields,
    JobRequest,
    Unsupported,
    convert,
    log_ignored,
    read_sampling,
    screen_fields,
)
from engine_core.frontend.api.generation import with_images
from engine_core.frontend.api.response_store import Item, OwnResponses, Record
from engine_core.frontend.api.responses.items import as_messages, read_items
from engine_core.frontend.api.responses.tools import Toolset
from engine_core.frontend.api.served_model import ServedModel
from engine_core.frontend.chat.conversation import Chat
from engine_core.frontend.pipeline.lanes import charge
from engine_core.proto import checks
from engine_core.proto.errors import InvalidRequestError
from engine_core.proto.structured_outputs import StructuredOutputsParams
from engine_core.proto.validation import check_task

SIZE_PER_ITEM = 64
"""About how many bytes take as long to tokenize as an item takes to become a message."""

T = TypeVar("T")


class TextFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: Body | None = None
    strict: bool | None = None


class TextOptions(Fields):
    format: TextFormat | None = None
    verbosity: str | None = None


class ReasoningOptions(Fields):
    effort: str | None = None
    summary: str | None = None


class ResponseRequest(JobRequest, kw_only=True):
    """Besides these it takes most fields of `SamplingParams`."""

    input: str | list[Body] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[Body] = []
    tool_choice: Literal["none", "auto", "required"] | Body = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = msgspec.field(default_factory=ReasoningOptions)
    text: TextOptions = msgspec.field(default_factory=TextOptions)
    max_output_tokens: int | None = None
    include: list[str] = []
    top_logprobs: int = 0
    stream: bool = False
    store: bool = True
    request_id: Any = None  # ignored, since a response's id is its key in the store
    chat_template_kwargs: Body = {}
    mm_processor_kwargs: Body | None = None
    # The response only repeats these.
    metadata: Body = {}
    max_tool_calls: int | None = None  # it counts the calls of tools that a server runs
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None


_SAMPLING_FIELDS = SAMPLING_FIELDS - {"n", "max_tokens", "prompt_logprobs"}

_HARMLESS = {
    *("client_metadata", "service_tier", "storage_routing", "stream_options", "user"),
    *("prompt_cache_options", "prompt_cache_retention", "truncation"),
}
"""No answer depends on them. Input that `truncation` would cut is refused, and never cut."""

_KNOWN = {*ResponseRequest.__struct_fields__, *_SAMPLING_FIELDS, *_HARMLESS} - {"request_id"}

_UNSUPPORTED: Unsupported = {
    "background": ((False,), "Set stream, and keep the connection open."),
    "context_management": (([],), "Call /v1/responses/compact."),
    "conversation": ((), "Use previous_response_id."),
    "max_completion_tokens": ((), "Use max_output_tokens."),
    "max_tokens": ((), "Use max_output_tokens."),
    "messages": ((), "Use input, or /v1/chat/completions."),
    "moderation": ((), "Nothing is moderated here."),
    "n": ((1,), "Send the request several times."),
    "prompt": ((), "Use instructions and input."),
    "prompt_logprobs": ((), "Use /v1/chat/completions."),
    "reasoning_effort": ((), "Use reasoning.effort."),
    "response_format": ((), "Use text.format."),
    "structured_outputs": ((), "Use text.format."),
}


@dataclass(frozen=True, slots=True)
class Turn:
    """A request, with all that it refers to."""

    request: ResponseRequest
    body: Body
    history: list[Item]
    inputs: list[Item]
    tools: Toolset
    chat: Chat


def read_turn(
    build: Callable[[ServedModel, Turn], T],
    model: ServedModel,
    body: Body,
    at_hand: Record | None = None,
) -> Step[T]:
    """Call `build` with a body's turn. `at_hand` is a response that it may continue, stored or
    not."""
    screen_fields(body, _KNOWN, _UNSUPPORTED)
    request = convert(body, ResponseRequest)
    model.choose(request.model)
    check_task("generate", model.info)
    if request.text.verbosity not in (None, "medium"):
        log_ignored("request field", "text.verbosity")
    inputs, previous = read_items(request.input), request.previous_response_id
    history: list[Item] = []
    if at_hand and at_hand.response["id"] == previous:
        history, previous = at_hand.conversation, None
    finish = partial(_with_items, build, model, request, body)
    if previous is None and not any(map(_is_reference, inputs)):
        return finish(history, inputs)

    def recall(responses: OwnResponses) -> tuple[list[Item], list[Item]]:
        earlier = history if previous is None else _conversation(responses, previous)
        return earlier, _resolved(responses, inputs)

    return NeedsStore(recall, lambda items: finish(*items))


def _is_reference(item: Item) -> bool:
    return bool(item["type"] == "item_reference")


def _conversation(responses: OwnResponses, response_id: str) -> list[Item]:
    if (items := responses.conversation(response_id)) is None:
        param = "previous_response_id"
        raise not_stored("previous_response_not_found", "response", response_id, param)
    return items


def _resolved(responses: OwnResponses, inputs: list[Item]) -> list[Item]:
    item_ids = [item["id"] for item in inputs if _is_reference(item)]
    found = []
    for item_id, item in zip(item_ids, responses.items(item_ids), strict=True):
        if item is None:
            raise not_stored("item_not_found", "item", item_id, "input")
        found.append(item)
    referred = iter(found)
    return [next(referred) if _is_reference(item) else item for item in inputs]


def not_stored(code: str, kind: str, missing_id: str, param: str | None = None) -> StatusError:
    message = (
        f"The {kind} {missing_id[:100]!r} was not found. It was not stored on this server under "
        "this API key, or it has expired or been removed."
    )
    return StatusError(404, code, message, param)


def _with_items(
    build: Callable[[ServedModel, Turn], T],
    model: ServedModel,
    request: ResponseRequest,
    body: Body,
    history: list[Item],
    inputs: list[Item],
) -> Step[T]:
    items = history + inputs
    charge(SIZE_PER_ITEM * len(items))
    tools = Toolset(request.tools)
    for item in items:
        if item["type"] == "additional_tools":
            tools.add(item["tools"], "input")
    choice = tools.choose(request.tool_choice)
    chat = Chat(
        messages=as_messages(request.instructions, items),
        tools=[] if choice.mode == "none" else tools.shown,
        callable_tools=None if choice.mode == "none" else choice.tools,
        must_call=choice.mode == "required",
        several_calls=request.parallel_tool_calls and not choice.single,
        answer_schema=request.text.format.schema if request.text.format else None,
        reasoning_effort=request.reasoning.effort,
        variables=request.chat_template_kwargs,
        mm_processor_kwargs=request.mm_processor_kwargs,
    )

    def finish(chat: Chat) -> T:
        with blaming("input", ("messages", "prompt")):
            return build(model, Turn(request, body, history, inputs, tools, chat))

    return with_images(model, "input", chat, finish)


def sampling_fields(model: ServedModel, turn: Turn) -> dict[str, Any]:
    """Keywords for `SamplingParams`: only those that the request sets."""
    request = turn.request
    fields = read_sampling(turn.body, request.stream, _SAMPLING_FIELDS)
    if request.max_output_tokens is not None:
        fields["max_tokens"] = checks.integer("max_output_tokens", request.max_output_tokens, 1)
    top = checks.integer("top_logprobs", request.top_logprobs, 0, model.info.max_logprobs)
    if top or "message.output_text.logprobs" in request.include:
        fields["logprobs"] = top
    return fields | {"structured_outputs": _constraint(request.text.format)}


def _constraint(shape: TextFormat | None) -> StructuredOutputsParams | None:
    if shape is None or shape.type == "text":
        return None
    if shape.type == "json_object":
        return StructuredOutputsParams(json_object=True)
    if shape.schema is None:
        message = "A text.format of type json_schema needs a schema."
        raise InvalidRequestError(message, "text.format.schema")
    return StructuredOutputsParams(json=shape.schema)
