"""Saves blocks from the pool, on a thread of its own.

It holds no block, so it can never keep one from a request. It copies a block that is still cached,
and drops the copy if the block has been evicted meanwhile. So a store that is slower than the model
only misses some blocks.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import NamedTuple

from engine_core.backends.pages import Bytes, PageCopier
from engine_core.kv_cache.pool import BlockPool
from engine_core.kv_store.entries import header_of
from engine_core.kv_store.health import Health
from engine_core.kv_store.interface import BlockStore, Entry

PATIENCE_SECONDS = 30.0
TOUCHED_AT_ONCE = 256
MOST_DOOMED = 2**16
MOST_STAGED = 3
"""Batches that have left a device, and are not yet in the store."""


class Save(NamedTuple):
    name: bytes
    used_at: int
    key: bytes  # the pool's
    block: int
    takes: int  # how often the block had been taken
    pages: Sequence[int]
    replaces: bytes | None = None  # the name of an entry that is then of no more use


class Saver:
    def __init__(
        self,
        store: BlockStore,
        pool: BlockPool,
        copier: Callable[[], PageCopier],
        progress: threading.Event,
    ) -> None:
        """`copier` gives that of the pool's present memory. `progress` is set after each job."""
        self._store, self._pool, self._copier, self._progress = store, pool, copier, progress
        self._concurrent = copier().concurrent
        self.health = Health(store.label, "be written")
        self.num_bytes = 0
        self._thread = ThreadPoolExecutor(1, "kv_store saves")
        self._lock = threading.Lock()
        # By name. Each holds at most as many as the pool has pages.
        self._offered = OrderedDict[bytes, Save]()
        self._absent = OrderedDict[bytes, Save]()  # from the store
        self._doomed: set[bytes] = set()
        self._is_sifting = False
        self._num_jobs = 0

    @property
    def is_busy(self) -> bool:
        return bool(self._num_jobs or self._absent) and self.health.check()

    @property
    def needs_loop(self) -> bool:
        return not self._concurrent and self.is_busy

    def offer(self, saves: Iterable[Save]) -> None:
        """Those that the store has are marked as used, and the rest are saved."""
        with self._lock:
            self._add(self._offered, saves)
            self._start_sifting()

    def delete(self, names: Iterable[bytes]) -> None:
        """After any save of them that has begun."""
        with self._lock:
            if len(self._doomed) < MOST_DOOMED:
                self._doomed.update(names)
            self._start_sifting()

    def advance(self) -> None:
        """Between steps: start the copies that only the loop may."""
        while not self._concurrent and self._num_jobs <= MOST_STAGED and self._absent:
            with self.health.attempt(PATIENCE_SECONDS):
                if job := self._start_copy():
                    with self._lock:
                        self._submit(job)

    def _start_sifting(self) -> None:
        if not self._is_sifting:
            self._is_sifting = True
            self._submit(self._sift)

    def _submit(self, job: Callable[[], None]) -> None:
        def run() -> None:
            job()
            with self._lock:
                self._num_jobs -= 1
            self._progress.set()

        self._num_jobs += 1
        self._thread.submit(run)

    def _sift(self) -> None:
        with self._lock:
            saves = [self._offered.pop(name) for name in [*islice(self._offered, TOUCHED_AT_ONCE)]]
            doomed, self._doomed = list(self._doomed), set()
        with self.health.attempt(PATIENCE_SECONDS):
            if doomed:
                self._store.delete(doomed)
            if saves and self.health.check():
                found = self._store.touch({each.name: each.used_at for each in saves})
                with self._lock:
                    self._add(self._absent, (s for s, f in zip(saves, found, strict=True) if not f))
        while self._concurrent and self._absent:
            if job := self._start_copy():
                job()
        with self._lock:
            self._is_sifting = False
            if self._offered or self._doomed:
                self._start_sifting()

    def _start_copy(self) -> Callable[[], None] | None:
        """Of the next batch. The result finishes it, and saves it."""
        # The cache is emptied before the pool's memory is replaced. So a block that is found cached
        # after this line lies in this copier's memory.
        copier, usable = self._copier(), self.health.check()
        batch: list[Save] = []
        pages: list[int] = []
        with self._lock:
            while self._absent and len(pages) * copier.width < copier.batch_bytes:
                _, save = self._absent.popitem(last=False)
                if usable and self._is_intact(save):
                    batch.append(save)
                    pages += save.pages
        if not batch:
            return None
        rows = copier.read(pages)
        return lambda: self._put(batch, rows)

    def _put(self, batch: list[Save], read: Callable[[], Bytes]) -> None:
        with self.health.attempt(PATIENCE_SECONDS):
            rows, entries, replaced = read(), [], []
            for save in batch:
                content, rows = rows[: len(save.pages)].reshape(-1), rows[len(save.pages) :]
                if self._is_intact(save):
                    header = header_of(save.name, content)
                    entries.append(Entry(save.name, save.used_at, header, content))
                    replaced += [save.replaces] if save.replaces else []
            if entries and self.health.check():
                self._store.put(entries)
                self.num_bytes += sum(each.content.size for each in entries)
                if replaced:
                    self._store.delete(replaced)

    def _is_intact(self, save: Save) -> bool:
        """A block that was evicted may be back under its key, and only half computed."""
        pool = self._pool
        return pool.lookup(save.key) == save.block and pool.takes[save.block] == save.takes

    def _add(self, queue: OrderedDict[bytes, Save], saves: Iterable[Save]) -> None:
        """The oldest make way, since the pool evicts those first too."""
        queue.update((save.name, save) for save in saves)
        while len(queue) > self._pool.num_pages:
            queue.popitem(last=False)
