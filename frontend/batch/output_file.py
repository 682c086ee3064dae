"""The output file, which is also the only record of progress.

Rows are only ever appended, so a kill can at worst tear the last one, which the next run removes.
The ids are indexed in a temporary database, so that memory does not grow with the file.
"""

import contextlib
import fcntl
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from engine_core.frontend.batch.rows import ROW_START, Row
from engine_core.proto import wire
from engine_core.proto.errors import ConfigError


class Earlier(NamedTuple):
    """A row from an earlier run."""

    digest: str
    failed: bool


class OutputFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        with contextlib.ExitStack() as stack, self._explaining():
            self._index = stack.enter_context(contextlib.closing(sqlite3.connect("")))
            self._index.execute("CREATE TABLE earlier (key BLOB PRIMARY KEY, digest, failed)")
            self._index.execute("CREATE TABLE claimed (key BLOB PRIMARY KEY, line)")
            self._file = stack.enter_context(path.open("ab", buffering=0))
            if path.is_file():  # and not a pipe or a terminal, which has no past
                self._lock()
                self._read_earlier_rows()
            self.close = stack.pop_all().close

    def claim(self, custom_id: str, line: int) -> int:
        """The number of the first line in this run to have the id."""
        key = custom_id.encode()
        self._index.execute("INSERT OR IGNORE INTO claimed VALUES (?, ?)", (key, line))
        [first] = self._index.execute("SELECT line FROM claimed WHERE key = ?", (key,)).fetchone()
        return int(first)

    def earlier(self, custom_id: str | None, row_id: str) -> Earlier | None:
        query = "SELECT digest, failed FROM earlier WHERE key = ?"
        found = self._index.execute(query, (_key(custom_id, row_id),)).fetchone()
        return Earlier(*found) if found else None

    def append(self, row: Row) -> None:
        unwritten = memoryview(msgspec.json.encode(row) + b"\n")
        with self._explaining():
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"Another run is writing {self._path}. Wait for it.") from None

    def _read_earlier_rows(self) -> None:
        with self._path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n") and ROW_START.startswith(line[: len(ROW_START)]):
                    self._file.truncate(file.tell() - len(line))
                elif line.strip():
                    row = self._decode(number, line)
                    values = _key(row.custom_id, row.id), row.digest, row.error is not None
                    self._index.execute("INSERT OR IGNORE INTO earlier VALUES (?, ?, ?)", values)

    def _decode(self, number: int, line: bytes) -> Row:
        with contextlib.suppress(*wire.DECODE_ERRORS):
            if line.endswith(b"\n"):
                return msgspec.json.decode(line, type=Row)
        raise ConfigError(
            f"Line {number} of {self._path} is not a row that this command wrote, so the file "
            "is left alone. Choose another output file."
        )

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            raise ConfigError(f"Cannot write {self._path}: {error.strerror}.") from None


def _key(custom_id: str | None, row_id: str) -> bytes:
    """A line with no id is known by its text and its number. No id starts with that byte."""
    return b"\xff" + row_id.encode() if custom_id is None else custom_id.encode()
