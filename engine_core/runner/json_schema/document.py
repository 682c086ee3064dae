"""Reads a schema of any draft into draft 2020-12, and remembers where each part was written.

Only what constrains a value is kept, and only what the root can reach. Every reference is resolved
here, within the schema, so nothing that reads the result can be made to fetch anything.
"""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, NoReturn
from urllib.parse import unquote, urldefrag, urljoin

from engine_core.runner.json_schema.formats import FORMATS
from engine_core.runner.json_schema.patterns import Pattern, read_pattern

Schema = dict[str, Any] | bool

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
MAX_DIGITS = 400
"""Before or after the point of a number in a schema. A double has up to 324."""

_ONE = {"additionalProperties", "contains", "else", "if", "items", "not", "propertyNames", "then"}
_ONE |= {"unevaluatedItems", "unevaluatedProperties"}
_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_MAPS = {"dependencies", "dependentRequired", "dependentSchemas", "patternProperties", "properties"}
_NAMING = {*_MAPS, "$defs", "definitions"}  # their keys are names, and not keywords
_BOUNDS = {"exclusiveMaximum", "exclusiveMinimum", "maximum", "minimum", "multipleOf"}
_COUNTS = {
    end + what for end in ("min", "max") for what in ("Contains", "Items", "Length", "Properties")
}
_VALUES = {"const", "default", "enum", "examples"}  # what they hold is not a schema
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_ROOT_URI = "file:///schema"  # only a base for relative ids, in a scheme that urljoin knows


class SchemaError(ValueError):
    """Its text goes on from "The schema", and names a keyword and its place."""


def parse_json(text: str, **options: Any) -> Any:
    """With every number exact."""
    return json.loads(text, parse_float=Decimal, parse_constant=_not_json, **options)


def pointer(*steps: str | int) -> str:
    return "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in steps)


