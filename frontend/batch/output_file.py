"""The output file, which is also the only record of progress.

It never has two rows for a line, and a kill at any moment loses no answer. Rows are appended, so a
kill can at worst tear the last one. A run begins by removing that and every other row that is no
answer, in a copy that then takes the file's place.

The ids are indexed in a temporary database, so that memory does not grow with the file.
"""

import contextlib
import fcntl
import os
import shutil
import sqlite3
from collections.abc import Iterator
from io import FileIO
from pathlib import Path

import msgspec

from engine_core.frontend.batch.input_file import CustomId
from engine_core.frontend.batch.provenance import Origin
from engine_core.frontend.batch.rows import ROW_START, Answer, Row
from engine_core.proto import wire
from engine_core.proto.errors import ConfigError


class OutputFile:
    def __init__(self, path: Path) -> None:
        """It changes nothing that the file holds."""
        self.origins: set[Origin] = set()  # of the answers that it had
        self._path = path
        self._torn_at: int | None = None
        with contextlib.ExitStack() as stack, self._explaining():
            self._index = stack.enter_context(contextlib.closing(sqlite3.connect("")))
            self._index.execute("CREATE TABLE answered (key TEXT PRIMARY KEY, digest)")
            self._index.execute("CREATE TABLE claimed (key TEXT PRIMARY KEY, line)")
            self._index.execute("CREATE TABLE unanswered (row INTEGER PRIMARY KEY)")
            self._file = stack.enter_context(path.open("ab", buffering=0))
            if path.is_file():  # and not a pipe or a terminal, which has no past
                self._lock(self._file, path)
                self._read_earlier_rows()
            self._opened = stack.pop_all()

    def remove_non_answers(self) -> int:
        """Call it before `append`. Return how many whole rows went."""
        [count] = self._index.execute("SELECT count(*) FROM unanswered").fetchone()
        with self._explaining():
            if self._torn_at is not None:
                self._file.truncate(self._torn_at)
        if count:
            self._keep_only_answers()
        return int(count)

    def claim(self, custom_id: CustomId, line: int) -> int:
        """The number of the first line in this run to have the id. 7 and "7" are one id."""
        key = str(custom_id)
        self._index.execute("INSERT OR IGNORE INTO claimed VALUES (?, ?)", (key, line))
        [first] = self._index.execute("SELECT line FROM claimed WHERE key = ?", (key,)).fetchone()
        return int(first)

    def answered_digest(self, custom_id: CustomId) -> str | None:
        """The digest of the input line that an earlier run answered under this id, if any."""
        query = "SELECT digest FROM answered WHERE key = ?"
        found = self._index.execute(query, (str(custom_id),)).fetchone()
        return found[0] if found else None

    def append(self, row: Row) -> None:
        unwritten = memoryview(msgspec.json.encode(row) + b"\n")
        with self._explaining():
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]

    def close(self) -> None:
        self._opened.close()

    def _lock(self, file: FileIO, path: Path) -> None:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):  # or a copy has its place
                return
        raise ConfigError(f"Another run is writing {self._path}. Wait for it.")

    def _read_earlier_rows(self) -> None:
        with self._path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n") and ROW_START.startswith(line[: len(ROW_START)]):
                    self._torn_at = file.tell() - len(line)
                elif line.strip():
                    self._index_row(number, *self._decode(number, line))

    def _decode(self, number: int, line: bytes) -> tuple[Row, Answer | None]:
        with contextlib.suppress(*wire.DECODE_ERRORS):
            if line.endswith(b"\n"):
                row = msgspec.json.decode(line, type=Row)
                return row, row.answer()
        raise ConfigError(
            f"Line {number} of {self._path} is not a row that this command wrote, so the file "
            "is left alone. Choose another output file."
        )

    def _index_row(self, number: int, row: Row, answer: Answer | None) -> None:
        if answer is None:
            self._index.execute("INSERT INTO unanswered VALUES (?)", (number,))
            return
        values = str(row.custom_id), row.digest
        self._index.execute("INSERT OR IGNORE INTO answered VALUES (?, ?)", values)
        self.origins.add(Origin(answer.model, answer.system_fingerprint, answer.weights_version))

    def _keep_only_answers(self) -> None:
        real = self._path.resolve()
        copy = real.with_name(f".{real.name}.tmp")
        try:
            copy.unlink(missing_ok=True)  # a killed run may have left it
            file = self._opened.enter_context(copy.open("xb", buffering=0))
            self._lock(file, copy)
            shutil.copymode(real, copy)
            with real.open("rb") as old, open(file.fileno(), "wb", closefd=False) as new:
                new.writelines(self._without_unanswered(old))
            os.fsync(file)
            copy.replace(real)
        except OSError as error:
            raise ConfigError(
                f"Cannot remove the failed rows from {self._path} to run their lines again: "
                f"{error.strerror}. That takes a copy in its folder, which then replaces it. Move "
                "it to a folder that you can write to and that has room."
            ) from None
        finally:
            with contextlib.suppress(OSError):
                copy.unlink()
        self._file.close()
        self._file = file

    def _without_unanswered(self, rows: Iterator[bytes]) -> Iterator[bytes]:
        numbers = (each for [each] in self._index.execute("SELECT row FROM unanswered ORDER BY 1"))
        unwanted = next(numbers, None)
        for number, row in enumerate(rows, 1):
            if number == unwanted:
                unwanted = next(numbers, None)
            else:
                yield row

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            raise ConfigError(f"Cannot write {self._path}: {error.strerror}.") from None
