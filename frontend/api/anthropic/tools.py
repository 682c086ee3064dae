"""Which tools a Messages request shows the model, and which of them it may or must call."""

import json
from dataclasses import dataclass

from engine_core.frontend.api.anthropic.requests import ToolChoice, ToolDefinition
from engine_core.frontend.chat.conversation import Tool
from engine_core.proto import checks
from engine_core.proto.errors import InvalidRequestError


@dataclass(frozen=True, slots=True)
class Offer:
    """These fields of a `Chat`."""

    tools: list[Tool]
    callable_tools: list[Tool] | None = None
    must_call: bool = False
    several_calls: bool = True


class Toolset:
    """The request's tools, as its conversation loads and removes them. A tool with `defer_loading`
    is not shown until the conversation refers to it."""

    def __init__(self, definitions: list[ToolDefinition]) -> None:
        self._declared: dict[str, Tool] = {}
        self._shown: dict[str, Tool] = {}
        for index, definition in enumerate(definitions):
            tool = _tool(definition, f"tools[{index}]")
            if tool.name in self._declared:
                checks.refuse(f"tools[{index}].name", "unlike the other tools' names", tool.name)
            self._declared[tool.name] = tool
            if not definition.defer_loading:
                self._shown[tool.name] = tool

    def declare(self, definition: ToolDefinition) -> str:
        tool = _tool(definition, "messages")
        self._declared[tool.name] = tool
        return tool.name

    def load(self, name: str) -> str:
        """Return what the model is told of it."""
        if name not in self._declared:  # it was, when the conversation was at this point
            return self.remove(name)
        self._shown[name] = self._declared[name]
        return f"The tool {name} is now available."

    def remove(self, name: str) -> str:
        self._shown.pop(name, None)
        return f"The tool {name} is no longer available."

    def offer(self, choice: ToolChoice | None) -> Offer:
        choice = choice or ToolChoice("auto")
        if choice.type == "none":
            return Offer([])
        if choice.type == "tool":
            if choice.name is None or choice.name not in self._declared:
                checks.refuse("tool_choice.name", "the name of one of the tools", choice.name)
            named = self._shown[choice.name] = self._declared[choice.name]
            return Offer(list(self._shown.values()), [named], must_call=True, several_calls=False)
        if choice.type == "any" and not self._shown:
            raise InvalidRequestError("tool_choice is 'any', but there are no tools.", "tools")
        several_calls = not choice.disable_parallel_tool_use
        return Offer(list(self._shown.values()), None, choice.type == "any", several_calls)


def _tool(given: ToolDefinition, field: str) -> Tool:
    if given.type not in (None, "custom"):
        raise InvalidRequestError(
            f"{field} has a tool of the type {given.type[:100]!r}, which only Anthropic's servers "
            "and models provide. Offer a tool of your own, with an input_schema.",
            field,
        )
    if given.name is None or given.input_schema is None:
        raise InvalidRequestError(f"A tool in {field} needs a name and an input_schema.", field)
    examples = (json.dumps(each, ensure_ascii=False) for each in given.input_examples or ())
    lines = [given.description, *(f"Example input: {each}" for each in examples)]
    description = "\n".join(filter(None, lines)) or None
    return Tool.function(given.name, description, given.input_schema, bool(given.strict))