class Document:
    def __init__(self, text: str) -> None:
        try:
            written = parse_json(text)
        except ValueError as error:
            raise SchemaError(f"is not JSON: {error}") from None
        self.patterns: dict[str, Pattern] = {}  # by source, as the schemas here have it
        self.tags: dict[int, str] = {}  # by a union's id, the property that names its branch
        self._origins: dict[int, tuple[str, Any]] = {}  # by a schema's id, its place and its text
        self._definitions: dict[str, Schema] = {}
        self._targets: dict[str, str] = {}  # the name of each place's definition
        self._unread: list[tuple[str, Any, str]] = []
        dialect = str(written.get("$schema")) if isinstance(written, dict) else ""
        self._has_prefix_items = not re.search("draft-0|2019-09", dialect)
        self._index = _Index(written, dialect)

        self.root = self._read(written, "#")
        while self._unread:
            name, target, place = self._unread.pop()
            self._definitions[name] = self._read(target, place)

    def whole(self) -> Schema:
        """The root with its definitions, for a validator."""
        return (
            self.root | {"$defs": self._definitions} if isinstance(self.root, dict) else self.root
        )

    def target(self, reference: str) -> Schema:
        return self._definitions[reference.removeprefix("#/$defs/")]

    def place(self, schema: Schema) -> str | None:
        origin = self._origins.get(id(schema))
        return origin and origin[0]

    def locate(self, path: list[str | int]) -> tuple[str, str]:
        """The keyword that a path into `whole` ends in, and its place, as they were written."""
        at: Any = self.whole()
        (place, written), rest = self._origins.get(id(self.root), ("#", {})), path
        for depth, step in enumerate(path[:-1], 1):
            at = at[int(step)] if isinstance(at, list) else at.get(str(step), {})
            if id(at) in self._origins:
                (place, written), rest = self._origins[id(at)], path[depth:]
        keyword = str(rest[0]) if rest else "false"
        if isinstance(written.get("items"), list):
            keyword = {"prefixItems": "items", "items": "additionalItems"}.get(keyword, keyword)
        return keyword, place

    def _read(self, written: Any, place: str) -> Schema:
        if isinstance(written, bool):
            return written
        if not isinstance(written, dict):
            raise SchemaError(f"must be an object or a boolean at {place}, not {_show(written)}")
        schema: dict[str, Any] = {}
        references = []
        for keyword, spelling, value in self._in_one_dialect(written):
            if keyword in _REFERENCES:
                references.append({"$ref": self._refer(written, keyword, place)})
                schema.setdefault("$ref", references[0]["$ref"])
            elif keyword == "const":
                schema[keyword] = _constant(value, keyword, place)
            elif (read := self._read_keyword(keyword, spelling, value, place)) is not None:
                schema[keyword] = read
        if references[1:]:
            schema["allOf"] = [*schema.get("allOf", []), *references[1:]]
        union = written.get("discriminator")
        if isinstance(union, dict) and isinstance(tag := union.get("propertyName"), str):
            self.tags[id(schema)] = tag
        self._origins[id(schema)] = place, written
        return schema

    def _in_one_dialect(self, written: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
        """Each keyword's name in draft 2020-12, its name as written, and its value."""
        names = {} if self._has_prefix_items else {"prefixItems": ""}
        if isinstance(written.get("items"), list):
            names = {"items": "prefixItems", "additionalItems": "items", "prefixItems": ""}
        for keyword, value in written.items():
            if keyword in ("exclusiveMinimum", "exclusiveMaximum") and isinstance(value, bool):
                bound = keyword.removeprefix("exclusive").lower()
                if value and bound in written:
                    yield keyword, bound, written[bound]
            else:
                yield names.get(keyword, keyword), keyword, value

    def _read_keyword(self, keyword: str, spelling: str, value: Any, place: str) -> Any:
        """None for one that constrains nothing."""
        inside = place + pointer(spelling)

        def expect(holds: object, wanted: str) -> None:
            if not holds:
                _refuse(spelling, place, f"must be {wanted}, not {_show(value)}")

        if keyword in _ONE:
            return self._read(value, inside)
        if keyword in _LISTS:
            expect(isinstance(value, list), "a list of schemas")
            schemas = [self._read(each, inside + pointer(at)) for at, each in enumerate(value)]
            return schemas or ([False] if keyword in ("anyOf", "oneOf") else None)
        if keyword in _MAPS:
            expect(isinstance(value, dict), "an object")
            return self._read_map(keyword, value, place)
        if keyword in _BOUNDS:
            expect(_is_number(value), "a number")
            expect(value or keyword != "multipleOf", "above 0")
            _constant(value, spelling, place)
            return value if keyword != "multipleOf" or value > 0 else -value
        if keyword in _COUNTS:
            expect(_is_number(value) and value >= 0, "a count")
            expect(_constant(value, keyword, place) == int(value), "a count")
            return min(int(value), 2**53)
        match keyword:
            case "type":
                names = value if isinstance(value, list) else [value]
                expect(names and all(name in TYPES for name in names), f"among {', '.join(TYPES)}")
                return list(dict.fromkeys(names))
            case "required":
                return _names(value, keyword, place)
            case "enum":
                expect(isinstance(value, list), "a list")
                return _constant(value, keyword, place)
            case "uniqueItems":
                expect(isinstance(value, bool), "true or false")
                return value or None
            case "pattern":
                expect(isinstance(value, str), "a string")
                return self._pattern(value, keyword, place)
            case "format" if isinstance(value, str) and value in FORMATS:
                return value
        return None

    def _read_map(self, keyword: str, written: dict[str, Any], place: str) -> dict[str, Any]:
        read: dict[str, Any] = {}
        for name, value in written.items():
            key = _constant(name, keyword, place)
            if keyword == "patternProperties":
                while (key := self._pattern(name, keyword, place)) in read:
                    name = f"(?:{name})"  # another spelling of the same regex
            lists = keyword == "dependencies" and isinstance(value, list)
            if lists or keyword == "dependentRequired":
                read[key] = _names(value, keyword, place)
            else:
                read[key] = self._read(value, place + pointer(keyword, name))
        return read

    def _pattern(self, text: str, keyword: str, place: str) -> str:
        try:
            pattern = read_pattern(text)
        except ValueError as error:
            _refuse(keyword, place, f"has the regex {_show(text)}, but {error}")
        self.patterns[pattern.source] = pattern
        return pattern.source

    def _refer(self, written: dict[str, Any], keyword: str, place: str) -> str:
        reference = written[keyword]
        if keyword != "$ref" and self._index.is_dynamic:
            _refuse(keyword, place, "has several anchors to choose from. Use $ref")
        found = self._index.find(written, reference) if isinstance(reference, str) else None
        if found is None:
            problem = f"is {_show(reference)}, which is not in the schema. Nothing is fetched"
            _refuse(keyword, place, f"{problem}, so put it under $defs")
        target, at = found
        if at not in self._targets:
            self._targets[at] = str(len(self._targets))
            self._unread.append((self._targets[at], target, at))
        return f"#/$defs/{self._targets[at]}"


class _Index:
    """What each URI within a schema names."""

    def __init__(self, root: Any, dialect: str) -> None:
        self.is_dynamic = False  # whether a dynamic reference's target depends on the way to it
        self._named: dict[str, tuple[Any, str]] = {_ROOT_URI: (root, "#")}
        self._bases: dict[int, str] = {}
        self._dynamic_anchors: set[str] = set()
        self._id_keyword = "id" if re.search("draft-0[34]", dialect) else "$id"
        self._ref_hides_id = "draft-0" in dialect
        # What an unknown keyword holds may be no schema, so its ids come after all others.
        self._unvisited = [(root, _ROOT_URI, "#")]
        for each in self._unvisited:
            self._visit(*each)

    def find(self, holder: dict[str, Any], reference: str) -> tuple[Any, str] | None:
        """Generators often give a part an id and still refer from the root: that is tried too."""
        base = self._bases.get(id(holder), _ROOT_URI)
        return self._lookup(base, reference) or self._lookup(_ROOT_URI, reference)

    def _lookup(self, base: str, reference: str) -> tuple[Any, str] | None:
        uri, fragment = _resolve(base, reference)
        if fragment and not fragment.startswith("/"):
            return self._named.get(f"{uri}#{fragment}")
        if uri not in self._named:
            return None
        at, place = self._named[uri]
        for escaped in unquote(fragment).split("/")[1:]:
            step = escaped.replace("~1", "/").replace("~0", "~")
            try:
                at = at[int(step) if isinstance(at, list) and step.isdecimal() else step]
            except (LookupError, TypeError):
                return None
            place += pointer(step)
        return at, place

    def _visit(self, at: Any, base: str, place: str) -> None:
        if isinstance(at, list):
            for index, each in enumerate(at):
                self._visit(each, base, f"{place}/{index}")
        if not isinstance(at, dict):
            return
        hidden = self._ref_hides_id and "$ref" in at and place != "#"
        if isinstance(name := at.get(self._id_keyword), str) and not hidden:
            base, anchor = _resolve(base, name)
            self._named.setdefault(f"{base}#{anchor}" if anchor else base, (at, place))
        for keyword in ("$anchor", "$dynamicAnchor", "$recursiveAnchor"):
            if anchor := str(at.get(keyword) or ""):
                self._named.setdefault(f"{base}#{anchor}", (at, place))
                if keyword != "$anchor":
                    self.is_dynamic |= anchor in self._dynamic_anchors
                    self._dynamic_anchors.add(anchor)
        self._bases[id(at)] = base
        for keyword, value in at.items():
            if isinstance(value, dict) and keyword in _NAMING:
                for name, each in value.items():
                    self._visit(each, base, place + pointer(keyword, name))
            elif keyword in _ONE or keyword in _LISTS:
                self._visit(value, base, place + pointer(keyword))
            elif isinstance(value, dict | list) and keyword not in _VALUES:
                self._unvisited.append((value, base, place + pointer(keyword)))


def _resolve(base: str, reference: str) -> tuple[str, str]:
    if reference.startswith("#"):
        return base, reference[1:]
    try:
        return urldefrag(urljoin(base, reference))
    except ValueError:  # it is no URI, and can only name itself
        return reference, ""


def _is_number(value: Any) -> bool:
    return isinstance(value, int | Decimal) and not isinstance(value, bool)


def _constant(value: Any, keyword: str, place: str) -> Any:
    """The value, if a grammar can spell it."""
    if isinstance(value, dict | list):
        for each in value.items() if isinstance(value, dict) else [value]:
            for part in each:
                _constant(part, keyword, place)
    elif isinstance(value, str) and re.search("[\ud800-\udfff]", value):
        _refuse(keyword, place, "has a lone surrogate")
    elif _is_number(value):
        _, digits, exponent = Decimal(value).as_tuple()
        if max(len(digits) + int(exponent), -int(exponent)) > MAX_DIGITS:
            _refuse(keyword, place, f"has a number of more than {MAX_DIGITS} digits")
    return value


def _names(value: Any, keyword: str, place: str) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
        _refuse(keyword, place, f"must list property names, not {_show(value)}")
    return list(dict.fromkeys(_constant(value, keyword, place)))


def _refuse(keyword: str, place: str, problem: str) -> NoReturn:
    raise SchemaError(f"has `{keyword}` at {place}, which {problem}")


def _show(value: Any) -> str:
    return f"{json.dumps(value, default=float):.80}"


def _not_json(word: str) -> NoReturn:
    raise ValueError(f"{word} is not a number")
