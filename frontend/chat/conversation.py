"""A conversation in no API's words, and the steps that give it the shape that templates expect."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, is_dataclass
from typing import Any, Self

from engine_core.proto import checks

_IMAGE_MARK = {"type": "image"}
_IMAGE_PARTS = ("image_url", "image_pil", "image")

Conversation = Sequence[Mapping[str, Any]]
Message = dict[str, Any]

SPELLED_TAGS = (
    "<tools>",
    "</tools>",
    "<tool_call>",
    "</tool_call>",
    "<tool_response>",
    "</tool_response>",
)

_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>
To call one, reply with:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    parameters: dict[str, Any] | None  # a JSON schema
    definition: dict[str, Any]  # as templates expect it: {"type": "function", "function": ...}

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
        return cls(function.get("name", ""), function.get("parameters"), definition)


@dataclass(slots=True, kw_only=True)
class Chat:
    """All that decides the prompt of one turn, and the form of its reply."""

    messages: Conversation  # as `take_images` leaves them
    images: list[Any] = field(default_factory=list)
    tools: list[Tool] = field(default_factory=list)
    forced: list[Tool] = field(default_factory=list)  # if any, the reply is a call to one of these
    several_calls: bool = True
    variables: Mapping[str, Any] | None = None  # the template's
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    mm_processor_kwargs: Mapping[str, Any] | None = None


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


def spell_out(messages: list[Message], tools: Sequence[Mapping[str, Any]] | None) -> list[Message]:
    """For a template that ignores tools: write them into plain messages, in the Hermes format,
    which such a model has most likely seen."""
    spelled = [_spell_message(message) for message in messages]
    if tools:
        listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        # Not a message of its own: some templates have no system role, or need roles to alternate.
        instructions, first = _INSTRUCTIONS.format(tools=listing), spelled[0]
        spelled[0] = first | {"content": _between(f"{instructions}\n\n", first["content"], "")}
    return spelled


def _spell_message(message: Message) -> Message:
    content = message["content"]
    if message["role"] == "tool":
        return {
            "role": "user",
            "content": _between("<tool_response>\n", content, "\n</tool_response>"),
        }
    calls = [
        f"<tool_call>\n{json.dumps(call.get('function', call), ensure_ascii=False)}\n</tool_call>"
        for call in message.get("tool_calls", ())
    ]
    written = "\n".join(["", *calls] if content else calls)
    return message | {"content": _between("", content, written)}


def _between(before: str, content: str | list[Message], after: str) -> str | list[Message]:
    if isinstance(content, str):
        return before + content + after
    opening, closing = (
        [{"type": "text", "text": text}] if text else [] for text in (before, after)
    )
    return [*opening, *content, *closing]
