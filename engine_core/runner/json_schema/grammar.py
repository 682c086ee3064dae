"""Writes a schema as a Lark grammar for llguidance.

The JSON has no whitespace but an optional space after `,` and `:`. Left free, a model that is
unsure what to write can write whitespace for ever.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from engine_core.runner.json_schema import terminals
from engine_core.runner.json_schema.document import Document
from engine_core.runner.json_schema.forms import MAX_DISTINCT, Form, Forms, Layout, parts_of, solve
from engine_core.runner.json_schema.shapes import (
    Array,
    Constants,
    Number,
    Scalar,
    String,
    Terms,
)

MAX_COUNTING_RULES = 4096

_EMPTY = '""'


class Grammar(NamedTuple):
    rules: str  # in Lark, with no start rule
    root: str  # what matches a whole value
    arrays: dict[str | None, bool]  # by key, or None for the root: whether all there are sets


class Pairs(NamedTuple):
    """How an object's members are written."""

    named: Callable[[str, Terms], str]
    other: Callable[[String, Terms], str]
    comma: str


def write_grammar(document: Document) -> Grammar:
    forms, root = solve(document)
    return Writer(forms).write(root)


class Writer:
    """Writes JSON. Other notations differ in their constants, strings and keys."""

    COMMA = "/, ?/"

    def __init__(self, forms: Forms, prefix: str = "") -> None:
        self._forms, self._prefix = forms, prefix
        self._lines: list[str] = []
        self._names: dict[str, str] = {}  # of rules and terminals, by their text
        self._values: dict[Terms, str] = {}
        self._unwritten: list[Terms] = []
        self._arrays: dict[str | None, bool] = {}
        self._numbers = itertools.count()
        self._comma, self._colon = self._terminal(self.COMMA), self._terminal("/: ?/")

    def write(self, root: Terms) -> Grammar:
        self._note_arrays(None, root)
        return self.finish(self._value(root))

    def finish(self, root: str) -> Grammar:
        while self._unwritten:
            terms = self._unwritten.pop()
            options = dict.fromkeys(map(self._form, self._forms.of(terms)))
            self._lines.append(f"{self._values[terms]}: {' | '.join(options)}")
        return Grammar("\n".join(self._lines), root, self._arrays)

    def _constant(self, value: Scalar) -> str:
        return terminals.constant(value)

    def _string(self, shape: String) -> str:
        return self._terminal(terminals.string(shape) or "")

    def _inside(self, opening: str, content: str, closing: str) -> str:
        return f'"{opening}" {content} "{closing}"'

    def _key(self, name: str) -> str:
        return self._constant(name)

    def _other_key(self, key: String) -> str:
        return self._string(key)

    def _pair(self, name: str, value: Terms) -> str:
        return f"{self._key(name)} {self._colon} {self._value(value)}"

    def _other_pair(self, key: String, value: Terms) -> str:
        return f"{self._other_key(key)} {self._colon} {self._value(value)}"

    def _new_name(self, kind: str) -> str:
        """Lark's terminals are in capitals."""
        name = f"{self._prefix}{kind}{next(self._numbers)}"
        return name.upper() if kind.isupper() else name

    def _value(self, terms: Terms) -> str:
        if terms not in self._values:
            self._values[terms] = self._new_name("value")
            self._unwritten.append(terms)
        return self._values[terms]

    def _named(self, kind: str, text: str) -> str:
        if text not in self._names:
            self._names[text] = self._new_name(kind)
            self._lines.append(f"{self._names[text]}: {text}")
        return self._names[text]

    def _rule(self, text: str) -> str:
        return self._named("rule", text) if " " in text else text

    def _terminal(self, text: str) -> str:
        return self._named("rule" if text.startswith("%") else "T", text)

    def _form(self, form: Form) -> str:
        match form:
            case Constants(values):
                return self._terminal(" | ".join(map(self._constant, values)))
            case Number():
                return self._terminal(terminals.number(form))
            case Array():
                return self._inside("[", self._items(form), "]")
            case Layout():
                pairs = Pairs(self._pair, self._other_pair, self._comma)
                return self._inside("{", self._members(form, pairs), "}")
        return self._string(form)

    def _note_arrays(self, key: str | None, terms: Terms) -> None:
        for form in self._forms.of(terms):
            if isinstance(form, Array):
                self._arrays[key] = self._arrays.get(key, True) and form.unique

    def _items(self, array: Array) -> str:
        usable = [part in self._forms.usable for part in parts_of(array)]
        most = array.most if all(usable) else min(array.most, usable.index(False))
        if array.unique and most and not array.prefix:
            values = self._forms.few_values(array.rest)
            if values and len(values) <= MAX_DISTINCT:
                return self._distinct(values, array.least, int(min(most, len(values))))
            most = min(most, len(values)) if values else most
        count, items = int(min(len(array.prefix), most)), ""
        if most > count:
            item = self._value(array.rest)
            items = _list(item, self._comma, array.least - count, most - count, bool(count))
        for index in reversed(range(count)):
            items = f"{self._comma * bool(index)} {self._value(array.prefix[index])} {items}"
            if index >= array.least:
                items = f"{self._rule(items)}?"
        return items

    def _distinct(self, values: list[Scalar], least: int, most: int) -> str:
        name = self._new_name("set")
        options = (
            f"{self._constant(value)} {name}_rest::set_bit({bit}) %if bit_clear({bit})"
            for bit, value in enumerate(values)
        )
        self._lines += [
            f"{name}::_: " + "\n | ".join(options),
            f'{name}_rest::_: "" %if bit_count_ge(_, {least})',
            f" | {self._comma} {name}::_ %if bit_count_lt(_, {most})",
        ]
        return self._named("rule", f"{name}::0x0") + "?" * (not least)

    def _members(self, layout: Layout, pairs: Pairs) -> str:
        """Written from the last member back, for each number of members that may come before."""
        usable, shape = self._forms.usable, layout.shape
        named = [member for member in layout.named if member.value in usable]
        kinds = [pairs.other(key, value) for key, value in layout.unnamed if value in usable]
        if shape.least <= len(shape.required):
            shape = replace(shape, least=0)
        if shape.most >= (terminals.UNREACHABLE if kinds else len(named)):
            shape = replace(shape, most=math.inf)
        counts = min(len(named), max(shape.least, 1) if shape.most == math.inf else int(shape.most))
        if counts * len(named) > MAX_COUNTING_RULES:
            shape, counts = replace(shape, least=0, most=math.inf), 1

        unnamed = self._rule(" | ".join(kinds))
        rests: dict[int, str] = {}  # by the count so far; one with no way to finish is absent
        for count in range(counts + 1):
            least = max(shape.least - count, int(shape.needs_unnamed))
            most = shape.most - count if unnamed else 0
            if least <= most:
                rests[count] = _list(unnamed, pairs.comma, least, most, bool(count)) if most else ""
        num_required = sum(member.required for member in named)
        for index, member in reversed(list(enumerate(named))):
            self._note_arrays(member.name, member.value)
            pair = pairs.named(member.name, member.value)
            num_required -= member.required
            fewest = min(num_required, counts)
            later, rests = rests, {}
            for count in range(fewest, min(index, counts) + 1):
                after = later.get(min(count + 1, counts)) if count < shape.most else None
                without = None if member.required else later.get(count)
                written = f"{pairs.comma * bool(count)} {pair}"
                if (rest := self._either(written, after, without, not fewest)) is not None:
                    rests[count] = rest
        return rests[0]

    def _either(
        self, member: str, after: str | None, without: str | None, shared: bool
    ) -> str | None:
        """A member and what comes after it, or what comes without it. None is no way on."""
        if after is None:
            return without
        if without is None:
            return f"{member} {self._rule(after) if shared else after}"
        if after == without:
            return f"({member})? {self._rule(after) if shared else after}"
        return self._rule(f"{member} {self._rule(after)} | {self._rule(without) or _EMPTY}")


def _list(item: str, comma: str, least: int, most: float, continued: bool) -> str:
    """`most` is at least 1. A list that is continued has a comma before its first item too."""
    least = max(least, 0)
    if not continued:
        whole = f"{item} {_list(item, comma, least - 1, most - 1, True) if most > 1 else ''}"
        return whole if least else f"({whole})?"
    if most < terminals.UNREACHABLE:
        return f"({comma} {item}){{{least},{int(most)}}}"
    return f"({comma} {item}){{{least},}}" if least else f"({comma} {item})*"
