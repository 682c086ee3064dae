"""Tools for a model whose chat template ignores them: they are written into the messages, in the
Hermes format, which is the one that such a model has most likely seen."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

Message = dict[str, Any]

TAGS = ("<tools>", "</tools>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")

_INSTRUCTIONS = """You can call these functions:
<tools>
{tools}
</tools>
To call one, reply with:
<tool_call>
{{"name": "the function's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>"""


def spell_out(messages: list[Message], tools: Sequence[Mapping[str, Any]] | None) -> list[Message]:
    """The messages must be as `plain_messages` leaves them."""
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
        f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>"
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
