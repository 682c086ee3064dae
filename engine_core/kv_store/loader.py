"""Finds how much of a sequence the store has, and reads that into the pool, on other threads.

Only the loop takes, publishes and releases blocks. A thread writes to a load's blocks only after it
has checked their entries, and never once the load has ended.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from engine_core.backends.pages import Bytes, PageCopier
from engine_core.kv_cache.groups import Group
from engine_core.kv_cache.pool import BlockPool
from engine_core.kv_store.entries import HEADER_BYTES, DamagedEntryError, Names, content_of
from engine_core.kv_store.health import Health
from engine_core.kv_store.interface import BlockStore

THREADS = 2
MOST_STAGED = 4
"""Of a load's batches, how many may be on their way to a device."""

ASKED_AT_ONCE = 32

PATIENCE_SECONDS = 2.0
SLOWEST_BYTES_PER_SECOND = 2e7
"""A call has hung if it takes PATIENCE_SECONDS longer than this speed explains."""

MEMORY_SECONDS = 60.0
"""A measurement is forgotten after this long, so that a store that was slow gets another try."""


class Rate:
    """Seconds for each unit of work, in which recent work counts most."""

    def __init__(self, unmeasured: float) -> None:
        self._unmeasured = unmeasured
        self._sums = 0.0, 0.0, -math.inf  # the seconds, the units, and when they were last added to

    def seconds(self, units: float) -> float:
        seconds, done, when = self._sums
        recent = time.monotonic() - when < MEMORY_SECONDS
        return units * (seconds / done if recent else self._unmeasured)

    def observe(self, units: float, since: float) -> None:
        (seconds, done, when), now = self._sums, time.monotonic()
        kept = 7 / 8 if now - when < MEMORY_SECONDS else 0
        self._sums = kept * seconds + now - since, kept * done + units, now


class Wanted(NamedTuple):
    name: bytes
    key: bytes  # the pool's
    size: int  # in pages


class _Filling(NamedTuple):
    name: bytes
    key: bytes
    block: int
    pages: Sequence[int]


@dataclass(slots=True, eq=False)
class _Batch:
    blocks: list[_Filling]  # of one size
    # The keys of those that were written, and the quick half of that. It runs only while they are
    # being written, so it can be cancelled during any wait for the store.
    written: Future[tuple[list[bytes], Callable[[], None]] | None] = field(default_factory=Future)


@dataclass(slots=True, eq=False)
class Load:
    held: list[int]  # in the order of the sequence
    blocks: dict[bytes, int]  # by key, those that it fills
    unsent: deque[_Batch]
    num_bytes: int  # that are left
    sent: deque[_Batch] = field(default_factory=deque)

    @property
    def is_done(self) -> bool:
        return not (self.unsent or self.sent)


