"""The passes of a model that guesses. Each reads the last one's picks, which stay on the device."""

from collections import defaultdict
from collections.abc import Callable

from engine_core.backends.batch import NO_TOKEN


class Passes:
    def __init__(self) -> None:
        self._queued: list[tuple[list[int], Callable[[], list[int]]]] = []

    def __len__(self) -> int:
        return len(self._queued)

    def add(self, indices: list[int], picks: Callable[[], list[int]]) -> None:
        """The chunk that each of a pass's rows guesses for, and what waits for those guesses."""
        self._queued.append((indices, picks))

    def wait(self) -> dict[int, list[int]]:
        """Drafts by chunk index. A row with no token gives 0, as `picked` does."""
        drafts = defaultdict(list)
        for indices, picks in self._queued:
            for index, token_id in zip(indices, picks(), strict=True):
                drafts[index].append(0 if token_id == NO_TOKEN else token_id)
        return drafts
