"""A block store as the scheduler sees it: sequences that wait fetch, and those that run offer."""

import threading
import time
from collections.abc import Callable, Iterable

from engine_core.backends.pages import PageCopier
from engine_core.kv_cache.manager import KVCacheManager
from engine_core.kv_store.entries import Roots
from engine_core.kv_store.fetches import Fetches
from engine_core.kv_store.interface import BlockStore
from engine_core.kv_store.loader import Loader
from engine_core.kv_store.offers import Offers
from engine_core.kv_store.saver import Saver
from engine_core.proto.config import EngineConfig
from engine_core.proto.limits import FLUSH_SECONDS
from engine_core.proto.messages import SchedulerStats
from engine_core.scheduling.plan import Chunk
from engine_core.scheduling.sequence import Sequence
from engine_core.scheduling.step_time import StepTimes
from engine_core.scheduling.stored_prefixes import Readiness, StoredPrefixes


class PrefixesInStore(StoredPrefixes):
    def __init__(
        self,
        config: EngineConfig,
        store: BlockStore,
        cache: KVCacheManager,
        step_times: StepTimes,
        copier: Callable[[], PageCopier],
        roots: Callable[[], Roots | None],
    ) -> None:
        """`copier` and `roots` follow the pool's memory and the weights. Weights that are not known
        have no roots, and the store is then not used."""
        self._find_roots, self._roots = roots, roots()
        self._flush_seconds = min(FLUSH_SECONDS, config.step_timeout / 2)
        self._progress = threading.Event()
        self._saver = Saver(store, cache.pool, copier, self._progress)
        self._loader = Loader(store, cache.pool, copier, self._progress)
        self._offers = Offers(self._saver, cache, copier().width)
        always = config.kv_store_loads == "always"
        self._fetches = Fetches(self._loader, cache, step_times, always=always)

    @property
    def has_work(self) -> bool:
        return self._saver.needs_loop

    def advance(self) -> None:
        self._progress.clear()
        self._fetches.advance()
        self._saver.advance()

    def wait(self, seconds: float) -> None:
        self._progress.wait(seconds)

    def flush(self) -> None:
        deadline = time.monotonic() + self._flush_seconds
        self._offers.flush()
        while (left := deadline - time.monotonic()) > 0:
            self._progress.clear()
            self._saver.advance()
            if not self._saver.is_busy:
                return
            self._progress.wait(left)

    def reset(self) -> None:
        self._fetches.reset()
        self._offers.reset()
        self._roots = self._find_roots()

    def count(self, stats: SchedulerStats) -> None:
        stats.external_prefix_cache_queries = self._fetches.num_queries
        stats.external_prefix_cache_hits = self._fetches.num_hits
        stats.kv_store_saved_bytes = self._saver.num_bytes
        stats.kv_store_errors = self._saver.health.num_errors + self._loader.health.num_errors

    def arrived(self, sequence: Sequence) -> None:
        if self._roots:
            self._fetches.arrived(sequence, self._roots)

    def expected(self, sequence: Sequence) -> int:
        return self._fetches.expected(sequence)

    def prepare(self, sequence: Sequence) -> Readiness:
        return self._fetches.prepare(sequence, self._roots) if self._roots else Readiness.READY

    def give_way(self) -> bool:
        return self._fetches.give_way()

    def admitted(self, sequence: Sequence) -> None:
        if self._roots:
            self._fetches.admitted(sequence)
            self._offers.admitted(sequence, self._roots)

    def committed(self, owners: Iterable[Sequence], chunks: Iterable[Chunk]) -> None:
        self._offers.committed(owners, chunks)

    def released(self, sequence: Sequence, *, spoiled: bool = False) -> None:
        self._fetches.forget(sequence)
        self._offers.released(sequence, spoiled=spoiled)
