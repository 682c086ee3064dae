"""The sequences that hold blocks: by priority, then by admission. The last is preempted first.

What is asked of them in every step is kept as they come and go, since most just decode.
"""

from bisect import insort
from collections import Counter
from collections.abc import Iterator
from operator import attrgetter

from engine_core.scheduling.sequence import Sequence


class RunningList:
    def __init__(self) -> None:
        self.adapters: Counter[str] = Counter()  # how many run with each digest
        self._members: list[Sequence] = []
        self._reading: set[Sequence] = set()  # and some that have begun to decode since

    def __len__(self) -> int:
        return len(self._members)

    def __iter__(self) -> Iterator[Sequence]:
        """The last may be removed on the way."""
        return iter(self._members)

    @property
    def last(self) -> Sequence:
        return self._members[-1]

    def num_unread(self) -> int:
        """The tokens that are left of the prompts."""
        self._reading = {each for each in self._reading if not each.is_decoding}
        return sum([each.num_unread for each in self._reading])

    def add(self, sequence: Sequence) -> None:
        insort(self._members, sequence, key=attrgetter("priority"))
        self._reading.add(sequence)
        if sequence.adapter:
            self.adapters[sequence.adapter] += 1

    def remove(self, sequence: Sequence) -> None:
        self._members.remove(sequence)
        self._reading.discard(sequence)
        if sequence.adapter:
            self.adapters -= Counter([sequence.adapter])
