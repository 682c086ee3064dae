"""A request's tools, as the functions that the model sees, and the way back from its calls.

A model knows only functions, with one name each. So a custom tool becomes a function of one
string, and a tool in a namespace is called `namespace__tool`.
"""

from typing import Annotated, Literal, NamedTuple

from msgspec import Meta

from engine_core.frontend.api.fields import Body, Fields, convert, log_ignored
from engine_core.frontend.chat.conversation import Tool
from engine_core.proto import checks
from engine_core.proto.errors import InvalidRequestError

CUSTOM_PARAMETER = "input"

LEFT_OUT = ("web_search", "tool_search", "image_generation")
"""We cannot run these, but Codex offers them unasked. Other such tools are refused."""

Name = Annotated[str, Meta(min_length=1, max_length=256)]


class _Named(Fields):
    name: Name
    description: str | None = None


class _Function(_Named):
    parameters: Body | None = None
    strict: bool | None = None


class _InputFormat(Fields):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class _Custom(_Named):
    format: _InputFormat | None = None


class _Namespace(_Named, kw_only=True):
    tools: list[Body]


class _Chosen(Fields):
    name: str
    namespace: str | None = None


class _Allowed(Fields):
    tools: list[Body]
    mode: Literal["none", "auto", "required"] = "auto"


class Target(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


class Choice(NamedTuple):
    mode: str  # "none", "auto" or "required"
    tools: list[Tool] | None = None  # those that may be called, if not all
    single: bool = False


def shown_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


class Toolset:
    def __init__(self, given: list[Body]) -> None:
        self._tools: dict[str, tuple[Tool, Target]] = {}  # by the name that the model sees
        self.echo = self.add(given, "tools")
        """What a response repeats of `given`: the tools that the model has."""

    @property
    def shown(self) -> list[Tool]:
        return [tool for tool, _ in self._tools.values()]

    def add(self, given: list[Body], field: str) -> list[Body]:
        """A tool replaces one of its name from an earlier list."""
        added: dict[str, tuple[Tool, Target]] = {}
        kept = []
        for index, definition in enumerate(given):
            if (kind := definition.get("type")) in LEFT_OUT:
                log_ignored("tool that this server cannot run,", kind)
                continue
            for tool, target in _read_tools(definition, f"{field}[{index}]"):
                if added.setdefault(tool.name, (tool, target))[0] is not tool:
                    raise InvalidRequestError(f"In {field}, two are named {tool.name!r}.", field)
            unset = ("description", "parameters", "strict") if kind == "function" else ()
            kept.append(dict.fromkeys(unset) | definition)
        self._tools |= added
        return kept

    def target(self, name: str) -> Target:
        return self._tools[name][1] if name in self._tools else Target(name)

    def choose(self, choice: str | Body) -> Choice:
        """Read `tool_choice`."""
        if isinstance(choice, str):
            chosen = Choice(choice)
        elif choice.get("type") == "allowed_tools":
            allowed = convert(choice, _Allowed, "tool_choice")
            named = (each for each in allowed.tools if each.get("type") not in LEFT_OUT)
            tools = {tool.name: tool for tool in map(self._named, named)}
            chosen = Choice(allowed.mode, list(tools.values()))
        else:
            chosen = Choice("required", [self._named(choice)], single=True)
        if self._tools and chosen.tools != []:
            return chosen
        if chosen.mode == "required":
            message = "tool_choice requires a call, but there is no function or custom tool for it."
            raise InvalidRequestError(message, "tool_choice")
        return Choice("none")

    def _named(self, choice: Body) -> Tool:
        if choice.get("type") not in ("function", "custom"):
            checks.refuse("tool_choice", "of the type function or custom", choice.get("type"))
        chosen = convert(choice, _Chosen, "tool_choice")
        if (name := shown_name(chosen.namespace, chosen.name)) not in self._tools:
            checks.refuse("tool_choice", "the name of one of the tools", name)
        return self._tools[name][0]


def _read_tools(definition: Body, field: str) -> list[tuple[Tool, Target]]:
    if definition.get("type") != "namespace":
        return [_read_tool(definition, field)]
    group = convert(definition, _Namespace, field)
    # Its description goes with its first tool, so that the prompt has it once.
    about = group.description and f"About all {shown_name(group.name, '*')}: {group.description}"
    return [
        _read_tool(each, f"{field}.tools[{index}]", group.name, None if index else about)
        for index, each in enumerate(group.tools)
    ]


def _read_tool(
    definition: Body, field: str, namespace: str | None = None, note: str | None = None
) -> tuple[Tool, Target]:
    given: _Function | _Custom
    match definition.get("type"):
        case "function":
            given = convert(definition, _Function, field)
            parameters, strict = given.parameters, bool(given.strict)
        case "custom":
            given = convert(definition, _Custom, field)
            parameters, strict = _custom_parameters(given.format), False
        case kind:
            checks.refuse(f"{field}.type", "function or custom: the server runs no tools", kind)
    description = "\n\n".join(filter(None, (given.description, note))) or None
    tool = Tool.function(shown_name(namespace, given.name), description, parameters, strict)
    return tool, Target(given.name, namespace, isinstance(given, _Custom))


def _custom_parameters(shape: _InputFormat | None) -> Body:
    text = {"type": "string", "description": "The tool's whole input, as plain text."}
    if shape and shape.type == "grammar":
        if shape.syntax == "regex":
            text["pattern"] = f"^(?:{shape.definition})$"
        else:
            text["description"] += f" It must follow this Lark grammar:\n{shape.definition}"
    return {
        "type": "object",
        "properties": {CUSTOM_PARAMETER: text},
        "required": [CUSTOM_PARAMETER],
        "additionalProperties": False,
    }
