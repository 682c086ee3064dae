"""From a call's arguments as a model writes them, in any `ArgumentSyntax`, to JSON.

The JSON is passed on as the arguments arrive, and numbers keep their digits. A frontend streams
it, and a core checks it against the tool's schema.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from engine_core.proto.cursor import Cursor, Parser, Sink, compiled
from engine_core.proto.limits import MAX_JSON_DEPTH
from engine_core.proto.reply_format import SPACE, ArgumentSyntax, before_text, pattern

_WORDS = {
    "true": "true",
    "false": "false",
    "null": "null",
    "True": "true",
    "False": "false",
    "None": "null",
}
_NUMBER = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?"
_SCALARS = {"null": "null|None", "boolean": "[Tt]rue|[Ff]alse", "number": _NUMBER}
_TYPES = frozenset({*_SCALARS, "string", "array", "object"})
_BARE_KEY = r"""[^\s=:,(){}\[\]"'<][^\n=:,(){}]{0,255}"""

_HEX = "[0-9a-fA-F]"
_ESCAPE = rf"\\(?:u[dD][89abAB]{_HEX}{{2}}\\u{_HEX}{{4}}|u{_HEX}{{4}}|x{_HEX}{{2}}|.)"
_CLOSINGS = {"{": "}", "[": "]", "(": ")"}

_TYPE_KEYWORDS = frozenset({"type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"})
_MAX_SCHEMAS_SEEN = 256


class MalformedError(ValueError):
    """The arguments cannot be read past the cursor, or the text has ended inside them."""


def to_json(text: str, syntax: ArgumentSyntax, schema: Any) -> str:
    """Arguments that are whole. It raises `MalformedError`."""
    cursor, pieces = Cursor(), list[str]()
    parser = ArgumentReader(cursor, syntax, pieces.append).arguments(schema, "")
    cursor.feed(text, parser)
    cursor.end(parser)
    return "".join(pieces)


class ArgumentReader:
    def __init__(self, cursor: Cursor, syntax: ArgumentSyntax, write: Sink) -> None:
        self._cursor, self._syntax, self._write = cursor, syntax, write
        quotes = [re.escape(syntax.quote)] if syntax.quote else []
        self._quote = "|".join([*quotes, '"""', "'''", '"', "'"])

    def arguments(self, schema: Any, tail: str) -> Parser[None]:
        """`tail` is a regex for the start of what follows them."""
        if self._syntax.notation != "json":
            yield from self._members(schema, tail)
        elif (yield from self._cursor.peek(compiled(f'{SPACE}"'))):
            # As OpenAI's API has them, which some models learnt from.
            self._write(json.loads((yield from self.whole_literal())) or "{}")
        else:
            yield from self._literal(0)

    def whole_literal(self) -> Parser[str]:
        """One value's JSON, which is returned and not passed on."""
        pieces: list[str] = []
        yield from ArgumentReader(self._cursor, self._syntax, pieces.append)._literal(0)
        return "".join(pieces)

    def _members(self, schema: Any, tail: str) -> Parser[None]:
        cursor, syntax = self._cursor, self._syntax
        member = compiled(_member_pattern(syntax))
        self._write("{")
        comma = ""
        while found := (yield from cursor.take(member)):
            self._write(f"{comma}{_to_json(key := found['key'].strip())}: ")
            comma = ", "
            if syntax.notation != "tags":
                yield from self._literal(1)
            elif syntax.before_string:
                yield from self._tagged({"string"} if found["string"] else _TYPES, tail)
            else:
                yield from self._tagged(_types_of(key, schema), tail)
            yield from cursor.take(compiled(SPACE + pattern(syntax.after_value.strip())))
        yield from cursor.take(compiled(f"{SPACE},"))
        if cursor.cut_short and not (yield from cursor.peek(compiled(SPACE + tail))):
            raise MalformedError  # closing the object would pass it off as whole
        self._write("}")

    def _tagged(self, types: set[str] | frozenset[str], tail: str) -> Parser[None]:
        """Between tags nothing tells 2 from "2" but the schema. What can be another type is."""
        cursor, syntax = self._cursor, self._syntax
        closing = syntax.after_value.strip()
        # A string may hold its own closing tag, unless what comes after a value follows that.
        follows = "|".join(filter(None, [pattern(syntax.before_key), tail, r"\Z"]))
        end = rf"{pattern(closing)}{SPACE}(?:{pattern(syntax.between)}{SPACE})?(?:{follows})"
        own_space = syntax.after_value[: syntax.after_value.index(closing)]
        string_end = compiled(f"(?:{re.escape(own_space)})?{end}")
        scalars = "|".join(_SCALARS[each] for each in _SCALARS if each in types)
        brackets = "{" * ("object" in types) + r"\[" * ("array" in types)
        if scalars and (yield from cursor.peek(compiled(f"{SPACE}(?:{scalars}){SPACE}{end}"))):
            yield from self._literal(1)
        elif not brackets or not (yield from cursor.peek(compiled(f"{SPACE}[{brackets}]"))):
            self._write('"')
            if not (yield from cursor.until(string_end, self._write_text)):
                raise MalformedError
            self._write('"')
        elif "string" not in types:
            yield from self._literal(1)
        elif value := (yield from cursor.attempt(self._literal_before(end))):
            self._write(value)
        else:
            yield from self._tagged({"string"}, tail)

    def _literal_before(self, end: str) -> Parser[str | None]:
        try:
            value = yield from self.whole_literal()
        except MalformedError:
            return None
        return value if (yield from self._cursor.peek(compiled(SPACE + end))) else None

    def _literal(self, depth: int) -> Parser[None]:
        """A value in JSON or in Python, or with bare keys and the syntax's own quotes."""
        start = f"(?P<quote>{self._quote})|(?P<bracket>[{{[(])|{_NUMBER}|{'|'.join(_WORDS)}"
        found = yield from self._cursor.take(compiled(f"{SPACE}({start})"))
        if not found or depth > MAX_JSON_DEPTH:
            raise MalformedError
        if found["quote"]:
            yield from self._string(found["quote"])
        elif found["bracket"]:
            yield from self._container(found["bracket"], depth + 1)
        else:
            self._write(_WORDS.get(found[1], found[1]))

    def _container(self, bracket: str, depth: int) -> Parser[None]:
        cursor, is_object = self._cursor, bracket == "{"
        closing = compiled(rf"{SPACE}(?:,{SPACE})?\{_CLOSINGS[bracket]}")
        self._write("{" if is_object else "[")
        is_first = True
        while not (yield from cursor.take(closing)):
            if not is_first:
                yield from self._expect(",", ", ")
            is_first = False
            if is_object:
                yield from self._key()
                yield from self._expect(":", ": ")
            yield from self._literal(depth)
        self._write("}" if is_object else "]")

    def _key(self) -> Parser[None]:
        found = yield from self._cursor.take(compiled(f"{SPACE}(?:({self._quote})|({_BARE_KEY}))"))
        if not found:
            raise MalformedError
        if found[1]:
            yield from self._string(found[1])
        else:
            self._write(_to_json(found[2].strip()))

    def _expect(self, sign: str, written: str) -> Parser[None]:
        if not (yield from self._cursor.take(compiled(f"{SPACE}{sign}"))):
            raise MalformedError
        self._write(written)

    def _string(self, quote: str) -> Parser[None]:
        is_raw = quote == self._syntax.quote
        special = compiled(re.escape(quote) + ("" if is_raw else f"|{_ESCAPE}"))
        self._write('"')
        while (yield from self._cursor.until(special, self._write_text)):
            found = yield from self._cursor.take(special)
            if found and found[0] != quote:
                self._write_text(_unescaped(found[0]))
            else:
                self._write('"')
                return
        raise MalformedError

    def _write_text(self, text: str) -> None:
        self._write(_to_json(text)[1:-1])


def _member_pattern(syntax: ArgumentSyntax) -> str:
    """From the end of one member to the start of the next one's value."""
    if syntax.notation == "tags":
        key = rf"[^\n{re.escape(syntax.before_value.strip()[:1])}]{{1,256}}"
        before = before_text(syntax.before_value)
        if syntax.before_string:
            before = f"(?:(?P<string>{before_text(syntax.before_string)})|{before})"
    else:
        key, before = _BARE_KEY, pattern(syntax.before_value)
    between = pattern(syntax.between.strip())
    return f"{SPACE}(?:{between}{SPACE})?{pattern(syntax.before_key)}(?P<key>{key}){before}"


def _unescaped(escape: str) -> str:
    """An escape that means nothing, such as a regex's `\\d`, stays as it was written."""
    if escape == r"\'":
        return "'"
    try:
        text: str = json.loads('"' + escape.replace(r"\x", r"\u00") + '"')
    except ValueError:
        return escape
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _to_json(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _types_of(key: str, root: Any) -> set[str] | frozenset[str]:
    """The JSON types that a tool's schema names for one parameter, or all if it names none."""
    types: set[str] = set()
    for holder in _branches(root, root):
        properties = holder.get("properties")
        listed = properties if isinstance(properties, dict) else {}
        for schema in _branches(listed.get(key, holder.get("additionalProperties")), root):
            values = [schema["const"]] if "const" in schema else schema.get("enum")
            if isinstance(values, list):
                types.update(map(_type_of, values))
            elif named := schema.get("type"):
                types.update(map(str, named if isinstance(named, list) else [named]))
            elif not all(map(_names_types, _options(schema, "anyOf", "oneOf"))):
                return _TYPES  # as for Python's `Any | None`
    return {"number" if each == "integer" else each for each in types} & _TYPES or _TYPES


def _names_types(schema: Any) -> bool:
    return isinstance(schema, dict) and not _TYPE_KEYWORDS.isdisjoint(schema)


def _options(schema: dict[str, Any], *keywords: str) -> list[Any]:
    lists = (each for each in map(schema.get, keywords) if isinstance(each, list))
    return [option for each in lists for option in each]


def _branches(schema: Any, root: Any) -> Iterator[dict[str, Any]]:
    """A schema, and those that it refers to or chooses among."""
    unseen = [schema]
    for _ in range(_MAX_SCHEMAS_SEEN):  # references may form a loop
        if not unseen:
            return
        if isinstance(schema := unseen.pop(), dict):
            yield schema
            unseen += _options(schema, "anyOf", "oneOf", "allOf")
            if isinstance(reference := schema.get("$ref"), str):
                target = root
                for step in reference.split("/")[1:]:
                    target = target.get(step) if isinstance(target, dict) else None
                unseen.append(target)


def _type_of(value: Any) -> str:
    names = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
    return names.get(type(value), "number")
