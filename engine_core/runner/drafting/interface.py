"""What the runner needs of a drafter."""

from collections.abc import Callable
from typing import Any, Protocol

from engine_core.backends.batch import Batch
from engine_core.scheduling.plan import Chunk, SequenceKey

Observer = Callable[[list[Chunk], list[list[int]], Batch, Any], None]
"""Is shown each step before it is committed: its chunks, the tokens that each made (as ids or
`picked`), its batch, and the hidden states of all its rows."""


class Drafter(Protocol):
    def propose(self, chunks: list[Chunk], firsts: list[int]) -> dict[int, list[int]]:
        """Drafts by chunk index, each at most its chunk's `lookahead` long. It sees every step.

        `firsts` are the chunks' first tokens. If no chunk has lookahead, some may be `picked`, and
        nothing may then be sampled.
        """

    def is_worth_a_wait(self, chunks: list[Chunk], most: int) -> bool:
        """Whether to wait for the chunks in flight, so that up to `most` guesses can follow each
        one that samples. It does not wait for the device itself."""

    def forget(self, key: SequenceKey) -> None: ...
