"""Memory for the kernels: zeroed, aligned, and resident only once it is written."""

import contextlib
import mmap

import numpy as np
from numpy.typing import NDArray

from engine_core.proto.errors import ConfigError

_HUGE_PAGE = 2 * 2**20


def reserve(size: int) -> NDArray[np.uint8]:
    """Whole huge pages are asked for as such, which spares a streaming kernel its TLB misses."""
    slack = _HUGE_PAGE if size >= _HUGE_PAGE else 0
    try:
        mapping = mmap.mmap(-1, max(size + slack, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"Cannot reserve {size:,} bytes of memory: {error}") from None
    memory = np.frombuffer(mapping, np.uint8)
    start = -memory.ctypes.data % _HUGE_PAGE if slack else 0
    if slack and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # Linux may be built without them
            mapping.madvise(mmap.MADV_HUGEPAGE, start, size - size % _HUGE_PAGE)
    return memory[start : start + size]
