"""How models mark reasoning and tool calls, as response templates for transformers' parser.

A tokenizer may bring its own. Otherwise one is put together from the tables here, chosen by an
option or by what the chat template writes.
"""

import json
import re
from typing import Any

from engine_core.frontend.chat.conversation import Tool
from engine_core.proto.structured_outputs import StructuredOutputsParams

Fields = dict[str, dict[str, Any]]

# A field's name starts with "tool_calls", and its value is a call or a list of calls.
TOOL_FORMATS: dict[str, Fields] = {
    "hermes": {
        "tool_calls": {"open": "<tool_call>", "close": "</tool_call>", "content": "json"},
    },
    "llama3_json": {
        "tool_calls": {"open_pattern": r"<\|python_tag\|>|\A\s*(?=\{)", "content": "json"},
    },
    "mistral": {
        "tool_calls": {"open_pattern": r"\[TOOL_CALLS\]\s*(?=\[)", "content": "json"},
        "tool_calls_by_name": {
            "open_pattern": r"\[TOOL_CALLS\](?P<name>[^\[\]]+)(?:\[CALL_ID\]\w+)?\[ARGS\]",
            "close_pattern": r"(?=\[TOOL_CALLS\])",
            "content": "json",
            "transform": {"name": "{name}", "arguments": "{content}"},
        },
    },
}

# All of these stand in the chat template of a model that uses the format.
_SIGNS = {
    "hermes": ("<tool_call>",),
    "llama3_json": ("<|start_header_id|>", "ipython"),
    "mistral": ("[TOOL_CALLS]",),
}

# Only at the start: further on, a model that writes the tag is talking about it.
_THINKING: Fields = {"reasoning_content": {"open_pattern": r"\A\s*<think>", "close": "</think>"}}

# The reply starts where the prompt ends, unless the template has opened the reasoning for it.
_REPLY_START = r"\A(?>.*?(?=(?:<think>\s*)?\Z))"

_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}


def tool_format_of(chat_template: str) -> str | None:
    found = (name for name, signs in _SIGNS.items() if all(s in chat_template for s in signs))
    return next(found, None)


def reasons(chat_template: str) -> bool:
    return "<think>" in chat_template or "</think>" in chat_template


def response_template(tool_format: str | None, reasoning: bool) -> dict[str, Any]:
    fields: Fields = {"content": {}}
    fields |= _THINKING if reasoning else {}
    fields |= TOOL_FORMATS[tool_format] if tool_format else {}
    return {"start_anchor_pattern": _REPLY_START, "fields": fields}


def call_grammar(tools: list[Tool], several: bool) -> StructuredOutputsParams:
    """Forces any model to make calls whose arguments validate. The reply is one call a line,
    `{"name": NAME, "arguments": ARGUMENTS}`, and has no other line break. Each schema is a grammar
    of its own, so that its references keep their meaning."""
    calls, schemas = [], []
    for index, tool in enumerate(tools):
        head = f'{{"name": {_to_json(tool.name)}, "arguments": '
        rule = f"tool_{index}_{re.sub('[^a-z0-9]', '_', tool.name.lower())}"  # errors name it
        calls.append(f'{_to_json(head)} {rule} "}}"')
        schema = {"type": "object"} | (tool.parameters or _NO_PARAMETERS)
        schemas.append(f"{rule}: %json {_to_json(schema)}")
    start = r'start: call ("\n" call)*' if several else "start: call"
    return StructuredOutputsParams(
        grammar="\n".join([start, f"call: {' | '.join(calls)}", *schemas])
    )


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
