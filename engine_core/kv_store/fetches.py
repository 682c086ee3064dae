"""Decides which waiting sequences start from the store, and for how long they wait for it.

A sequence is looked up when it arrives, and loaded when its turn comes. So a long queue holds no
blocks, and one that is preempted or evicted meanwhile gets its blocks back from the store too.
"""

import math
import time
from concurrent import futures
from dataclasses import dataclass

from engine_core.kv_cache.manager import KVCacheManager
from engine_core.kv_store.entries import Names, Roots
from engine_core.kv_store.loader import Load, Loader, Wanted
from engine_core.scheduling.sequence import Sequence
from engine_core.scheduling.step_time import StepTimes
from engine_core.scheduling.stored_prefixes import Readiness

MOST_LOOKUPS = 3
"""For one wait in the queue. Another follows if blocks turn out to be damaged or evicted."""

GRACE_SHARE, LONGEST_GRACE_SECONDS = 1 / 32, 0.002
"""A step waits this share of its fixed cost for new lookups, whose requests would miss it."""


@dataclass(slots=True)
class _Fetch:
    """Hits are in blocks."""

    counted_on: int = 0  # the hit that the pool should have by now
    stored: int = 0  # the hit that a load would give
    before: int | None = None  # the pool's hit before the first load
    lookups: int = 0
    deadline: float = math.inf  # of the lookup or the load
    lookup: futures.Future[int] | None = None
    load: Load | None = None


