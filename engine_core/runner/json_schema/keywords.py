"""What a schema's plain keywords allow and what they refuse, as shapes."""

import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any

from engine_core.runner.json_schema.document import TYPES, Document, Schema
from engine_core.runner.json_schema.shapes import (
    ANYTHING,
    NOTHING,
    Array,
    Bound,
    Constants,
    Members,
    Number,
    Object,
    Scalar,
    Shape,
    String,
    Terms,
    Word,
    both,
    union,
)

_WORDS = {"null": (Word.NULL,), "boolean": (Word.TRUE, Word.FALSE)}
_BOUNDS = {  # whether each is a lower one, and whether it is exclusive
    "minimum": (True, False),
    "exclusiveMinimum": (True, True),
    "maximum": (False, False),
    "exclusiveMaximum": (False, True),
}
_COUNTED: dict[str, Callable[..., Shape]] = {"Length": String, "Items": Array, "Properties": Object}
_MOST_CONTAINED = 64


class Keywords:
    def __init__(self, document: Document, terms: Callable[[Schema, bool], Terms]) -> None:
        self._patterns = document.patterns
        self._terms = terms

    def allowed(self, schema: dict[str, Any]) -> list[Shape]:
        shapes: list[Shape | None] = []
        types = schema.get("type", TYPES)
        for name in types:
            if name in _WORDS:
                shapes.append(Constants(_WORDS[name]))
            elif name == "number" or (name == "integer" and "number" not in types):
                shapes.append(_number(schema, name == "integer"))
            elif name == "string":
                shapes.append(String().meet(self._string(schema)))
            elif name == "array":
                shapes.append(Array().meet(self._array(schema)))
            elif name == "object":
                shapes.append(Object().meet(self._object(schema)))
        return union([shape for shape in shapes if shape])

    def refused(self, schema: dict[str, Any]) -> Iterator[Shape]:
        """One shape for each way to break it. Where that has no exact shape, a wider one."""
        yield from _other_types(schema.get("type", TYPES))
        for keyword, (lower, exclusive) in _BOUNDS.items():
            if keyword in schema:
                bound = Bound(Fraction(schema[keyword]), not exclusive)
                yield Number(high=bound) if lower else Number(low=bound)
        for what, shape in _COUNTED.items():
            if least := schema.get(f"min{what}"):
                yield shape(most=least - 1)
            if f"max{what}" in schema:
                yield shape(least=schema[f"max{what}"] + 1)
        if "multipleOf" in schema:
            yield Number(fractional=schema["multipleOf"] == 1)
        if "pattern" in schema:
            yield String(patterns=((self._patterns[schema["pattern"]], False),))
        if "format" in schema:
            yield String(formats=((schema["format"], False),))
        yield from self._refused_arrays(schema)
        yield from self._refused_objects(schema)

    def _string(self, schema: dict[str, Any]) -> String:
        return String(
            schema.get("minLength", 0),
            schema.get("maxLength", math.inf),
            ((self._patterns[schema["pattern"]], True),) if "pattern" in schema else (),
            ((schema["format"], True),) if "format" in schema else (),
        )

    def _array(self, schema: dict[str, Any]) -> Array:
        prefix = tuple(self._terms(each, True) for each in schema.get("prefixItems", ()))
        rest = self._terms(schema.get("items", True), True)
        least, most = schema.get("minItems", 0), schema.get("maxItems", math.inf)
        array = Array(prefix, rest, least, most, "uniqueItems" in schema)
        if "contains" not in schema:
            return array
        count, wanted = schema.get("minContains", 1), self._terms(schema["contains"], True)
        if count == 1 and "maxContains" not in schema:
            return Array(prefix, rest, least, most, array.unique, ((0, wanted),))
        # The items that count come first.
        count, others = min(count, _MOST_CONTAINED), self._terms(schema["contains"], False)
        length = max(len(prefix), min(schema.get("maxContains", count), _MOST_CONTAINED))
        prefix = tuple(both(array.item(i), wanted if i < count else ()) for i in range(length))
        rest = both(rest, others) if "maxContains" in schema else rest
        return Array(prefix, rest, max(least, count), most, array.unique)

    def _object(self, schema: dict[str, Any]) -> Object:
        members = Members(
            {name: self._terms(each, True) for name, each in schema.get("properties", {}).items()},
            self._patterned(schema, True),
            self._terms(schema.get("additionalProperties", True), True),
        )
        return Object(
            (members,) if members.named or members.patterned or members.others else (),
            tuple(schema.get("required", ())),
            self._terms(schema.get("propertyNames", True), True),
            schema.get("minProperties", 0),
            schema.get("maxProperties", math.inf),
        )

    def _patterned(self, schema: dict[str, Any], holds: bool) -> dict[Any, Terms]:
        written = schema.get("patternProperties", {})
        return {self._patterns[key]: self._terms(each, holds) for key, each in written.items()}

    def _refused_arrays(self, schema: dict[str, Any]) -> Iterator[Array]:
        prefix = schema.get("prefixItems", ())
        for index, each in enumerate(prefix):
            yield Array((*[ANYTHING] * index, self._terms(each, False)), least=index + 1)
        if "items" in schema:
            broken = (len(prefix), self._terms(schema["items"], False))
            yield Array(least=len(prefix) + 1, some=(broken,))
        if "uniqueItems" in schema:
            yield Array(least=2)
        if schema.keys() & {"minContains", "maxContains", "unevaluatedItems"}:
            yield Array()
        elif "contains" in schema:
            yield Array(rest=self._terms(schema["contains"], False))

    def _refused_objects(self, schema: dict[str, Any]) -> Iterator[Object]:
        yield from map(lacking, schema.get("required", ()))
        named = schema.get("properties", {})
        for name, each in named.items():
            yield Object().having(name, self._terms(each, False))
        if "additionalProperties" in schema or "patternProperties" in schema:
            others = self._terms(schema.get("additionalProperties", True), False)
            broken = Members(dict.fromkeys(named, NOTHING), self._patterned(schema, False), others)
            yield Object(some=(broken,))
        if "propertyNames" in schema or "unevaluatedProperties" in schema:
            yield Object(least=1)


