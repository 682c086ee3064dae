r"""A schema's regexes, read as JavaScript reads them: `\d` is ASCII, and `$` is only the very end.

Schemas are also written in Python and Rust, so their `(?i)`, `(?P<name>`, `\A`, `\Z` and
`[[:alpha:]]` are understood too. Each pattern becomes a tree for the grammar, and a regex in the
validator's own syntax that leaves nothing to interpretation.
"""

import functools
import re
from dataclasses import dataclass, field

import jsonschema_rs

REGEX_OPTIONS = jsonschema_rs.FancyRegexOptions(size_limit=2**27, syntax="engine")

EVERY_CHAR = r"[\x{0}-\x{10ffff}]"
_NO_CHAR = r"[^\x{0}-\x{10ffff}]"
_SETS = {
    "d": "0-9",
    "w": "0-9A-Za-z_",
    "s": r"\t-\r\x{20}\x{a0}\x{1680}\x{2000}-\x{200a}\x{2028}\x{2029}\x{202f}\x{205f}\x{3000}"
    r"\x{feff}",
}
_WORD = f"[{_SETS['w']}]"
_BOUNDARIES = {
    r"\b": f"(?:(?<={_WORD})(?!{_WORD})|(?<!{_WORD})(?={_WORD}))",
    r"\B": f"(?:(?<={_WORD})(?={_WORD})|(?<!{_WORD})(?!{_WORD}))",
}
_CONTROLS = {"0": 0, "a": 7, "b": 8, "t": 9, "n": 10, "v": 11, "f": 12, "r": 13}


@dataclass(frozen=True)
class Chars:
    source: str  # of a regex that matches one character


@dataclass(frozen=True)
class Choice:
    options: tuple[tuple["Node", ...], ...]  # each is a sequence


@dataclass(frozen=True)
class Repeat:
    node: "Node"
    least: int
    most: int | None


@dataclass(frozen=True)
class Anchor:
    at_start: bool


@dataclass(frozen=True)
class Lookahead:
    node: Choice
    wanted: bool


@dataclass(frozen=True)
class Irregular:
    """What a grammar cannot follow: a back reference, or a look at the text before."""

    consumes: bool


Node = Chars | Choice | Repeat | Anchor | Lookahead | Irregular


@dataclass(frozen=True)
class Pattern:
    source: str  # in the validator's syntax
    tree: Choice = field(compare=False)

    def is_in(self, text: str) -> bool:
        return regex_finds(self.source, text)


@functools.lru_cache(1024)
def read_pattern(text: str) -> Pattern:
    """Raises `ValueError`, with the reason."""
    parser = _Parser(text)
    tree = parser.choice()
    if parser.at < len(text):
        raise ValueError("it closes a group that it did not open")
    pattern = Pattern("".join(parser.written), tree)
    try:
        pattern.is_in("")
    except jsonschema_rs.ValidationError:
        raise ValueError("it is malformed, or repeats too much") from None
    return pattern


def regex_finds(source: str, text: str) -> bool:
    return _compiled(source).is_valid(text)


@functools.lru_cache(256)
def _compiled(source: str) -> jsonschema_rs.Validator:
    return jsonschema_rs.Draft202012Validator({"pattern": source}, pattern_options=REGEX_OPTIONS)


