"""Judges a finished value against all of its schema, whatever the grammar could enforce."""

import functools
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import jsonschema_rs

from engine_core.runner.json_schema.document import Document, Schema, parse_json, pointer
from engine_core.runner.json_schema.formats import VERSIONED_UUIDS
from engine_core.runner.json_schema.patterns import REGEX_OPTIONS


class _Repeated(dict[str, Any]):
    """An object that was written with one key twice. Readers differ on which value counts."""

    key: str


class Validator:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._validator = _build(document.whole())

    def fault(self, text: str) -> str | None:
        """What is wrong with a value, in words that go on from "The output"."""
        try:
            value = parse_json(text, object_pairs_hook=_object)
        except ValueError as error:
            return f"is not JSON: {error}"
        if repeated := _repeated_key(value, ""):
            return f"has the key {repeated:.200} twice"
        try:
            self._validator.validate(value)
        except jsonschema_rs.ValidationError as error:
            keyword, place = self._document.locate(error.schema_path)
            where = f"its value at {pointer(*error.instance_path)}" if error.instance_path else "it"
            return f"breaks its schema: {where:.200} does not meet `{keyword}` at {place:.200}"
        return None


def has_format(name: str, text: str) -> bool:
    return _format_validator(name).is_valid(text)


@functools.cache
def _format_validator(name: str) -> jsonschema_rs.Validator:
    return _build({"format": name})


def _build(schema: Schema) -> jsonschema_rs.Validator:
    return jsonschema_rs.Draft202012Validator(
        schema,
        formats={name: _matcher(regex) for name, regex in VERSIONED_UUIDS.items()},
        validate_formats=True,
        pattern_options=REGEX_OPTIONS,
        offline=True,
    )


def _matcher(regex: str) -> Callable[[str], bool]:
    return lambda text: bool(re.fullmatch(regex, text))


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) == len(pairs):
        return members
    repeated = _Repeated(members)
    [(repeated.key, _)] = Counter(key for key, _ in pairs).most_common(1)
    return repeated


def _repeated_key(value: Any, place: str) -> str | None:
    if isinstance(value, _Repeated):
        return place + pointer(value.key)
    for step, each in value.items() if isinstance(value, dict) else enumerate(_items(value)):
        if isinstance(each, dict | list) and (found := _repeated_key(each, place + pointer(step))):
            return found
    return None


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
