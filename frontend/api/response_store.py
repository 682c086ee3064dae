"""The responses that clients may fetch, refer to and continue. Each API key sees only its own.

The store is an SQLite database: in memory, or in a file that the server's processes share.

A response holds only the items that it added, and names its parent, so a chain takes space in
proportion to its length. One that has expired or been deleted is hidden at once, but its items stay
until no later response needs them. So a conversation is read whole or not at all.

When the store is full, the key that holds the most loses its least recently continued chain.
"""

import asyncio
import contextlib
import logging
import sqlite3
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from engine_core.frontend.api.errors import StatusError

logger = logging.getLogger(__name__)

MAX_CONVERSATION_BYTES = 64 * 2**20
"""What one request may read from the store. A short body could otherwise ask for any amount."""

ROW_BYTES = 256
"""What a row and its index entries take beyond its JSON, rounded up."""

LOCK_SECONDS = 5.0
"""How long to wait for another process, which may have frozen in mid-write."""

Item = dict[str, Any]
T = TypeVar("T")

_SCHEMA = """
PRAGMA foreign_keys = ON;
PRAGMA synchronous = OFF;  -- it does not outlive the server
PRAGMA secure_delete = ON;
PRAGMA temp_store = MEMORY;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS responses (
    number INTEGER PRIMARY KEY,
    id TEXT UNIQUE,
    owner TEXT,
    parent INTEGER,
    children INTEGER DEFAULT 0,
    expires REAL,
    bytes INTEGER,
    chain_bytes INTEGER
);
CREATE TABLE IF NOT EXISTS heads (
    response INTEGER PRIMARY KEY REFERENCES responses ON DELETE CASCADE,
    json BLOB
);
CREATE TABLE IF NOT EXISTS items (
    response INTEGER REFERENCES responses ON DELETE CASCADE,
    id TEXT,
    is_output INTEGER,
    json BLOB
);
CREATE TABLE IF NOT EXISTS owners (owner TEXT PRIMARY KEY, bytes INTEGER);
CREATE INDEX IF NOT EXISTS leaves ON responses (expires) WHERE children = 0;
CREATE INDEX IF NOT EXISTS own_leaves ON responses (owner, expires) WHERE children = 0;
CREATE INDEX IF NOT EXISTS items_by_response ON items (response);
CREATE INDEX IF NOT EXISTS items_by_id ON items (id);
CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON responses BEGIN
    UPDATE responses SET children = children + 1 WHERE number = new.parent;
    INSERT INTO owners VALUES (new.owner, new.bytes)
        ON CONFLICT (owner) DO UPDATE SET bytes = bytes + new.bytes;
END;
CREATE TRIGGER IF NOT EXISTS removed AFTER DELETE ON responses BEGIN
    UPDATE responses SET children = children - 1 WHERE number = old.parent;
    UPDATE owners SET bytes = bytes - old.bytes WHERE owner = old.owner;
END;
COMMIT;
"""

_CHAIN = """
WITH RECURSIVE chain (number) AS (
    VALUES (:last) UNION ALL SELECT parent FROM responses JOIN chain USING (number)
)
SELECT json FROM items
WHERE response IN chain AND (:with_output OR response != :last OR NOT is_output)
ORDER BY response, rowid
"""

_ITEM = """
SELECT json FROM items JOIN responses ON response = number
WHERE items.id = ? AND owner = ? AND expires > ? ORDER BY items.rowid DESC LIMIT 1
"""

_OLDEST_LEAF = """
SELECT number FROM responses WHERE owner = ? AND children = 0 AND number != ?
ORDER BY expires LIMIT 1
"""


class Record(NamedTuple):
    """A finished response, and the conversation that led to it."""

    response: dict[str, Any]
    history: list[Item]  # the inputs and outputs of the responses that it continued
    inputs: list[Item]

    @property
    def conversation(self) -> list[Item]:
        return [*self.history, *self.inputs, *self.response["output"]]


