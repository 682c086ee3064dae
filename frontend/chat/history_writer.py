"""Runs a template over a conversation and its tools, given what the template is known to take."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from engine_core.frontend.chat.conversation import Message
from engine_core.frontend.chat.history_shape import INSTRUCTING, CallWriter, Shape, joined, reshape
from engine_core.frontend.chat.template import ChatTemplate

# What is written for a template that knows no tools.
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
{call}"""
EXAMPLE_CALL = {
    "id": "a1b2c3d4e",
    "type": "function",
    "function": {"name": "the function's name", "arguments": {"a parameter": "its value"}},
}

_MARK = f"m{secrets.token_hex(8)}"  # no message can hold it, and no prompt keeps it


class ToolSlot(NamedTuple):
    """Where a template reads the tools, and in what form."""

    name: str = "tools"
    place: Literal["variable", "variable with system", "system"] = "variable"
    form: Literal["definitions", "functions", "json"] = "definitions"

    def value(self, tools: Sequence[Mapping[str, Any]]) -> Any:
        if self.form == "definitions":
            return list(tools)
        functions = [tool.get("function", tool) for tool in tools]
        return functions if self.form == "functions" else _json(functions)


@dataclass(frozen=True, slots=True)
class HistoryWriter:
    template: ChatTemplate
    slot: ToolSlot | None = None  # with none, the tools are described in the first message
    shape: Shape = field(default_factory=Shape)

    def write(
        self,
        messages: list[Message],
        tools: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
        write_calls: CallWriter,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> str:
        slot, shape = self.slot, self.shape
        if tools and slot is None:
            messages = _describe_tools(messages, tools, write_calls)
        ends_empty = messages[-1]["role"] == "assistant" and not messages[-1]["content"]
        messages = reshape(messages, shape, write_calls)
        if (
            continue_final_message
            and ends_empty
            and messages[-1]["content"] == shape.empty_assistant
        ):
            messages[-1]["content"] = ""
        if tools and slot:
            if slot.place != "variable" and messages[0]["role"] not in INSTRUCTING:
                messages.insert(0, {"role": "system", "content": ""})
            if slot.place == "system":
                messages[0] |= {"role": "system", slot.name: slot.value(tools)}
            else:
                variables = {**variables, slot.name: slot.value(tools)}
        texts = _lift_texts(messages, shape) if shape.text == "spliced" else {}
        prompt = self.template.run(
            messages,
            variables,
            with_tools=bool(tools),
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )
        return _splice(prompt, texts, shape.call_opening) if texts else prompt


def _describe_tools(
    messages: list[Message], tools: Sequence[Mapping[str, Any]], write_calls: CallWriter
) -> list[Message]:
    listing = "\n".join(map(_json, tools))
    instructions = _INSTRUCTIONS.format(tools=listing, call=write_calls([EXAMPLE_CALL]))
    first, *rest = messages
    if first["role"] not in (*INSTRUCTING, "user"):
        return [{"role": "system", "content": instructions}, *messages]
    # Not a message of its own, which would displace the template's default instructions.
    return [first | {"content": joined([instructions, first["content"]])}, *rest]


def _lift_texts(messages: list[Message], shape: Shape) -> dict[str, str]:
    """Take the text out of each message with calls, and leave a mark in its first call's name."""
    texts = {}
    for index, message in enumerate(messages):
        text, calls = message["content"], message.get("tool_calls")
        if calls and text and isinstance(text, str) and message["role"] == "assistant":
            texts[mark := f"{_MARK}{index}m"] = text
            message["content"] = None if shape.null_content else ""
            named = calls[0] if shape.flat_calls else calls[0]["function"]
            named["name"] = f"{mark}{named.get('name', '')}"
    return texts


def _splice(prompt: str, texts: dict[str, str], opening: str) -> str:
    """Put each text before the call that has its mark. A result may repeat the marked name."""
    marked = re.compile(rf"((?:{re.escape(opening)})?)({_MARK}\d+m)")
    return marked.sub(lambda found: texts.pop(found[2], "") + found[1], prompt)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
