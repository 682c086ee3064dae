"""From OpenAI's messages and tools to the shapes that chat templates expect."""

import contextlib
import functools
import json
from collections.abc import Callable
from typing import Any, TypeVar

from engine_core.frontend.chat.parts import Tool
from engine_core.frontend.chat.style import Chat
from engine_core.frontend.images.parts import take_images
from engine_core.frontend.openai.requests import ChatPrompt, Message, PastCall
from engine_core.frontend.prompts import PromptReader, TokensPrompt
from engine_core.frontend.serving.dialect import NeedsImages
from engine_core.frontend.serving.errors import blaming
from engine_core.frontend.serving.json_body import Body, check_value
from engine_core.frontend.serving.served_model import ServedModel
from engine_core.proto import checks
from engine_core.proto.errors import InvalidRequestError
from engine_core.proto.validation import check_takes_images

_IMAGE_FIELDS = ("multi_modal_data", "image", "mm_features")

T = TypeVar("T")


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


def chat_prompt(
    model: ServedModel, reader: PromptReader, request: ChatPrompt, chat: Chat, images: list[Any]
) -> TokensPrompt:
    render = functools.partial(model.chat_style.render, **chat.template_options)
    text, ids = model.chat_encoder.encode(render, chat.inputs, reader, request.add_special_tokens)
    return {
        "prompt": text,
        "prompt_token_ids": ids,
        "new_turn": request.add_generation_prompt and not request.continue_final_message,
        "multi_modal_data": {"image": images},
        "mm_processor_kwargs": request.mm_processor_kwargs,
    }


def read_chat(request: ChatPrompt, body: Body) -> Chat:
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
        template_options={
            "add_generation_prompt": request.add_generation_prompt,
            "continue_final_message": request.continue_final_message,
        },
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
    # Templates ask whether a message has tool_calls, not whether it has any.
    return given | {"tool_calls": [_past_call(call) for call in message.tool_calls or ()] or None}


def _past_call(call: PastCall) -> Body:
    """The API has arguments as JSON text, and templates want them parsed."""
    arguments: Any = call.function.arguments or {}
    if isinstance(arguments, str):
        # Text that a model cut short comes back like any other, and stays text.
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
        check_value("messages", arguments)
    function = {"name": call.function.name, "arguments": arguments}
    return ({"id": call.id} if call.id else {}) | {"type": "function", "function": function}
