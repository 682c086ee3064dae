"""Reads a reply in a `ReplyFormat`, as it arrives: its thought, its text and its calls.

A call is reported as soon as its name is known, and its arguments as they are written. What only
looks like the start of a call stays text, to the last character.
"""

import contextlib
import functools
import json
import re
from collections.abc import Mapping
from typing import Any

from engine_core.frontend.chat.reply import Reply
from engine_core.proto.arguments import ArgumentReader, MalformedError
from engine_core.proto.cursor import Cursor, Parser, Pattern, compiled
from engine_core.proto.limits import MAX_PHRASE_CHARS
from engine_core.proto.reply_format import (
    MENTIONED_AFTER,
    SPACE,
    CallFormat,
    ReplyFormat,
    before_text,
    pattern,
    plain,
)

Schemas = Mapping[str, Any]
"""The parameters of each tool, by its name."""

_USUAL_NAME = re.compile(r"[\w.-]{1,128}")
_TAG_STARTS = re.compile(r"(?<=\S)(?=\s*«?\s*<[^<>\s]+>)(?<!«)")


class FormatReader:
    def __init__(self, form: ReplyFormat, schemas: Schemas, shaped: bool, reply: Reply) -> None:
        """With no `schemas` a call is text. A `shaped` answer follows a grammar of the caller's,
        so once it has begun nothing in it is a marker."""
        self.thinking = False
        self._schemas, self._shaped, self._reply = schemas, shaped, reply
        self._signs = _signs(form, _name_pattern(schemas))
        self._cursor = Cursor()
        self._parser = self._read()

    @property
    def position(self) -> int:
        return self._cursor.position

    def feed(self, text: str) -> None:
        self._cursor.feed(text, self._parser)

    def end(self, cut_short: bool) -> None:
        self._cursor.end(self._parser, cut_short)

    def _read(self) -> Parser[None]:
        while True:
            while (yield from self._structure()):
                pass
            if not (yield from self._text()):
                return

    def _structure(self) -> Parser[bool]:
        """Read what may stand where no text has begun."""
        signs = self._signs
        if (yield from self._marker(signs.thought_opening)):
            yield from self._thought()
            return True
        return (yield from self._calls(signs.all_calls)) or (yield from self._marker(signs.lead_in))

    def _thought(self) -> Parser[None]:
        cursor, signs = self._cursor, self._signs
        self.thinking = True
        yield from self._marker(signs.thought_opening)  # some models repeat the prompt's
        while (yield from cursor.until(signs.end_of_thought, self._reply.think)):
            if (yield from self._marker(signs.thought_closing)):
                break
            if not (yield from self._calls(signs.marked_calls)):
                self._reply.think(cursor.step())
        else:
            self._reply.marker()
        self.thinking = False

    def _text(self) -> Parser[bool]:
        """Read up to the next marker and past it. False at the end of the reply."""
        cursor, signs = self._cursor, self._signs
        end_of_text = None if self._shaped else signs.end_of_text
        while (yield from cursor.until(end_of_text, self._reply.say)):
            if (yield from self._marker(signs.markup)) or (
                yield from self._calls(signs.marked_calls)
            ):
                return True
            self._reply.say(cursor.step())
        return False

    def _marker(self, sign: Pattern | None) -> Parser[bool]:
        found = sign is not None and (yield from self._cursor.take(sign)) is not None
        if found:
            self._reply.marker()
        return found

    def _calls(self, spellings: list["_CallSigns"]) -> Parser[bool]:
        """Read a run of calls, if one starts here.

        Where a marker can only mean a call, a core holds that call to its grammar. Only there is
        one read that names no tool, since then it comes from a reply that had no grammar.
        """
        cursor = self._cursor
        mentioned = bool(cursor.previous) and cursor.previous in MENTIONED_AFTER
        is_sure = not (self.thinking or self._shaped or mentioned)
        for signs in spellings:
            is_held = is_sure and signs.marker is not None
            if name := (yield from self._name(signs, signs.first_call, is_held)):
                while name:
                    yield from self._call(signs, name)
                    # A run that has no closing is over after each call, as far as a core knows.
                    name = yield from self._name(signs, signs.next_call, is_held and signs.closes)
                yield from self._skip(signs.closing)
                return True
        for signs in spellings if is_sure else ():
            if signs.marker and (calls := (yield from cursor.attempt(self._objects(signs)))):
                for name, arguments in calls:
                    self._reply.call(name)
                    self._reply.argue(arguments)
                self._reply.marker()
                yield from self._skip([*signs.tail, *signs.closing])
                return True
        return False

    def _name(self, signs: "_CallSigns", start: Pattern, any_name: bool) -> Parser[str | None]:
        """Read the start of a call, up to its arguments."""
        if not (found := (yield from self._cursor.peek(start))):
            return None
        name = signs.form.name_of(found["name"])
        if name not in self._schemas and not (any_name and _USUAL_NAME.fullmatch(name)):
            return None
        yield from self._cursor.take(start)
        return name

    def _call(self, signs: "_CallSigns", name: str) -> Parser[None]:
        self._reply.call(name)
        reader = ArgumentReader(self._cursor, signs.form.arguments, self._reply.argue)
        try:
            yield from reader.arguments(self._schemas.get(name), signs.tail_start)
        except (MalformedError, json.JSONDecodeError):
            # The call has been reported, so the rest of it can only follow as it was written.
            yield from self._cursor.until(signs.last_tag, self._reply.argue)
        self._reply.marker()
        yield from self._skip(signs.tail)

    def _objects(self, signs: "_CallSigns") -> Parser[list[tuple[str, str]]]:
        """Calls that follow a marker as JSON objects, with their keys in any order."""
        cursor = self._cursor
        if signs.marker and (yield from cursor.take(signs.marker)):
            if not (yield from cursor.peek(compiled(SPACE + r"[{\[]"))):
                return []
            with contextlib.suppress(ValueError, RecursionError):
                reader = ArgumentReader(cursor, signs.form.arguments, self._reply.argue)
                value = json.loads((yield from reader.whole_literal()))
                return list(map(call_of, value if isinstance(value, list) else [value]))
        return []

    def _skip(self, pieces: list[Pattern]) -> Parser[None]:
        """A model may leave out any of them, or be cut off in one."""
        for piece in pieces:
            if not (yield from self._cursor.take(piece)):
                self._cursor.take_rest(piece)