class Loader:
    def __init__(
        self,
        store: BlockStore,
        pool: BlockPool,
        copier: Callable[[], PageCopier],
        progress: threading.Event,
    ) -> None:
        """`copier` gives that of the pool's present memory. `progress` is set after each job."""
        self._store, self._pool, self._copier, self._progress = store, pool, copier, progress
        self.health = Health(store.label, "be read")
        self._per_question, self._per_byte = Rate(1e-4), Rate(1e-9)
        self._looking = ThreadPoolExecutor(THREADS, "kv_store lookups")
        self._reading = ThreadPoolExecutor(THREADS, "kv_store loads")
        self._loads: list[Load] = []

    def seconds(self, blocks: int, pages: int) -> float:
        """About how long it takes to find so many blocks and to load so many pages."""
        ahead = sum(load.num_bytes for load in self._loads)
        reading = self._per_byte.seconds(ahead + pages * self._copier().width)
        return reading + self._per_question.seconds(1 + blocks // ASKED_AT_ONCE)

    def look_up(
        self, groups: Sequence[Group], keys: Sequence[bytes], names: Names, own: int
    ) -> Future[int]:
        """The longest hit that the pool and the store have between them, or `own` if none is
        longer. `keys` are those of the blocks that could be used."""
        found = self._looking.submit(self._longest_hit, groups, keys, names, own)
        found.add_done_callback(lambda _: self._progress.set())
        return found

    def is_loading(self, key: bytes) -> bool:
        return any(key in load.blocks for load in self._loads)

    def start(self, cached: Sequence[int], wanted: Sequence[Wanted]) -> Load:
        """It holds the `cached` blocks too, which those that it takes could otherwise evict."""
        pool, copier = self._pool, self._copier()
        for block in cached:
            pool.share(block)
        blocks = {each.key: pool.take(each.size) for each in wanted}
        batches: deque[_Batch] = deque()
        for name, key, size in wanted:
            last = batches[-1].blocks if batches else []
            fits = (len(last) + 1) * size * copier.width <= copier.batch_bytes
            if not (last and fits and len(last[0].pages) == size):
                batches.append(_Batch([]))
            batches[-1].blocks.append(_Filling(name, key, blocks[key], pool.pages_of(blocks[key])))
        num_bytes = copier.width * sum(each.size for each in wanted)
        self._loads.append(load := Load([*cached, *blocks.values()], blocks, batches, num_bytes))
        self.advance(load)
        return load

    def advance(self, load: Load) -> None:
        """Between steps: publish what has been read, and ask for more."""
        while load.sent and load.sent[0].written.done():
            self._publish(load, load.sent.popleft())
        copier = self._copier()
        while load.unsent and (copier.concurrent or len(load.sent) < MOST_STAGED):
            load.sent.append(batch := load.unsent.popleft())
            self._reading.submit(self._read, batch, copier)

    def end(self, load: Load) -> None:
        """What it has read stays cached. It waits only for copies that have begun."""
        for batch in [each for each in load.sent if not each.written.cancel()]:
            self._publish(load, batch)
        for block in reversed(load.held):
            self._pool.release(block)
        self._loads.remove(load)

    def _publish(self, load: Load, batch: _Batch) -> None:
        load.num_bytes -= self._copier().width * sum(len(each.pages) for each in batch.blocks)
        if written := batch.written.result():
            keys, finish = written
            with self.health.attempt(math.inf):
                finish()
                for key in keys:
                    self._pool.publish(load.blocks[key], key)

    def _read(self, batch: _Batch, copier: PageCopier) -> None:
        started, result = time.monotonic(), None
        size = len(batch.blocks[0].pages) * copier.width
        patience = PATIENCE_SECONDS + len(batch.blocks) * size / SLOWEST_BYTES_PER_SECOND
        sound: list[tuple[_Filling, Bytes]] = []
        if not batch.written.cancelled() and self.health.check():
            with self.health.attempt(patience):
                sound = self._fetch(batch.blocks, size)
        if batch.written.set_running_or_notify_cancel():
            with self.health.attempt(math.inf):
                pages = [page for each, _ in sound for page in each.pages]
                rows = [row for _, content in sound for row in content.reshape(-1, copier.width)]
                if sound:
                    result = [each.key for each, _ in sound], copier.write(pages, rows)
            batch.written.set_result(result)
        if sound:
            self._per_byte.observe(len(sound) * size, started)
        self._progress.set()

    def _fetch(self, blocks: list[_Filling], size: int) -> list[tuple[_Filling, Bytes]]:
        """Those whose entries are sound. The others' are removed, so that they are saved anew."""
        sound, damaged = [], []
        entries = self._store.get([each.name for each in blocks], HEADER_BYTES + size)
        for block, entry in zip(blocks, entries, strict=True):
            try:
                if isinstance(entry, str):
                    raise DamagedEntryError(entry)
                if entry is not None:
                    sound.append((block, content_of(entry, block.name, size)))
            except DamagedEntryError as error:
                self.health.damaged(str(error))
                damaged.append(block.name)
        if damaged:
            self._store.delete(damaged)
        return sound

    def _longest_hit(
        self, groups: Sequence[Group], keys: Sequence[bytes], names: Names, own: int
    ) -> int:
        """The pool changes meanwhile, so the answer is only likely."""
        known: dict[tuple[Group, int], list[bool]] = {}  # by run of ASKED_AT_ONCE blocks

        def lacks(group: Group, index: int) -> bool:
            run, place = divmod(index, ASKED_AT_ONCE)
            if (group, run) not in known:
                first = index - place
                tagged = [key + group.tag for key in keys[first : first + ASKED_AT_ONCE]]
                known[group, run] = self._available(tagged, first, names)
            return not known[group, run][place]

        hit, longer = len(keys), None
        while own < hit != longer:
            longer = hit
            for group in groups:
                # Every hit past a block that is lacking needs that block too.
                hit = next((index for index in group.needs(hit) if lacks(group, index)), hit)
                if hit <= own:
                    break
        return max(hit, own)

    def _available(self, keys: list[bytes], first: int, names: Names) -> list[bool]:
        found = [self._pool.lookup(key) is not None for key in keys]
        asked = [place for place, cached in enumerate(found) if not cached]
        if asked and self.health.check():
            with self.health.attempt(PATIENCE_SECONDS):
                started = time.monotonic()
                stored = self._store.has([names.of(keys[at], first + at) for at in asked])
                self._per_question.observe(1, started)
                for place, has in zip(asked, stored, strict=True):
                    found[place] = has
        return found
