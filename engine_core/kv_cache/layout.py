"""What models cache, and how that is packed into the pages of one pool.

Layers that cache alike form a group. A group's block holds a run of tokens for all of its layers,
or one whole state, and takes a fixed number of pages. All pages are the same size and need not be
adjacent, so whatever one group frees, any other can use.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Literal, NamedTuple

ALIGNMENT = 64

USUAL_TOKENS = 4096
"""The page size should waste little on a sequence of this length, and on a whole context."""

TABLE_COST = 0.01
"""Each block table adds work to every step, so one more must save this share of the memory."""


class KvSpec(NamedTuple):
    """One layer's keys and values."""

    block_bytes: int
    kv_heads: int
    window: int | None = None


class StateSpec(NamedTuple):
    """What one layer carries from token to token: independent runs of float32, such as heads."""

    pieces: int
    floats: int


CacheSpec = KvSpec | StateSpec


class CacheGroup(NamedTuple):
    kind: Literal["full", "window", "state"]
    pages: int = 1  # in a block. Each page of a block of keys and values has a table of its own.
    window: int = 0


DENSE = (CacheGroup("full"),)


class Spot(NamedTuple):
    """Where a layer's part of a block lies."""

    page: int  # which of the block's pages. Those of keys and values count on from group to group.
    offset: int  # in bytes


class CacheLayout(NamedTuple):
    groups: tuple[CacheGroup, ...]  # full, then windows, then state
    page_bytes: int
    spots: tuple[tuple[Spot, ...], ...]  # for each spec: its one, or one for each piece
    # Whether all that lies at one offset has one shape. Each offset can then have memory of its
    # own, which a backend orders as it likes.
    regular: bool


class Footprint(NamedTuple):
    """How much of the pool a sequence needs."""

    groups: tuple[CacheGroup, ...]  # in a layout's order
    block_size: int
    longest_chunk: int

    def pages(self, tokens: int) -> int:
        """With this many a sequence of that length can always go on."""
        blocks, pages = -(-tokens // self.block_size), 0
        for kind, size, window in self.groups:
            if kind == "state":
                pages += 2 * size  # its own, and the one that it goes on from
            elif kind == "window":
                spanned = -(-(window + self.longest_chunk) // self.block_size) + 1
                pages += size * min(blocks, spanned)
            else:
                pages += size * blocks
        return pages

    def longest(self, pages: int, most: int) -> int:
        """The longest sequence, up to `most` tokens, for which that many pages are enough."""
        return bisect_right(range(1, most + 1), pages, key=self.pages)

    def most_sequences(self, pages: int) -> int:
        """How many can run at once, since each has its own last block and its own state."""
        return pages // sum(group.pages for group in self.groups)

    def prompt(self, tokens: int) -> int:
        """About what reading so many tokens takes, counting a page as `block_size`."""
        total = 0
        for kind, size, window in self.groups:
            held = min(tokens, window + self.longest_chunk) if window else tokens
            total += size * (self.block_size if kind == "state" else held)
        return total


def num_tables(groups: Sequence[CacheGroup]) -> int:
    return sum(group.pages for group in groups if group.kind != "state")


def plan_layout(specs: Sequence[CacheSpec], block_size: int, context: int) -> CacheLayout:
    """A window that spans the whole `context` is no window."""
    members: dict[CacheGroup, list[int]] = {}
    for index, spec in enumerate(specs):
        members.setdefault(_group_of(spec, context), []).append(index)
    kinds = sorted(members, key=lambda group: (group.kind == "state", group.window))
    shapes = {spec[:2] for spec in specs}
    regular = kinds[-1].kind != "state" and (len(kinds) == 1 or len(shapes) == 1)
    parts = {
        group: [(i, size) for i in members[group] for size in _sizes(specs[i], regular)]
        for group in kinds
    }
    sizes = {group: [size for _, size in own] for group, own in parts.items()}
    page_bytes = _best_page(sizes, block_size, context)

    groups: list[CacheGroup] = []
    spots: list[list[Spot]] = [[] for _ in specs]
    for group in kinds:
        first = 0 if group.kind == "state" else num_tables(groups)
        packed, pages = _pack(sizes[group], page_bytes)
        for (index, _), spot in zip(parts[group], packed, strict=True):
            spots[index].append(Spot(first + spot.page, spot.offset))
        groups.append(group._replace(pages=pages))
    return CacheLayout(tuple(groups), page_bytes, tuple(map(tuple, spots)), regular)


def _group_of(spec: CacheSpec, context: int) -> CacheGroup:
    if isinstance(spec, StateSpec):
        return CacheGroup("state")
    if spec.window and spec.window < context:
        return CacheGroup("window", window=spec.window)
    return CacheGroup("full")


def _sizes(spec: CacheSpec, regular: bool) -> list[int]:
    sizes = [spec.block_bytes] if isinstance(spec, KvSpec) else [4 * spec.floats] * spec.pieces
    return sizes if regular else [size + -size % ALIGNMENT for size in sizes]


def _best_page(sizes: dict[CacheGroup, list[int]], block_size: int, context: int) -> int:
    def cost(page_bytes: int) -> float:
        groups = tuple(g._replace(pages=_pack(own, page_bytes)[1]) for g, own in sizes.items())
        pages = Footprint(groups, block_size, 1).pages
        usual = math.sqrt(pages(min(USUAL_TOKENS, context)) * pages(context))
        return usual * page_bytes * (1 + TABLE_COST * num_tables(groups))

    least = max(map(max, sizes.values()))
    ends = (end for group in sizes if group.kind != "state" for end in accumulate(sizes[group]))
    return min(sorted({least, *(end for end in ends if end > least)}, reverse=True), key=cost)


def _pack(sizes: list[int], page_bytes: int) -> tuple[list[Spot], int]:
    """Each part goes into the first page that has room. Also returns the number of pages."""
    used: list[int] = []
    spots = []
    searched: dict[int, int] = {}  # by size, the pages that are known to be too full
    for size in sizes:
        page = searched.get(size, 0)
        while page < len(used) and used[page] + size > page_bytes:
            page += 1
        if page == len(used):
            used.append(0)
        spots.append(Spot(page, used[page]))
        used[page] += size
        searched[size] = page
    return spots, len(used)
