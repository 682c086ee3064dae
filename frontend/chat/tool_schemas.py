"""Gives a template each tool in a form that it can write, with nothing of the schema lost.

Templates that turn a JSON schema into prose or TypeScript know only part of the language. They fail
on the rest, or leave it out. So each tool is rendered once with sentinels for its names, texts and
limits. If all appear, the tool stays as it is. Otherwise the template gets a schema that it can
write, and the tool's description gets the missing parts as JSON.
"""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

Schema = dict[str, Any]

_NOTE = "JSON schema with more about the parameters: "
_MAX_REMEMBERED = 4096

_SENTINEL = re.compile(r"7391\d{7}")
_LIMITS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_LENGTHS = ("minLength", "maxLength", "minItems", "maxItems")
_VALUES = ("description", "enum", "const", "default", "pattern", "format", *_LIMITS, *_LENGTHS)
_BRANCHES = ("anyOf", "oneOf", "allOf", "prefixItems")
_DEFINITIONS = ("$defs", "definitions", "patternProperties")
# A template may mistake a parameter with one of these names for the keyword.
_KEYWORDS = ("description", "type", "properties", "required", "nullable", "items", "title", "enum")


class _Fit(NamedTuple):
    """It names parameters by their place, since escaping may change their names."""

    plainness: int  # an index into _PLAINER
    cut: frozenset[int] = frozenset()  # the parameters of which something is not shown
    undescribed: frozenset[int] = frozenset()  # those of them whose description is not
    rest_cut: bool = False  # something beside the properties, such as $defs


class ToolFitter:
    """Any thread may use it."""

    def __init__(self, render: Callable[[Mapping[str, Any]], str]) -> None:
        """`render` gives a prompt that has just this tool, or no text if the template fails."""
        self._render = render
        self._fits: dict[bytes, _Fit | None] = {}

    def fit(self, tool: Mapping[str, Any]) -> Mapping[str, Any]:
        key = hashlib.sha256(repr(tool).encode()).digest()
        try:
            fit = self._fits[key]
        except KeyError:
            if len(self._fits) >= _MAX_REMEMBERED:
                self._fits.clear()
            fit = self._fits[key] = self._try(tool)
        return tool if fit is None else _fitted(_function(tool), fit)

    def _try(self, tool: Mapping[str, Any]) -> _Fit | None:
        """None if the tool is best left as it is."""
        function = _function(tool)
        marked = _Marker(not self._shows_type_lists).function(function)
        as_given = {**tool, "function": marked} if "function" in tool else marked
        if self._render(tool) and _sentinels(marked) <= _sentinels(self._render(as_given)):
            return None
        for plainness in range(len(_PLAINER)):
            if self._render(_fitted(function, _Fit(plainness))):
                return self._find_cuts(function, plainness)
        return None

    def _find_cuts(self, function: Schema, plainness: int) -> _Fit:
        marked = _Marker(plainness > 0 or not self._shows_type_lists).function(function)
        shown = _sentinels(self._render(_fitted(marked, _Fit(plainness))))
        parameters = _object(marked.get("parameters"))
        rest_cut = not _sentinels(_without(parameters, "properties", "required")) <= shown
        cut, undescribed = set(), set()
        for place, (name, schema) in enumerate(_object(parameters.get("properties")).items()):
            refers = rest_cut and "$ref" in repr(schema)
            retyped = plainness > 0 and _type(schema, parameters) is None
            if refers or retyped or not _sentinels([name, schema]) <= shown:
                cut.add(place)
            if not _sentinels(_object(schema).get("description")) <= shown:
                undescribed.add(place)
        return _Fit(plainness, frozenset(cut), frozenset(undescribed), rest_cut)

    @cached_property
    def _shows_type_lists(self) -> bool:
        def rendered(*types: str) -> str:
            parameters = {"properties": {"key": {"type": list(types)}}}
            return self._render(_fitted({"name": "tool", "parameters": parameters}, _Fit(0)))

        return rendered("string", "integer") != rendered("string", "boolean")


