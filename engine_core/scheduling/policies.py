"""What a scheduling policy is, and the two simple ones. A policy reads only its arguments.

Times are in seconds. `active` holds the sequences that are decoding.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import ClassVar, Protocol, TypeVar

from msgspec import Struct

from engine_core.scheduling.queues import WaitingQueue
from engine_core.scheduling.sequence import Sequence
from engine_core.scheduling.step_time import StepTimeModel

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

DEFAULT_SLAI_DEADLINE_MS = 100.0


class Active(Protocol):
    @property
    def last_token_at(self) -> float: ...


class Pending(Protocol[T_co]):
    def __iter__(self) -> Iterator[T_co]:
        """In queue order."""

    def shortest_first(self) -> Iterator[T_co]:
        """By prompt length, with ties in queue order."""


class Forecast(Struct, frozen=True):
    """What the scheduler expects of the step that it is about to plan."""

    model: StepTimeModel
    margin: float  # few steps take longer than their prediction times this
    decode_step: float  # a step of every active sequence and nothing else
    default_gap: float  # the token deadline of a stream that sets none
    full_chunk: int  # the tokens that prefill could take; 0 if no prompt can be read
    num_decoding: int
    pool_usage: float
    free_tokens: int  # in the pool, counting a page as a block
    footprint: Callable[[int], int]  # how many of those a prompt of so many tokens takes


class Pace(Struct, frozen=True):
    first: list[Sequence]  # these decode in this step
    later: list[Sequence]  # these do, in this order, if prefill leaves room
    seconds: float  # the step is filled until the model predicts this


class SchedulingPolicy(ABC):
    name: ClassVar[str]

    requeues_deferred: ClassVar[bool] = True
    """Whether those that are selected but not admitted return to the queue's front."""

    def should_prefill(self, now: float, active: Iterable[Active]) -> bool:
        """May new prefills start in this step?"""
        return True

    def prefill_slice_budget(self, now: float, active: Iterable[Active], full_chunk: int) -> int:
        """How many tokens may go to prefills, new or started: 0 to `full_chunk`."""
        return full_chunk

    def pace(self, now: float, active: list[Sequence], forecast: Forecast) -> Pace:
        """Which decodes come before prefill, and how long may the step take?"""
        return Pace(active, [], math.inf)

    @abstractmethod
    def line_up(
        self,
        now: float,
        started: list[Sequence],
        pending: WaitingQueue,
        capacity: int,
        forecast: Forecast,
    ) -> list[Sequence]:
        """In what order do prompts, started and new, get the step's prefill?"""


class AdmissionPolicy(SchedulingPolicy):
    """One that chooses only who starts. A prompt that has started goes before any new one."""

    @abstractmethod
    def select_prefills(self, pending: Pending[T], capacity: int) -> list[T]:
        """Which should start, and in what order, given `capacity` free seats?"""

    def line_up(
        self,
        now: float,
        started: list[Sequence],
        pending: WaitingQueue,
        capacity: int,
        forecast: Forecast,
    ) -> list[Sequence]:
        return started + self.select_prefills(pending, capacity)


class FifoPolicy(AdmissionPolicy):
    """Read prompts as soon as there is room, in the order they came."""

    name = "fifo"

    def select_prefills(self, pending: Pending[T], capacity: int) -> list[T]:
        return list(islice(pending, capacity))


class SlaiPolicy(AdmissionPolicy):
    """Hold prompts back while a stream is close to its deadline, and favour short ones."""

    name = "slai"

    def __init__(self, tbt_deadline_ms: float = DEFAULT_SLAI_DEADLINE_MS) -> None:
        self._deadline = tbt_deadline_ms / 1000
        self._warning = tbt_deadline_ms * 4 / 5000  # 80%, rounded once

    def should_prefill(self, now: float, active: Iterable[Active]) -> bool:
        return _worst_wait(now, active) < self._warning

    def line_up(
        self,
        now: float,
        started: list[Sequence],
        pending: WaitingQueue,
        capacity: int,
        forecast: Forecast,
    ) -> list[Sequence]:
        # Short prompts would take the seats of sequences that stopped in mid-answer.
        resuming = list(islice(pending.resuming(), capacity))
        return started + (resuming or self.select_prefills(pending, capacity))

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
