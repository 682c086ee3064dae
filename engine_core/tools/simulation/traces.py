"""Reads request traces as they are published: Azure's and ShareGPT's CSV, and Mooncake's JSONL.

Both kinds of file become rows of named values, and the names say what each value is.
"""

import csv
import math
import re
import reprlib
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import msgspec

from engine_core.proto.errors import ConfigError
from engine_core.tools.simulation.traffic import PREFIX_BLOCK_TOKENS, Shape

PROMPT_NAMES = ("ContextTokens", "input_length", "num_prefill_tokens")
OUTPUT_NAMES = ("GeneratedTokens", "output_length", "num_decode_tokens")
TIME_NAME = "timestamp"
HASHES_NAME = "hash_ids"

MAX_REQUESTS = 1_000_000
MAX_TOKENS = 10**9
MAX_MILLISECONDS = 1e14

COUNT = re.compile(r"[0-9]{1,10}(\.00?|(\.[0-9]+)?[eE]\+?[0-9]+)?")
"""A count as spreadsheets write it: 7, 7.0 or 7e3. Not 7.000, which can mean seven thousand."""

Row = dict[str, Any]
"""By column name, in lower case and without spaces or underscores."""


class Trace(NamedTuple):
    shapes: list[Shape]  # in order of time, if there are times
    times: list[float] | None  # seconds


class _BadLineError(Exception):
    pass


def read_trace(path: Path, limit: int | None = None) -> Trace:
    """The file's first `limit` requests, or all of them."""
    try:
        # Every value that we read is ASCII, so a stray byte elsewhere does no harm.
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            lines = _Lines(file)
            trace = _collect(_rows(lines), limit)
    except OSError as error:
        raise ConfigError(f"Cannot read the trace {path}: {error.strerror}.") from None
    except (_BadLineError, csv.Error) as error:
        raise ConfigError(f"{path}, line {lines.number}: {error}.") from None
    if not trace.shapes:
        raise ConfigError(f"The trace {path} has no requests.")
    return trace


class _Lines:
    """A file's non-blank lines, and the number of the line read last."""

    def __init__(self, file: Iterable[str]) -> None:
        self._file = file
        self.number = 0

    def __iter__(self) -> Iterator[str]:
        for self.number, line in enumerate(self._file, 1):  # noqa: B020
            if "\0" in line:
                raise _BadLineError("this is not UTF-8 text. Save the file as UTF-8, uncompressed")
            if line.strip().strip(",;"):
                yield line


def _rows(lines: Iterable[str]) -> Iterator[Row]:
    rest = iter(lines)
    if (first := next(rest, None)) is None:
        return iter(())
    if first.lstrip().startswith(("{", "[")):
        return map(_json_row, chain([first], rest))
    return _csv_rows(first, rest)


def _json_row(line: str) -> Row:
    try:
        row = msgspec.json.decode(line, type=Row)
    except (msgspec.DecodeError, RecursionError) as error:
        raise _BadLineError(f"each line must be one JSON object ({error})") from None
    return {_fold(name): value for name, value in row.items()}


def _csv_rows(header: str, lines: Iterable[str]) -> Iterator[Row]:
    delimiter = max(",;\t", key=header.count)
    reader = csv.reader(chain([header], lines), delimiter=delimiter, skipinitialspace=True)
    names = [_fold(name) for name in next(reader)]
    for wanted in (PROMPT_NAMES, OUTPUT_NAMES):
        if not any(_fold(name) in names for name in wanted):
            raise _BadLineError(
                f"a trace opens with a JSON object, or with a header that has one of "
                f"{', '.join(wanted)}. This one opens with {reprlib.repr(header.strip())}"
            )
    for cells in reader:
        if any(cell.strip() for cell in cells[len(names) :]):
            raise _BadLineError(f"it has {len(cells)} values, and the header names {len(names)}")
        yield dict(zip(names, chain(map(str.strip, cells), [""] * len(names)), strict=False))


def _collect(rows: Iterable[Row], limit: int | None) -> Trace:
    shapes: list[Shape] = []
    times: list[float] = []
    blocks: dict[int, int] = {}  # a trace's hashes may be any integers; ours count from 0
    for row in rows:
        if len(shapes) == MAX_REQUESTS:
            raise _BadLineError(f"the limit is {MAX_REQUESTS:,} requests. Give --num-prompts")
        if shapes and (TIME_NAME in row) != bool(times):
            raise _BadLineError(f"either every request has a {TIME_NAME}, or none has")
        if TIME_NAME in row:
            times.append(_seconds(row[TIME_NAME]))
        prompt_len, output_len = _count(row, PROMPT_NAMES), _count(row, OUTPUT_NAMES)
        prefix = [blocks.setdefault(each, len(blocks)) for each in _hashes(row, prompt_len)]
        shapes.append(Shape(prompt_len, output_len, prefix))
        if len(shapes) == limit:
            break
    if not times:
        return Trace(shapes, None)
    order = sorted(range(len(times)), key=times.__getitem__)
    return Trace([shapes[index] for index in order], [times[index] for index in order])


def _fold(name: str) -> str:
    return name.lower().replace("_", "").replace(" ", "").strip()


def _count(row: Row, names: tuple[str, ...]) -> int:
    name = next((each for each in names if _fold(each) in row), None)
    if name is None:
        raise _BadLineError(f"it must have one of {', '.join(names)}")
    value = row[_fold(name)]
    count = float(value) if COUNT.fullmatch(str(value)) else 0.0
    if not (count.is_integer() and 1 <= count <= MAX_TOKENS):
        _refuse(name, f"a whole number from 1 to {MAX_TOKENS}, with no separators", value)
    return int(count)


def _seconds(value: Any) -> float:
    try:
        milliseconds = float(str(value))
    except ValueError:
        try:
            date = datetime.fromisoformat(str(value))
            milliseconds = date.replace(tzinfo=date.tzinfo or UTC).timestamp() * 1e3
        except ValueError:
            milliseconds = math.nan
    if not abs(milliseconds) <= MAX_MILLISECONDS:
        _refuse(TIME_NAME, "milliseconds, or a date like 2023-11-16 18:15:46.68", value)
    return milliseconds / 1e3


def _hashes(row: Row, prompt_len: int) -> list[int]:
    hashes = row.get(_fold(HASHES_NAME), [])
    if not isinstance(hashes, list) or any(type(each) is not int for each in hashes):
        _refuse(HASHES_NAME, "a JSON list of integers", hashes)
    if len(hashes) > (most := math.ceil(prompt_len / PREFIX_BLOCK_TOKENS)):
        raise _BadLineError(
            f"{HASHES_NAME} names {len(hashes)} blocks of {PREFIX_BLOCK_TOKENS} tokens, and a "
            f"prompt of {prompt_len} has only {most}"
        )
    return hashes


def _refuse(name: str, wanted: str, value: Any) -> NoReturn:
    raise _BadLineError(f"{name} must be {wanted}, but is {reprlib.repr(value)}")
