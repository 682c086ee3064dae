"""When prompts are read, and in what order. A policy reads only its arguments.

Times are in seconds. `active` holds the sequences that are decoding.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import ClassVar, Protocol, TypeVar

from engine_core.proto.config import EngineConfig
from engine_core.proto.errors import ConfigError

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

DEFAULT_TBT_DEADLINE_MS = 100.0


class Active(Protocol):
    @property
    def last_token_at(self) -> float: ...


class Pending(Protocol[T_co]):
    def __iter__(self) -> Iterator[T_co]:
        """In queue order."""

    def shortest_first(self) -> Iterator[T_co]:
        """By prompt length, with ties in queue order."""


class SchedulingPolicy(ABC):
    name: ClassVar[str]

    @abstractmethod
    def should_prefill(self, now: float, active: Iterable[Active]) -> bool:
        """May new prefills start in this step?"""

    @abstractmethod
    def select_prefills(self, pending: Pending[T], capacity: int) -> list[T]:
        """Which should start, and in what order, given `capacity` free seats?"""

    def prefill_slice_budget(self, now: float, active: Iterable[Active], full_chunk: int) -> int:
        """How many tokens may go to prefills, new or started: 0 to `full_chunk`."""
        return full_chunk


class FifoPolicy(SchedulingPolicy):
    """Read prompts as soon as there is room, in the order they came."""

    name = "fifo"

    def should_prefill(self, now: float, active: Iterable[Active]) -> bool:
        return True

    def select_prefills(self, pending: Pending[T], capacity: int) -> list[T]:
        return list(islice(pending, capacity))


class SlaiPolicy(SchedulingPolicy):
    """Hold prompts back while a stream is close to its deadline, and favour short ones."""

    name = "slai"

    def __init__(self, tbt_deadline_ms: float = DEFAULT_TBT_DEADLINE_MS) -> None:
        self._deadline = tbt_deadline_ms / 1000
        self._warning = tbt_deadline_ms * 4 / 5000  # 80%, rounded once

    def should_prefill(self, now: float, active: Iterable[Active]) -> bool:
        return _worst_wait(now, active) < self._warning

    def select_prefills(self, pending: Pending[T], capacity: int) -> list[T]:
        # The first seat goes to the front of the queue, however long its prompt.
        front = list(islice(pending, min(capacity, 1)))
        others = (each for each in pending.shortest_first() if each is not front[0])
        return front + list(islice(others, capacity - 1)) if front else []

    def prefill_slice_budget(self, now: float, active: Iterable[Active], full_chunk: int) -> int:
        # All or nothing: a step has a fixed cost, so thin slices slow prefill and close no gap.
        return 0 if _worst_wait(now, active) >= self._deadline else full_chunk


def _worst_wait(now: float, active: Iterable[Active]) -> float:
    return now - min((each.last_token_at for each in active), default=now)


def create_policy(config: EngineConfig) -> SchedulingPolicy:
    if config.scheduling_policy == "slai":
        return SlaiPolicy(config.tbt_deadline_ms or DEFAULT_TBT_DEADLINE_MS)
    if config.tbt_deadline_ms is not None:
        raise ConfigError("The fifo policy has no tbt_deadline_ms. Set scheduling_policy to slai.")
    return FifoPolicy()
