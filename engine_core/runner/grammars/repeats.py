"""Steers JSON away from a repeated key, or a repeated item of a set. No grammar can say that.

It follows the output's brackets and quotes, and finds the tokens that would finish a repeat. It
is only steering: a repeat that gets past it, such as 1.0 after 1, is the validator's to report.
"""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field

_MARKS = re.compile(rb'[][{}",:\\]')


@dataclass(slots=True)
class _Container:
    is_object: bool
    start: int | None  # of the key or item being written; None within a member's value
    seen: list[bytes] | None  # None if repeats are allowed
    key: bytes = b""  # an object's latest


@dataclass(slots=True)
class Repeats:
    sets: Collection[bytes]  # the keys whose arrays are sets, as `key_spelling` gives them
    text: bytearray = field(default_factory=bytearray)
    _open: list[_Container] = field(default_factory=list)
    _in_string: bool = False
    _escaped_at: int = -1

    def read(self, piece: bytes) -> None:
        offset = len(self.text)
        self.text += piece
        for found in _MARKS.finditer(piece):
            mark, at = found[0], offset + found.start()
            if not self._in_string:
                self._read_mark(mark, at)
            elif at != self._escaped_at:
                self._in_string = mark != b'"'
                self._escaped_at = at + 1 if mark == b"\\" else -1

    def endings(self) -> list[bytes]:
        """Each text that, coming next, would finish a repeat."""
        endings: list[bytes] = []
        for container in self._open[-2:]:  # an item of a set may itself be a container
            if not container.seen or container.start is None:
                continue
            written = bytes(self.text[container.start :])
            begun = written.removeprefix(b" ")
            for earlier in container.seen:
                if earlier.startswith(begun):
                    rest = earlier[len(begun) :]
                    # A number is not over until something else comes.
                    own = [rest] if earlier[-1:] in b'"]}' else [rest + b",", rest + b"]"]
                    endings += own if written else own + [b" " + each for each in own]
        return list(filter(None, endings))

    def _read_mark(self, mark: bytes, at: int) -> None:
        inner = self._open[-1] if self._open else None
        if mark in b"{[":
            distinct = mark == b"{" or (inner.key if inner else key_spelling(None)) in self.sets
            self._open.append(_Container(mark == b"{", at + 1, [] if distinct else None))
        elif inner is None:
            return  # a Lark grammar may have any text around its JSON
        elif mark == b'"':
            self._in_string = True
        elif mark in b"}]":
            self._open.pop()
        else:
            if inner.seen is not None and inner.start is not None:
                inner.seen.append(bytes(self.text[inner.start : at]).removeprefix(b" "))
                inner.key = inner.seen[-1] if inner.is_object else b""
            inner.start = at + 1 if mark == b"," else None


def key_spelling(key: str | None) -> bytes:
    """None stands for the root, which has no key."""
    return json.dumps(key, ensure_ascii=False).encode()
