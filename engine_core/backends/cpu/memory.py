"""Memory for the kernels: zeroed, aligned, and resident only once it is written."""

import contextlib
import mmap
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
from numpy.typing import NDArray

from engine_core.backends.cpu.regions import HUGE_PAGE, Region
from engine_core.proto.errors import ConfigError


def reserve(size: int) -> NDArray[np.uint8]:
    return _map(size)[1]


def _map(size: int) -> tuple[mmap.mmap, NDArray[np.uint8]]:
    """All but small sizes go on huge pages, which spares a streaming kernel its TLB misses."""
    huge = size >= HUGE_PAGE // 4 and hasattr(mmap, "MADV_HUGEPAGE")
    length = size + 2 * HUGE_PAGE if huge else max(size, 1)
    try:
        mapping = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"Cannot reserve {size:,} bytes of memory: {error}") from None
    memory = np.frombuffer(mapping, np.uint8)
    if not huge:
        return mapping, memory[:size]
    with contextlib.suppress(OSError):  # Linux may be built without them
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping, memory[-memory.ctypes.data % HUGE_PAGE :][:size]


class Arena:
    """Lays matrices end to end, so that small ones share huge pages. A chunk is freed whole."""

    def __init__(self, chunk_bytes: int, layout: str = "") -> None:
        self._chunk_bytes, self._layout = chunk_bytes, layout
        self._chunk, self._rest = _map(0)
        self._chunks: WeakSet[mmap.mmap] = WeakSet()
        # The used bytes of each chunk that is in no region yet.
        self._used: WeakKeyDictionary[mmap.mmap, slice] = WeakKeyDictionary()
        self._regions: WeakSet[Region] = WeakSet()

    @property
    def mapped_bytes(self) -> int:
        """The system counts these as free, since it could read them again."""
        return sum(region.size for region in self._regions if region.is_mapped)

    def take(self, size: int) -> NDArray[np.uint8]:
        if not size:
            return self._rest[:0]
        if size > len(self._rest):
            self._chunk, self._rest = _map(max(size, self._chunk_bytes))
            self._chunks.add(self._chunk)
        start = self._rest.ctypes.data - np.frombuffer(self._chunk, np.uint8).ctypes.data
        first = self._used.get(self._chunk, slice(start, None)).start
        self._used[self._chunk] = slice(first, start + size)
        taken, self._rest = self._rest[:size], self._rest[size + -size % 64 :]
        return taken

    def end_region(self) -> Region:
        extents = [np.frombuffer(each, np.uint8)[used] for each, used in self._used.items()]
        region = Region(extents, self._layout)
        self._regions.add(region)
        self._used.clear()
        self._rest = self._rest[:0]
        return region

    def release(self, *, keep: bool) -> None:
        """Addresses stay valid, and their pages come back as they are written."""
        if not keep:
            for region in self._regions:
                region.unmap(keep=False)
            for chunk in self._chunks:
                chunk.madvise(mmap.MADV_DONTNEED)

    def restore(self) -> None:
        pass
