"""Copies pages of the host's memory. numpy frees the GIL for that, so steps go on meanwhile."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from engine_core.backends.pages import Bytes

SHELF_BLOCKS = 16  # `kShelfBlocks` in kv_layout.h


class PoolMemory(NamedTuple):
    """One of a pool's memories. With `heads` it is in shelves, as kv_layout.h describes."""

    memory: Bytes
    heads: int = 0
    head_bytes: int = 0

    def page(self, number: int) -> Bytes:
        """A view, as [heads, head_bytes]."""
        if not self.heads:
            return self.memory[number : number + 1]
        first = number - number % SHELF_BLOCKS
        shelf = self.memory[first : first + SHELF_BLOCKS]
        used = shelf.reshape(-1)[: self.heads * len(shelf) * self.head_bytes]
        return used.reshape(self.heads, len(shelf), self.head_bytes)[:, number - first]


class CpuPages:
    batch_bytes = 2**22  # it stays in the processor's cache from one pass over it to the next
    concurrent = True

    def __init__(self, memories: Sequence[PoolMemory]) -> None:
        self._memories = memories
        self.width = sum(memory.page(0).size for memory in memories)

    def read(self, pages: Sequence[int]) -> Callable[[], Bytes]:
        return partial(self._read, pages)

    def write(self, pages: Sequence[int], rows: Sequence[Bytes]) -> Callable[[], None]:
        for page, row in zip(pages, rows, strict=True):
            for inside, outside in self._pieces(page, row):
                inside[...] = outside
        return lambda: None

    def _read(self, pages: Sequence[int]) -> Bytes:
        rows = np.empty((len(pages), self.width), np.uint8)
        for page, row in zip(pages, rows, strict=True):
            for inside, outside in self._pieces(page, row):
                outside[...] = inside
        return rows

    def _pieces(self, page: int, row: Bytes) -> Iterator[tuple[Bytes, Bytes]]:
        start = 0
        for memory in self._memories:
            inside = memory.page(page)
            yield inside, row[start : start + inside.size].reshape(inside.shape)
            start += inside.size
