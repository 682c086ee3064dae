"""Writes a tool's schema as a grammar for its arguments, in any `ArgumentSyntax`.

It is looser in form than a structured output, since the model has habits of its own for calls.
Members may come in any order, so that one written early does not shut out the rest. JSON may be
indented, and a string that has no rules may use any escape.
"""

import json
import math
from dataclasses import replace

from engine_core.proto.reply_format import WRITTEN_SPACE, ArgumentSyntax, before_text, pattern
from engine_core.runner.json_schema import terminals
from engine_core.runner.json_schema.document import Document, SchemaError
from engine_core.runner.json_schema.forms import MAX_DISTINCT, Forms, Layout, solve
from engine_core.runner.json_schema.grammar import Grammar, Pairs, Writer
from engine_core.runner.json_schema.shapes import Constants, Scalar, String, Terms, Word
from engine_core.runner.json_schema.terminals import BODY, literal

_ANYTHING = "/(?s:.*)/"
_PYTHON_WORDS = {Word.TRUE: "True", Word.FALSE: "False", Word.NULL: "None"}
_BARE_KEY = r"""/[^\s=:,(){}\[\]"'<>]+/"""
_INDENT = r"\n[ \t]{0,32}"
_DOUBLY_QUOTED = r"""/"(?:[^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u[0-9a-fA-F]{4})*"/"""
_SINGLY_QUOTED = r"""/'(?:[^'\\]|\\['"\\nrt])*'/"""


def write_arguments(document: Document, syntax: ArgumentSyntax, prefix: str) -> Grammar:
    """The names of its rules start with `prefix`. Raises `SchemaError` if no object fits."""
    forms, root = solve(document)
    writer = _WRITERS[syntax.notation](forms, prefix, syntax)
    if not (layouts := [each for each in forms.of(root) if isinstance(each, Layout)]):
        raise SchemaError("allows no object")
    return writer.finish(" | ".join(map(writer.arguments, layouts)))


class _JsonWriter(Writer):
    COMMA = f"/,(?: |{_INDENT})?/"

    def __init__(self, forms: Forms, prefix: str, syntax: ArgumentSyntax) -> None:
        super().__init__(forms, prefix)
        self._syntax = syntax

    def arguments(self, layout: Layout) -> str:
        return self._form(layout)

    def _inside(self, opening: str, content: str, closing: str) -> str:
        indent = self._terminal(f"/{_INDENT}/")
        return super()._inside(opening, f"{indent}? {content} {indent}?", closing)

    def _string(self, shape: String) -> str:
        return self._terminal(_DOUBLY_QUOTED) if shape == String() else super()._string(shape)

    def _members(self, layout: Layout, pairs: Pairs) -> str:
        """A rule's parameter has a bit for each named member that has been written."""
        usable, shape = self._forms.usable, layout.shape
        named = [member for member in layout.named if member.value in usable]
        named.sort(key=lambda member: not member.required)
        is_counted = shape.least > len(shape.required) or shape.most < terminals.UNREACHABLE
        if is_counted or shape.needs_unnamed or not 1 < len(named) < MAX_DISTINCT:
            return super()._members(layout, pairs)
        name = self._new_name("object")
        options = [
            f"{pairs.named(each.name, each.value)} {name}_rest::set_bit({bit}) %if bit_clear({bit})"
            for bit, each in enumerate(named)
        ]
        others = [pairs.other(key, value) for key, value in layout.unnamed if value in usable]
        options += (f"{other} {name}_rest::_" for other in others)
        num_required = sum(member.required for member in named)
        can_end = f"is_ones([0:{num_required}])" if num_required else "true"
        can_go_on = "true" if others else f"not(is_ones([0:{len(named)}]))"
        self._lines += [
            f"{name}::_: " + "\n | ".join(options),
            f'{name}_rest::_: "" %if {can_end}\n | {pairs.comma} {name}::_ %if {can_go_on}',
        ]
        for member in named:
            self._note_arrays(member.name, member.value)
        return self._named("rule", f"{name}::0x0") + "?" * (not num_required)


