"""Where weights come from: safetensors files, or a seeded generator. Both give runs of rows."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open

from engine_core.backends.interface import DTYPES, HostArray
from engine_core.models.checkpoint import Checkpoint
from engine_core.proto.errors import ConfigError

# Loading holds about this many weights outside their final place.
_RUN = 2**21

STORED_DTYPES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


class StoredTensor(NamedTuple):
    path: Path
    name: str
    shape: tuple[int, ...]
    stored_dtype: str
    offset: int = 0  # of its first byte in the file
    stamp: tuple[int, ...] = ()  # of the file, when it was listed

    @property
    def dtype(self) -> str:
        if self.stored_dtype not in STORED_DTYPES:
            raise ConfigError(
                f"The weight {self.name} has type {self.stored_dtype}; "
                f"only {', '.join(STORED_DTYPES)} can be read."
            )
        return STORED_DTYPES[self.stored_dtype]

    def part(self, first_row: int, rows: int) -> "StoredTensor":
        """Of a stack of matrices, whose rows count on from one to the next."""
        width = self.shape[-1]
        offset = self.offset + first_row * width * DTYPES[self.dtype].itemsize
        return self._replace(shape=(rows, width), offset=offset)

    def runs(self) -> Iterator[tuple[int, HostArray]]:
        # The library parses the whole header each time that it opens a file, and while the file
        # is open, what has been read counts as this process's memory.
        dtype, offset = DTYPES[self.dtype], self.offset
        for first, end in _row_ranges(self.shape or (1,)):  # a single number counts as one row
            rows = np.empty((end - first, *self.shape[1:]), dtype)
            with _open(self.path) as file:
                file.seek(offset)
                offset += file.readinto(rows.view("u1").data)
                if _stamp(file) != self.stamp:
                    raise ConfigError(f"{self.path} changed while it was being read.")
            yield first, rows

    def read(self) -> HostArray:
        return np.concatenate([rows for _, rows in self.runs()])


class DummyTensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str

    def runs(self) -> Iterator[tuple[int, HostArray]]:
        generator = np.random.default_rng(xxhash.xxh3_64_intdigest(self.name.encode()))
        # Drawing every weight would take far longer than reading it. A prime period keeps the
        # rows apart.
        period = 0.02 * generator.standard_normal(min(math.prod(self.shape), 65521), np.float32)
        if len(self.shape) == 1 and self.name.endswith(".weight"):
            period += 1
        ranges, width = list(_row_ranges(self.shape or (1,))), math.prod(self.shape[1:])
        values = np.resize(period.astype(DTYPES[self.dtype]), len(period) + ranges[0][1] * width)
        for first, end in ranges:
            run = values[generator.integers(len(period)) :][: (end - first) * width]
            yield first, run.reshape(-1, *self.shape[1:])


def list_tensors(checkpoint: Checkpoint) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for file_name in checkpoint.weight_files():
        for tensor in list_file(checkpoint.folder / file_name):
            if (other := tensors.setdefault(tensor.name, tensor)) is not tensor:
                raise ConfigError(f"The weight {tensor.name} is in {other.path} and {tensor.path}.")
    return tensors


def list_file(path: Path) -> list[StoredTensor]:
    # The library checks the header against the file, but does not say where a tensor lies.
    with _open(path) as file, safe_open(path, framework="numpy") as checked:
        stamp, length = _stamp(file), int.from_bytes(file.read(8), "little")
        header, start = json.loads(file.read(length)), file.tell()
        entries = {name: header[name] for name in checked.offset_keys()}
    return [
        StoredTensor(path, name, tuple(e["shape"]), e["dtype"], start + e["data_offsets"][0], stamp)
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
