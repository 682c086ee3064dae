"""Strings and numbers as llguidance's terminals: regexes, with `&` for "and" and `~` for "not".

Each value has one spelling, or for a number a few plain ones. That is what makes "not" sound: a
key cannot get past a list of taken names by writing a letter as an escape.
"""

import functools
import json
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from engine_core.runner.json_schema.formats import FORMATS, PART_LENGTHS
from engine_core.runner.json_schema.patterns import (
    EVERY_CHAR,
    Anchor,
    Chars,
    Choice,
    Irregular,
    Lookahead,
    Node,
    Pattern,
    Repeat,
    read_pattern,
    regex_finds,
)
from engine_core.runner.json_schema.shapes import Bound, Number, Scalar, String, Word

UNREACHABLE = 2**20
"""No output is this long, so a limit above it needs no place in the grammar."""

MAX_DIVISOR = 4096
"""llguidance's work to follow a remainder grows with the divisor."""

LISTED_MULTIPLES = 1024

BYTES = LLTokenizer("byte")

# One byte's mask gets a small part of the work that a whole vocabulary's may take.
_PROBE_LIMITS = LLParserLimits(step_lexer_fuel=40_000)
# Every raw string takes work to set up, and all of a request's tools share one allowance.
_RAW_PROBE_LIMITS = LLParserLimits(initial_lexer_fuel=100_000, step_lexer_fuel=40_000)
_PROBED_BYTES = 6

_ESCAPED = '"\\' + "".join(map(chr, range(32)))
_CHAR = r'(?:[^"\\\x00-\x1f]|\\["\\bfnrt]|\\u00(?:0[0-7bef]|1[0-9a-f]))'
_RAW_CHAR = "(?s:.)"
_QUOTE = r'"\""'
_WHOLE = "(0|[1-9][0-9]*)"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def constant(value: Scalar) -> str:
    if isinstance(value, Fraction):
        return literal("-" * (value < 0) + ".".join(filter(None, _digits(value))))
    return literal(
        value.value if isinstance(value, Word) else json.dumps(value, ensure_ascii=False)
    )


BODY = "\0"
"""In the frame of a raw string, the place of its characters."""


@functools.lru_cache(1024)
def string(shape: String, frame: str | None = None) -> str | None:
    """As JSON writes it, or raw in a `frame`. None if no string fits. Rules that are too costly
    together are left to the validator."""

    def framed(shape: String, rules: list[tuple[Pattern, bool]]) -> str:
        body = _characters(shape, rules, raw=frame is not None)
        return frame.replace(BODY, body) if frame else f"{_QUOTE} {body} {_QUOTE}"

    formats = [(read_pattern(f"^(?:{FORMATS[name]})$"), wanted) for name, wanted in shape.formats]
    rules = sorted([*shape.patterns, *formats], key=lambda rule: not rule[1])
    for name, lengths in PART_LENGTHS.items():
        if shape == String(formats=((name, True),)):
            rules.append((read_pattern(lengths), True))
    while rules:
        for tried in (shape, replace(shape, least=0, most=math.inf)):
            if (can_start := _can_start(terminal := framed(tried, rules), bool(frame))) is not None:
                return terminal if can_start else None
        rules.pop()
    return None if shape.most == 0 and "" in shape.excluded else framed(shape, [])


def _characters(shape: String, rules: list[tuple[Pattern, bool]], raw: bool) -> str:
    parts = []
    most = shape.most if shape.most < UNREACHABLE else ""
    if shape.least or most != "" or not (rules and rules[0][1]):
        parts.append(f"/{_RAW_CHAR if raw else _CHAR}{{{shape.least},{most}}}/")
    for pattern, wanted in rules:
        regex, exact = _searching(pattern, raw)
        if wanted or exact:
            parts.append(f"({regex})" if wanted else f"~({regex})")
    if shape.excluded:
        spelled = (e if raw else json.dumps(e, ensure_ascii=False)[1:-1] for e in shape.excluded)
        parts.append(f"~({' | '.join(map(literal, spelled))})")
    return f"({' & '.join(parts)})"


@functools.lru_cache(1024)
def _can_start(terminal: str, raw: bool) -> bool | None:
    """Whether anything matches, or None if llguidance cannot afford to follow it."""
    limits = _RAW_PROBE_LIMITS if raw else _PROBE_LIMITS
    matcher = LLMatcher(BYTES, f"start: T\nT: {terminal}", log_level=0, limits=limits)
    for _ in range(_PROBED_BYTES):
        allowed = int.from_bytes(matcher.compute_bitmask(), "little")
        if matcher.is_stopped():
            break
        matcher.consume_token((allowed % 2**128 or allowed).bit_length() - 1)
    if matcher.is_error():
        return False if "NoExtension" in matcher.get_error() else None
    return True


