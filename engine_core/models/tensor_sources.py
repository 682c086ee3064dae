"""Where weights come from. A source lists logical tensors, and each gives runs of its rows.

Listing reads only headers. Plain safetensors files and a seeded generator are here, and
`sources.py` opens whichever kind a checkpoint is.
"""

import json
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import DTypeLike
from safetensors import SafetensorError, safe_open

from engine_core.backends.interface import DTYPES, Encoding, HostArray, QuantizedRows, widened
from engine_core.models.checkpoint import Checkpoint
from engine_core.proto.errors import ConfigError

# Loading holds about this many weights outside their final place.
_RUN = 2**21

STORED_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}

Rows = HostArray | QuantizedRows


@dataclass(frozen=True)
class SourceTensor(ABC):
    """A tensor as transformers names and shapes it, however its file holds it."""

    name: str
    shape: tuple[int, ...]

    @property
    @abstractmethod
    def encoding(self) -> str | Encoding:
        """Of the rows that it gives: one of DTYPES, or that of quantized rows."""

    @property
    @abstractmethod
    def stored_type(self) -> str:
        """The file's own word for how it is held, such as BF16 or Q4_K."""

    @abstractmethod
    def read_rows(self, first: int, end: int) -> Rows:
        """A row lies along the last axis, so a stack's count on from one matrix to the next."""

    @property
    def quantized(self) -> bool:
        """In its file, even if its rows come as floats."""
        return isinstance(self.encoding, Encoding) or self.stored_type not in STORED_DTYPES

    def is_filler(self) -> bool:
        """Whether a model that has no place for it can do without it. This may read it."""
        return False

    @property
    def recoded(self) -> bool:
        """Whether its type has no encoding of its own, so that its rows come in a wider one."""
        return False

    def runs(self) -> Iterator[tuple[int, Rows]]:
        """In order, each with its place on the first axis. Only a matrix's are quantized."""
        if len(self.shape) < 2:
            yield 0, widened(self.read_rows(0, 1)).reshape(-1)
            return
        each = math.prod(self.shape[1:-1])
        for first, end in _row_ranges(self.shape):
            rows = self.read_rows(first * each, end * each)
            is_matrix = len(self.shape) == 2
            yield first, rows if is_matrix else widened(rows).reshape(-1, *self.shape[1:])

    def read(self) -> HostArray:
        return np.concatenate([widened(rows) for _, rows in self.runs()])

    def part(self, first_row: int, rows: int, name: str | None = None) -> "SourceTensor":
        """Some rows, as `read_rows` counts them."""
        return _Part(name or self.name, (rows, self.shape[-1]), self, first_row)

    def as_floats(self) -> "SourceTensor":
        """The same values."""
        is_packed = isinstance(self.encoding, Encoding)
        return _Widened(self.name, self.shape, self) if is_packed else self


@dataclass(frozen=True)
class _Part(SourceTensor):
    whole: SourceTensor
    first_row: int

    @property
    def encoding(self) -> str | Encoding:
        return self.whole.encoding

    @property
    def stored_type(self) -> str:
        return self.whole.stored_type

    def read_rows(self, first: int, end: int) -> Rows:
        return self.whole.read_rows(self.first_row + first, self.first_row + end)


@dataclass(frozen=True)
class _Widened(SourceTensor):
    packed: SourceTensor

    @property
    def encoding(self) -> str:
        return "float32"

    @property
    def stored_type(self) -> str:
        return self.packed.stored_type

    def read_rows(self, first: int, end: int) -> HostArray:
        return np.ascontiguousarray(widened(self.packed.read_rows(first, end)))

    def runs(self) -> Iterator[tuple[int, Rows]]:
        for first, rows in self.packed.runs():  # which may be faster than its `read_rows`
            yield first, np.ascontiguousarray(widened(rows))


@dataclass(frozen=True)
class Interleaved(SourceTensor):
    """A matrix, in each row of which the values of a few stored vectors take turns."""

    rows: tuple[tuple[SourceTensor, ...], ...]

    @property
    def encoding(self) -> str | Encoding:
        return self.rows[0][0].encoding

    @property
    def stored_type(self) -> str:
        return self.rows[0][0].stored_type

    def read_rows(self, first: int, end: int) -> HostArray:
        return np.array(
            [np.stack([v.read() for v in row], 1).ravel() for row in self.rows[first:end]]
        )


@dataclass(frozen=True)
class WeightSource:
    tensors: dict[str, SourceTensor]
    files: tuple[Path, ...]  # all that decide a value, but for config.json
    method: str | None = None  # as vLLM's --quantization names it; None for plain safetensors


