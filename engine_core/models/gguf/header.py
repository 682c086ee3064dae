"""Parses the header of one GGUF file: its metadata, and the list of its tensors.

The `gguf` package's reader makes two numpy arrays of each string, and takes seconds on a
vocabulary. Here an array stays as its bytes until it is asked for. Every count is checked against
the bytes that are left before anything is made from it.
"""

import mmap
import os
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGUFValueType

from engine_core.proto.errors import ConfigError

_VERSIONS = (2, 3)
_MAX_DIMENSIONS = 4
_MAX_ENTRIES = 2**20  # keys or tensors. The largest models have thousands.
_MAX_STRINGS = 2**24  # in one array. The largest vocabularies have about a million merges.

_NUMBERS: dict[int, np.dtype[Any]] = {
    kind: np.dtype(kind.name.lower()).newbyteorder("<")
    for kind in GGUFValueType
    if kind not in (GGUFValueType.STRING, GGUFValueType.ARRAY)
}
_LENGTH = struct.Struct("<Q")


class CutShortError(ConfigError):
    """The file ends inside its header."""


class Array(NamedTuple):
    kind: int
    length: int
    data: bytes

    def decode(self) -> list[Any]:
        if self.kind != GGUFValueType.STRING:
            numbers: list[Any] = np.frombuffer(self.data, _NUMBERS[self.kind]).tolist()
            return numbers
        data, unpack, end, strings = self.data, _LENGTH.unpack_from, 0, []
        for _ in range(self.length):
            start = end + 8
            end = start + unpack(data, end)[0]
            strings.append(data[start:end].decode("utf-8", "replace"))
        return strings


class Metadata(Mapping[str, Any]):
    """Plain values by key. An array is decoded each time, so no vocabulary stays in memory."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values

    def __getitem__(self, key: str) -> Any:
        value = self._values[key]
        return value.decode() if isinstance(value, Array) else value

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def length(self, key: str) -> int:
        """Of an array, or 0 if the key has none."""
        return value.length if isinstance(value := self._values.get(key), Array) else 0


class TensorEntry(NamedTuple):
    name: str
    shape: tuple[int, ...]  # in numpy's order, which is the reverse of the file's
    type_number: int
    offset: int  # from the start of the tensors' data


class Header(NamedTuple):
    metadata: Metadata
    tensors: list[TensorEntry]
    size: int
    file_size: int


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            _check_start(file.read(24), os.fstat(file.fileno()).st_size)
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Parser(data).header()
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except ConfigError as error:
        raise type(error)(f"Cannot read {path}: {error}") from None


def _check_start(start: bytes, file_size: int) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise ConfigError(
            f"it is a Git LFS pointer of {file_size} bytes. Run `git lfs pull` to get the file."
        )
    if start[:4] in (b"lmgg", b"fmgg", b"tjgg"):
        raise ConfigError("it is in the GGML format, which came before GGUF. Convert it again.")
    if not b"GGUF".startswith(start[:4]):
        raise ConfigError(f"it is not a GGUF file, since it starts with {start[:16]!r}.")
    if len(start) < 24:
        raise ConfigError(f"it has only {file_size} bytes. Download it again.")
    if int.from_bytes(start[4:8], "big") in (1, *_VERSIONS):
        raise ConfigError(
            "it is big-endian, and only little-endian files can be read. Convert it with "
            "`gguf-convert-endian`."
        )
    if (version := int.from_bytes(start[4:8], "little")) not in _VERSIONS:
        raise ConfigError(
            f"it is in version {version} of GGUF, and only versions 2 and 3 can be read."
        )


class _Parser:
    def __init__(self, data: mmap.mmap) -> None:
        self._data, self._at = data, 8
        self._reading = "the header"  # for errors

    def header(self) -> Header:
        num_tensors = self._count("tensors", least_bytes=24, limit=_MAX_ENTRIES)
        values = {}
        for _ in range(self._count("keys", least_bytes=13, limit=_MAX_ENTRIES)):
            key = self._string()
            self._reading = f"the key {key!r:.80}"
            if key in values:
                raise ConfigError(f"it has {self._reading} twice.")
            values[key] = self._value(self._integer(4))
        self._reading = "the list of tensors"
        tensors = [self._tensor() for _ in range(num_tensors)]
        return Header(Metadata(values), tensors, self._at, len(self._data))

    def _tensor(self) -> TensorEntry:
        name = self._string()
        if not 1 <= (rank := self._integer(4)) <= _MAX_DIMENSIONS:
            raise ConfigError(
                f"the tensor {name!r:.80} has {rank:,} dimensions, and may have 1 to "
                f"{_MAX_DIMENSIONS}."
            )
        shape = tuple(reversed([self._integer(8) for _ in range(rank)]))
        return TensorEntry(name, shape, self._integer(4), self._integer(8))

    def _value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self._string()
        if kind == GGUFValueType.ARRAY:
            return self._array(self._integer(4))
        dtype = self._dtype(kind)
        number = np.frombuffer(self._take(dtype.itemsize), dtype)[0]
        # The shortest decimal for a float32 is what its writer was given: 1e-05, not 9.9999997e-06.
        return float(str(number)) if kind == GGUFValueType.FLOAT32 else number.item()

    def _array(self, kind: int) -> Array:
        if kind != GGUFValueType.STRING:
            size = self._dtype(kind).itemsize
            count = self._count("numbers", least_bytes=size, limit=len(self._data))
            return Array(kind, count, self._take(count * size))
        count = self._count("strings", least_bytes=8, limit=_MAX_STRINGS)
        data, unpack, end = self._data, _LENGTH.unpack_from, self._at
        try:
            for _ in range(count):
                end += 8 + unpack(data, end)[0]
        except (struct.error, OverflowError):
            end += 8  # past the end of the file, which is refused next
        return Array(kind, count, self._take(end - self._at))

    def _dtype(self, kind: int) -> np.dtype[Any]:
        if kind not in _NUMBERS:
            raise ConfigError(f"{self._reading} holds values of type {kind}, which cannot be read.")
        return _NUMBERS[kind]

    def _count(self, what: str, *, least_bytes: int, limit: int) -> int:
        count = self._integer(8)
        if count * least_bytes > (left := len(self._data) - self._at):
            raise CutShortError(
                f"it is cut short or damaged: {self._reading} counts {count:,} {what}, and only "
                f"{left:,} bytes follow. Download it again."
            )
        if count > limit:
            raise ConfigError(f"{self._reading} counts {count:,} {what}; the limit is {limit:,}.")
        return count

    def _string(self) -> str:
        return self._take(self._integer(8)).decode("utf-8", "replace")

    def _integer(self, size: int) -> int:
        return int.from_bytes(self._take(size), "little")

    def _take(self, size: int) -> bytes:
        start, self._at = self._at, self._at + size
        if self._at > len(self._data):
            raise CutShortError(
                f"it is cut short or damaged: it has {len(self._data):,} bytes, and "
                f"{self._reading} needs at least {self._at:,}. Download it again."
            )
        return self._data[start : self._at]
