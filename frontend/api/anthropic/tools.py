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
    callable_tools: list[Tool]
    must_call: bool = False
    several_calls: bool = True


class Toolset:
    """The request's tools, as its conversation loads and removes them.

    The list that a template shows comes early in the prompt, so it stays as it is, and with it the
    cached history. A tool with `defer_loading` is described at the place where it is loaded.
    """

    def __init__(self, definitions: list[ToolDefinition]) -> None:
        self._declared: dict[str, Tool] = {}
        self._listed: list[Tool] = []
        for index, definition in enumerate(definitions):
            tool = _tool(definition, f"tools[{index}]")
            if tool.name in self._declared:
                checks.refuse(f"tools[{index}].name", "unlike the other tools' names", tool.name)
            self._declared[tool.name] = tool
            if not definition.defer_loading:
                self._listed.append(tool)
        self._callable = {tool.name: tool for tool in self._listed}
        self._described = set(self._callable)

    def declare(self, definition: ToolDefinition) -> str:
        tool = _tool(definition, "messages")
        self._declared[tool.name] = tool
        self._described.discard(tool.name)
        return tool.name

    def load(self, name: str) -> str:
        """Return what the model is told of it."""
        if name not in self._declared:  # it was, when the conversation was at this point
            return self.remove(name)
        tool = self._callable[name] = self._declared[name]
        if name in self._described:
            return f"The tool {name} is available."
        self._described.add(name)
        described = json.dumps(tool.definition["function"], ensure_ascii=False)
        return f"The tool {name} is now available, and is called like the others:\n{described}"

    def remove(self, name: str) -> str:
        self._callable.pop(name, None)
        return f"The tool {name} is no longer available."

    def offer(self, choice: ToolChoice | None) -> Offer:
        choice = choice or ToolChoice("auto")
        if choice.type == "none":
            return Offer([], [])
        allowed = list(self._callable.values())
        if choice.type == "tool":
            if choice.name is None or choice.name not in self._callable:
                checks.refuse("tool_choice.name", "the name of an available tool", choice.name)
            allowed = [self._callable[choice.name]]
        elif choice.type == "any" and not allowed:
            raise InvalidRequestError("tool_choice is 'any', but there are no tools.", "tools")
        several_calls = choice.type != "tool" and not choice.disable_parallel_tool_use
        # With no list at all, a template would not say how a call is written.
        return Offer(self._listed or allowed, allowed, choice.type != "auto", several_calls)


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
