"""Reads a request's JSON. What it returns is shallow enough to recurse into, and can be encoded
again: it has no NaN, no infinity and no lone surrogate."""

import json
import re
from typing import Any, TypeVar

import msgspec

from engine_core.proto import checks
from engine_core.proto.errors import InvalidRequestError
from engine_core.proto.limits import MAX_JSON_DEPTH

MAX_BRACKETS = 2**20
"""The parser holds the GIL, and would take seconds over millions of empty lists."""

Body = dict[str, Any]
S = TypeVar("S", bound=msgspec.Struct)


def read_body(raw: bytes) -> Body:
    if (count := raw.count(b"[") + raw.count(b"{")) > MAX_BRACKETS:
        message = f"The request has {count} opening brackets; the limit is {MAX_BRACKETS}."
        raise InvalidRequestError(message)
    return checked_body(parse_object(raw, "The request"))


def parse_object(raw: bytes | str, what: str) -> Body:
    # Python's parser admits NaN and lone surrogates, so they can be refused by field name.
    try:
        value = json.loads(raw)
    except RecursionError:
        raise InvalidRequestError(f"{what} is nested more than {MAX_JSON_DEPTH} deep.") from None
    except ValueError as error:
        raise InvalidRequestError(f"{what} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise InvalidRequestError(f"{what} must be a JSON object.")
    return value


def checked_body(body: Body) -> Body:
    """Without its nulls, which mean "unset"."""
    for name, value in body.items():
        checks.json_value(checks.text("A field's name", name)[:100], value)
    return {name: value for name, value in body.items() if value is not None}


def convert(value: Body, struct: type[S], field: str | None = None, *, strict: bool = True) -> S:
    """`field` is where the value stands, if it is not the whole request. Unless `strict`, a
    number or a flag may come as text."""
    try:
        return msgspec.convert(value, struct, strict=strict)
    except msgspec.ValidationError as error:
        if isinstance(error.__cause__, InvalidRequestError):
            raise error.__cause__ from None
        problem, _, place = str(error).partition(" - at `$.")
        if not place and (missing := re.search(r"required field `(\w+)`", problem)):
            place = missing[1]
        param = ".".join(filter(None, (field, place.rstrip("`")))) or None
        raise InvalidRequestError(f"Bad {param or 'request'}: {problem[:200]}.", param) from None
