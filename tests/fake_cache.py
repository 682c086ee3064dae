"""A model's cache with no model. What it reads back shows any wrong sharing or early free."""

import struct
import zlib
from collections import defaultdict

from engine_core.kv_cache.layout import CacheGroup

FULL, WINDOW, STATE = CacheGroup("full"), CacheGroup("window", 2, 5), CacheGroup("state", 3)
LAYOUTS = {
    "full": (FULL,),
    "window": (WINDOW._replace(pages=1),),
    "full and window": (FULL, WINDOW),
    "full and state": (FULL._replace(pages=2), STATE),
    "state": (STATE,),
    "all kinds": (FULL, CacheGroup("window", 1, 1), WINDOW, STATE),
}


class FakeCache:
    """A full table holds each token's value. A window's also holds where the value belongs, and
    fails on one that has been freed. A state is a hash of every value that was fed to it."""

    def __init__(self, groups, block_size):
        self._block_size = block_size
        self._pages = defaultdict(lambda: [None] * block_size)
        self._windows = [g.window for g in groups if g.kind != "state" for _ in range(g.pages)]

    def run(self, chunk, start, values):
        """Feed it the values from that position on. Return the state after each, by length."""
        for row, (table, window) in enumerate(zip(chunk.tables, self._windows, strict=True)):
            for position, value in enumerate(values, start):
                block, slot = divmod(position, self._block_size)
                self._pages[table[block]][slot] = (row, position, value) if window else value ^ row
        if chunk.states is None:
            return {}
        source = chunk.states.writes.get(start, chunk.states.read)
        state, states = self._read_state(source, start) if source else 0, {}
        assert bool(source) == bool(start)
        for length, value in enumerate(values, start + 1):
            state = states[length] = zlib.crc32(struct.pack("i", value), state)
            for index, page in enumerate(chunk.states.writes.get(length, ())):
                self._pages[page] = [(index, length, state)] * self._block_size
        return states

    def digest(self, chunk, length, states):
        """Of all that the token before `length` sees. It fails on a slot that was never written."""
        digest = states.get(length, 0)
        for row, (table, window) in enumerate(zip(chunk.tables, self._windows, strict=True)):
            if window:
                read = self._read_window(table, row, length - window, length)
            else:
                read = []
                for block in range(-(-length // self._block_size)):
                    read += self._pages[table[block]]
                del read[length:]
            digest = zlib.crc32(struct.pack(f"{len(read)}i", *read), digest)
        return digest

    def check(self, chunks):
        """Once a step's chunks have run: each row found its window, and no state was disturbed."""
        for chunk in chunks:
            for row, window in enumerate(self._windows):
                if window:
                    self._read_window(chunk.tables[row], row, chunk.start - window + 1, chunk.end)
        routes = [chunk.states for chunk in chunks if chunk.states]
        written = [page for route in routes for slot in route.writes.values() for page in slot]
        assert len(written) == len(set(written))
        for read, writes in routes:
            assert not read or read in writes.values() or set(read).isdisjoint(written)

    def _read_window(self, table, row, start, end):
        values = []
        for position in range(max(start, 0), end):
            block, slot = divmod(position, self._block_size)
            *place, value = self._pages[table[block]][slot]
            assert place == [row, position]
            values.append(value)
        return values

    def _read_state(self, pages, length):
        state = self._pages[pages[0]][0][2]
        for index, page in enumerate(pages):
            assert self._pages[page] == [(index, length, state)] * self._block_size
        return state
