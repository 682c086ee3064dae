"""The books of the images whose encodings the runner holds or is making, by digest.

An encoding is a fixed series of slices, and may take many steps. Of those that are done, the least
recently used go first, but never one that the step being planned needs. So an image larger than
the whole cache still runs.
"""

from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from engine_core.proto.multimodal import MultiModalFeature
from engine_core.scheduling.plan import Encode, SequenceKey

MAX_UNFINISHED = 4
"""Each holds a layer's activations, which are far larger than its result."""


class ImageTerms(NamedTuple):
    """What a model's images ask of the scheduler."""

    # Entry i is the work of a feature's first i slices. By default it has only one.
    work: Callable[[MultiModalFeature], Sequence[float]] = lambda feature: (0, feature.length)
    token_work: float = 1  # of one prompt token in the decoder
    whole: bool = False  # whether a feature's tokens see each other, so no chunk may end inside it


@dataclass(slots=True)
class _Unfinished:
    feature: MultiModalFeature
    done: int = 0  # slices
    awaited_by: set[SequenceKey] = field(default_factory=set)


class EncoderCache:
    def __init__(self, capacity: int, terms: ImageTerms) -> None:
        self.terms = terms
        self._capacity = capacity  # in placeholder tokens, as lengths are
        self._lengths: OrderedDict[bytes, int] = OrderedDict()
        self._unfinished: dict[bytes, _Unfinished] = {}
        self._held = 0
        self._needed: set[bytes] = set()
        self._evicted: list[bytes] = []

    def __contains__(self, feature: MultiModalFeature) -> bool:
        """Whether it is done, or will be once the step being planned has encoded its share."""
        return feature.digest in self._lengths

    def advance(
        self, feature: MultiModalFeature, key: SequenceKey, cost: float, least: int
    ) -> Encode | None:
        """Plan the next slices of a feature that a sequence waits for: as many as `cost` covers,
        but no fewer than `least`. If too many are under way, the oldest gets them instead."""
        entry = self._unfinished.get(feature.digest, _Unfinished(feature))
        if entry.done or len(self._unfinished) < MAX_UNFINISHED:
            entry.awaited_by.add(key)
        else:
            entry = next(iter(self._unfinished.values()))
        work, start, unit = self.terms.work(entry.feature), entry.done, self.terms.token_work
        entry.done = max(bisect_right(work, work[start] + cost * unit) - 1, start + least)
        if entry.done == start:
            return None
        digest = entry.feature.digest
        self._unfinished[digest] = entry
        if entry.done == len(work) - 1:
            del self._unfinished[digest]
            self._lengths[digest] = entry.feature.length
            self._held += entry.feature.length
            self._needed.add(digest)
        return Encode(entry.feature, entry.done, (work[entry.done] - work[start]) / unit)

    def need(self, feature: MultiModalFeature) -> None:
        """The step being planned reads this."""
        self._lengths.move_to_end(feature.digest)
        self._needed.add(feature.digest)

    def abandon(self, key: SequenceKey) -> None:
        """Drop what is unfinished and only this sequence waited for."""
        for digest, entry in list(self._unfinished.items()):
            entry.awaited_by.discard(key)
            if not entry.awaited_by:
                self.drop([digest])

    def close_step(self) -> list[bytes]:
        """Make room for what the step encodes. Return what the runner must drop."""
        while (
            self._held > self._capacity and (old := next(iter(self._lengths))) not in self._needed
        ):
            self.drop([old])
        evicted, self._evicted, self._needed = self._evicted, [], set()
        return evicted

    def drop(self, digests: Iterable[bytes]) -> None:
        for digest in digests:
            if digest in self._lengths or digest in self._unfinished:
                self._unfinished.pop(digest, None)
                self._held -= self._lengths.pop(digest, 0)
                self._evicted.append(digest)

    def reset(self) -> None:
        self.drop([*self._lengths, *self._unfinished])
