"""What the runner needs of a drafter."""

from collections.abc import Callable
from typing import Any, Protocol

from engine_core.backends.batch import Batch
from engine_core.runner.drafting.drafts import Drafts
from engine_core.runner.drafting.pricing import StepCost
from engine_core.scheduling.plan import Chunk, SequenceKey

Observer = Callable[[list[Chunk], list[list[int]], Batch, Any], None]
"""Is shown each step before it is committed: its chunks, the tokens that each may have made (as ids
or `picked`), its batch, and the hidden states of all its rows."""


class Drafter(Protocol):
    cost: StepCost

    def propose(self, drafts: Drafts) -> None:
        """Fill in the guesses that are worth checking. It sees every step, and never waits for the
        device."""

    def forget(self, key: SequenceKey) -> None: ...