class ResponseStore:
    def __init__(
        self,
        max_bytes: int = 0,
        max_seconds: float = 0,
        path: Path | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        """By default it keeps nothing. `path` must be in a private folder."""
        self.max_bytes = max_bytes
        self.max_seconds = max_seconds
        self._clock = clock
        self._thread = ThreadPoolExecutor(1, "store")
        self._database = sqlite3.connect(
            path or ":memory:", LOCK_SECONDS, isolation_level=None, check_same_thread=False
        )
        self._database.executescript(_SCHEMA)

    async def run(self, owner: str, work: Callable[["OwnResponses"], T]) -> T:
        """Do work in one transaction, on the store's own thread."""

        def in_transaction() -> T:
            with self.transaction(owner) as responses:
                return work(responses)

        return await asyncio.get_running_loop().run_in_executor(self._thread, in_transaction)

    async def save(self, owner: str, record: Record) -> bool:
        """Return whether it was kept. An answer is not withheld because it could not be."""
        if not self.max_bytes:
            return False
        try:
            await self.run(owner, lambda responses: responses.add(record))
        except StatusError as error:
            logger.warning("A response was not stored. %s", error)
            return False
        return True

    @contextlib.contextmanager
    def transaction(self, owner: str) -> Iterator["OwnResponses"]:
        try:
            with self._database:
                self._database.execute("BEGIN IMMEDIATE")
                yield OwnResponses(self, self._database, owner, self._clock())
        except sqlite3.OperationalError as error:  # it is locked, or its disk is full
            message = f"The store of responses cannot be used now: {error}."
            raise StatusError(503, "store_unavailable", message) from None

    def close(self) -> None:
        self._thread.shutdown()
        self._database.close()


@dataclass(frozen=True, slots=True)
class OwnResponses:
    """One API key's responses, within a transaction. What is not found is None."""

    _store: ResponseStore
    _database: sqlite3.Connection
    _owner: str
    _now: float

    def get(self, response_id: str) -> dict[str, Any] | None:
        if (number := self._number(response_id)) is None:
            return None
        head = self._one("SELECT json FROM heads WHERE response = ?", number)
        query = "SELECT json FROM items WHERE response = ? AND is_output ORDER BY rowid"
        output = [msgspec.Raw(json) for (json,) in self._database.execute(query, [number])]
        return {**msgspec.json.decode(head), "output": output}

    def conversation(self, response_id: str, with_output: bool = True) -> list[Item] | None:
        """The items of a response's whole chain, in order."""
        if (number := self._number(response_id)) is None:
            return None
        rows = self._database.execute(_CHAIN, {"last": number, "with_output": with_output})
        return [msgspec.json.decode(json) for (json,) in rows]

    def items(self, item_ids: list[str]) -> list[Item | None]:
        found: list[Item | None] = []
        size = 0
        for item_id in item_ids:
            json = self._one(_ITEM, item_id, self._owner, self._now)
            if (size := size + len(json or b"")) > MAX_CONVERSATION_BYTES:
                message = f"The items referred to have more than {MAX_CONVERSATION_BYTES} bytes."
                raise StatusError(413, "request_too_large", message, "input")
            found.append(json and msgspec.json.decode(json))
        return found

    def add(self, record: Record) -> None:
        response = record.response
        parent = self._number(response["previous_response_id"])
        # Its parent may never have been stored, or may have gone while the model wrote.
        inputs = record.inputs if parent else record.history + record.inputs
        head = msgspec.json.encode(response | {"output": []})
        items = [
            (item["id"], is_output, msgspec.json.encode(item))
            for is_output, given in enumerate((inputs, response["output"]))
            for item in given
        ]
        size = 2 * ROW_BYTES + len(head)
        size += sum(ROW_BYTES + 2 * len(item_id) + len(json) for item_id, _, json in items)
        earlier = self._one("SELECT chain_bytes FROM responses WHERE number = ?", parent) or 0
        self._check_fits(earlier + size)
        expires = self._now + self._store.max_seconds
        number = self._database.execute(
            "INSERT INTO responses (id, owner, parent, expires, bytes, chain_bytes) "
            "VALUES (?, ?, ?, ?, ?, ?)",
            (response["id"], self._owner, parent, expires, size, earlier + size),
        ).lastrowid
        self._make_room(number)
        self._database.execute("INSERT INTO heads VALUES (?, ?)", (number, head))
        rows = ((number, *item) for item in items)
        self._database.executemany("INSERT INTO items VALUES (?, ?, ?, ?)", rows)

    def delete(self, response_id: str) -> bool:
        if (number := self._number(response_id)) is None:
            return False
        self._database.execute("UPDATE responses SET expires = 0 WHERE number = ?", [number])
        self._database.execute("DELETE FROM heads WHERE response = ?", [number])
        self._remove_expired()
        return True

    def _check_fits(self, chain_bytes: int) -> None:
        if chain_bytes > (limit := min(self._store.max_bytes, MAX_CONVERSATION_BYTES)):
            message = f"Its conversation has {chain_bytes} bytes, and the limit is {limit}."
            raise StatusError(413, "request_too_large", message)

    def _make_room(self, newest: int | None) -> None:
        """Only a response that none continues can go, so a chain is removed from its end."""
        self._remove_expired()
        while self._one("SELECT sum(bytes) FROM owners") > self._store.max_bytes:
            owners = self._database.execute("SELECT owner FROM owners ORDER BY bytes DESC")
            leaves = (self._one(_OLDEST_LEAF, owner, newest) for (owner,) in owners.fetchall())
            oldest = next(filter(None, leaves))
            self._database.execute("DELETE FROM responses WHERE number = ?", [oldest])

    def _remove_expired(self) -> None:
        query = "DELETE FROM responses WHERE children = 0 AND expires <= ?"
        while self._database.execute(query, [self._now]).rowcount:
            pass  # their parents may be next

    def _number(self, response_id: str | None) -> int | None:
        query = "SELECT number FROM responses WHERE id = ? AND owner = ? AND expires > ?"
        number: int | None = self._one(query, response_id, self._owner, self._now)
        return number

    def _one(self, query: str, *values: object) -> Any:
        row = self._database.execute(query, values).fetchone()
        return row and row[0]