class _Marker:
    """Copies a function, with a sentinel for each thing that a model should get to see."""

    def __init__(self, loses_type_lists: bool) -> None:
        self._numbers = count(7391_0000000)
        self._loses_type_lists = loses_type_lists

    def function(self, function: Schema) -> Schema:
        marked = function | {
            key: self._value(function[key]) for key in ("name", "description") if key in function
        }
        if parameters := _object(function.get("parameters")):
            repeats = parameters.get("description") == function.get("description")
            shown = _without(parameters, "description") if repeats else parameters
            marked["parameters"] = self._schema(shown)
        return marked

    def _value(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._value, value))
        if isinstance(value, str) and value:
            return f"z{next(self._numbers)}"
        return next(self._numbers) if type(value) in (int, float) else value

    def _schema(self, schema: Any, must_show: bool = False) -> Any:
        if not isinstance(schema, dict):
            return schema
        marked = schema | {key: self._value(schema[key]) for key in _VALUES if key in schema}
        if must_show:
            marked["description"] = self._value("something")
        if self._loses_type_lists and isinstance(schema.get("type"), list):
            marked["types"] = self._value("which only a template that dumps the schema shows")
        for key, value in schema.items():
            if key in _BRANCHES or (key == "items" and isinstance(value, list)):
                marked[key] = [self._schema(each, True) for each in _list(value)]
            elif key in ("items", "additionalProperties", "not"):
                marked[key] = self._schema(value, key != "items")
            elif key in _DEFINITIONS:
                marked[key] = {name: self._schema(s, True) for name, s in _object(value).items()}
        if properties := _object(schema.get("properties")):
            names = {n: n if n in _KEYWORDS else self._value(f"{n} ") for n in properties}
            marked["properties"] = {
                names[name]: self._schema(each, name in _KEYWORDS)
                for name, each in properties.items()
            }
            if "required" in schema:
                marked["required"] = [names.get(str(n), n) for n in _list(schema["required"])]
        return marked


def _sentinels(value: Any) -> set[str]:
    return set(_SENTINEL.findall(str(value)))


def _fitted(function: Schema, fit: _Fit) -> Schema:
    """A definition with every field that templates take for granted."""
    parameters = _object(function.get("parameters"))
    properties = _object(parameters.get("properties"))
    missing = _without(parameters, "properties", "required", "type") if fit.rest_cut else {}
    if fit.cut:
        missing["properties"] = {
            name: schema if place in fit.undescribed else _without(schema, "description")
            for place, (name, schema) in enumerate(properties.items())
            if place in fit.cut
        }
    plainer = _PLAINER[fit.plainness]
    kept = {
        name: plain
        for name, schema in properties.items()
        if (plain := plainer(_object(schema), parameters)) is not None
    }
    required = _list(parameters.get("required"))
    if required and len(kept) < len(properties):
        missing["required"], required = required, []
    description = str(function.get("description") or "")
    if missing:
        note = _NOTE + json.dumps(missing, ensure_ascii=False, default=str)
        description = f"{description} {note}" if description else note
    shown = (parameters if fit.plainness == 0 else {}) | {"type": "object", "properties": kept}
    complete = {"description": description, "parameters": shown | {"required": required}}
    return {"type": "function", "function": _without(function, "type") | complete}


def _completed(schema: Schema, root: Schema) -> Schema:
    kind = _type(schema, root)
    if kind and "type" not in schema:
        schema = ({"properties": {}} if kind == "object" else {}) | schema | {"type": kind}
    return schema | {"description": str(schema.get("description") or "")}


def _flattened(schema: Schema, root: Schema) -> Schema:
    kind = _type(schema, root) or "string"
    flat: Schema = {"type": kind, "description": str(schema.get("description") or "")}
    if kind == "array":
        flat["items"] = {"type": _type(schema.get("items"), root) or "object"}
    if (values := _list(schema.get("enum"))) and all(isinstance(each, str) for each in values):
        flat["enum"] = values
    return flat


# Ever plainer forms of a parameter. The last leaves all of them to the description.
_PLAINER: tuple[Callable[[Schema, Schema], Schema | None], ...] = (
    _completed,
    _flattened,
    lambda schema, root: None,
)


def _type(schema: Any, root: Schema) -> str | None:
    """The one type that it has beside null, if that is plain to see."""
    schema = _object(schema)
    kinds: set[str] = set()
    branches = _list(schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"))
    for each in map(_object, branches or [schema]):
        if isinstance(reference := each.get("$ref"), str):
            *_, section, name = ["", *reference.split("/")]
            each = _object(_object(root.get(section)).get(name))
        kinds.update(map(str, _list(each.get("type")) or [each.get("type", "")]))
    kinds.discard("null")
    return kinds.pop() or None if len(kinds) == 1 else None


def _function(tool: Mapping[str, Any]) -> Schema:
    return _object(tool.get("function", tool))


def _object(value: Any) -> Schema:
    return value if isinstance(value, dict) else {}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _without(schema: Any, *keys: str) -> Any:
    if not isinstance(schema, dict):
        return schema
    return {key: value for key, value in schema.items() if key not in keys}
