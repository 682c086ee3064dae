"""Reads a batch's lines one at a time, so that a file of any size takes little memory.

Lines often come from a table. A column with a gap holds its integers as floats and the gap as NaN
or null, so in a line's own fields and its body's, `4.0` is 4 and NaN is absent.
"""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import IO, Any

import msgspec

from engine_core.frontend.api.fields import Body, parse_object
from engine_core.frontend.batch.cells import is_missing, whole_as_int
from engine_core.proto import checks
from engine_core.proto.errors import ConfigError, InvalidRequestError

MAX_LINE_CHARS = 16 * 2**20

CustomId = str | int


class Entry(msgspec.Struct):
    """An input line, apart from its id."""

    url: str
    body: dict[str, Any]
    method: str = "POST"


@dataclass(frozen=True)
class Line:
    number: int
    text: str

    @cached_property
    def fields(self) -> Body:
        """Raises `InvalidRequestError` if the line cannot be read."""
        if len(self.text) > MAX_LINE_CHARS:
            raise InvalidRequestError(f"The line has more than {MAX_LINE_CHARS} characters.")
        try:
            self.text.encode()
        except UnicodeEncodeError as error:
            message = f"The line is not UTF-8 at column {error.start + 1}. Save the file as UTF-8."
            raise InvalidRequestError(message) from None
        if self.text.startswith("["):
            raise InvalidRequestError(
                "The line must be a JSON object, and not an array. Write one request a line, as "
                "pandas' to_json does with lines=True."
            )
        fields = _untabled(parse_object(self.text, "The line"))
        if isinstance(fields.get("body"), dict):
            fields["body"] = _untabled(fields["body"])
        return fields

    @property
    def custom_id(self) -> CustomId:
        """Raises `InvalidRequestError` if the line has none."""
        given = self.fields.get("custom_id")
        if type(given) is int:
            return given
        if not isinstance(given, str):
            checks.refuse("custom_id", "a string or an integer", given)
        return checks.phrase("custom_id", given)

    @property
    def digest(self) -> str:
        """A hash of the line's url and body, and not of its text. So it stays the same if the file
        is loaded and saved again."""
        try:
            url, body = self.fields.get("url"), self.fields.get("body")
            return _digest(json.dumps([url, sorted(body.items()) if type(body) is dict else body]))
        except (InvalidRequestError, RecursionError):
            return _digest(self.text)

    def has_digest(self, digest: str) -> bool:
        """Whether an output row's digest is this line's. Older files hash its text."""
        return digest in (self.digest, _digest(self.text))


class Backlog:
    """Lines that are set aside, oldest first. They wait in a temporary file, since the input may be
    a pipe and they may be most of it."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._start = 0  # of the oldest line

    def put(self, line: Line) -> None:
        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            self._file.seek(0, os.SEEK_END)
            self._file.write(f"{line.number} {line.text}\n".encode())
            self._file.flush()
        except OSError as error:
            raise ConfigError(
                f"Cannot set line {line.number} aside while its model is not serving: "
                f"{error.strerror}. Set TMPDIR to a folder with room, and run this again."
            ) from None

    def take(self) -> Line | None:
        if self._file is None:
            return None
        self._file.seek(self._start)
        number, _, text = self._file.readline().decode().removesuffix("\n").partition(" ")
        self._start = self._file.tell()
        return Line(int(number), text) if number else None

    def close(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):  # it tries a write that has failed once more
                self._file.close()


def read_lines(path: Path) -> Iterator[Line]:
    """Blank lines are skipped. A longer line than the limit is cut just past it, and bytes that
    are not UTF-8 become lone surrogates, so that either fails its own line and no other."""
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number in count(1):
                text = rest = file.readline(MAX_LINE_CHARS + 2)
                if not text:
                    return
                while rest and not rest.endswith("\n"):
                    rest = file.readline(MAX_LINE_CHARS)
                if len(text) > MAX_LINE_CHARS + 1 or (text := text.strip()):
                    yield Line(number, text)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None


def count_lines(path: Path) -> int | None:
    """None for a pipe, which can be read only once."""
    if path.is_fifo() or path.is_char_device():
        return None
    return sum(1 for _ in read_lines(path))


def _untabled(fields: Body) -> Body:
    """Undo what a table does to fields: drop the missing ones, and turn 4.0 into 4. Nested values
    stay as they are, since a template prints a tool's `1.0` and `1` differently."""
    return {name: whole_as_int(value) for name, value in fields.items() if not is_missing(value)}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:16]