class _Parser:
    def __init__(self, text: str) -> None:
        self.at = 0
        self.written: list[str] = []
        self._text = text
        self._flags: set[str] = set()

    def choice(self) -> Choice:
        options: list[list[Node]] = [[]]
        while self.at < len(self._text) and self._text[self.at] != ")":
            if self._take(r"\|"):
                self.written.append("|")
                options.append([])
            elif flags := self._take(r"\(\?([imsux]*)(?:-([imsux]+))?\)"):
                self._set_flags(flags)
            elif not ("x" in self._flags and self._take(r"\s+|#.*")):
                options[-1].append(self._repeated(self._atom()))
        return Choice(tuple(map(tuple, options)))

    def _take(self, regex: str) -> re.Match[str] | None:
        if found := re.compile(regex).match(self._text, self.at):
            self.at = found.end()
        return found

    def _set_flags(self, flags: re.Match[str]) -> None:
        self._flags = (self._flags | set(flags[1])) - set(flags[2] or "")

    def _repeated(self, node: Node) -> Node:
        while found := self._take(r"(?:([*+?])|\{(\d+)(,(\d*))?\})\??"):
            most: int | None
            if found[1]:
                least, most = int(found[1] == "+"), 1 if found[1] == "?" else None
            else:
                least = int(found[2])
                most = int(found[4]) if found[4] else None if found[3] else least
            if most is not None and most < least:
                raise ValueError(f"{found[0]} counts backwards")
            self.written.append(found[0])
            node = Repeat(node, least, most)
        return node

    def _atom(self) -> Node:
        node: Node
        if self._take(r"\("):
            return self._group()
        if self._take(r"[*+?]"):
            raise ValueError(f"there is nothing to repeat at character {self.at}")
        if "m" in self._flags and (found := self._take(r"[$^]")):
            node, source = Irregular(consumes=False), f"(?m:{found[0]})"
        elif self._take(r"\^|\\A"):
            node, source = Anchor(at_start=True), "^"
        elif self._take(r"\$|\\[zZ]"):
            node, source = Anchor(at_start=False), "$"
        elif found := self._take(r"\\[bB]"):
            node, source = Irregular(consumes=False), _BOUNDARIES[found[0]]
        elif found := self._take(r"\\[1-9]\d*|\\k<\w+>"):
            node, source = Irregular(consumes=True), f"(?:{found[0]})"
        else:
            source = self._chars()
            node = Chars(source := f"(?i:{source})" if "i" in self._flags else source)
        self.written.append(source)
        return node

    def _group(self) -> Node:
        outer = self._flags
        if flags := self._take(r"\?([imsux]*)(?:-([imsux]+))?:"):
            self._set_flags(flags)
            kind = "?:"
        else:
            kind = found[0] if (found := self._take(r"\?(?:<?[=!]|P?<\w+>)")) else ""
        self.written.append(f"({kind}")
        inner = self.choice()
        if not self._take(r"\)"):
            raise ValueError("a group is not closed")
        self.written.append(")")
        self._flags = outer
        if kind in ("?=", "?!"):
            return Lookahead(inner, wanted=kind == "?=")
        return Irregular(consumes=False) if kind in ("?<=", "?<!") else inner

    def _chars(self) -> str:
        if self._take(r"\."):
            return EVERY_CHAR if "s" in self._flags else r"[^\n\r]"
        if not (opening := self._take(r"\[\^?")):
            member = self._member()
            return member if isinstance(member, str) else _span(member, member) or _NO_CHAR
        members = ""
        while not self._take(r"\]"):
            if named := self._take(r"\[:\^?[a-z]+:\]"):
                members += named[0]
                continue
            ends = [self._member()]
            if self._take(r"-(?!\])"):
                ends += [ord("-"), self._member()]
            if isinstance(ends[0], int) and isinstance(ends[-1], int):
                members += _span(ends[0], ends[-1])
            else:  # in [\w-.] the dash is itself
                members += "".join(e if isinstance(e, str) else _span(e, e) for e in ends)
        if not members:
            return _NO_CHAR if opening[0] == "[" else EVERY_CHAR
        return f"{opening[0]}{members}]"

    def _member(self) -> int | str:
        """One character's code, or the source of a set of them."""
        if found := self._take(r"\\([dwsDWS])"):
            return f"[{'^' * found[1].isupper()}{_SETS[found[1].lower()]}]"
        if found := self._take(r"\\[pP](?:\{[\w =]+\}|[A-Z])"):
            return found[0]
        if found := self._take(r"(?i)\\u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2})"):
            return ord(bytes.fromhex(found[1] + found[2]).decode("utf-16-be"))
        digit = "[0-9a-fA-F]"
        if found := self._take(rf"\\(?:[ux]\{{{digit}+\}}|x{digit}{{2}}|u{digit}{{4}})"):
            return int(found[0][2:].strip("{}"), 16)
        if found := self._take(r"\\c([A-Za-z])"):
            return ord(found[1]) % 32
        if found := self._take(r"(?s)\\(.)"):
            return _CONTROLS.get(found[1], ord(found[1]))
        if found := self._take(r"[^\\]"):
            return ord(found[0])
        raise ValueError("it ends inside a character class or an escape")


def _span(first: int, last: int) -> str:
    """A range within a class. Surrogates are left out, since no text holds one."""
    if first > last:
        raise ValueError("a range of characters runs backwards")
    first, last = (0xE000 if first >> 11 == 27 else first), (0xD7FF if last >> 11 == 27 else last)
    if first > last:
        return ""
    return "-".join(
        chr(code) if code < 128 and chr(code).isalnum() else f"\\x{{{code:x}}}"
        for code in dict.fromkeys((first, last))
    )