@dataclass(frozen=True)
class StoredFile:
    """It is read and not mapped, since a mapped file counts as this process's memory."""

    path: Path
    stamp: tuple[int, ...] = ()  # when its tensors were listed

    @classmethod
    def at(cls, path: Path) -> "StoredFile":
        with _open(path) as file:
            return cls(path, _stamp(file))

    def read(self, offset: int, shape: tuple[int, ...], dtype: DTypeLike) -> HostArray:
        values = np.empty(shape, dtype)
        with _open(self.path) as file:
            file.seek(offset)
            count = file.readinto(values.reshape(-1).view("u1").data)
            if _stamp(file) != self.stamp:
                raise ConfigError(f"{self.path} changed while it was being read.")
        if count < values.nbytes:
            raise ConfigError(f"{self.path} is cut short before byte {offset + values.nbytes:,}.")
        return values


@dataclass(frozen=True)
class StoredTensor(SourceTensor):
    """An entry of a safetensors file."""

    stored_dtype: str
    file: StoredFile
    offset: int = 0  # of its first byte in the file

    @property
    def encoding(self) -> str:
        if self.stored_dtype not in STORED_DTYPES:
            raise ConfigError(
                f"The weight {self.name} has type {self.stored_dtype}; "
                f"only {', '.join(STORED_DTYPES)} can be read."
            )
        return STORED_DTYPES[self.stored_dtype]

    @property
    def stored_type(self) -> str:
        return self.stored_dtype

    @property
    def quantized(self) -> bool:
        return False  # one of another type may belong to a part that never runs

    def read_rows(self, first: int, end: int) -> HostArray:
        dtype, width = DTYPES[self.encoding], self.shape[-1] if self.shape else 1
        offset = self.offset + first * width * dtype.itemsize
        return self.file.read(offset, (end - first, width), dtype)


class DummyTensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    encoding: str

    def runs(self) -> Iterator[tuple[int, HostArray]]:
        generator = np.random.default_rng(xxhash.xxh3_64_intdigest(self.name.encode()))
        # Drawing every weight would take far longer than reading it. A prime period keeps the
        # rows apart.
        period = 0.02 * generator.standard_normal(min(math.prod(self.shape), 65521), np.float32)
        if len(self.shape) == 1 and self.name.endswith(".weight"):
            period += 1
        ranges, width = list(_row_ranges(self.shape or (1,))), math.prod(self.shape[1:])
        values = np.resize(period.astype(DTYPES[self.encoding]), len(period) + ranges[0][1] * width)
        for first, end in ranges:
            run = values[generator.integers(len(period)) :][: (end - first) * width]
            yield first, run.reshape(-1, *self.shape[1:])


class TensorDigest:
    """Of a tensor's encoding and its runs, however files divide the tensors."""

    def __init__(self, encoding: str | Encoding) -> None:
        self._encoding, self._hash = encoding, xxhash.xxh3_128()

    def update(self, rows: Rows) -> None:
        is_packed = isinstance(rows, QuantizedRows)
        for each in (getattr(rows, f.name) for f in fields(QuantizedRows)) if is_packed else [rows]:
            if isinstance(each, np.ndarray):
                self._hash.update(np.ascontiguousarray(each).view("u1").data)

    def __str__(self) -> str:
        kind = repr(self._encoding) if isinstance(self._encoding, Encoding) else self._encoding
        return f"{kind} {self._hash.hexdigest()}"


def list_tensors(checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for file_name in checkpoint.weight_files():
        for tensor in list_file(checkpoint.folder / file_name):
            if (other := tensors.setdefault(tensor.name, tensor)) is not tensor:
                paths = f"{other.file.path} and {tensor.file.path}"
                raise ConfigError(f"The weight {tensor.name} is in {paths}.")
    return tensors


def list_file(path: Path) -> list[StoredTensor]:
    # The library checks the header against the file, but does not say where a tensor lies.
    with _open(path) as file, safe_open(path, framework="numpy") as checked:
        stored, length = StoredFile(path, _stamp(file)), int.from_bytes(file.read(8), "little")
        header, start = json.loads(file.read(length)), file.tell()
        entries = {name: header[name] for name in checked.offset_keys()}
    return [
        StoredTensor(name, tuple(e["shape"]), e["dtype"], stored, start + e["data_offsets"][0])
        for name, e in entries.items()
    ]


def _stamp(file: BufferedReader) -> tuple[int, ...]:
    status = os.fstat(file.fileno())
    return status.st_size, status.st_mtime_ns


def _row_ranges(shape: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    step = 64 * math.ceil(_RUN / 64 / math.prod(shape[1:]))
    for first in range(0, shape[0], step):
        yield first, min(first + step, shape[0])


@contextmanager
def _open(path: Path) -> Iterator[BufferedReader]:
    try:
        with path.open("rb") as file:
            yield file
    except (SafetensorError, OSError, ValueError) as error:
        raise ConfigError(
            f"Cannot read {path}, which may be cut short or only a Git LFS pointer: {error}"
        ) from None
