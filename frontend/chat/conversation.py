"""A conversation in no API's words, and the steps that give it the shape that templates expect."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, is_dataclass
from itertools import takewhile
from typing import Any, Self

from engine_core.proto import checks
from engine_core.proto.multimodal import refuse_other_media

_IMAGE_MARK = {"type": "image"}
_IMAGE_PARTS = ("image_url", "image_pil", "image")

Conversation = Sequence[Mapping[str, Any]]
Message = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    parameters: dict[str, Any] | None  # a JSON schema
    definition: dict[str, Any]  # as templates expect it: {"type": "function", "function": ...}
    strict: bool = False  # a call that breaks the schema is an error, even if no grammar can tell

    @classmethod
    def function(
        cls,
        name: str,
        description: str | None,
        parameters: dict[str, Any] | None,
        strict: bool = False,
    ) -> Self:
        given = {"name": name, "description": description, "parameters": parameters}
        function = {key: value for key, value in given.items() if value is not None}
        return cls(name, parameters, {"type": "function", "function": function}, strict)

    @classmethod
    def of(cls, given: Any) -> Self:
        """From a definition, or from a Python function with type hints and a docstring."""
        if callable(given):
            from transformers.utils.chat_template_utils import get_json_schema  # a slow import

            try:
                given = get_json_schema(given)
            except Exception as error:  # its errors have no one base
                checks.refuse("tools", f"functions that describe themselves ({error})", given)
        definition = _fields(given)
        function = _fields(definition.get("function", definition)) if definition else None
        if definition is None or function is None:
            checks.refuse("tools", "a list of objects", given)
        name, strict = function.get("name", ""), function.get("strict") is True
        return cls(name, function.get("parameters"), definition, strict)


@dataclass(slots=True, kw_only=True)
class Chat:
    """All that decides the prompt of one turn, and the form of its reply."""

    messages: Conversation  # as `take_images` leaves them
    images: list[Any] = field(default_factory=list)
    tools: list[Tool] = field(default_factory=list)
    callable_tools: list[Tool] | None = None  # if not all that are shown
    must_call: bool = False
    several_calls: bool = True
    answer_schema: Mapping[str, Any] | None = None  # that its text will be held to
    reasoning_effort: str | None = None  # "none" asks for no thought
    variables: Mapping[str, Any] | None = None  # the template's
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    mm_processor_kwargs: Mapping[str, Any] | None = None


def past_call(call_id: str | None, name: str, arguments: Any) -> Message:
    """An entry of an assistant message's `tool_calls`."""
    function = {"name": name, "arguments": arguments}
    return ({} if call_id is None else {"id": call_id}) | {"type": "function", "function": function}


def take_images(messages: Any) -> tuple[Any, list[Any]]:
    """The messages with `{"type": "image"}` for each image part, and the images in order.

    The caller's messages are not changed. Whatever else is wrong with them is left to the template.
    """
    images: list[Any] = []

    def marked(part: Any) -> Any:
        if not isinstance(part, Mapping) or part.get("type") not in _IMAGE_PARTS:
            return part
        image = part.get(part["type"])
        if isinstance(image, Mapping):
            image = image.get("url")
        if image is None:
            checks.refuse("messages", f"made of image parts that have an {part['type']}", part)
        images.append(image)
        return _IMAGE_MARK

    def without_images(message: Any) -> Any:
        if isinstance(message, Mapping) and isinstance(message.get("content"), list):
            return {**message, "content": list(map(marked, message["content"]))}
        return message

    if not isinstance(messages, list | tuple):
        return messages, images
    return list(map(without_images, messages)), images


def plain_messages(messages: Conversation) -> list[dict[str, Any]]:
    """Copies, each with its content as one string, which is all that most templates can handle.
    Only content with the mark of an image stays a list of parts."""
    if not isinstance(messages, list | tuple) or not messages:
        checks.refuse("messages", "a list of at least one message", messages)
    return [_plain_message(message) for message in messages]


def _plain_message(message: Any) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        checks.refuse("messages", "objects that each have a role", message)
    content = message.get("content") or ""
    if not isinstance(content, list):
        content = checks.text("messages", content)
    elif _IMAGE_MARK in content:
        content = [
            part if part == _IMAGE_MARK else {"type": "text", "text": _part_text(part)}
            for part in content
        ]
    else:
        content = "\n".join(map(_part_text, content))
    given = {key: value for key, value in message.items() if value is not None}
    return given | {"content": content}


def _part_text(part: Any) -> str:
    if not isinstance(part, Mapping) or part.get("type") != "text":
        refuse_other_media("messages", isinstance(part, Mapping) and part.get("type"))
        checks.refuse("messages", "made of text and image parts only", part)
    return checks.text("messages", part.get("text"))


def with_parsed_calls(messages: list[Message]) -> list[Message]:
    """APIs give a past call's arguments as JSON text, and templates want them parsed. Templates
    also ask whether a message has `tool_calls`, and not whether it has any."""
    for message in messages:
        if calls := message.pop("tool_calls", None):
            if not isinstance(calls, list | tuple):
                checks.refuse("messages", "given their tool_calls as a list", calls)
            message["tool_calls"] = list(map(_parsed_call, calls))
    return messages


def with_answer_schema(messages: list[Message], schema: Mapping[str, Any]) -> list[Message]:
    """A model that may call a tool or answer must know how an answer begins. Otherwise it would
    write prose, which the schema forbids, and a call would be all that is left to it."""
    written = json.dumps(schema, ensure_ascii=False)
    text = f"When you need no more tools, answer only with JSON that has this schema: {written}"
    opening = list(takewhile(lambda each: each["role"] in ("system", "developer"), messages))
    return [*opening, {"role": "system", "content": text}, *messages[len(opening) :]]


def _parsed_call(given: Any) -> Message:
    call = _fields(given)
    if call is None or (function := _fields(call.get("function", call))) is None:
        checks.refuse("messages", "given tool_calls that are objects", given)
    if isinstance(arguments := function.get("arguments") or {}, str):
        # Text that a model cut short comes back like any other, and stays text.
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
        checks.json_value("messages", arguments)
    function["arguments"] = arguments
    return call | {"function": function} if "function" in call else function


def _fields(given: Any) -> dict[str, Any] | None:
    """A copy of a mapping, or the fields of an object such as an SDK's tool call."""
    if is_dataclass(given) and not isinstance(given, type):
        return asdict(given)
    if callable(getattr(given, "model_dump", None)):
        given = given.model_dump()
    return dict(given) if isinstance(given, Mapping) else None
