"""A request's input items, and the chat messages that they stand for.

Items are checked once, as they arrive, and given the full form in which they are stored and listed.
"""

import base64
import json
import secrets
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from engine_core.frontend.api.fields import Body, convert
from engine_core.frontend.api.response_store import Item
from engine_core.frontend.api.responses.tools import CUSTOM_PARAMETER, shown_name
from engine_core.frontend.chat.conversation import past_call
from engine_core.proto import checks
from engine_core.proto.errors import InvalidRequestError

MAX_ITEMS = 2**15
"""In one request. Each is a row to store, and the store serves one request at a time."""

CALLS = ("function_call", "custom_tool_call")

_SUMMARY_PREFIX = "summary."
_SUMMARY_INTRODUCTION = "The conversation so far was compacted. This is your summary of it:\n\n"


class _Item(msgspec.Struct, kw_only=True):
    id: Annotated[str, Meta(max_length=256)] | None = None


class _Message(_Item, kw_only=True):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Body]


class _Call(_Item, kw_only=True):
    call_id: str
    name: str
    namespace: str | None = None


class _FunctionCall(_Call, kw_only=True):
    arguments: str


class _CustomCall(_Call, kw_only=True):
    input: str


class _CallOutput(_Item, kw_only=True):
    call_id: str
    output: str | list[Body]


class _Text(msgspec.Struct):
    text: str


class _Reasoning(_Item, kw_only=True):
    summary: list[_Text] = []
    content: list[_Text] = []


class _Compaction(_Item, kw_only=True):
    encrypted_content: str


class _AdditionalTools(_Item, kw_only=True):
    tools: list[Body]


class _Reference(msgspec.Struct):
    id: str


_TYPES: dict[str, tuple[type[msgspec.Struct], str]] = {
    # type: (its fields, what its ids start with)
    "message": (_Message, "msg"),
    "reasoning": (_Reasoning, "rs"),
    "function_call": (_FunctionCall, "fc"),
    "function_call_output": (_CallOutput, "fco"),
    "custom_tool_call": (_CustomCall, "ctc"),
    "custom_tool_call_output": (_CallOutput, "ctco"),
    "compaction": (_Compaction, "cmp"),
    "additional_tools": (_AdditionalTools, "at"),
    "item_reference": (_Reference, "ref"),
}

_PART_FIELDS = {
    "input_text": "text",
    "output_text": "text",
    "text": "text",
    "refusal": "refusal",
    "input_image": "image_url",
}
"""For each type of content part, the field that holds it."""


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(16)}"


def new_item(kind: str, **fields: Any) -> Item:
    return {"type": kind, "id": new_id(_TYPES[kind][1]), **fields}


def read_items(given: str | list[Body]) -> list[Item]:
    if isinstance(given, str):
        given = [{"role": "user", "content": given}]
    if len(given) > MAX_ITEMS:
        checks.refuse("input", f"a list of at most {MAX_ITEMS} items", len(given))
    return [_read_item(item, f"input[{index}]") for index, item in enumerate(given)]


def _read_item(given: Body, field: str) -> Item:
    item = {name: value for name, value in given.items() if value is not None}
    kind = item.get("type", "item_reference" if item.keys() == {"id"} else "message")
    if not isinstance(kind, str) or kind not in _TYPES:
        checks.refuse(f"{field}.type", f"one of {', '.join(_TYPES)}", kind)
    convert(item, _TYPES[kind][0], field)
    if kind == "message":
        item["content"] = _read_content(item["content"], item["role"], f"{field}.content")
    elif kind.endswith("_output") and isinstance(item["output"], list):
        item["output"] = _read_content(item["output"], "tool", f"{field}.output")
    elif kind == "compaction":
        _summary(item, f"{field}.encrypted_content")
    return new_item(kind, status="completed") | item