class _PythonWriter(_JsonWriter):
    """Members with frames of their own, whose values are JSON or Python."""

    def arguments(self, layout: Layout) -> str:
        between = self._syntax.between
        comma = self._terminal(f"/{pattern(between, WRITTEN_SPACE)}/") if between.strip() else ""
        return self._members(layout, Pairs(self._named_member, self._other_member, comma)) or '""'

    def _named_member(self, name: str, value: Terms) -> str:
        return self._member(literal(name), value)

    def _other_member(self, key: String, value: Terms) -> str:
        return self._member(self._bare_key(key), value)

    def _member(self, key: str, value: Terms) -> str:
        return f"{self._head(key, self._syntax.before_value)} {self._value(value)}"

    def _head(self, key: str, before: str) -> str:
        start = WRITTEN_SPACE + pattern(self._syntax.before_key, WRITTEN_SPACE)
        return self._terminal(f"/{start}/ {key} /{before_text(before, WRITTEN_SPACE)}/")

    def _bare_key(self, key: String) -> str:
        return _raw_string(key, f"({BODY} & {_BARE_KEY})")

    def _constant(self, value: Scalar) -> str:
        spellings = [super()._constant(value)]
        if isinstance(value, Word):
            spellings.append(literal(_PYTHON_WORDS[value]))
        elif isinstance(value, str) and json.dumps(value, ensure_ascii=False)[1:-1] == value:
            spellings += [literal(f"'{value}'")] * ("'" not in value)
        return f"({' | '.join(spellings)})"

    def _string(self, shape: String) -> str:
        if shape == String():
            return self._terminal(f"{_DOUBLY_QUOTED} | {_SINGLY_QUOTED}")
        return super()._string(shape)


class _RawWriter(_PythonWriter):
    """For strings that have no escapes, and end at the first closing. A string is one lexeme with
    its closing, since the lexer never gives back what looked like more of the text."""

    def _raw(self, shape: String, opening: str, after: str) -> str:
        if shape.most >= terminals.UNREACHABLE or shape != String(shape.least, shape.most):
            frame = self._frame(opening, after)
            return self._terminal(_raw_string(replace(shape, most=math.inf), frame))
        # Counting characters while watching for the closing is too costly. A lazy lexeme need not
        # watch, but for where the string is still too short to end.
        space, closing = _split_space(after)
        end = f"{literal(space)}? {literal(closing)}" if space else literal(closing)
        body = f"/(?s:.{{{shape.least},{shape.most}}})/ {end}"
        if shape.least:
            body = f"({body}) & ~(/(?s:.{{0,{shape.least - 1}}})/ {end} {_ANYTHING})"
        self._lines.append(f"{(name := self._new_name('lazy'))}[lazy]: {body}")
        return self._named("rule", f"{literal(opening) * bool(opening)} {name}")

    def _frame(self, opening: str, after: str) -> str:
        body, (space, closing) = BODY, _split_space(after)
        if space:  # it is not a part of the value, and a model may leave it out
            body = f"({body}) {literal(space)} | (({body}) & ~({_ANYTHING} {literal(space)}))"
        # What a reader would take for the end is that, or is not allowed.
        ends = _without(closing, closing.strip() + self._syntax.before_key)
        return f"{literal(opening) * bool(opening)} (({body}) & {ends}) {literal(closing)}"


class _QuotedWriter(_RawWriter):
    """Keys are bare at every depth, and strings are raw between quotes of the syntax's own."""

    def _key(self, name: str) -> str:
        return literal(name)

    def _other_key(self, key: String) -> str:
        return self._terminal(self._bare_key(key))

    def _constant(self, value: Scalar) -> str:
        quote = self._syntax.quote
        return (
            literal(quote + value + quote) if isinstance(value, str) else terminals.constant(value)
        )

    def _string(self, shape: String) -> str:
        return self._raw(shape, self._syntax.quote, self._syntax.quote)


class _TagsWriter(_RawWriter):
    """A member's own string is raw, and runs up to its closing tag."""

    def _member(self, key: str, value: Terms) -> str:
        syntax = self._syntax
        strings, others = [], []
        for form in self._forms.of(value):
            if isinstance(form, String):
                strings.append(self._raw(form, "", syntax.after_value))
            elif isinstance(form, Constants):
                if texts := [literal(each) for each in form.values if isinstance(each, str)]:
                    frame = self._frame("", syntax.after_value)
                    strings.append(self._terminal(frame.replace(BODY, " | ".join(texts))))
                if rest := tuple(each for each in form.values if not isinstance(each, str)):
                    others.append(self._form(Constants(rest)))
            else:
                others.append(self._form(form))
        options: list[str] = []
        if strings:
            head = self._head(key, syntax.before_string or syntax.before_value)
            options += (f"{head} {each}" for each in strings)
        if others:
            closing = self._terminal(f"/{pattern(syntax.after_value, WRITTEN_SPACE)}/")
            options.append(
                f"{self._head(key, syntax.before_value)} ({' | '.join(others)}) {closing}"
            )
        return self._rule(" | ".join(options))


def _split_space(frame: str) -> tuple[str, str]:
    return frame.removesuffix(frame.lstrip()), frame.lstrip()


def _without(*texts: str) -> str:
    return f"~({_ANYTHING} ({' | '.join(map(literal, texts))}) {_ANYTHING})"


def _raw_string(shape: String, frame: str) -> str:
    if (terminal := terminals.string(shape, frame)) is None:
        raise SchemaError("has a string or a key that this model's format cannot hold")
    return terminal


_WRITERS = {
    "json": _JsonWriter,
    "python": _PythonWriter,
    "quoted": _QuotedWriter,
    "tags": _TagsWriter,
}
