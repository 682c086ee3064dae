"""Parsing a text that is still arriving.

A parser is a generator over a `Cursor`, and yields whenever it needs more text. It never decides
while more text could change the decision, so its result does not depend on how the text was cut.
"""

import functools
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

import regex

T = TypeVar("T")
Parser: TypeAlias = Generator[None, None, T]
Sink = Callable[[str], object]

_SLICE_CHARS = 256
"""Each search looks at all the unread text, so a long text is fed a little at a time."""


class Pattern:
    def __init__(self, source: str) -> None:
        self.whole = regex.compile(source, regex.DOTALL)
        # No text goes on with these noncharacters. So this can only match in part, and does
        # wherever some way of matching `source` runs into the end of the text.
        self.undecided = regex.compile(f"(?:{source})\uffff\ufffe", regex.DOTALL)


compiled = functools.lru_cache(512)(Pattern)


class Cursor:
    def __init__(self) -> None:
        self.ended = False
        self.cut_short = False  # it ended where a limit fell, and not where its writer chose
        self._text = ""
        self._at = self._num_dropped = 0
        self._mark: int | None = None

    @property
    def position(self) -> int:
        """How many characters have been read for good."""
        return self._num_dropped + (self._at if self._mark is None else self._mark)

    @property
    def previous(self) -> str:
        """The last character that was read."""
        return self._text[self._at - 1 : self._at]

    def feed(self, text: str, parser: Parser[object]) -> None:
        for start in range(0, len(text), _SLICE_CHARS):
            dropped = max(self._at - 1, 0) if self._mark is None else 0
            self._text = self._text[dropped:] + text[start : start + _SLICE_CHARS]
            self._at -= dropped
            self._num_dropped += dropped
            next(parser, None)

    def end(self, parser: Parser[object], cut_short: bool = False) -> None:
        self.ended, self.cut_short = True, cut_short
        next(parser, None)

    def peek(self, pattern: Pattern) -> Parser[regex.Match[str] | None]:
        """The match that starts here."""
        while not self.ended and self._is_undecided(pattern):
            yield
        return pattern.whole.match(self._text, self._at)

    def take(self, pattern: Pattern) -> Parser[regex.Match[str] | None]:
        """As `peek`, and it moves past the match."""
        if found := (yield from self.peek(pattern)):
            self._at = found.end()
        return found

    def take_rest(self, pattern: Pattern) -> None:
        """Move to the end of a text that has ended in the middle of a match."""
        if self.ended and self._is_undecided(pattern):
            self._at = len(self._text)

    def until(self, pattern: Pattern | None, sink: Sink) -> Parser[bool]:
        """Pass on the text before the next match, as it arrives. False if there is no match."""
        while True:
            text, start = self._text, self._at
            found = pattern and pattern.whole.search(text, start)
            end = found.start() if found else len(text)
            if pattern and not self.ended:
                undecided = pattern.undecided.search(text, start, partial=True)
                if undecided and undecided.partial and undecided.start() <= end:
                    found, end = None, undecided.start()
            self._at = end
            if end > start:
                sink(text[start:end])
            if found or self.ended:
                return bool(found)
            yield

    def step(self) -> str:
        """Read one character, where `until` has just found a match."""
        self._at += 1
        return self.previous

    def attempt(self, parser: Parser[T]) -> Parser[T]:
        """Run a parser, and come back here if its result is false."""
        self._mark = self._at
        if not (result := (yield from parser)):
            self._at = self._mark
        self._mark = None
        return result

    def _is_undecided(self, pattern: Pattern) -> bool:
        found = pattern.undecided.match(self._text, self._at, partial=True)
        return found is not None and found.partial
