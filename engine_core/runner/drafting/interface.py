"""What the runner needs of a drafter."""

from collections.abc import Callable
from typing import Any, Protocol

from engine_core.backends.batch import Batch
from engine_core.scheduling.plan import Chunk, ChunkResult, SequenceKey

Observer = Callable[[list[Chunk], list[ChunkResult], Batch, Any], None]
"""Is shown each step before it is committed, with the hidden states of all its rows."""


class Drafter(Protocol):
    def propose(self, chunks: list[Chunk]) -> dict[int, list[int]]:
        """Drafts by chunk index, each at most its chunk's `lookahead` long. It sees every step."""

    def forget(self, key: SequenceKey) -> None: ...
