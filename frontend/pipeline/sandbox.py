"""Runs a chat template, which is a stranger's program, in Jinja's sandbox.

Templates are written for transformers, so they get its dialect, its functions and its view of a
conversation, and the tests compare the two. Importing transformers itself would take a second.
A template sees only copies, which hold only JSON's types, and it can change none of them.
"""

import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

_DEFAULTS = {"tools": None, "documents": None, "add_generation_prompt": False}
_SCALARS = frozenset({str, int, float, bool, type(None)})
_THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning")
_CUT = "THE_REPLY_GOES_ON_FROM_HERE"


def render_template(
    source: str,
    messages: Sequence[Mapping[str, Any]],
    /,
    *,
    continue_final_message: bool = False,
    **variables: Any,
) -> str:
    """A template may raise anything."""
    template = _compile(source)
    shown = list(map(_with_thought, _plain(messages)))
    context = _DEFAULTS | _plain(variables) | {"messages": shown}
    if not continue_final_message:
        return template.render(context)
    # The space after the mark shows whether the template trims the text.
    last_text = _append(shown[-1], f"{_CUT} ")
    before, found, after = template.render(context).rpartition(_CUT)
    if not found or last_text.strip() not in before:
        raise ValueError("it leaves out the final message, which continue_final_message needs.")
    return before if after.startswith(" ") else before.rstrip()


def _append(message: dict[str, Any], mark: str) -> str:
    """Puts the mark after a message's last text, and returns that text."""
    if isinstance(content := message.get("content"), str):
        message["content"] += mark
        return content
    for part in reversed(content or ()):
        if "text" in part:
            text: str = part["text"]
            part["text"] += mark
            return text
    raise ValueError("continue_final_message needs a final message with some text.")


def _with_thought(message: dict[str, Any]) -> dict[str, Any]:
    """Most templates look for it under the first key, and gpt-oss's under the second."""
    for key in _THOUGHT_KEYS:
        if (thought := message.get(key)) is not None:
            return {"thinking": thought} | message | {"reasoning_content": thought}
    return message


def _plain(value: Any) -> Any:
    """The sandbox would let a template call any public method, such as an image's `save`."""
    if type(value) in _SCALARS:
        return value
    match value:
        case Mapping():
            return {_plain(key): _plain(each) for key, each in value.items()}
        case list():
            return list(map(_plain, value))
        case tuple():
            return tuple(map(_plain, value))
        case str() | int() | float():  # of a subclass, such as an enum
            return json.loads(json.dumps(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: _plain(getattr(value, each.name)) for each in dataclasses.fields(value)}
    if callable(getattr(value, "model_dump", None)):  # an SDK's object
        return _plain(value.model_dump())
    if any(f"{kind.__module__}.{kind.__name__}" == "numpy.generic" for kind in type(value).__mro__):
        return _plain(value.item())
    return f"<{type(value).__name__}>"


@functools.lru_cache(128)
def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        dict=_DictMaker(),
        namespace=_PublicNamespace,
        raise_exception=_refuse,
        strftime_now=lambda format: datetime.now().strftime(format),
    )
    return environment.from_string(source)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes for HTML, and sorts the keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _GenerationTag(Extension):
    """`{% generation %}` marks the text that training learns from. Here it is only a scope."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _DictMaker:
    """Stands for `dict`, whose unbound methods could change any dictionary."""

    def __call__(self, /, *pairs: Any, **named: Any) -> dict[Any, Any]:
        return dict(*pairs, **named)

    def fromkeys(self, keys: Any, value: Any = None) -> dict[Any, Any]:
        return dict.fromkeys(keys, value)


class _PublicNamespace(Namespace):
    """Python and Jinja call an object's special attributes unchecked, so none may be set."""

    def __init__(self, /, *pairs: Any, **named: Any) -> None:
        super().__init__()
        for name, value in dict(*pairs, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"A namespace cannot have the private attribute {name!r}.")
        super().__setitem__(name, value)
