"""Works out the logic of a schema: `allOf`, `oneOf`, `not`, `if` and the like become a plain union.

`oneOf` is each branch less the others, and `if` is either the condition and `then`, or its opposite
and `else`. Such unions multiply, so a rule that would make one too large is left to the validator.
Every limit here is a count and never a time, so a schema has one grammar on every machine.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from engine_core.runner.json_schema import keywords
from engine_core.runner.json_schema.document import Document, Schema, SchemaError
from engine_core.runner.json_schema.shapes import (
    ANYTHING,
    EVERY_SHAPE,
    NOTHING,
    Array,
    Constants,
    Members,
    Object,
    Shape,
    Term,
    Terms,
    meet,
    union,
)

MAX_SHAPES = 48
"""A union may grow to this by multiplying. The parser follows all of its shapes at once."""

MAX_STEPS = 40_000
"""Intersections in all. Past it the logic that remains is left to the validator."""

PROBE_DEPTH = 3
"""How far into required members to look for the proof that a shape is empty."""

_POSITIONS_TRIED = 4
_NOT_OBJECTS = [shape for shape in EVERY_SHAPE if not isinstance(shape, Object)]


class _CycleError(SchemaError):
    """A schema's shapes were needed to find those same shapes."""


class Solver:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._keywords = keywords.Keywords(document, self.terms)
        self._schemas: dict[int, Schema] = {id(False): False}
        self._solved: dict[Terms, list[Shape]] = {ANYTHING: EVERY_SHAPE, NOTHING: []}
        self._open: set[Term] = set()
        self._steps_left = MAX_STEPS

    def terms(self, schema: Schema, holds: bool = True) -> Terms:
        followed = set()
        while isinstance(schema, dict) and schema.keys() == {"$ref"} and id(schema) not in followed:
            followed.add(id(schema))
            schema = self._document.target(schema["$ref"])
        if isinstance(schema, bool) or not schema:
            return ANYTHING if (schema is not False) == holds else NOTHING
        self._schemas[id(schema)] = schema
        return (Term(id(schema), holds),)

    def schemas(self, terms: Terms) -> list[Schema]:
        return [self._schemas[term.schema] for term in terms]

    def solve(self, terms: Terms) -> list[Shape]:
        """The union that they come to. No shape in it has `some` left."""
        return union([each for shape in self._shapes(terms) for each in self._settled(shape)])

    def _shapes(self, terms: Terms) -> list[Shape]:
        if terms in self._solved:
            return self._solved[terms]
        if len(terms) > 1:
            shapes = self._narrowed(self._shapes(terms[:-1]), terms[-1:])
        else:
            [term], [schema] = terms, self.schemas(terms)
            assert isinstance(schema, dict)
            if term in self._open:
                place = self._document.place(schema)
                raise _CycleError(f"has a `$ref` that leads straight back to {place}")
            self._open.add(term)
            try:
                shapes = self._meeting(schema) if term.holds else self._breaking(schema)
            finally:
                self._open.remove(term)
        self._solved[terms] = shapes
        return shapes

    def _of(self, schema: Schema, holds: bool = True) -> list[Shape]:
        return self._shapes(self.terms(schema, holds))

    def _meeting(self, schema: dict[str, Any]) -> list[Shape]:
        """Keywords are taken as they were written, since that sets the order of properties."""
        own = self._keywords.allowed(schema)
        shapes = EVERY_SHAPE if "properties" in schema else own
        for keyword, value in schema.items():
            if keyword == "properties":
                shapes = self._product(shapes, own, needed=True)
            elif keyword in ("const", "enum"):
                listed = self._listed([value] if keyword == "const" else value)
                shapes = self._product(shapes, listed, needed=True)
            elif keyword in ("$ref", "allOf"):
                for each in value if keyword == "allOf" else [self._document.target(value)]:
                    shapes = self._product(shapes, self._of(each))
            elif keyword == "anyOf":
                shapes = self._product(shapes, union([s for v in value for s in self._of(v)]))
        if tag := self._document.tags.get(id(schema)):
            # A tag with a default is not required, but its reader needs it to pick a branch.
            shapes = [each.having(tag) if isinstance(each, Object) else each for each in shapes]
        if "oneOf" in schema:
            order = [keyword for keyword in schema if keyword in ("oneOf", "properties")]
            shapes = self._one_of(shapes, schema["oneOf"], order == ["oneOf", "properties"])
        if "not" in schema:
            shapes = self._narrowed(shapes, self.terms(schema["not"], False))
        if "if" in schema:
            shapes = self._product(shapes, self._by_condition(schema, True))
        for name, needed in _dependencies(schema):
            present = self._product([Object().having(name)], self._of(needed))
            shapes = self._product(shapes, [*_NOT_OBJECTS, keywords.lacking(name), *present])
        return [self._closed(shape, schema) for shape in shapes]

    def _breaking(self, schema: dict[str, Any]) -> list[Shape]:
        shapes = list(self._keywords.refused(schema))
        if "const" in schema:
            shapes += self._unlisted([schema["const"]])
        if "enum" in schema:
            shapes += self._unlisted(schema["enum"])
        if "$ref" in schema:
            shapes += self._of(self._document.target(schema["$ref"]), False)
        for each in schema.get("allOf", ()):
            shapes += self._of(each, False)
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                shapes += self._less(EVERY_SHAPE, schema[keyword])
        for index, each in enumerate(branches := schema.get("oneOf", [])[:MAX_SHAPES]):
            for other in branches[:index]:
                shapes += self._product(self._of(each), self._of(other))
        if "not" in schema:
            shapes += self._of(schema["not"])
        if "if" in schema:
            shapes += self._by_condition(schema, False)
        for name, needed in _dependencies(schema):
            shapes += self._product([Object().having(name)], self._of(needed, False))
        return union(shapes)

    def _listed(self, values: list[Any]) -> list[Shape]:
        scalars, containers = _split(values)
        return union([Constants(tuple(scalars)), *(s for c in containers for s in self._of(c))])

    def _unlisted(self, values: list[Any]) -> list[Shape]:
        scalars, containers = _split(values)
        return self._less(keywords.all_but(scalars), containers)

    def _one_of(self, shapes: list[Shape], branches: list[Schema], leading: bool) -> list[Shape]:
        each_alone = []
        for branch in branches:
            pair = (self._of(branch), shapes) if leading else (shapes, self._of(branch))
            each_alone.append(self._product(*pair, needed=len(shapes) <= len(EVERY_SHAPE)))
        if len(branches) <= MAX_SHAPES * 2:
            room = max(2 * MAX_SHAPES // len(branches), 4)
            for at, own in enumerate(each_alone):
                each_alone[at] = self._less(own, branches[:at] + branches[at + 1 :], room)
        return union([shape for own in each_alone for shape in own])

    def _by_condition(self, schema: dict[str, Any], holds: bool) -> list[Shape]:
        shapes = []
        for met, keyword in ((True, "then"), (False, "else")):
            outcome = self._of(schema.get(keyword, True), holds)
            shapes += self._product(outcome, self._of(schema["if"], met))
        return union(shapes)

    def _less(
        self, shapes: list[Shape], others: list[Schema], room: int = MAX_SHAPES
    ) -> list[Shape]:
        for other in others:
            shapes = self._narrowed(shapes, self.terms(other, False), room)
        return shapes

    def _narrowed(self, shapes: list[Shape], terms: Terms, room: int = MAX_SHAPES) -> list[Shape]:
        """By one term. A shape that has nothing of a refused schema stays in one piece."""
        if not terms or terms[0].holds:
            return self._product(shapes, self._shapes(terms))
        if self._steps_left < 0:
            return shapes
        refused = self._shapes((Term(terms[0].schema, True),))
        touched = [each for each in shapes if self._product([each], refused, needed=True)]
        if not touched:
            return shapes
        apart = [each for each in shapes if each not in touched]
        return union(apart + self._product(touched, self._shapes(terms), room=room - len(apart)))

    def _product(
        self, shapes: list[Shape], others: list[Shape], needed: bool = False, room: int = MAX_SHAPES
    ) -> list[Shape]:
        """The intersection of two unions, or if that is too large and not needed, the first."""
        if shapes is EVERY_SHAPE or others is EVERY_SHAPE:
            return others if shapes is EVERY_SHAPE else shapes
        room = max(room, len(shapes), len(others))
        product: list[Shape] = []
        for shape in shapes:
            self._steps_left -= len(others)
            met = [each for other in others if (each := meet(shape, other))]
            product += [shape] if shape in met else [m for m in met if not self._is_empty(m)]
            if len(product) > room and not needed:
                return shapes
        return union(product)

    def _is_empty(self, shape: Shape, depth: int = PROBE_DEPTH) -> bool:
        """True only with proof. The grammar drops the empty shapes that this misses."""
        if isinstance(shape, Object):
            parts = [shape.value(name) for name in shape.required]
        elif isinstance(shape, Array):
            parts = [shape.item(index) for index in range(min(shape.least, len(shape.prefix) + 1))]
        else:
            return False
        if NOTHING in parts:
            return True
        # One schema alone is seldom empty: it is where several meet that they contradict.
        for terms in (each for each in parts if len(each) > 1 and depth and self._steps_left > 0):
            try:
                if all(self._is_empty(each, depth - 1) for each in self._shapes(terms)):
                    return True
            except _CycleError:
                continue
        return False

    def _closed(self, shape: Shape, schema: dict[str, Any]) -> Shape:
        """With `unevaluatedItems` and `unevaluatedProperties`, now that the rest is known."""
        if isinstance(shape, Array) and "unevaluatedItems" in schema:
            if not (shape.rest or shape.some or "items" in schema):
                return replace(shape, rest=self.terms(schema["unevaluatedItems"]))
        elif isinstance(shape, Object) and "unevaluatedProperties" in schema:
            if any(each.others for each in shape.members) or "additionalProperties" in schema:
                return shape
            left = Members(
                {name: ANYTHING for each in shape.members for name in each.named},
                {pattern: ANYTHING for each in shape.members for pattern in each.patterned},
                self.terms(schema["unevaluatedProperties"]),
            )
            return replace(shape, members=(*shape.members, left))
        return shape

    def _settled(self, shape: Shape) -> list[Shape]:
        """A shape for each choice of which items or members meet its `some`."""
        if not isinstance(shape, Array | Object) or not shape.some:
            return [shape]
        unsettled: Any = shape
        shapes = [replace(unsettled, some=())]
        for some in shape.some:
            choose: Any = _with_item if isinstance(shape, Array) else _with_member
            chosen = [c for each in shapes for c in choose(each, some) if not self._is_empty(c)]
            shapes = chosen if len(chosen) <= MAX_SHAPES else shapes
        return shapes


def _with_item(shape: Array, some: tuple[int, Terms]) -> Iterator[Array]:
    start, terms = some
    for index in range(start, max(start, len(shape.prefix)) + _POSITIONS_TRIED):
        if met := shape.meet(Array((*[ANYTHING] * index, terms), least=index + 1)):
            yield met


def _with_member(shape: Object, some: Members) -> Iterator[Object]:
    if any(ANYTHING in some.applying(name) for name in shape.required):
        yield shape
        return
    for name in shape.names:
        yield from (shape.having(name, terms) for terms in some.applying(name) if terms != NOTHING)
    if not any(each.others == NOTHING and not each.patterned for each in shape.members):
        known = dict.fromkeys((*shape.names, *some.named), ANYTHING)
        unnamed = Members(known, some.patterned, some.others)
        yield replace(shape, members=(*shape.members, unnamed), needs_unnamed=True)


def _split(values: list[Any]) -> tuple[list[Any], list[Schema]]:
    """The scalars, and a schema for each array or object."""
    return (
        [keywords.scalar(each) for each in values if not isinstance(each, list | dict)],
        [keywords.exactly(each) for each in values if isinstance(each, list | dict)],
    )


def _dependencies(schema: dict[str, Any]) -> Iterator[tuple[str, Schema]]:
    """Each property that brings a schema with it."""
    for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
        for name, needed in schema.get(keyword, {}).items():
            yield name, {"required": needed} if isinstance(needed, list) else needed
