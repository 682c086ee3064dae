"""A GGUF file's tensors as `SourceTensor`s, and the views that undo a converter's changes.

Rows are picked before they are unpacked, and permuted columns travel as an order of inputs. So a
view of a quantized matrix stays quantized.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from numpy.typing import NDArray

from engine_core.backends.interface import DTYPES, Encoding, HostArray
from engine_core.models.gguf.blocks import BLOCK_TYPES
from engine_core.models.gguf.file import GgufTensor
from engine_core.models.gguf.grid_blocks import GRID_TYPES
from engine_core.models.tensor_sources import STORED_DTYPES, Rows, SourceTensor, StoredFile
from engine_core.proto.errors import ConfigError

Order = NDArray[np.integer[Any]]

QUANTIZED_TYPES = BLOCK_TYPES | GRID_TYPES


@dataclass(frozen=True, eq=False)
class BlockTensor(SourceTensor):
    """Rows that lie together in a file."""

    type: GGMLQuantizationType
    file: StoredFile
    offset: int
    row_order: Order | None = None  # for each row, the stored row that holds it
    input_order: Order | None = None  # for each stored column, the input that it takes
    scales: tuple[float, ...] = ()  # of each matrix, as NVFP4 has them

    @classmethod
    def of(cls, entry: GgufTensor, file: StoredFile) -> Self:
        if (kind := entry.type.name) not in STORED_DTYPES and kind not in QUANTIZED_TYPES:
            raise ConfigError(
                f"the tensor {entry.name} has type {kind}; the supported ones are "
                f"{', '.join([*STORED_DTYPES, *QUANTIZED_TYPES])}."
            )
        return cls(entry.name, entry.shape, entry.type, file, entry.offset)

    @property
    def stored_type(self) -> str:
        return self.type.name

    @property
    def encoding(self) -> str | Encoding:
        if self.stored_type in STORED_DTYPES:
            return STORED_DTYPES[self.stored_type]
        own = QUANTIZED_TYPES[self.stored_type].encoding
        return own if self.input_order is None else replace(own, ordered=True)

    @property
    def recoded(self) -> bool:
        return self.quantized and str(self.encoding) != self.stored_type

    @property
    def _row_bytes(self) -> int:
        length, size = GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // length * size

    def read_rows(self, first: int, end: int) -> Rows:
        picked = None if self.row_order is None else self.row_order[first:end]
        if picked is not None:
            first, end = int(picked.min()), int(picked.max()) + 1
        width = self._row_bytes
        stored = self.file.read(self.offset + first * width, (end - first, width), np.uint8)
        stored = stored if picked is None else stored[picked - first]
        if isinstance(encoding := self.encoding, str):
            rows = stored.view(DTYPES[encoding])
            return rows if self.input_order is None else rows.take(self.input_order.argsort(), 1)
        blocks = QUANTIZED_TYPES[self.stored_type].unpack(stored, *self.scales)
        if self.input_order is None:
            return blocks
        return replace(blocks, encoding=encoding, order=self.input_order.astype(np.int32))

    def check(self, *shape: int) -> Self:
        """Against its first axes. Call it before making an order from the metadata's sizes."""
        if self.shape[: len(shape)] != shape:
            raise ConfigError(
                f"the tensor {self.name} is {list(self.shape)}, and by the metadata it should "
                f"begin {list(shape)}."
            )
        return self

    def split(self, *heights: int) -> list[Self]:
        """Along the first axis, as it is stored."""
        self.check(sum(heights))
        step = math.prod(self.shape[1:-1]) * self._row_bytes
        if len(self.shape) == 1:
            step = self._row_bytes // self.shape[0]
        pieces, offset = [], self.offset
        for height in heights:
            pieces.append(replace(self, shape=(height, *self.shape[1:]), offset=offset))
            offset += height * step
        return pieces

    def unstack(self, count: int) -> list[Self]:
        """A quantizer drops the first axis of a stack of one."""
        stack = self if len(self.shape) > 2 else replace(self, shape=(1, *self.shape))
        return [
            replace(each, shape=each.shape[1:], scales=self.scales[index : index + 1])
            for index, each in enumerate(stack.check(count).split(*[1] * count))
        ]

    def reordered(self, order: Order) -> SourceTensor:
        """`order` gives the stored place of each row, or of each value of a vector."""
        self.check(len(order))
        if len(self.shape) == 1:
            return computed(self, self.shape, np.take, order)
        return replace(self, row_order=order)


@dataclass(frozen=True, eq=False)
class ComputedTensor(SourceTensor):
    """A small tensor, made in float32 from the whole of some others and then any constants."""

    function: Callable[..., HostArray]
    sources: tuple[SourceTensor, ...]
    constants: tuple[Any, ...] = ()

    @property
    def encoding(self) -> str:
        return "float32"

    @property
    def stored_type(self) -> str:
        return self.sources[0].stored_type

    def read_rows(self, first: int, end: int) -> HostArray:
        arrays = (each.read().astype(np.float32) for each in self.sources)
        rows = self.function(*arrays, *self.constants).reshape(-1, self.shape[-1])
        return np.ascontiguousarray(rows[first:end], np.float32)


def computed(
    source: SourceTensor,
    shape: tuple[int, ...],
    function: Callable[..., HostArray] = np.asarray,
    *constants: Any,
) -> SourceTensor:
    """From one source, and by default with its values."""
    return ComputedTensor(source.name, shape, function, (source,), constants)
