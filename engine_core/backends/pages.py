"""Where one layer's cache lies in the pool, and how pages get out of it and back.

`memory` is what `Backend.new_pages` gave: bytes, as [pages, bytes of a page]. Layers of other
groups lie in the same bytes, and never use the same page at the same time.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from engine_core.backends.batch import Ints

Bytes = NDArray[np.uint8]


class KvPlace(NamedTuple):
    memory: Any
    table: int = 0  # which of a batch's block tables names its pages
    # In bytes, within a page. None means that every layer in this memory has this layer's shape,
    # so the backend may order the bytes as it likes.
    offset: int | None = None


class StatePlace(NamedTuple):
    memory: Any
    pieces: Ints  # [pieces, 2]: which of a slot's pages holds each, and at what byte
    floats: int  # in a piece


Place = KvPlace | StatePlace


class PageCopier(Protocol):
    """Copies whole pages out of a pool and into it. Outside the pool a page is `width` bytes, which
    are the same wherever it lay, and in a pool of any size.

    Each copy has a quick half, for the thread that runs the steps, and a slow half for any other.
    """

    width: int
    batch_bytes: int  # about how much is best copied at once
    concurrent: bool  # whether any thread may do the quick halves too, even during a step

    def read(self, pages: Sequence[int]) -> Callable[[], Bytes]:
        """The quick half, which is ordered after the steps so far. The result is the slow half,
        which gives [pages, width]. A page that a later step writes may come out torn."""

    def write(self, pages: Sequence[int], rows: Sequence[Bytes]) -> Callable[[], None]:
        """The slow half, for pages that no step uses. The result is the quick half, which must be
        called. Steps after that see the rows."""


def memories_of(places: Sequence[Place]) -> list[Any]:
    """The distinct memories that the places lie in, in order."""
    return list({id(place.memory): place.memory for place in places}.values())
