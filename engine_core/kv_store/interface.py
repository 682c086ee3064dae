"""What a block store is. It holds entries by name, and may lose or damage any of them at any time.

Any thread may call it. A store that cannot do what is asked raises `OSError`.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from engine_core.backends.pages import Bytes


class Entry(NamedTuple):
    name: bytes
    used_at: int  # in nanoseconds since 1970. When room is needed, the earliest goes first.
    header: bytes
    content: Bytes


class BlockStore(Protocol):
    label: str  # for the log, so it holds no password

    def has(self, names: Sequence[bytes]) -> list[bool]: ...

    def touch(self, used_at: Mapping[bytes, int]) -> list[bool]:
        """As `has`, and marks those that it has as used."""

    def get(self, names: Sequence[bytes], size: int) -> list[bytes | str | None]:
        """For each: its header and content, or why it cannot be read, or None if it is not there.
        One that is longer than `size` may be cut anywhere past that."""

    def put(self, entries: Sequence[Entry]) -> None: ...

    def delete(self, names: Sequence[bytes]) -> None: ...
