"""Where weights come from: safetensors files, or a seeded generator. Both give runs of rows."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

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
    origin: tuple[int, int] | None = None  # of a part of a stack of matrices: which, and what row
    key: str | None = None  # its name in the file, if that is another

    @property
    def dtype(self) -> str:
        if self.stored_dtype not in STORED_DTYPES:
            raise ConfigError(
                f"The weight {self.name} has type {self.stored_dtype}; "
                f"only {', '.join(STORED_DTYPES)} can be read."
            )
        return STORED_DTYPES[self.stored_dtype]

    def runs(self) -> Iterator[tuple[int, HostArray]]:
        if not self.shape:  # a single number, which counts as one row
            with _open(self.path) as file:
                number = file.get_tensor(self.key or self.name)
            yield 0, number.reshape(1)
            return
        for first, end in _row_ranges(self.shape):
            where: Any = slice(first, end)
            if self.origin:
                matrix, row = self.origin
                where = (slice(matrix, matrix + 1), slice(row + first, row + end))
            # Mapped pages count as this process's memory until the file is closed, and the
            # library's other way of reading loads a whole tensor to give a slice of it.
            with _open(self.path) as file:
                rows = file.get_slice(self.key or self.name)[where]
            yield first, rows.reshape(-1, *self.shape[1:])

    def read(self) -> HostArray:
        dtype = DTYPES[self.dtype]  # first, since it refuses a type that cannot be read
        return np.concatenate([rows for _, rows in self.runs()], dtype=dtype)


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
    with _open(path) as file:
        views = {name: file.get_slice(name) for name in file.offset_keys()}
        return [
            StoredTensor(path, name, tuple(view.get_shape()), view.get_dtype())
            for name, view in views.items()
        ]


def _row_ranges(shape: tuple[int, ...]) -> Iterator[tuple[int, int]]:
    step = 64 * math.ceil(_RUN / 64 / math.prod(shape[1:]))
    for first in range(0, shape[0], step):
        yield first, min(first + step, shape[0])


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise ConfigError(
            f"Cannot read {path}, which may be cut short or only a Git LFS pointer: {error}"
        ) from None
