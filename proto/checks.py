"""Checks of single values. Each returns the value as a plain Python type, or refuses it by name.

msgspec checks types only while decoding, and callers in Python never decode, so these run on
both sides of the socket.
"""

import math
import operator
import reprlib
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, NoReturn

from engine_core.proto.errors import InvalidRequestError
from engine_core.proto.limits import MAX_JSON_DEPTH, MAX_PHRASE_CHARS

INT64_MAX = 2**63 - 1


def refuse(name: str, wanted: str, value: object) -> NoReturn:
    huge = isinstance(value, int) and value.bit_length() > 256  # repr() itself refuses those
    shown = "a huge integer" if huge else reprlib.repr(value)
    raise InvalidRequestError(f"{name} must be {wanted}, but got {shown}.", name)


def integer(name: str, value: Any, low: int, high: int = INT64_MAX) -> int:
    try:
        if not isinstance(value, bool) and low <= operator.index(value) <= high:
            return operator.index(value)
    except TypeError:
        pass
    refuse(name, f"an integer from {low} to {high}", value)


def number(name: str, value: Any, low: float, high: float, *, exclude_low: bool = False) -> float:
    # NaN fails every comparison, and the bounds are finite, so neither it nor infinity passes.
    floor = math.nextafter(low, math.inf) if exclude_low else low
    if isinstance(value, bool) or not isinstance(value, Real) or not floor <= value <= high:  # type: ignore[operator]
        span = f"above {low:g} and at most" if exclude_low else f"from {low:g} to"
        refuse(name, f"a number {span} {high:g}", value)
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        refuse(name, "true or false", value)
    return value


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        refuse(name, "a string", value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(
            f"{name} is not valid Unicode: it has a lone surrogate at index {error.start}.", name
        ) from None
    return str(value)


def phrase(name: str, value: Any) -> str:
    if not 1 <= len(text(name, value)) <= MAX_PHRASE_CHARS:
        refuse(name, f"a string of 1 to {MAX_PHRASE_CHARS} characters", value)
    return str(value)


def phrases(name: str, value: Any, most: int) -> list[str]:
    """One phrase, several, or None for none."""
    if value is None:
        return []
    if isinstance(value, str):
        value = [value]
    if not isinstance(value, list | tuple) or len(value) > most:
        refuse(name, f"a string or a list of at most {most} strings", value)
    return [phrase(name, item) for item in value]


def token_ids(name: str, value: Any) -> list[int]:
    """A copy as a list of ints. `within_vocabulary` checks their range."""
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        try:
            return list(map(operator.index, value))
        except TypeError:
            pass
    refuse(name, "a list of integer token ids", value)


def within_vocabulary(name: str, ids: Iterable[int], vocab_size: int) -> None:
    for extreme in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= extreme < vocab_size:
            refuse(name, f"token ids from 0 to {vocab_size - 1}", extreme)


def json_value(name: str, value: Any) -> None:
    """Parsed JSON must be shallow enough to recurse into, and fit to be encoded again."""
    level = [value]
    for _ in range(MAX_JSON_DEPTH):
        inner: list[Any] = []
        for each in level:
            kind = type(each)
            if kind is list:
                inner += each
            elif kind is dict:
                inner += each.keys()
                inner += each.values()
            elif kind is str and not each.isascii():
                text(name, each)
            elif kind is float and not math.isfinite(each):
                refuse(name, "finite", each)
        if not inner:
            return
        level = inner
    raise InvalidRequestError(f"{name} is nested more than {MAX_JSON_DEPTH} deep.", name)
