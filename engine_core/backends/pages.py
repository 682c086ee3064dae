"""Where one layer's cache lies in the pool.

`memory` is what `Backend.new_pages` gave: bytes, as [pages, bytes of a page]. Layers of other
groups lie in the same bytes, and never use the same page at the same time.
"""

from typing import Any, NamedTuple

from engine_core.backends.batch import Ints


class KvPlace(NamedTuple):
    memory: Any
    table: int = 0  # which of a batch's block tables names its pages
    # In bytes, within a page. With None, all that shares the memory has this layer's shape, so the
    # backend may order it as it likes.
    offset: int | None = None


class StatePlace(NamedTuple):
    memory: Any
    pieces: Ints  # [pieces, 2]: which of a slot's pages holds each, and at what byte
    floats: int  # in a piece


Place = KvPlace | StatePlace
