"""Writes a schema as a Lark grammar for llguidance.

Whatever has no value is found first and left out, so a model is never led into a dead end. The
JSON has no whitespace but an optional space after `,` and `:`: left free, a model that is unsure
what to write can write whitespace for ever.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import NamedTuple

from engine_core.runner.json_schema import terminals
from engine_core.runner.json_schema.document import Document, SchemaError
from engine_core.runner.json_schema.patterns import Pattern
from engine_core.runner.json_schema.shapes import (
    ANYTHING,
    NOTHING,
    Array,
    Constants,
    Number,
    Object,
    Scalar,
    Shape,
    String,
    Terms,
    both,
    meet,
)
from engine_core.runner.json_schema.solver import Solver

MAX_DISTINCT = 64
"""A rule's parameter has 64 bits, so it can remember which of this many values were used."""

MAX_COUNTING_RULES = 4096
MAX_OVERLAPPING_PATTERNS = 3

_EMPTY = '""'


class Grammar(NamedTuple):
    rules: str  # in Lark, with no start rule
    root: str  # what matches a whole value
    arrays: dict[str | None, bool]  # by key, or None for the root: whether all there are sets


class _Member(NamedTuple):
    name: str
    value: Terms
    required: bool


@dataclass
class Layout:
    """An object's named members, which come in order, and then any others."""

    named: list[_Member]
    unnamed: list[tuple[String, Terms]]  # each kind of key, and its value
    shape: Object


class Pairs(NamedTuple):
    """How an object's members are written."""

    named: Callable[[str, Terms], str]
    other: Callable[[String, Terms], str]
    comma: str


_Form = Constants | Number | String | Array | Layout


def write_grammar(document: Document) -> Grammar:
    forms, root = solve(document)
    return Writer(forms).write(root)


def solve(document: Document) -> tuple["Forms", Terms]:
    """Raises `SchemaError` if no value meets the schema."""
    solver = Solver(document)
    root = solver.terms(document.root)
    forms = Forms(solver, root)
    if root not in forms.usable:
        raise SchemaError(f"allows no value: {_why_empty(document, solver, forms, root)}")
    return forms, root


class Forms:
    """The forms that each reachable set of terms can take."""

    def __init__(self, solver: Solver, root: Terms) -> None:
        self._solver = solver
        self.every: dict[Terms, list[_Form]] = {}
        unseen = [root]
        while unseen:
            if (terms := unseen.pop()) not in self.every:
                self.every[terms] = list(filter(None, map(self._form, solver.solve(terms))))
                unseen += (part for form in self.every[terms] for part in _parts(form))

        self.usable: set[Terms] = set()  # those that some finite value is in
        known = -1
        while known < len(self.usable):
            known = len(self.usable)
            for terms in reversed(self.every):
                if terms not in self.usable and self.of(terms):
                    self.usable.add(terms)

    def of(self, terms: Terms) -> list[_Form]:
        return [form for form in self.every[terms] if self._is_usable(form)]

    def few_values(self, terms: Terms) -> list[Scalar] | None:
        """Its values, if they are scalars that are listed or few."""
        values: list[Scalar] = []
        for form in self.of(terms):
            if not isinstance(form, Constants):
                return None
            values += form.values
        return list(dict.fromkeys(values))

    def _is_usable(self, form: _Form) -> bool:
        if not self.usable.issuperset(_needed_parts(form)):
            return False
        if isinstance(form, Array) and form.unique and form.least > 1 and not form.prefix:
            return (values := self.few_values(form.rest)) is None or len(values) >= form.least
        if not isinstance(form, Layout):
            return True
        shape = form.shape
        if len(shape.required) + shape.needs_unnamed > shape.most:
            return False
        if any(value in self.usable for _, value in form.unnamed):
            return True
        count = sum(member.value in self.usable for member in form.named)
        return count >= shape.least and not shape.needs_unnamed

    def _form(self, shape: Shape) -> _Form | None:
        if isinstance(shape, Number) and shape.low and shape.high:
            step = shape.step or Fraction(shape.low.value == shape.high.value)
            if step and (count := (shape.high.value - shape.low.value) // step) < MAX_DISTINCT:
                values = (shape.low.value + index * step for index in range(count + 1))
                return meet(Constants(tuple(values)), shape)  # type: ignore[return-value]
        if isinstance(shape, String):
            return shape if terminals.string(shape) else None
        return self._layout(shape) if isinstance(shape, Object) else shape

    def _layout(self, shape: Object) -> Layout:
        keys = self._solver.solve(shape.keys)
        listed = [value for each in keys if isinstance(each, Constants) for value in each.values]
        names = dict.fromkeys([*shape.names, *(each for each in listed if isinstance(each, str))])
        named = []
        for name in names:
            allowed = not shape.keys or any(meet(Constants((name,)), each) for each in keys)
            value = shape.value(name) if allowed else NOTHING
            named.append(_Member(name, value, name in shape.required))
        unnamed = []
        for patterns, value in _kinds_of_key(shape):
            for key in keys if value != NOTHING else ():
                kind = meet(key, String(patterns=patterns, excluded=tuple(names)))
                if isinstance(kind, String) and terminals.string(kind):
                    unnamed.append((kind, value))
        return Layout(named, unnamed, shape)


def _kinds_of_key(shape: Object) -> Iterator[tuple[tuple[tuple[Pattern, bool], ...], Terms]]:
    """Which of `patternProperties` a key matches, and what its value must then be."""
    patterns = list(dict.fromkeys(key for each in shape.members for key in each.patterned))
    most = len(patterns) if len(patterns) <= MAX_OVERLAPPING_PATTERNS else 1
    for count in range(most + 1):
        for matched in itertools.combinations(patterns, count):
            value = ANYTHING
            for members in shape.members:
                own = [members.patterned[key] for key in matched if key in members.patterned]
                for terms in own or [members.others]:
                    value = both(value, terms)
            yield tuple((pattern, pattern in matched) for pattern in patterns), value


def _parts(form: _Form) -> list[Terms]:
    if isinstance(form, Layout):
        return [member.value for member in form.named] + [value for _, value in form.unnamed]
    return [*form.prefix, form.rest] if isinstance(form, Array) else []


def _needed_parts(form: _Form) -> list[Terms]:
    if isinstance(form, Layout):
        return [member.value for member in form.named if member.required]
    return _parts(form)[: form.least] if isinstance(form, Array) else []


def _why_empty(document: Document, solver: Solver, forms: Forms, terms: Terms) -> str:
    """Follows what is required down to the schemas that contradict each other."""
    trail = [terms]
    while True:
        parts = (part for form in forms.every[trail[-1]] for part in _needed_parts(form))
        deeper = [part for part in parts if part not in forms.usable and part != NOTHING]
        if not deeper or deeper[0] in trail:
            break
        trail.append(deeper[0])
    culprits = [
        f"{', '.join(f'`{keyword}`' for keyword in schema)} at {document.place(schema)}"
        for schema in solver.schemas(trail[-1])
        if isinstance(schema, dict) and document.place(schema)
    ]
    return f"nothing meets {' and '.join(culprits) or '`false` at #'}"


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

    def _form(self, form: _Form) -> str:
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
        usable = [part in self._forms.usable for part in _parts(array)]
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
