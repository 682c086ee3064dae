"""Gives each sequence its blocks in every cache group, and finds the prefixes that it can share.

A hit is the longest that all groups accept. Callers count in tokens, and never ask a group's kind.
"""

from array import array
from collections.abc import Sequence

from engine_core.kv_cache.groups import FullGroup, Group, Owner, PlannedChunk, WindowGroup
from engine_core.kv_cache.layout import CacheGroup, Footprint, num_tables
from engine_core.kv_cache.pool import BlockPool
from engine_core.kv_cache.states import NEAR_BLOCKS, StateGroup
from engine_core.kv_cache.table import BlockTable
from engine_core.proto.messages import EngineCoreRequest


class KVCacheManager:
    def __init__(self, num_pages: int, footprint: Footprint, enable_prefix_caching: bool) -> None:
        self.pool = BlockPool(num_pages)
        self.footprint = footprint
        groups, self.block_size, _ = footprint
        self.caching = enable_prefix_caching
        self._epoch, self._num_tables = 0, num_tables(groups)
        self.groups = [self._new_group(groups, index) for index in range(len(groups))]
        # A full group accepts every hit that is shorter than one that it accepts.
        self._choosy = self.groups[groups[0].kind == "full" :]

    @property
    def usage(self) -> float:
        return 1 - self.pool.num_free / self.pool.num_pages

    def new_table(self, request: EngineCoreRequest) -> BlockTable:
        return BlockTable.of(request, self.block_size)

    def estimate(self, table: BlockTable, token_ids: list[int], max_cached: int, guess: int) -> int:
        """How many tokens `claim` would reuse. It is quicker with a good guess."""
        if not self.caching:
            return 0
        most = max_cached // self.block_size
        hit = self.groups[0].estimate(table, token_ids, min(guess // self.block_size, most), most)
        return self._agree(table, token_ids, 0, hit) * self.block_size

    def should_wait(self, table: BlockTable, token_ids: list[int], max_cached: int) -> bool:
        """Whether a running sequence will soon let this one's claim reuse much more."""
        most = max_cached // self.block_size
        promised = self.groups[-1].promised_hit(table, token_ids, most) - NEAR_BLOCKS
        tokens = promised * self.block_size
        return tokens > 0 and tokens > self.estimate(table, token_ids, max_cached, tokens)

    def claim(self, table: BlockTable, token_ids: list[int], max_cached: int) -> int | None:
        """Give an empty table room to compute the tokens, reusing up to `max_cached` of them.

        Return how many are reused, or None, with nothing changed, if the pool is too full.
        """
        table.rows = [array("i") for _ in range(self._num_tables)]
        table.epoch = self._epoch
        hit, shared = self._hit(table, token_ids, 0, max_cached // self.block_size)
        if not self._adopt(table, token_ids, 0, hit):
            return None
        table.claimed = True
        self._expect(table, token_ids, hit, shared)
        return hit * self.block_size

    def catch_up(
        self, table: BlockTable, token_ids: list[int], num_computed: int, max_cached: int
    ) -> int:
        """Take over what others have computed since the claim. Return the new count."""
        own = num_computed // self.block_size
        hit, shared = self._hit(table, token_ids, own, max_cached // self.block_size)
        if hit > own and self._adopt(table, token_ids, own, hit):
            num_computed = hit * self.block_size
        self._expect(table, token_ids, num_computed // self.block_size, shared)
        return num_computed

    def grow(self, table: BlockTable, start: int, end: int) -> bool:
        """Make room for the chunk that goes from `start` towards `end`, and free what lies too far
        behind it. Return False if the pool runs out first."""
        for group in self.groups:  # noqa: SIM110, since a generator would take twice as long
            if not group.grow(table, start, end):
                return False
        return True

    def publish(self, table: BlockTable, token_ids: list[int], num_computed: int) -> None:
        """Offer the full blocks among the first `num_computed` tokens to later sequences."""
        while (index := table.num_published) < num_computed // self.block_size:
            if self._is_current(table):
                for group in self.groups:
                    group.publish(table, token_ids, index)
            table.num_published += 1

    def guess_room(self, most: int, sequences: int) -> int:
        """How many guesses, up to `most`, each of so many sequences has room for."""
        return self.groups[-1].guess_room(most, sequences)

    def begin_step(self, owners: Sequence[Owner], chunks: Sequence[PlannedChunk]) -> None:
        """Once a step's chunks are chosen. It completes them, and may lower their lookahead."""
        for group in self.groups:
            group.begin_step(owners, chunks)

    def end_step(self, owners: Sequence[Owner], chunks: Sequence[PlannedChunk]) -> None:
        """Once the owners have the step's tokens, and before those that ended are released."""
        for group in self.groups:
            group.end_step(owners, chunks)

    def release(self, table: BlockTable, *, spoiled: bool = False) -> None:
        """Empty a table. Spoiled blocks leave the cache too."""
        if table.claimed:
            # The full group last, since the others' blocks are of no use without its own.
            for group in reversed(self.groups):
                group.release(table, spoiled=spoiled, current=self._is_current(table))
            table.rows, table.claimed = [], False

    def reset_prefix_cache(self) -> None:
        """Forget every prefix. Running sequences keep their blocks, but publish no more."""
        self.pool.unpublish_all()
        self._epoch += 1

    def _is_current(self, table: BlockTable) -> bool:
        return self.caching and table.epoch == self._epoch

    def _hit(self, table: BlockTable, token_ids: list[int], own: int, most: int) -> tuple[int, int]:
        """The longest hit that all groups accept, and the longest that the first one does."""
        if most <= own or not self._is_current(table):
            return own, own
        shared = self.groups[0].usable_hit(table, token_ids, own, most)
        return self._agree(table, token_ids, own, shared), shared

    def _agree(self, table: BlockTable, token_ids: list[int], own: int, hit: int) -> int:
        """Shorten a hit of the first group until no group shortens it."""
        longer = None
        while hit != longer:
            longer = hit
            for group in self._choosy:
                hit = group.usable_hit(table, token_ids, own, hit)
        return hit

    def _adopt(self, table: BlockTable, token_ids: list[int], own: int, hit: int) -> bool:
        groups = self.groups
        if sum(max(g.cost(table, token_ids, own, hit), 0) for g in groups) > self.pool.num_free:
            return False
        for group in groups:
            group.adopt(table, token_ids, own, hit)
        table.num_published = hit
        return self.grow(table, hit * self.block_size, len(token_ids))

    def _expect(self, table: BlockTable, token_ids: list[int], hit: int, shared: int) -> None:
        if self._is_current(table):
            self.groups[-1].expect(table, token_ids, hit, shared)

    def _new_group(self, specs: Sequence[CacheGroup], index: int) -> Group:
        spec, first_row = specs[index], num_tables(specs[:index])
        tag = b"\0" * index  # so the first group's keys are the table's own
        common = spec, self.pool, self.block_size, tag
        match spec.kind:
            case "full":
                return FullGroup(*common, first_row, replaces_twins=len(specs) > 1)
            case "window":
                return WindowGroup(*common, first_row, self.footprint.longest_chunk)
            case "state":
                return StateGroup(*common, first_row, self.publish, self._is_current)