def call_of(value: Any) -> tuple[str, str]:
    function = value.get("function", value) if isinstance(value, dict) else None
    if not isinstance(function, dict) or not isinstance(name := function.get("name"), str):
        raise ValueError("A call has a name.")
    arguments = function.get("arguments", function.get("parameters")) or {}
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise ValueError("A call's arguments are an object.")
    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    (name + text).encode()  # an escape may have made a lone surrogate
    return name.strip(), text


class _CallSigns:
    """The patterns of one spelling of calls."""

    def __init__(self, form: CallFormat, name: str) -> None:
        self.form, self.closes = form, bool(plain(form.closing))
        start, neck = pattern(form.opening + form.head), pattern(form.neck.rstrip())
        if not neck:  # nothing ends the name but a tag or a brace
            neck = rf"(?!\w)(?={SPACE}[<{{])"
        named = f"(?P<name>{name}){neck}"
        # A run that has nothing around it may be written as calls joined by semicolons.
        self.first_call = compiled(rf"[\s;,]{{0,12}}{SPACE}{start}{named}")
        joint = SPACE + pattern(form.separator.strip()) + SPACE + pattern(form.head.lstrip())
        self.next_call = compiled(joint + named)
        self.marker = compiled(SPACE + pattern(form.marker)) if form.marker else None
        tails, closings = _pieces(form.tail), _pieces(form.closing)
        self.tail = [compiled(SPACE + each) for each in tails]
        self.closing = [compiled(SPACE + each) for each in [*closings, ";"]]
        self.tail_start = next(iter(tails + closings), "")
        ends = [each for each in tails + closings if "<" in each] or [pattern(form.marker)]
        self.last_tag = compiled(SPACE + ends[0]) if ends[0] else None


def _pieces(frame: str) -> list[str]:
    """A regex for each tag of a frame, and for what stands before the first."""
    return [pattern(each.strip()) for each in _TAG_STARTS.split(frame) if each.strip()]


class _Signs:
    """The patterns of a format. `name` is a regex for a tool's name, if there are tools."""

    def __init__(self, form: ReplyFormat, name: str | None) -> None:
        self.all_calls = [_CallSigns(each, name) for each in form.calls if name]
        self.marked_calls = [each for each in self.all_calls if each.marker]
        markers = [pattern(each.form.marker) for each in self.marked_calls]
        markup = list(map(pattern, form.markup))
        self.markup = _any_of(markup)
        self.end_of_text = _any_of([*markers, *markup])
        lead_ins = [*markup, *filter(None, [before_text(form.answer_opening)])]
        self.thought_opening = self.thought_closing = self.end_of_thought = None
        if thought := form.thought:
            closing = pattern(thought.closing)
            self.thought_opening = compiled(SPACE + pattern(thought.opening))
            self.thought_closing = compiled(f"{closing}(?:{re.escape(thought.gap)})?")
            self.end_of_thought = _any_of([closing, *markers])
            lead_ins.append(closing)
        self.lead_in = _any_of([SPACE + each for each in lead_ins])


_signs = functools.lru_cache(64)(_Signs)


def _name_pattern(schemas: Schemas) -> str | None:
    """It lists no names, since compiling a regex for each set of tools would hold up a server."""
    if not schemas:
        return None
    is_usual = all(map(_USUAL_NAME.fullmatch, schemas))
    return _USUAL_NAME.pattern if is_usual else f".{{1,{2 * MAX_PHRASE_CHARS}}}?"


def _any_of(patterns: list[str]) -> Pattern | None:
    return compiled("|".join(patterns)) if patterns else None
