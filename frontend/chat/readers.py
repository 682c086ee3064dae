"""Readers turn a reply's text, as it arrives, into its parts: reasoning, text and tool calls."""

import json
import re
from dataclasses import dataclass
from typing import Any, Protocol

from engine_core.frontend.chat.conversation import Tool

_REASONING = ("reasoning_content", "reasoning", "thinking")
_CALLS = "tool_calls"

_HEAD = re.compile(r'\{"name": ("(?:[^"\\]|\\.)*"), "arguments": ')


@dataclass(slots=True)
class Text:
    text: str
    is_reasoning: bool = False


@dataclass(slots=True)
class Call:
    """With no name, it continues the arguments of the call before."""

    name: str | None
    arguments: str  # JSON text


Part = Text | Call


class Reader(Protocol):
    """Reads one reply. Joined up, its parts do not depend on how the text was divided."""

    def read(self, text: str, last: bool) -> list[Part]: ...


class PlainReader:
    def read(self, text: str, last: bool) -> list[Part]:
        return [Text(text)] if text else []


class Marking:
    """A response template, compiled. It raises `ValueError` if the template is not valid."""

    def __init__(self, template: dict[str, Any], with_calls: bool) -> None:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        load_response_template(template)
        anchors = {key: value for key, value in template.items() if key.startswith("start_anchor")}
        fields: dict[str, Any] = template["fields"]
        calls = {name: field for name, field in fields.items() if name.startswith(_CALLS)}
        regions = {name: _region(field) for name, field in fields.items()}
        if not with_calls:
            regions = {name: field for name, field in regions.items() if name not in calls}
        self.regions = load_response_template(anchors | {"fields": regions})
        self.is_plain = all(region == _region({}) for region in regions.values())
        self.calls = {
            name: load_response_template(anchors | {"fields": {name: field}})
            for name, field in calls.items()
        }

    def opening(self, prompt: str) -> str:
        """The part of the reply that the prompt has already written."""
        return self.regions.truncate_past_last_anchor(prompt)


class MarkedReader:
    """Reads a reply whose reasoning and tool calls are marked as a response template describes.

    transformers' parser raises on a call that is cut short or malformed, and is of no use after
    that. So it runs twice: once over the stream, only to find the regions, and once on each whole
    call. A call that does not parse is then returned as the text that it was.
    """

    def __init__(
        self, marking: Marking, opening: str, tools: list[Tool], hidden: re.Pattern[str] | None
    ) -> None:
        """`hidden` matches special tokens that were kept only so that they could be parsed."""
        self._marking = marking
        self._tools = tools
        self._hidden = hidden
        self._parser = _parser(marking.regions, opening)
        self._marked = any(event["field"] != "content" for event in self._parser.initial_events)
        self._spaces: dict[bool, str] = {}  # held back, by whether they are in the reasoning
        self._begun: set[bool] = set()

    def read(self, text: str, last: bool) -> list[Part]:
        events = self._parser.feed(text)
        if last:
            events += self._parser.finalize()[1]
        parts: list[Part] = []
        for event in events:
            field = event["field"]
            self._marked |= field in _REASONING
            if field not in self._marking.calls:
                if event["type"] == "region_chunk":
                    parts += self._text(event["text"], field in _REASONING)
            elif event["type"] == "region_close":
                written = "".join(event["value"])
                calls = self._parse_calls(field, written)
                self._marked |= bool(calls)
                parts += calls or self._text(written, False)
        if last and not self._marked and (spaces := self._spaces.get(False)):
            parts.append(Text(spaces))
        return parts

    def _text(self, text: str, is_reasoning: bool) -> list[Part]:
        """A reply with markers loses the whitespace at the ends of its text and its reasoning,
        which only sets the markers off. A plain reply stays as it is."""
        if self._hidden:
            text = self._hidden.sub("", text)
        text = self._spaces.get(is_reasoning, "") + text
        if self._marked and is_reasoning not in self._begun:
            text = text.lstrip()
        shown = text.rstrip()
        self._spaces[is_reasoning] = text[len(shown) :]
        if not shown:
            return []
        self._begun.add(is_reasoning)
        return [Text(shown, is_reasoning)]

    def _parse_calls(self, field: str, written: str) -> list[Part]:
        definitions: list[Any] = [tool.definition for tool in self._tools]
        try:
            parser = _parser(self._marking.calls[field], "", definitions)
            events = parser.feed(written) + parser.finalize()[1]
            [value] = [event["value"] for event in events if event["type"] == "region_close"]
            values = value if isinstance(value, list) else [value]
            return [_call(each, self._tools) for each in values]
        except (ValueError, KeyError, RecursionError):
            return []


def _parser(template: Any, prefix: str, tools: list[Any] | None = None) -> Any:
    from transformers.utils.chat_parsing import ResponseParser  # a slow import

    return ResponseParser(template, prefix=prefix, tools=tools)


def _call(value: Any, tools: list[Tool]) -> Call:
    function = value.get("function", value) if isinstance(value, dict) else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
        raise ValueError("A call has a name.")
    arguments = function.get("arguments", function.get("parameters"))
    if isinstance(arguments, str):  # as OpenAI's API has them, which some models learnt from
        arguments = json.loads(arguments)
    if arguments is None and any(tool.name == name for tool in tools):
        arguments = {}  # with any other name, it is just an object that has one
    if not isinstance(arguments, dict):
        raise ValueError("A call's arguments are an object.")
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    (name + text).encode()  # an escape may have made a lone surrogate
    return Call(name.strip(), text)


def _region(field: dict[str, Any]) -> dict[str, Any]:
    """The same field, with a value that cannot fail: its opening, its text and its closing."""
    region: dict[str, Any] = {"content_args": {"strip": False}, "transform": ["{content}"]}
    if closing := _pattern(field, "close"):
        region["close_pattern"] = f"(?P<_closing>{closing})"
    if opening := _pattern(field, "open"):
        # The empty group stands for a closing that the reply never reached.
        region["open_pattern"] = f"(?P<_opening>{opening})(?P<_closing>)"
        region["transform"] = ["{_opening}", "{content}", "{_closing}"]
    return region


def _pattern(field: dict[str, Any], end: str) -> str | None:
    literals = field.get(end) or []
    literals = [literals] if isinstance(literals, str) else sorted(literals, key=len, reverse=True)
    return field.get(f"{end}_pattern") or "|".join(map(re.escape, literals))


class ForcedCallReader:
    """Reads a reply that `formats.call_grammar` has shaped. Arguments stream as they come."""

    def __init__(self) -> None:
        self._unread = ""
        self._in_arguments = False

    def read(self, text: str, last: bool) -> list[Part]:
        parts: list[Part] = []
        for index, line in enumerate(text.split("\n")):
            if index:
                self._unread, self._in_arguments = "", False
            self._unread += line
            name = None
            if not self._in_arguments and (head := _HEAD.match(self._unread)):
                name = json.loads(head[1])
                self._unread, self._in_arguments = self._unread[head.end() :], True
            if self._in_arguments:
                arguments = self._unread.removesuffix("}")  # that one may close the call
                self._unread = self._unread[len(arguments) :]
                if name is not None or arguments:
                    parts.append(Call(name, arguments))
        return parts
