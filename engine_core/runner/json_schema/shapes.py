"""Sets of JSON values of one type, which a grammar can spell directly, and their intersections.

What an array or an object holds is given as `Terms`, which the solver expands only when asked. That
is what lets a schema refer to itself.
"""

import enum
import math
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import NamedTuple, TypeVar

from engine_core.runner.json_schema.patterns import Pattern
from engine_core.runner.json_schema.validator import has_format

T = TypeVar("T")


class Term(NamedTuple):
    schema: int  # its id
    holds: bool  # if not, the term is every value that the schema refuses


Terms = tuple[Term, ...]
"""The values that are in all of them."""

ANYTHING: Terms = ()
NOTHING: Terms = (Term(id(False), True),)


def both(first: Terms, second: Terms) -> Terms:
    if not first or not second:
        return first or second
    if NOTHING in (first, second) or any((each[0], not each[1]) in first for each in second):
        return NOTHING
    return _joined(first, second)


class Word(enum.Enum):
    """Python's own True and False would equal 1 and 0."""

    NULL = "null"
    TRUE = "true"
    FALSE = "false"


Scalar = Word | Fraction | str


@dataclass(frozen=True)
class Constants:
    values: tuple[Scalar, ...]


class Bound(NamedTuple):
    value: Fraction
    exclusive: bool = False


@dataclass(frozen=True)
class Number:
    low: Bound | None = None
    high: Bound | None = None
    step: Fraction | None = None  # it is a multiple of this, which is 1 for an integer
    fractional: bool = False  # it is no integer
    excluded: tuple[Fraction, ...] = ()

    def admits(self, value: Scalar) -> bool:
        if not isinstance(value, Fraction) or value in self.excluded:
            return False
        low, high = self.low, self.high
        return not (
            (low and (value < low.value or (value, True) == low))
            or (high and (value > high.value or (value, True) == high))
            or (self.step and value % self.step)
            or (self.fractional and value.denominator == 1)
        )

    def meet(self, other: "Number") -> "Number | None":
        lows, highs = filter(None, (self.low, other.low)), filter(None, (self.high, other.high))
        low = max(lows, default=None)
        high = min(highs, key=lambda bound: (bound.value, not bound.exclusive), default=None)
        step = self.step or other.step
        if self.step and other.step:
            step = self.step * (self.step / other.step).denominator  # the least common multiple
        fractional = self.fractional or other.fractional
        if step and low:
            below = math.floor(low.value / step) * step
            low = Bound(below if (below, False) == low else below + step)
        if step and high:
            above = math.ceil(high.value / step) * step
            high = Bound(above if (above, False) == high else above - step)
        met = Number(low, high, step, fractional, _joined(self.excluded, other.excluded))
        if low and high and low.value >= high.value and not met.admits(low.value):
            return None
        return None if fractional and step and step.denominator == 1 else met


@dataclass(frozen=True)
class String:
    least: int = 0
    most: float = math.inf
    patterns: tuple[tuple[Pattern, bool], ...] = ()  # each with whether it must match or must not
    formats: tuple[tuple[str, bool], ...] = ()
    excluded: tuple[str, ...] = ()

    def admits(self, value: Scalar) -> bool:
        return (
            isinstance(value, str)
            and self.least <= len(value) <= self.most
            and value not in self.excluded
            and all(pattern.is_in(value) == wanted for pattern, wanted in self.patterns)
            and all(has_format(name, value) == wanted for name, wanted in self.formats)
        )

    def meet(self, other: "String") -> "String | None":
        met = String(
            max(self.least, other.least),
            min(self.most, other.most),
            _joined(self.patterns, other.patterns),
            _joined(self.formats, other.formats),
            _joined(self.excluded, other.excluded),
        )
        rules = (*met.patterns, *met.formats)
        contradicts = any((rule, not wanted) in rules for rule, wanted in rules)
        return None if contradicts or met.least > met.most else met


@dataclass(frozen=True)
class Array:
    prefix: tuple[Terms, ...] = ()
    rest: Terms = ANYTHING
    least: int = 0
    most: float = math.inf
    unique: bool = False
    some: tuple[tuple[int, Terms], ...] = ()  # for each, an item from that index on is in the terms

    def item(self, index: int) -> Terms:
        return self.prefix[index] if index < len(self.prefix) else self.rest

    def meet(self, other: "Array") -> "Array | None":
        length = max(len(self.prefix), len(other.prefix))
        met = Array(
            tuple(both(self.item(index), other.item(index)) for index in range(length)),
            both(self.rest, other.rest),
            max(self.least, other.least),
            min(self.most, other.most),
            self.unique or other.unique,
            _joined(self.some, other.some),
        )
        return met if met.least <= met.most else None


@dataclass(frozen=True, eq=False)
class Members:
    """One schema's `properties`, `patternProperties` and `additionalProperties`."""

    named: dict[str, Terms] = field(default_factory=dict)
    patterned: dict[Pattern, Terms] = field(default_factory=dict)
    others: Terms = ANYTHING

    def applying(self, name: str) -> list[Terms]:
        found = [terms for pattern, terms in self.patterned.items() if pattern.is_in(name)]
        return [self.named[name], *found] if name in self.named else found or [self.others]


@dataclass(frozen=True)
class Object:
    members: tuple[Members, ...] = ()  # all of them apply
    required: tuple[str, ...] = ()
    keys: Terms = ANYTHING
    least: int = 0
    most: float = math.inf
    some: tuple[Members, ...] = ()  # for each, a member is in the terms that it has for that key
    needs_unnamed: bool = False  # it has a key that is not among `names`

    @property
    def names(self) -> tuple[str, ...]:
        """The keys that its schemas spell out, in the order that they are written in."""
        return _joined(tuple(name for each in self.members for name in each.named), self.required)

    def value(self, name: str) -> Terms:
        terms = ANYTHING
        for members in self.members:
            for each in members.applying(name):
                terms = both(terms, each)
        return terms

    def having(self, name: str, terms: Terms = ANYTHING) -> "Object":
        members = (*self.members, Members({name: terms})) if terms else self.members
        return replace(self, members=members, required=_joined(self.required, (name,)))

    def meet(self, other: "Object") -> "Object | None":
        met = Object(
            _joined(self.members, other.members),
            _joined(self.required, other.required),
            both(self.keys, other.keys),
            max(self.least, other.least),
            min(self.most, other.most),
            _joined(self.some, other.some),
        )
        return met if max(met.least, len(met.required)) <= met.most else None


Shape = Constants | Number | String | Array | Object

EVERY_SHAPE: list[Shape] = [Constants(tuple(Word)), Number(), String(), Array(), Object()]


def meet(first: Shape, second: Shape) -> Shape | None:
    """Their intersection, or None if it is plainly empty."""
    match first, second:
        case Constants(values), Constants(others):
            kept = tuple(filter(set(others).__contains__, values))
        case (Constants(values), Number() | String() as other) | (
            Number() | String() as other,
            Constants(values),
        ):
            kept = tuple(filter(other.admits, values))
        case _:
            return first.meet(second) if type(first) is type(second) else None  # type: ignore[union-attr,arg-type]
    return Constants(kept) if kept else None


def union(shapes: list[Shape]) -> list[Shape]:
    """The same values, with no shape twice and all constants in one."""
    values = tuple(value for each in shapes if isinstance(each, Constants) for value in each.values)
    others = dict.fromkeys(each for each in shapes if not isinstance(each, Constants))
    return [Constants(_joined(values, ())), *others] if values else list(others)


def _joined(first: tuple[T, ...], second: tuple[T, ...]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(first + second))
