"""The forms that each part of a schema can take: its shapes, with an object's members laid out.

A form that no finite value has is found here and left out, so a model is never led into a dead end.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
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

MAX_OVERLAPPING_PATTERNS = 3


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


Form = Constants | Number | String | Array | Layout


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
        self.every: dict[Terms, list[Form]] = {}
        unseen = [root]
        while unseen:
            if (terms := unseen.pop()) not in self.every:
                self.every[terms] = list(filter(None, map(self._form, solver.solve(terms))))
                unseen += (part for form in self.every[terms] for part in parts_of(form))

        self.usable: set[Terms] = set()  # those that some finite value is in
        known = -1
        while known < len(self.usable):
            known = len(self.usable)
            for terms in reversed(self.every):
                if terms not in self.usable and self.of(terms):
                    self.usable.add(terms)

    def of(self, terms: Terms) -> list[Form]:
        return [form for form in self.every[terms] if self._is_usable(form)]

    def few_values(self, terms: Terms) -> list[Scalar] | None:
        """Its values, if they are scalars that are listed or few."""
        values: list[Scalar] = []
        for form in self.of(terms):
            if not isinstance(form, Constants):
                return None
            values += form.values
        return list(dict.fromkeys(values))

    def _is_usable(self, form: Form) -> bool:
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

    def _form(self, shape: Shape) -> Form | None:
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


def parts_of(form: Form) -> list[Terms]:
    if isinstance(form, Layout):
        return [member.value for member in form.named] + [value for _, value in form.unnamed]
    return [*form.prefix, form.rest] if isinstance(form, Array) else []


def _needed_parts(form: Form) -> list[Terms]:
    if isinstance(form, Layout):
        return [member.value for member in form.named if member.required]
    return parts_of(form)[: form.least] if isinstance(form, Array) else []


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
