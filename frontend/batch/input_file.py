"""Reads a batch's lines one at a time, so that a file of any size takes little memory."""

from collections.abc import Iterator
from itertools import count
from pathlib import Path

from engine_core.frontend.batch.rows import Line
from engine_core.proto.errors import ConfigError

MAX_LINE_CHARS = 16 * 2**20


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
