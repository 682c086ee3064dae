"""The books of one cache group, and those of the two kinds that hold keys and values.

Only full blocks are shared, and a shared block is never written again. A *hit* is a number of
blocks from the sequence's start, all of which it need not compute.
"""

from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from engine_core.kv_cache.layout import CacheGroup
from engine_core.kv_cache.pool import BlockPool
from engine_core.kv_cache.table import BlockTable


class StateRoute(NamedTuple):
    """The slots, as lists of pages, that one chunk's recurrent state passes through."""

    read: "array[int] | None"  # None for zeros
    writes: "dict[int, array[int]]"  # by the number of tokens that the state has then seen


class Owner(Protocol):
    table: BlockTable
    token_ids: list[int]
    num_computed: int


class PlannedChunk(Protocol):
    tables: "list[array[int]]"
    start: int
    end: int
    lookahead: int
    states: StateRoute | None


class Group:
    """`own` is always the number of blocks that the sequence has computed itself."""

    def __init__(self, spec: CacheGroup, pool: BlockPool, block_size: int, tag: bytes) -> None:
        self._pool, self.size, self._block_size = pool, spec.pages, block_size
        self.tag = tag  # ends its keys, which other groups have too

    def usable_hit(self, table: BlockTable, token_ids: list[int], own: int, most: int) -> int:
        """The longest hit from `own` to `most` that this group can go on from."""
        raise NotImplementedError

    def needs(self, hit: int) -> range:
        """The indices of the blocks that must be cached for a hit."""
        raise NotImplementedError

    def is_passing(self, key: bytes) -> bool:
        """Whether that block will leave the cache as soon as its sequence has filled another."""
        return False

    def estimate(self, table: BlockTable, token_ids: list[int], guess: int, most: int) -> int:
        """About the usable hit of a sequence that has computed nothing."""
        return self.usable_hit(table, token_ids, 0, most)

    def cost(self, table: BlockTable, token_ids: list[int], own: int, hit: int) -> int:
        """No fewer than the free pages that it takes to adopt a hit and grow for the tokens."""
        raise NotImplementedError

    def adopt(self, table: BlockTable, token_ids: list[int], own: int, hit: int) -> None:
        """Hold what it needs of a usable hit. It takes no block, so it evicts none."""
        raise NotImplementedError

    def grow(self, table: BlockTable, start: int, end: int) -> bool:
        """Make room for a chunk from token `start` towards `end`. False if the pool runs out."""
        raise NotImplementedError

    def release(self, table: BlockTable, *, spoiled: bool, current: bool) -> None:
        """A table that is not `current` may add nothing to the cache."""
        raise NotImplementedError

    def publish(self, table: BlockTable, token_ids: list[int], index: int) -> None:
        """A block's tokens have been planned."""

    def expect(self, table: BlockTable, token_ids: list[int], hit: int, shared: int) -> None:
        """It goes on from `hit`, though another prompt had `shared` blocks in common with it."""

    def promised_hit(self, table: BlockTable, token_ids: list[int], most: int) -> int:
        """The longest hit that running sequences are on their way to making usable."""
        return 0

    def guess_room(self, most: int, sequences: int) -> int:
        """To how much `begin_step` would lower a lookahead that so many sequences have."""
        return most

    def begin_step(self, owners: Sequence[Owner], chunks: Sequence[PlannedChunk]) -> None:
        """It may lower a chunk's lookahead, and give it a route."""

    def end_step(self, owners: Sequence[Owner], chunks: Sequence[PlannedChunk]) -> None:
        """The owners have taken the step's tokens, and those that ended still hold their blocks."""

    def _find(self, table: BlockTable, token_ids: list[int], blocks: int) -> int | None:
        return self._pool.lookup(table.key_of(token_ids, blocks) + self.tag)