def _read_content(content: str | list[Body], role: str, field: str) -> list[Body]:
    if isinstance(content, str):
        if role == "assistant":
            return [{"type": "output_text", "text": content, "annotations": []}]
        return [{"type": "input_text", "text": content}]
    for index, part in enumerate(content):
        kind = part.get("type")
        if not isinstance(kind, str) or kind not in _PART_FIELDS:
            checks.refuse(f"{field}[{index}].type", f"one of {', '.join(_PART_FIELDS)}", kind)
        checks.text(f"{field}[{index}].{_PART_FIELDS[kind]}", part.get(_PART_FIELDS[kind]))
    return content


def compaction(summary: str) -> Item:
    """Clients treat its content as opaque. It is only encoded, since they could as well have
    written the summary in a message."""
    encoded = _SUMMARY_PREFIX + base64.b64encode(summary.encode()).decode()
    return new_item("compaction", encrypted_content=encoded)


def _summary(item: Item, field: str = "input") -> str:
    encoded: str = item["encrypted_content"]
    try:
        if encoded.startswith(_SUMMARY_PREFIX):
            return base64.b64decode(encoded.removeprefix(_SUMMARY_PREFIX), validate=True).decode()
    except ValueError:
        pass
    checks.refuse(field, "as this server's /v1/responses/compact gave it", encoded)


def as_messages(instructions: str | None, items: list[Item]) -> list[Body]:
    """The items that the model wrote in a row are one assistant message, as templates expect."""
    messages: list[Body] = [{"role": "system", "content": instructions}] if instructions else []
    called: set[str] = set()
    turn: list[Item] = []
    for item in items:
        if item["type"] in (*CALLS, "reasoning") or _is_reply(item):
            turn.append(item)
            if item["type"] in CALLS:
                called.add(item["call_id"])
        elif item["type"] != "additional_tools":
            messages += [*_assistant_messages(turn), _other_message(item, called)]
            turn = []
    return messages + _assistant_messages(turn)


def _is_reply(item: Item) -> bool:
    return bool(item["type"] == "message" and item["role"] == "assistant")


def _assistant_messages(turn: list[Item]) -> list[Body]:
    """None, if the turn holds only reasoning that another server encrypted."""
    content = [part for item in turn if _is_reply(item) for part in _parts(item["content"])]
    calls = [_past_call(item) for item in turn if item["type"] in CALLS]
    thought = "\n\n".join(
        part["text"]
        for item in turn
        if item["type"] == "reasoning"
        for part in item.get("content") or item.get("summary", ())
    )
    message: Body = {"role": "assistant", "content": content, "tool_calls": calls}
    if thought:
        message["reasoning_content"] = thought
    return [message] if content or calls or thought else []


def _past_call(item: Item) -> Body:
    if item["type"] == "function_call":
        arguments = item["arguments"]
    else:
        arguments = json.dumps({CUSTOM_PARAMETER: item["input"]}, ensure_ascii=False)
    return past_call(item["call_id"], shown_name(item.get("namespace"), item["name"]), arguments)


def _other_message(item: Item, called: set[str]) -> Body:
    if item["type"] == "message":
        return {"role": item["role"], "content": _parts(item["content"])}
    if item["type"] == "compaction":
        return {"role": "user", "content": _SUMMARY_INTRODUCTION + _summary(item)}
    if item["call_id"] not in called:
        raise InvalidRequestError(
            f"In input, a {item['type']} has the call_id {item['call_id'][:100]!r}, but no call "
            "before it has. Send the call too, or continue its response with previous_response_id.",
            "input",
        )
    output = item["output"]
    content = output if isinstance(output, str) else _parts(output)
    return {"role": "tool", "tool_call_id": item["call_id"], "content": content}


def _parts(content: list[Body]) -> list[Body]:
    return [
        {"type": "image_url", "image_url": part["image_url"]}
        if part["type"] == "input_image"
        else {"type": "text", "text": part[_PART_FIELDS[part["type"]]]}
        for part in content
    ]