@functools.lru_cache(1024)
def _searching(pattern: Pattern, raw: bool) -> tuple[str, bool]:
    """The texts that hold a match, and whether that is exact. If not, it is more than those."""
    writer = _PatternWriter(raw)
    return writer.search([pattern.tree]), writer.exact


class _PatternWriter:
    """Writes a pattern for text that is raw, or as JSON spells it. A lookahead becomes an "and"
    with all that follows it, so each part is written together with the rest of the text."""

    def __init__(self, raw: bool) -> None:
        self.exact = True
        self._raw = raw
        self._anything = f"{_RAW_CHAR if raw else _CHAR}*"

    def search(self, nodes: Sequence[Node]) -> str:
        match nodes:
            case [Anchor(at_start=True), *_]:
                return self._onward(nodes, at_start=True)
            case [Choice(options) as first, *rest] if _asserts(first):
                return " | ".join(f"({self.search([*option, *rest])})" for option in options)
            case [Lookahead(), *_] if Anchor(at_start=True) in nodes:
                return self._onward(nodes, at_start=True)
        return f"/{self._anything}/ {self._onward(nodes, at_start=False)}"

    def _onward(self, nodes: Sequence[Node], at_start: bool) -> str:
        """From these nodes to the end of the text."""
        count = next((at for at, node in enumerate(nodes) if _asserts(node)), len(nodes))
        if count:
            plain = "".join(map(self._regex, nodes[:count]))
            return f"/(?:{plain})/ {self._onward(nodes[count:], at_start=False)}"
        match nodes:
            case [Anchor(at_start=True), *rest]:
                self.exact &= at_start
                return self._onward(rest, at_start)
            case [Anchor(), *rest]:
                self.exact &= all(node == nodes[0] for node in rest)
                return '""'
            case [Choice(options), *rest]:
                return f"({' | '.join(self._onward([*each, *rest], at_start) for each in options)})"
            case [Repeat(node, 0, 1), *rest]:
                return self._onward([Choice(((node,), ())), *rest], at_start)
            case [Lookahead(node, wanted), *rest]:
                inner = _PatternWriter(self._raw)
                ahead, onward = inner._onward([node], at_start), self._onward(rest, at_start)
                self.exact &= inner.exact
                if wanted or inner.exact:
                    return f"(({onward}) & {'' if wanted else '~'}({ahead}))"
                return onward
        return f"/{self._anything}/"

    def _regex(self, node: Node) -> str:
        match node:
            case Chars(source):
                return source if self._raw else _as_json(source)
            case Choice(options):
                return f"(?:{'|'.join(''.join(map(self._regex, each)) for each in options)})"
            case Repeat(inner, least, most):
                return f"(?:{self._regex(inner)}){{{least},{'' if most is None else most}}}"
        self.exact = False
        return self._anything if node == Irregular(consumes=True) else ""


def _asserts(node: Node) -> bool:
    """Whether it has an anchor or a lookahead outside any loop."""
    match node:
        case Choice(options):
            return any(_asserts(each) for option in options for each in option)
        case Repeat(inner, 0, 1):
            return _asserts(inner)
    return isinstance(node, Anchor | Lookahead)


@functools.lru_cache(1024)
def _as_json(source: str) -> str:
    """From a regex for one character to one for its spelling inside a JSON string."""
    if source == EVERY_CHAR:
        return _CHAR
    escapes = [re.escape(json.dumps(c)[1:-1]) for c in _ESCAPED if regex_finds(source, c)]
    if not escapes:
        return source
    flags, members = ("i", source[4:-1]) if source.startswith("(?i:") else ("", source)
    unescaped = rf'(?{flags}:[[{members}]&&[^"\\\x00-\x1f]])'
    return f"(?:{'|'.join([unescaped, *escapes])})"


