"""What the scheduler and the engine tell a block store, and ask of it. This class is no store."""

from collections.abc import Sequence as Several
from enum import Enum, auto

from engine_core.proto.messages import SchedulerStats
from engine_core.scheduling.plan import Chunk
from engine_core.scheduling.sequence import Sequence


class Readiness(Enum):
    READY = auto()  # the pool has all that the store can usefully give
    LOADING = auto()
    NO_ROOM = auto()  # for what the store has


class StoredPrefixes:
    """None of it waits for the store, unless it says so."""

    @property
    def has_work(self) -> bool:
        """Whether `advance` must be called, even with no sequence left."""
        return False

    def advance(self) -> None:
        """Before each step is planned."""

    def wait(self, seconds: float) -> None:
        """With no step to run: wait up to so long for something that `advance` could act on."""

    def flush(self) -> None:
        """Wait, for a bounded time, until all that has been computed is saved."""

    def reset(self) -> None:
        """Just before the prefix cache is emptied, and after any change to the weights."""

    def count(self, stats: SchedulerStats) -> None:
        """Fill in its own figures."""

    def arrived(self, sequence: Sequence) -> None:
        """It has joined the queue."""

    def expected(self, sequence: Sequence) -> int:
        """How many of a waiting sequence's tokens are likely to be cached once it is ready."""
        return 0

    def prepare(self, sequence: Sequence) -> Readiness:
        """It is the sequence's turn to start. It is asked again in later steps until it does."""
        return Readiness.READY

    def give_way(self) -> bool:
        """A running sequence needs a block. End a load, or return False if there is none."""
        return False

    def admitted(self, sequence: Sequence) -> None:
        """It has claimed its blocks."""

    def committed(self, owners: Several[Sequence], chunks: Several[Chunk]) -> None:
        """The cache has a step's results, and the sequences that ended still hold their blocks."""

    def released(self, sequence: Sequence, *, spoiled: bool = False) -> None:
        """It has ended or been preempted. The blocks of one that is `spoiled` may hold NaN."""
