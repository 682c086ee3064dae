"""Reads a reply as the tokenizer's own `response_template` describes, with transformers' parser.

That parser raises on a call that is cut short or malformed, and is of no use after that. So it
runs twice: once over the stream, only to find the regions, and once on each whole call. A call
that does not parse is then returned as the text that it was.
"""

import re
from typing import Any

from engine_core.frontend.chat.conversation import Tool
from engine_core.frontend.chat.reader import call_of
from engine_core.frontend.chat.reply import Reply
from engine_core.proto.errors import ConfigError

_REASONING = ("reasoning_content", "reasoning", "thinking")
_CALLS = "tool_calls"


class ResponseTemplate:
    def __init__(self, template: dict[str, Any]) -> None:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        try:
            load_response_template(template)
        except ValueError as error:
            raise ConfigError(
                f"The model's response_template is not valid: {error}. Name a format with "
                "--tool-call-parser or --reasoning-parser instead."
            ) from None
        anchors = {key: value for key, value in template.items() if key.startswith("start_anchor")}
        fields: dict[str, Any] = template["fields"]

        def load(fields: dict[str, Any]) -> Any:
            return load_response_template(anchors | {"fields": fields})

        calls = {name: field for name, field in fields.items() if name.startswith(_CALLS)}
        regions = {name: _region(field) for name, field in fields.items()}
        self.calls = {name: load({name: field}) for name, field in calls.items()}
        self.regions = load(regions)
        self.regions_but_calls = load({k: v for k, v in regions.items() if k not in calls})
        self.has_reasoning = any(name in fields for name in _REASONING)
        self.source = repr(fields).replace("\\", "")  # some markers are escaped, as patterns


class TemplateReader:
    def __init__(
        self, template: ResponseTemplate, prompt: str, tools: list[Tool], reply: Reply
    ) -> None:
        self.thinking, self.position = False, 0
        self._template, self._tools, self._reply = template, tools, reply
        regions = template.regions if tools else template.regions_but_calls
        self._parser = _parser(regions, regions.truncate_past_last_anchor(prompt))
        for event in self._parser.initial_events:
            self._note_region(event)

    def feed(self, text: str) -> None:
        self.position += len(text)
        self._report(self._parser.feed(text))

    def end(self, cut_short: bool) -> None:
        self._report(self._parser.finalize()[1])

    def _report(self, events: list[dict[str, Any]]) -> None:
        reply = self._reply
        for event in events:
            self._note_region(event)
            if (field := event["field"]) not in self._template.calls:
                if event["type"] == "region_chunk":
                    (reply.think if field in _REASONING else reply.say)(event["text"])
            elif event["type"] == "region_close":
                self._report_calls(field, "".join(event["value"]))

    def _note_region(self, event: dict[str, Any]) -> None:
        if event["field"] in _REASONING and event["type"] != "region_chunk":
            self.thinking = event["type"] == "region_open"
            self._reply.marker()

    def _report_calls(self, field: str, written: str) -> None:
        definitions: list[Any] = [tool.definition for tool in self._tools]
        try:
            parser = _parser(self._template.calls[field], "", definitions)
            events = parser.feed(written) + parser.finalize()[1]
            [value] = [event["value"] for event in events if event["type"] == "region_close"]
            calls = list(map(call_of, value if isinstance(value, list) else [value]))
        except (ValueError, KeyError, RecursionError):
            calls = []
        if not calls:
            self._reply.say(written)
        for name, arguments in calls:
            self._reply.call(name)
            self._reply.argue(arguments)
            self._reply.marker()


def _parser(template: Any, prefix: str, tools: list[Any] | None = None) -> Any:
    from transformers.utils.chat_parsing import ResponseParser  # a slow import

    return ResponseParser(template, prefix=prefix, tools=tools)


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