class Fetches:
    def __init__(
        self, loader: Loader, cache: KVCacheManager, step_times: StepTimes, *, always: bool
    ) -> None:
        """With `always` it loads even where computing would be quicker."""
        self._loader, self._cache, self._step_times = loader, cache, step_times
        self._always = always
        self._fetches: dict[Sequence, _Fetch] = {}
        self._loading: dict[Sequence, _Fetch] = {}  # the oldest first
        # Those since the last step, by their last key. The samples of a request share one.
        self._new_lookups: dict[bytes, futures.Future[int]] = {}
        self.num_queries = self.num_hits = 0  # in tokens

    def advance(self) -> None:
        if self._new_lookups:
            grace = min(GRACE_SHARE * self._step_times.model.fixed, LONGEST_GRACE_SECONDS)
            futures.wait(self._new_lookups.values(), grace)
            self._new_lookups.clear()
        for sequence, fetch in list(self._loading.items()):
            assert fetch.load
            self._loader.advance(fetch.load)
            if fetch.load.is_done:
                self._end_load(sequence)
            elif self._is_overdue(fetch):
                self._give_up(sequence)

    def reset(self) -> None:
        for sequence in list(self._loading):
            self._end_load(sequence)
        self._fetches.clear()
        self._new_lookups.clear()

    def arrived(self, sequence: Sequence, roots: Roots) -> None:
        fetch = self._fetches[sequence] = _Fetch()
        self._look_up(sequence, fetch, roots, self._own_hit(sequence))

    def expected(self, sequence: Sequence) -> int:
        if (fetch := self._fetches.get(sequence)) is None:
            return 0
        lookup = fetch.lookup
        blocks = lookup.result() if lookup and lookup.done() else fetch.stored
        return blocks * self._cache.block_size

    def prepare(self, sequence: Sequence, roots: Roots) -> Readiness:
        if sequence not in self._fetches:
            self.arrived(sequence, roots)
        fetch = self._fetches[sequence]
        if fetch.load:
            return Readiness.LOADING
        if fetch.lookup:
            if fetch.lookup.done():
                fetch.stored = fetch.lookup.result()
            elif self._is_overdue(fetch):
                fetch.lookups = MOST_LOOKUPS
            else:
                return Readiness.LOADING
            fetch.lookup = None
        own = self._own_hit(sequence)
        if own < fetch.stored:
            return self._load(sequence, fetch, roots, own)
        if own < fetch.counted_on:
            self._look_up(sequence, fetch, roots, own)
        return Readiness.LOADING if fetch.lookup else Readiness.READY

    def give_way(self) -> bool:
        if not self._loading:
            return False
        self._end_load(next(reversed(self._loading)))
        return True

    def admitted(self, sequence: Sequence) -> None:
        fetch, cached = self._fetches.pop(sequence, _Fetch()), sequence.num_computed
        own = cached if fetch.before is None else min(fetch.before * self._cache.block_size, cached)
        self.num_queries += sequence.num_tokens - own
        self.num_hits += cached - own

    def forget(self, sequence: Sequence) -> None:
        if sequence in self._loading:
            self._end_load(sequence)
        self._fetches.pop(sequence, None)

    def _look_up(self, sequence: Sequence, fetch: _Fetch, roots: Roots, own: int) -> None:
        table, groups = sequence.table, self._cache.groups
        fetch.counted_on, most = own, sequence.max_cached // self._cache.block_size
        if most <= own or fetch.lookups == MOST_LOOKUPS:
            return
        pages = sum(group.size * min(len(group.needs(most)), most - own) for group in groups)
        if not self._is_worth_it(fetch, own, most, pages):
            return
        if (last := table.key_of(sequence.token_ids, most)) not in self._new_lookups:
            keys, names = table.keys[1 : most + 1], Names(roots, table)
            self._new_lookups[last] = self._loader.look_up(groups, keys, names, own)
        fetch.lookup, fetch.lookups = self._new_lookups[last], fetch.lookups + 1

    def _load(self, sequence: Sequence, fetch: _Fetch, roots: Roots, own: int) -> Readiness:
        cache, pool, table = self._cache, self._cache.pool, sequence.table
        cached, lacking, pages = [], [], cache.footprint.pages(sequence.num_tokens)
        for group in cache.groups:
            for index in group.needs(fetch.stored):
                key = table.key_of(sequence.token_ids, index + 1) + group.tag
                if (block := pool.lookup(key)) is not None:
                    cached.append(block)
                    pages -= 0 if pool.is_free(block) else group.size
                elif self._loader.is_loading(key):
                    return Readiness.LOADING
                else:
                    lacking.append((key, index, group.size))
        if not self._is_worth_it(fetch, own, fetch.stored, sum(each[2] for each in lacking)):
            fetch.counted_on, fetch.stored = own, 0
            return Readiness.READY
        if pages > pool.num_free:  # for the rest of it too, or the blocks would only be evicted
            return Readiness.NO_ROOM
        names = Names(roots, table)
        wanted = [Wanted(names.of(key, index), key, size) for key, index, size in lacking]
        fetch.load, fetch.counted_on = self._loader.start(cached, wanted), fetch.stored
        fetch.before = own if fetch.before is None else fetch.before
        self._loading[sequence] = fetch
        return Readiness.LOADING

    def _is_worth_it(self, fetch: _Fetch, own: int, hit: int, pages: int) -> bool:
        """If so, the sequence will wait for as long as it would have taken to compute the blocks.
        So a store that has slowed down can at worst double that time."""
        if not self._loader.health.check():
            return False
        if self._always:
            return True
        model, size = self._step_times.model, self._cache.block_size
        computing = model.reading(own * size, hit * size)
        fetch.deadline = time.monotonic() + computing
        return self._loader.seconds(hit - own, pages) < computing

    def _is_overdue(self, fetch: _Fetch) -> bool:
        return time.monotonic() > fetch.deadline or not self._loader.health.check()

    def _own_hit(self, sequence: Sequence) -> int:
        arguments = sequence.table, sequence.token_ids, sequence.max_cached, sequence.num_computed
        return self._cache.estimate(*arguments) // self._cache.block_size

    def _give_up(self, sequence: Sequence) -> None:
        self._loading[sequence].lookups = MOST_LOOKUPS
        self._end_load(sequence)

    def _end_load(self, sequence: Sequence) -> None:
        fetch = self._loading.pop(sequence)
        assert fetch.load
        self._loader.end(fetch.load)
        fetch.load, fetch.stored = None, 0
