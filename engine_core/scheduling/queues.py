"""The scheduler's two collections of sequences: those that wait, and those that run."""

import math
from bisect import insort
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from itertools import count, islice, takewhile
from operator import attrgetter
from typing import Any

from sortedcontainers import SortedKeyList

from engine_core.scheduling.sequence import Sequence


def _order(*fields: str) -> "SortedKeyList[Sequence, Any]":
    return SortedKeyList(key=attrgetter(*fields, "place"))


class WaitingQueue:
    """The queue of sequences that hold no blocks: by priority, then those that have given a token
    before new prompts, then by place in line.

    It keeps the other orders that policies ask for, so that no operation costs more than O(log n).
    What an order depends on changes only while a sequence is out of it.
    """

    def __init__(self) -> None:
        self.num_tokens = 0
        self.adapters: Counter[str] = Counter()  # how many wait with each digest
        self._sequences: OrderedDict[Sequence, None] = OrderedDict()  # stalest estimate first
        self._in_line = _order("priority", "is_new")
        self._by_length = _order("num_tokens", "priority")
        self._by_unread = _order("priority", "num_unread")
        self._by_due = _order("first_token_due")
        self._orders = (self._in_line, self._by_length, self._by_unread, self._by_due)
        self._back_places = count(0)
        self._front_places = count(-1, -1)

    def __len__(self) -> int:
        return len(self._sequences)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._sequences

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._in_line)

    def resuming(self) -> Iterator[Sequence]:
        """Those at the front that have given a token, and were preempted or lost their core."""
        return takewhile(lambda each: not each.is_new, self._in_line)

    def shortest_first(self) -> Iterator[Sequence]:
        return iter(self._by_length)

    def least_unread_first(self) -> Iterator[Sequence]:
        """Within a priority, by the tokens that the prefix cache did not hold when last asked."""
        return iter(self._by_unread)

    def due_after(self, now: float) -> Iterator[Sequence]:
        """Those whose first token has a deadline that is still to come, earliest first."""
        return self._by_due.irange_key((now,), (math.inf,))

    def front_among(self, started: list[Sequence]) -> Sequence:
        """The prompt that has waited longest, of these and the queue's."""
        return min([*started, *islice(self, 1)], key=attrgetter("priority", "arrived_at"))

    def push_back(self, sequence: Sequence) -> None:
        self._insert(sequence, next(self._back_places))

    def move_to_front(self, sequences: list[Sequence]) -> None:
        """Put these, in this order, ahead of all others of their priority. A new prompt still
        stays behind those that have given a token."""
        if sequences == list(islice(self, len(sequences))):
            return
        for sequence in reversed(sequences):
            if sequence in self:
                self.remove(sequence)
            self._insert(sequence, next(self._front_places))

    def remove(self, sequence: Sequence) -> None:
        del self._sequences[sequence]
        self.num_tokens -= sequence.num_tokens
        if sequence.adapter:
            self.adapters -= Counter([sequence.adapter])
        for order in self._orders:
            order.remove(sequence)

    def refresh(self, how_many: int, num_cached: Callable[[Sequence], int]) -> None:
        """Ask again what the cache holds of a few, in turn."""
        for sequence in list(islice(self._sequences, how_many)):
            self._sequences.move_to_end(sequence)
            if (cached := num_cached(sequence)) != sequence.num_computed:
                self._by_unread.remove(sequence)
                sequence.num_computed = cached
                self._by_unread.add(sequence)

    def _insert(self, sequence: Sequence, place: int) -> None:
        sequence.place = place
        self._sequences[sequence] = None
        self.num_tokens += sequence.num_tokens
        if sequence.adapter:
            self.adapters[sequence.adapter] += 1
        for order in self._orders:
            order.add(sequence)


class RunningList:
    """The sequences that hold blocks: by priority, then by admission. The last is preempted first.

    What is asked of them in every step is kept as they come and go, since most just decode.
    """

    def __init__(self) -> None:
        self.adapters: Counter[str] = Counter()  # how many run with each digest
        self._sequences: list[Sequence] = []
        self._reading: set[Sequence] = set()  # and some that have begun to decode since

    def __len__(self) -> int:
        return len(self._sequences)

    def __iter__(self) -> Iterator[Sequence]:
        """The last may be removed on the way."""
        return iter(self._sequences)

    @property
    def last(self) -> Sequence:
        return self._sequences[-1]

    def num_unread(self) -> int:
        """The tokens that are left of the prompts."""
        self._reading = {each for each in self._reading if not each.is_decoding}
        return sum([each.num_unread for each in self._reading])

    def add(self, sequence: Sequence) -> None:
        insort(self._sequences, sequence, key=attrgetter("priority"))
        self._reading.add(sequence)
        if sequence.adapter:
            self.adapters[sequence.adapter] += 1

    def remove(self, sequence: Sequence) -> None:
        self._sequences.remove(sequence)
        self._reading.discard(sequence)
        if sequence.adapter:
            self.adapters -= Counter([sequence.adapter])
