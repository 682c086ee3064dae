"""The queue of sequences that hold no blocks: by priority, then by place in line.

It keeps a second order, by length, so that no operation costs more than O(log n).
"""

from collections.abc import Iterator
from itertools import count, islice

from sortedcontainers import SortedList

from engine_core.scheduling.sequence import Sequence


class WaitingQueue:
    def __init__(self) -> None:
        # Places are unique, so a comparison never reaches the sequence.
        self._in_line: SortedList[tuple[int, int, Sequence]] = SortedList()
        self._by_length: SortedList[tuple[int, int, int, Sequence]] = SortedList()
        self._place_of: dict[Sequence, int] = {}
        self.num_tokens = 0
        self._back_places = count(0)
        self._front_places = count(-1, -1)

    def __len__(self) -> int:
        return len(self._place_of)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._place_of

    def __iter__(self) -> Iterator[Sequence]:
        return (entry[-1] for entry in self._in_line)

    def shortest_first(self) -> Iterator[Sequence]:
        return (entry[-1] for entry in self._by_length)

    def push_back(self, sequence: Sequence) -> None:
        self._insert(sequence, next(self._back_places))

    def move_to_front(self, sequences: list[Sequence]) -> None:
        """Put these, in this order, ahead of all others of their priority."""
        if sequences == list(islice(self, len(sequences))):
            return
        for sequence in reversed(sequences):
            if sequence in self:
                self.remove(sequence)
            self._insert(sequence, next(self._front_places))

    def remove(self, sequence: Sequence) -> None:
        entry = (sequence.priority, self._place_of.pop(sequence), sequence)
        self._in_line.remove(entry)
        self.num_tokens -= sequence.num_tokens
        self._by_length.remove((sequence.num_tokens, *entry))

    def _insert(self, sequence: Sequence, place: int) -> None:
        entry = (sequence.priority, place, sequence)
        self._place_of[sequence] = place
        self._in_line.add(entry)
        self.num_tokens += sequence.num_tokens
        self._by_length.add((sequence.num_tokens, *entry))
