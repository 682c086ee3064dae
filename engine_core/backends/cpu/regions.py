"""Lets a file stand in for the memory of a model's matrices, at the addresses that they have.

Processes that map one file share its pages. The mapping is private, so no write reaches the file.
"""

import contextlib
import ctypes
import errno
import mmap
import os
import sys
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

HUGE_PAGE = 2 * 2**20

# Python's mmap has neither of these, and cannot be given an address.
_MAP_FIXED = 0x10
_MADV_POPULATE_READ = 22  # from Linux 5.14

_COPIED_AT_ONCE = 16 * HUGE_PAGE

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class Region:
    def __init__(self, extents: Sequence[NDArray[np.uint8]], layout: str) -> None:
        """Each extent starts on a page, and has its last page to itself."""
        self.layout = layout
        # In the file each starts on a huge page, as it does in memory.
        starts = accumulate((len(each) + -len(each) % HUGE_PAGE for each in extents), initial=0)
        self._extents = list(zip(starts, extents, strict=False))
        self.size = max((start + len(each) for start, each in self._extents), default=0)
        self.is_mapped = False

    def pieces(self) -> Iterator[tuple[int, memoryview]]:
        return ((start, extent.data) for start, extent in self._extents)

    def map(self, descriptor: int) -> None:
        self.is_mapped = True
        for start, extent in self._extents:
            _replace(extent, descriptor, start)
            # A disk's error is then a return value, and not a signal in the first step.
            failed = sys.platform == "linux" and _advise(extent, _MADV_POPULATE_READ)
            if failed and (number := ctypes.get_errno()) != errno.EINVAL:
                raise OSError(number, os.strerror(number))

    def unmap(self, *, keep: bool) -> None:
        for _, extent in self._extents if self.is_mapped else ():
            for first in range(0, len(extent), _COPIED_AT_ONCE):
                piece = extent[first : first + _COPIED_AT_ONCE]
                contents = piece.copy() if keep else None
                _replace(piece)
                if contents is not None:
                    piece[:] = contents
        self.is_mapped = False


def _replace(memory: NDArray[np.uint8], descriptor: int = -1, offset: int = 0) -> None:
    """With a part of a file, or with zeros."""
    flags = mmap.MAP_PRIVATE | _MAP_FIXED | (mmap.MAP_ANONYMOUS if descriptor < 0 else 0)
    access = mmap.PROT_READ | mmap.PROT_WRITE
    if _libc.mmap(memory.ctypes.data, len(memory), access, flags, descriptor, offset) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    with contextlib.suppress(AttributeError):
        _advise(memory, mmap.MADV_HUGEPAGE)


def _advise(memory: NDArray[np.uint8], advice: int) -> int:
    return int(_libc.madvise(memory.ctypes.data, len(memory), advice))