def lacking(name: str) -> Object:
    return Object((Members({name: NOTHING}),))


def scalar(value: Any) -> Scalar:
    if value is None or isinstance(value, bool):
        return Word.NULL if value is None else Word.TRUE if value else Word.FALSE
    return value if isinstance(value, str) else Fraction(value)


def all_but(values: list[Scalar]) -> list[Shape]:
    shapes: list[Shape] = [
        Constants(tuple(word for word in Word if word not in values)),
        Number(excluded=tuple(each for each in values if isinstance(each, Fraction))),
        String(excluded=tuple(each for each in values if isinstance(each, str))),
    ]
    return union([*shapes, Array(), Object()])


def exactly(value: list[Any] | dict[str, Any]) -> Schema:
    """A schema that only this array or object meets."""
    if isinstance(value, list):
        items = [{"const": each} for each in value]
        return {"type": ["array"], "prefixItems": items, "minItems": len(value), "items": False}
    named = {name: {"const": each} for name, each in value.items()}
    closed = {"required": list(value), "additionalProperties": False}
    return {"type": ["object"], "properties": named, **closed}


def _number(schema: dict[str, Any], integer: bool) -> Number | None:
    number: Number | None = Number(step=Fraction(1) if integer else None)
    if number and "multipleOf" in schema:
        number = number.meet(Number(step=Fraction(schema["multipleOf"])))
    for keyword, (lower, exclusive) in _BOUNDS.items():
        if number and keyword in schema:
            bound = Bound(Fraction(schema[keyword]), exclusive)
            number = number.meet(Number(low=bound) if lower else Number(high=bound))
    return number


def _other_types(types: list[str]) -> Iterator[Shape]:
    yield from (Constants(words) for name, words in _WORDS.items() if name not in types)
    if "number" not in types:
        yield Number(fractional="integer" in types)
    shapes: dict[str, Shape] = {"string": String(), "array": Array(), "object": Object()}
    yield from (shape for name, shape in shapes.items() if name not in types)
