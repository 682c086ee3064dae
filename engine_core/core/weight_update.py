"""Writes named tensors into a model's weights, a run of rows at a time.

Every name, shape and type is checked before a row is written, and a tensor's rows come in order.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from engine_core.backends.interface import DTYPES
from engine_core.models.tensor_sources import (
    STORED_DTYPES,
    Rows,
    StoredFile,
    StoredTensor,
    TensorDigest,
)
from engine_core.models.weight_table import Placement, Source, WeightTable, some_of
from engine_core.proto import checks
from engine_core.proto.errors import InvalidRequestError
from engine_core.proto.messages import TensorSpec


@dataclass(slots=True)
class _Progress:
    slot: str
    source: Source
    digest: TensorDigest
    rows: int = 0

    @property
    def num_rows(self) -> int:
        return self.source.shape[0] if self.source.shape else 1


class WeightUpdate:
    def __init__(self, table: WeightTable, placement: Placement) -> None:
        self.slots = {slot for slot, _ in placement}
        self._table = table
        self._parts = [_Progress(slot, t, TensorDigest(t.encoding)) for slot, t in placement]

    def digests(self) -> dict[str, str]:
        """Of what each slot now holds. It raises unless all of them have been written."""
        short = {each.source.name for each in self._parts if each.rows < each.num_rows}
        if short:
            raise InvalidRequestError(f"Rows of {some_of(short)} have not come.", "weights")
        found: dict[str, str] = {}
        for part in self._parts:
            digest = str(part.digest)
            if found.setdefault(part.slot, digest) != digest:
                message = f"The head is tied to {part.slot} in this model, and the two differ."
                raise InvalidRequestError(message, "weights")
        return {slot: digest for slot, digest in found.items() if slot in self._table.slots}

    def head_digests(self) -> dict[str, str]:
        """The same of an MTP head's slots, which `digests` leaves out."""
        head = self._table.optional.slots if self._table.optional else ()
        return {part.slot: str(part.digest) for part in self._parts if part.slot in head}

    def _write(self, part: _Progress, rows: Rows) -> None:
        self._table.slot(part.slot).write(part.rows, rows)
        part.digest.update(rows)
        part.rows += len(rows)


class CheckpointUpdate(WeightUpdate):
    def __init__(self, table: WeightTable, placement: Placement) -> None:
        super().__init__(table, placement)
        self._runs = self._read()

    def read_next(self) -> bool:
        """Return False once nothing is left."""
        return next(self._runs, False)

    def _read(self) -> Iterator[bool]:
        for part in self._parts:
            for _, rows in part.source.runs():
                self._write(part, rows)
                yield True


class SentUpdate(WeightUpdate):
    """The tensors come over the socket."""

    def __init__(self, table: WeightTable, specs: list[TensorSpec]) -> None:
        codes = {dtype: code for code, dtype in STORED_DTYPES.items()}
        nowhere = StoredFile(Path())
        stored = (StoredTensor(each.name, each.shape, codes[each.dtype], nowhere) for each in specs)
        super().__init__(table, table.place(stored))
        self._specs = {each.name: each for each in specs}
        self._by_name: dict[str, list[_Progress]] = {name: [] for name in self._specs}
        for part in self._parts:
            self._by_name[part.source.name].append(part)

    def write(self, name: str, first_row: int, content: bytes) -> None:
        if name not in self._specs:
            checks.refuse("name", "one of those that begin_update listed", name)
        if not (parts := self._by_name[name]):  # the model has no use for it
            return
        dtype, row_shape = self._specs[name].dtype, self._specs[name].row_shape
        if len(content) % (row_bytes := math.prod(row_shape) * DTYPES[dtype].itemsize):
            checks.refuse("content", f"whole rows of {row_bytes} bytes", len(content))
        rows = np.frombuffer(content, DTYPES[dtype]).reshape(-1, *row_shape)
        due = sum(part.rows for part in parts)
        if first_row != due or due + len(rows) > sum(part.num_rows for part in parts):
            checks.refuse("first_row", f"{due}, with no rows past the end of {name}", first_row)
        for part in parts:  # they lie in order
            if count := min(len(rows), part.num_rows - part.rows):
                self._write(part, rows[:count])
                rows = rows[count:]