def number(shape: Number) -> str:
    """A terminal, or where the step has no short regex, a rule that starts with %json."""
    if shape == Number():
        return rf"/-?{_WHOLE}(\.[0-9]+)?([eE][+-]?[0-2]?[0-9]{{1,2}})?/"
    shape = _within_doubles(shape)
    syntax = rf"{_WHOLE}(\.[0-9]+)?"
    if shape.step:
        places = len(_digits(shape.step)[1])
        divisor = str(shape.step * 10**places)
        if divisor.rstrip("0") != "1":
            return _by_remainder(shape, places) or _first_multiples(shape)
        syntax = f"(0|[1-9][0-9]*{divisor[1:]})" + rf"(\.[0-9]{{1,{places}}})?" * bool(places)
    parts = [f"/-?{syntax}/", r"~/-0(\.0*)?/"]
    if shape.fractional:
        parts.append(r"/.*\..*[1-9].*/")
    if shape.low:
        parts.append(f"~({_below(shape.low.value, inclusive=shape.low.exclusive)})")
    if shape.high:
        parts.append(f"({_below(shape.high.value, inclusive=not shape.high.exclusive)})")
    parts += (f"~/{'-' * (value < 0)}{_same_size(value)}/" for value in shape.excluded)
    return " & ".join(parts)


def _within_doubles(shape: Number) -> Number:
    """Most readers take 0.99999999999999999 as 1, so stop a double short of an exclusive bound."""

    def inward(bound: Bound | None, towards: float) -> Bound | None:
        if not bound or not bound.exclusive or not 0 < abs(bound.value) < 10**308:
            return bound
        return Bound(Fraction(repr(math.nextafter(bound.value, towards))))

    inner = Number(inward(shape.low, math.inf), inward(shape.high, -math.inf))
    return shape.meet(inner) or shape


def _by_remainder(shape: Number, places: int) -> str | None:
    """llguidance can follow a remainder, but it reads a schema's numbers as doubles."""
    assert shape.step
    limit = 10 ** (15 - places)
    beyond = (shape.low and shape.low.value >= limit) or (shape.high and shape.high.value <= -limit)
    if beyond or shape.step * 10**places > MAX_DIVISOR or places > 9:
        return None
    schema: dict[str, object] = {"type": "number" if places else "integer"}
    for keyword, bound in (("minimum", shape.low), ("maximum", shape.high)):
        if bound:
            schema[keyword] = float(max(-limit, min(bound.value, limit)))
    schema |= {"multipleOf": float(shape.step), "x-guidance": {"whitespace_flexible": False}}
    rule = f"%json {json.dumps(schema)}"
    return None if LLMatcher.validate_grammar(f"start: {rule}") else rule


def _first_multiples(shape: Number) -> str:
    """Those nearest to 0, for a step that no grammar can follow."""
    assert shape.step
    first = -LISTED_MULTIPLES // 2 * shape.step
    if shape.high:
        first = min(first, shape.high.value - (LISTED_MULTIPLES - 1) * shape.step)
    if shape.low:
        first = max(first, shape.low.value)
    multiples = (first + index * shape.step for index in range(LISTED_MULTIPLES))
    return " | ".join(map(constant, filter(shape.admits, multiples)))


def _below(bound: Fraction, inclusive: bool) -> str:
    """Among well-formed numbers, those that are less than a bound, or also equal to it."""
    sizes = _smaller_sizes(bound) + [_same_size(bound)] * (inclusive == (bound >= 0))
    if bound >= 0:
        return f"/{'|'.join(['-.*', *sizes])}/"
    return f"/-.*/ & ~/-({'|'.join(sizes)})/"


def _same_size(value: Fraction) -> str:
    whole, fraction = _digits(value)
    return rf"{whole}\.{fraction}0*" if fraction else rf"{whole}(\.0+)?"


def _smaller_sizes(value: Fraction) -> list[str]:
    """Regexes for the unsigned numbers that are nearer to 0: shorter, or lower at some digit."""
    whole, fraction = _digits(value)
    wholes = [f"[0-9]{{1,{len(whole) - 1}}}"] if len(whole) > 1 else []
    wholes += (
        f"{whole[:at]}[0-{int(digit) - 1}][0-9]{{{len(whole) - at - 1}}}"
        for at, digit in enumerate(whole)
        if digit != "0"
    )
    sizes = [rf"({'|'.join(wholes)})(\..*)?"] if wholes else []
    for at, digit in enumerate(fraction):
        if digit != "0":
            sizes.append(rf"{whole}\.{fraction[:at]}[0-{int(digit) - 1}].*")
            sizes.append(_same_size(Fraction(f"{whole}.{fraction[:at]}0")))
    return sizes


def _digits(value: Fraction) -> tuple[str, str]:
    """Before and after the point, without the sign. It was written as a decimal, so they end."""
    whole, rest = divmod(abs(value), 1)
    places = rest.denominator.bit_length()
    return str(whole), f"{int(rest * 10**places):0{places}}".rstrip("0")
