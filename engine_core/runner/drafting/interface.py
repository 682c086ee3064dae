"""What the runner needs of a drafter."""

from typing import Protocol

from engine_core.scheduling.plan import Chunk, SequenceKey


class Drafter(Protocol):
    def propose(self, chunks: list[Chunk]) -> dict[int, list[int]]:
        """Drafts by chunk index, each at most its chunk's `lookahead` long. It sees every step."""

    def forget(self, key: SequenceKey) -> None: ...
