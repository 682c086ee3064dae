"""Decides which of the running sequences' blocks are offered to the store, and when.

A block is offered once the step that filled it has been committed. The blocks that a sequence found
cached are offered too, which marks them as used, and saves again any that the store has lost.
"""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from engine_core.kv_cache.groups import Group
from engine_core.kv_cache.manager import KVCacheManager
from engine_core.kv_store.entries import Names, Roots
from engine_core.kv_store.saver import Save, Saver
from engine_core.scheduling.plan import Chunk
from engine_core.scheduling.sequence import Sequence

RENEWAL_SECONDS = 60.0
"""A running sequence's entries are marked as used this often."""

PASSING_BYTES_PER_SECOND = 5e6
"""A sequence leaves a snapshot at every block, and they are large. So it saves only this much of
them, which is for a core that takes over, and then its last, which is for the next turn."""


@dataclass(slots=True)
class _Trail:
    names: Names
    renewed_at: float
    used_at: int
    passing_at: float  # when its latest passing snapshot was offered
    num_offered: int = 0  # blocks
    passing_name: bytes | None = None  # of that snapshot
    unsaved: Save | None = None  # a later one


class Offers:
    def __init__(self, saver: Saver, cache: KVCacheManager, page_bytes: int) -> None:
        self._saver, self._cache, self._page_bytes = saver, cache, page_bytes
        self._trails: dict[Sequence, _Trail] = {}

    def reset(self) -> None:
        self._trails.clear()

    def admitted(self, sequence: Sequence, roots: Roots) -> None:
        now = time.monotonic()
        self._trails[sequence] = _Trail(Names(roots, sequence.table), now, time.time_ns(), now)

    def committed(self, owners: Iterable[Sequence], chunks: Iterable[Chunk]) -> None:
        if not self._saver.health.check():
            return
        saves, size = [], self._cache.block_size
        for sequence, chunk in zip(owners, chunks, strict=True):
            table, trail = sequence.table, self._trails.get(sequence)
            if not trail or table.num_published == trail.num_offered:
                continue
            # A tower may fail by chance, and an image's rows then hold NaN until that is noticed.
            if table.rows is chunk.tables and (sequence.reported or not chunk.request.mm_features):
                sound = sequence.num_tokens - 1 if chunk.lookahead else chunk.end
                saves += self._new_saves(sequence, trail, min(table.num_published, sound // size))
        if saves:
            self._saver.offer(saves)

    def released(self, sequence: Sequence, *, spoiled: bool) -> None:
        if (trail := self._trails.pop(sequence, None)) is None:
            return
        if not spoiled:
            self._offer_unsaved(trail)
            return
        keys = sequence.table.keys[1 : sequence.table.num_published + 1]
        self._saver.delete(
            trail.names.of(key + group.tag, index)
            for group in self._cache.groups
            for index, key in enumerate(keys)
        )

    def flush(self) -> None:
        for trail in self._trails.values():
            self._offer_unsaved(trail)

    def _new_saves(self, sequence: Sequence, trail: _Trail, end: int) -> list[Save]:
        now, saves = time.monotonic(), []
        # What was offered before the store's last rest may have been dropped.
        if trail.renewed_at < max(now - RENEWAL_SECONDS, self._saver.health.rests_until):
            trail.renewed_at, trail.used_at, trail.num_offered = now, time.time_ns(), 0
        for index in range(trail.num_offered, end):
            key = sequence.table.key_of(sequence.token_ids, index + 1)
            for group in self._cache.groups:
                if save := self._save_of(trail, group, key + group.tag, index):
                    if group.is_passing(save.key):
                        trail.unsaved = save
                    else:
                        saves.append(save)
        trail.num_offered = max(trail.num_offered, end)
        if trail.unsaved:
            size = len(trail.unsaved.pages) * self._page_bytes
            if (now - trail.passing_at) * PASSING_BYTES_PER_SECOND >= size:
                saves.append(self._take_unsaved(trail))
        return saves

    def _save_of(self, trail: _Trail, group: Group, key: bytes, index: int) -> Save | None:
        pool = self._cache.pool
        if (block := pool.lookup(key)) is None:
            return None
        # Later blocks count as older, so that eviction shortens a prefix and does not uproot it.
        name, used_at = trail.names.of(key, index), trail.used_at - 1000 * index
        return Save(name, used_at, key, block, pool.takes[block], pool.pages_of(block))

    def _offer_unsaved(self, trail: _Trail) -> None:
        if trail.unsaved:
            self._saver.offer([self._take_unsaved(trail)])

    def _take_unsaved(self, trail: _Trail) -> Save:
        assert trail.unsaved
        save, trail.unsaved = trail.unsaved, None
        if save.name != trail.passing_name:
            save = save._replace(replaces=trail.passing_name)
        trail.passing_name, trail.passing_at = save.name, time.monotonic()
        return save
