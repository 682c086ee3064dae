"""The books of recurrent states. A block of this group is a *slot*, which holds one whole state.

A sequence has a slot of its own, which its chunks overwrite. A *snapshot* is a state that was
written to another slot at the end of a block, and published under that block's key once its step
was committed. A state is as large as thousands of tokens' keys and values, so snapshots are made
only where a later request is likely to start. None is made if the pool has no room for it.

Running a token twice would spoil a state. So each guessed token leaves its state in a slot that is
lent for the step, and the sequence goes on from the last one that came true.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from engine_core.kv_cache.groups import Group, Owner, PlannedChunk, StateRoute
from engine_core.kv_cache.layout import CacheGroup
from engine_core.kv_cache.pool import BlockPool
from engine_core.kv_cache.table import BlockTable

PROMPT_TAIL = 16
"""Templates drop earlier thoughts, so the next turn may leave a prompt this far before its end."""

NEAR_BLOCKS = 2
"""To save no more blocks than this, no snapshot is made and nobody waits."""

FINEST_GRID = 64
"""In blocks. The grid is coarser if its snapshots would take over half of what the KV does."""

GUESSING_SHARE = 4
"""Guesses evict cached prefixes, so their slots take at most one page in this many."""


@dataclass(slots=True)
class _Held:
    """Each mention of a slot here holds it once."""

    own: int | None = None
    source: int | None = None  # what the next chunk reads
    # For each chunk in flight: what it reads, and what it writes after so many tokens.
    routes: deque[tuple[int | None, dict[int, int]]] = field(default_factory=deque)
    marks: dict[int, bytes] = field(default_factory=dict)  # the snapshots it owes, by blocks
    used: list[bytes] = field(default_factory=list)  # the snapshots that it read or left for good
    latest: bytes = b""  # its snapshot at the last block's end, which goes when the next is made


class StateGroup(Group):
    def __init__(
        self,
        spec: CacheGroup,
        pool: BlockPool,
        block_size: int,
        tag: bytes,
        kv_pages: int,
        publish_kv: Callable[[BlockTable, list[int], int], None],
        is_current: Callable[[BlockTable], bool],
    ) -> None:
        """`kv_pages` is the size of a block in all other groups together."""
        super().__init__(spec, pool, block_size, tag)
        self._grid = max(FINEST_GRID, 1 << (2 * spec.pages // max(kv_pages, 1)).bit_length())
        self._kv_pages, self._publish_kv, self._is_current = kv_pages, publish_kv, is_current
        self._held: dict[BlockTable, _Held] = {}
        self._owing: dict[BlockTable, _Held] = {}  # those that have marks
        self._passing: set[bytes] = set()  # each `latest` that no sequence has asked to keep

    def usable_hit(self, table: BlockTable, token_ids: list[int], own: int, most: int) -> int:
        while most > own and self._find(table, token_ids, most) is None:
            most -= 1
        return most

    def needs(self, hit: int) -> range:
        return range(max(hit - 1, 0), hit)

    def is_passing(self, key: bytes) -> bool:
        return key in self._passing

    def cost(self, table: BlockTable, token_ids: list[int], own: int, hit: int) -> int:
        snapshot = self._find(table, token_ids, hit) if hit else None
        found = snapshot is not None and self._pool.is_free(snapshot)
        return self.size * (found + (table not in self._held))

    def adopt(self, table: BlockTable, token_ids: list[int], own: int, hit: int) -> None:
        held = self._held.setdefault(table, _Held())
        if hit and (snapshot := self._find(table, token_ids, hit)) is not None:
            self._go_on_from(snapshot, held)
            held.used.append(table.key_of(token_ids, hit) + self.tag)
            self._settle(table, held, hit)

    def grow(self, table: BlockTable, start: int, end: int) -> bool:
        if (held := self._held[table]).own is None:
            held.own = self._pool.take(self.size)  # only on a claim, which has counted it
        return True

    def expect(self, table: BlockTable, token_ids: list[int], hit: int, shared: int) -> None:
        request, size, far = table.request, self._block_size, hit + NEAR_BLOCKS
        tail = (len(request.prompt_token_ids) - PROMPT_TAIL) // size
        # Another question about the same images parts from this one after the last of them.
        seen = [(image.offset + image.length) // size for image in request.mm_features[-1:]]
        for blocks, least in ((tail, hit), *((each, far) for each in (shared, *seen))):
            if blocks > least:
                held = self._owing[table] = self._held[table]
                held.marks[blocks] = table.key_of(token_ids, blocks)

    def promised_hit(self, table: BlockTable, token_ids: list[int], most: int) -> int:
        promised = (
            blocks
            for other, held in self._owing.items()
            if other.request.priority <= table.request.priority and self._is_current(other)
            for blocks, key in held.marks.items()
            if blocks <= most and table.key_of(token_ids, blocks) == key
        )
        return max(promised, default=0)

    def guess_room(self, most: int, sequences: int) -> int:
        return min(most, self._slots_for_guesses() // sequences)

    def begin_step(self, owners: Sequence[Owner], chunks: Sequence[PlannedChunk]) -> None:
        pool, size = self._pool, self.size
        for owner, chunk in zip(owners, chunks, strict=True):
            held = self._held[owner.table]
            assert held.own is not None
            writes = {}
            if chunk.end % self._block_size < chunk.end - chunk.start:  # it ends a block
                for length in self._snapshots(owner, held, chunk):
                    if self._spare_pages() >= size:
                        writes[length] = pool.take(size)
            if chunk.end not in writes:
                pool.share(held.own)
                writes[chunk.end] = held.own
            held.routes.append((held.source, writes))
            held.source = writes[chunk.end]
            pool.share(held.source)

        spare = self._slots_for_guesses()
        guessing = sum(1 for chunk in chunks if chunk.lookahead)
        for owner, chunk in zip(owners, chunks, strict=True):
            read, writes = self._held[owner.table].routes[-1]
            if chunk.lookahead:
                chunk.lookahead = min(chunk.lookahead, spare // guessing)
                spare, guessing = spare - chunk.lookahead, guessing - 1
                for guess in range(chunk.lookahead):
                    writes[chunk.end + 1 + guess] = pool.take(size)
            chunk.states = StateRoute(
                None if read is None else pool.pages_of(read),
                {length: pool.pages_of(slot) for length, slot in writes.items()},
            )

    def end_step(self, owners: Sequence[Owner], chunks: Sequence[PlannedChunk]) -> None:
        for owner, chunk in zip(owners, chunks, strict=True):
            if (table := owner.table).rows is not chunk.tables:
                continue
            held = self._held[table]
            read, writes = held.routes.popleft()
            sound = len(owner.token_ids) - 1 if chunk.lookahead else chunk.end
            if chunk.lookahead:  # a later chunk that is in flight has run the true guesses again
                newest = held.routes[0][1] if held.routes else writes
                self._go_on_from(newest[owner.num_computed], held)
            for length in sorted(writes):
                if length <= sound and not length % self._block_size and writes[length] != held.own:
                    self._keep(owner, held, length // self._block_size, writes[length])
            if held.marks:
                self._settle(table, held, sound // self._block_size)
            # The first guess's slot last, so that it is the first to be used again.
            self._let_go(read, *reversed(writes.values()))

    def release(self, table: BlockTable, *, spoiled: bool, current: bool) -> None:
        held = self._held.pop(table)
        self._owing.pop(table, None)
        self._passing.discard(held.latest)
        for read, writes in held.routes:
            self._let_go(read, *writes.values())
        self._let_go(held.source, held.own)
        for key in reversed([*held.used, held.latest]):
            (self._pool.unpublish if spoiled else self._pool.refresh)(key)

    def _spare_pages(self) -> int:
        """A slot is held until the next step has read it. Before that, each sequence may need a
        block, and would preempt another for it."""
        return max(self._pool.num_free - self._kv_pages * len(self._held), 0)

    def _slots_for_guesses(self) -> int:
        return min(self._spare_pages(), self._pool.num_pages // GUESSING_SHARE) // self.size

    def _snapshots(self, owner: Owner, held: _Held, chunk: PlannedChunk) -> list[int]:
        """The lengths at which a chunk should leave one, the most useful first."""
        table, token_ids, size = owner.table, owner.token_ids, self._block_size
        if not self._is_current(table):
            return []
        ends, grid = range(chunk.start // size + 1, chunk.end // size + 1), self._grid
        wanted = [*sorted(held.marks), ends[-1], *range(ends[0] + -ends[0] % grid, ends.stop, grid)]
        lengths = []
        for blocks in dict.fromkeys(each for each in wanted if each in ends):
            # With two steps in flight, the last token may not be known yet.
            if blocks * size > len(token_ids) or self._find(table, token_ids, blocks) is None:
                lengths.append(blocks * size)
            elif blocks in held.marks:
                self._passing.discard(held.marks[blocks] + self.tag)
        return lengths

    def _keep(self, owner: Owner, held: _Held, blocks: int, slot: int) -> None:
        if not self._is_current(table := owner.table):
            return
        key = table.key_of(owner.token_ids, blocks) + self.tag
        self._publish_kv(table, owner.token_ids, blocks * self._block_size)
        self._pool.publish(slot, key)
        if blocks in held.marks or not blocks % self._grid:
            held.used.append(key)
            self._passing.discard(key)
        elif self._pool.is_published(slot):
            if held.latest in self._passing:
                self._passing.remove(held.latest)
                self._pool.unpublish(held.latest)
            held.latest = key
            self._passing.add(key)

    def _settle(self, table: BlockTable, held: _Held, blocks: int) -> None:
        """It owes nothing up to there any more."""
        held.marks = {mark: key for mark, key in held.marks.items() if mark > blocks}
        if not held.marks:
            self._owing.pop(table, None)

    def _go_on_from(self, slot: int, held: _Held) -> None:
        self._pool.share(slot)
        self._let_go(held.source)
        held.source = slot

    def _let_go(self, *slots: int | None) -> None:
        for slot in slots:
            if slot is not None:
                self._pool.release(slot)