class FullGroup(Group):
    """Holds every block of a sequence."""

    def __init__(
        self,
        spec: CacheGroup,
        pool: BlockPool,
        block_size: int,
        tag: bytes,
        first_row: int,
        *,
        replaces_twins: bool,
    ) -> None:
        super().__init__(spec, pool, block_size, tag)
        self._row = first_row  # the one that has the blocks' first pages
        # Beside other groups, a sequence often computes blocks that this group had cached. Their
        # twins are older than what follows them, so eviction would cut the prefix there.
        self._replaces_twins = replaces_twins

    def usable_hit(self, table: BlockTable, token_ids: list[int], own: int, most: int) -> int:
        while own < most and self._find(table, token_ids, own + 1) is not None:
            own += 1
        return own

    def needs(self, hit: int) -> range:
        return range(self._first(hit * self._block_size), hit)

    def estimate(self, table: BlockTable, token_ids: list[int], guess: int, most: int) -> int:
        """In time that follows the change from the guess."""
        while guess and self._find(table, token_ids, guess) is None:
            guess -= 1
        return self.usable_hit(table, token_ids, guess, most)

    def cost(self, table: BlockTable, token_ids: list[int], own: int, hit: int) -> int:
        found = self._hits(table, token_ids, own, hit)
        end = self._end(hit * self._block_size, len(token_ids))
        unfinished = max(len(table.rows[self._row]) - own, 0)
        return self.size * (sum(map(self._pool.is_free, found)) + end - hit - unfinished)

    def adopt(self, table: BlockTable, token_ids: list[int], own: int, hit: int) -> None:
        found = self._hits(table, token_ids, own, hit)
        replaced = slice(hit - len(found), hit)
        for block in found:
            self._pool.share(block)
        for block in table.rows[self._row][replaced]:
            self._pool.release(block)
        for row, pages in zip(self._rows(table), self._pages(found), strict=False):
            row[replaced] = array("i", pages)

    def grow(self, table: BlockTable, start: int, end: int) -> bool:
        pool, size, first = self._pool, self.size, table.rows[self._row]
        for _ in range(self._end(start, end) - len(first)):
            if pool.num_free < size:
                return False
            if size == 1:
                first.append(pool.take())
                continue
            for row, page in zip(self._rows(table), pool.pages_of(pool.take(size)), strict=True):
                row.append(page)
        return True

    def publish(self, table: BlockTable, token_ids: list[int], index: int) -> None:
        key = table.key_of(token_ids, index + 1) + self.tag
        self._pool.publish(table.rows[self._row][index], key)

    def release(self, table: BlockTable, *, spoiled: bool, current: bool) -> None:
        self._release_from(0, table, spoiled, current)

    def _release_from(self, first: int, table: BlockTable, spoiled: bool, current: bool) -> None:
        pool, blocks = self._pool, table.rows[self._row]
        known = min(table.num_published, len(blocks)) if current else 0
        for index in range(known if spoiled or self._replaces_twins else 0):
            key = table.keys[index + 1] + self.tag
            if spoiled:
                pool.unpublish(key)
            elif index >= first and not pool.is_published(blocks[index]):
                if (twin := pool.lookup(key)) is not None and pool.is_free(twin):
                    pool.unpublish(key)
                pool.publish(blocks[index], key)
        # Last block first, so that eviction shortens a prefix and does not cut it at the root.
        for block in reversed(blocks[first:]):
            pool.release(block)

    def _first(self, start: int) -> int:
        """The first block that a chunk from token `start` reads."""
        return 0

    def _end(self, start: int, end: int) -> int:
        """How long the table must be for a chunk from `start` towards `end`."""
        return -(-end // self._block_size)

    def _hits(self, table: BlockTable, token_ids: list[int], own: int, hit: int) -> list[int]:
        first = max(own, self._first(hit * self._block_size))
        found = (self._find(table, token_ids, index + 1) for index in range(first, hit))
        return [block for block in found if block is not None]

    def _rows(self, table: BlockTable) -> "list[array[int]]":
        return table.rows[self._row : self._row + self.size]

    def _pages(self, blocks: list[int]) -> Iterable[Iterable[int]]:
        """Row by row."""
        return [blocks] if self.size == 1 else zip(*map(self._pool.pages_of, blocks), strict=True)


class WindowGroup(FullGroup):
    """Holds only the blocks that the next chunk reads or writes. Before them its rows name page 0.

    It keeps one token more than attention reads, since a draft model may start one token early.
    """

    def __init__(
        self,
        spec: CacheGroup,
        pool: BlockPool,
        block_size: int,
        tag: bytes,
        first_row: int,
        longest_chunk: int,
    ) -> None:
        super().__init__(spec, pool, block_size, tag, first_row, replaces_twins=True)
        self._window, self._longest_chunk = spec.window, longest_chunk
        self._trimmed: dict[BlockTable, int] = {}  # how many blocks each has let go

    def usable_hit(self, table: BlockTable, token_ids: list[int], own: int, most: int) -> int:
        while most > own:
            needed = range(max(own, self._first(most * self._block_size)), most)
            missing = (i for i in needed if self._find(table, token_ids, i + 1) is None)
            if (most := next(missing, most)) == needed.stop:
                break
        return most

    def estimate(self, table: BlockTable, token_ids: list[int], guess: int, most: int) -> int:
        return self.usable_hit(table, token_ids, 0, most)

    def adopt(self, table: BlockTable, token_ids: list[int], own: int, hit: int) -> None:
        self._trim(table, self._first(hit * self._block_size))
        super().adopt(table, token_ids, own, hit)

    def grow(self, table: BlockTable, start: int, end: int) -> bool:
        self._trim(table, self._first(start))
        return super().grow(table, start, end)

    def publish(self, table: BlockTable, token_ids: list[int], index: int) -> None:
        if index >= self._trimmed[table]:
            super().publish(table, token_ids, index)

    def release(self, table: BlockTable, *, spoiled: bool, current: bool) -> None:
        self._release_from(self._trimmed.pop(table), table, spoiled, current)

    def _trim(self, table: BlockTable, first: int) -> None:
        """Steps run in order, so a block that a step in flight reads may go to a later step."""
        trimmed = self._trimmed.setdefault(table, 0)
        if first > trimmed:
            rows, self._trimmed[table] = self._rows(table), first
            for block in rows[0][trimmed:first]:
                self._pool.release(block)
            for row in rows:
                row[trimmed:first] = array("i", [0]) * (first - trimmed)

    def _first(self, start: int) -> int:
        return max(start - self._window, 0) // self._block_size

    def _end(self, start: int, end: int) -> int:
        return -(-min(end, start + self._longest_chunk) // self._block_size)
