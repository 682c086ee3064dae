"""When one request's tokens arrived. Every figure is computed from these.

Tokens that arrive together are one *delivery*, so rates hold even if a proxy buffers them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple


class Delivery(NamedTuple):
    time: float  # seconds, on the clock that stamped the request
    total: int  # the tokens received so far, including this delivery's


class Chunk(NamedTuple):
    """An event of a stream, as it came."""

    time: float
    total: int | None  # the running count of tokens, which not every server sends
    has_text: bool = True


@dataclass(frozen=True)
class Timing:
    prompt_len: int
    sent: float
    deliveries: Sequence[Delivery]  # at least one; times and totals rise strictly
    cached_len: int | None = None  # of the prompt's tokens, if the target says

    @property
    def output_len(self) -> int:
        return self.deliveries[-1].total

    @property
    def finished(self) -> float:
        return self.deliveries[-1].time

    @property
    def ttft(self) -> float:
        return self.deliveries[0].time - self.sent

    @property
    def tpot(self) -> float | None:
        """Seconds a token after the first delivery, or None if that delivery held them all."""
        first, last = self.deliveries[0], self.deliveries[-1]
        return (last.time - first.time) / (last.total - first.total) if first != last else None

    @property
    def worst_gap(self) -> float | None:
        """The longest that the reader waited in mid-answer, however many tokens came then."""
        return max((b.time - a.time for a, b in pairwise(self.deliveries)), default=None)

    def token_gaps(self) -> list[float]:
        """A gap for each token after the first delivery. A delivery's tokens split its wait."""
        gaps = []
        for earlier, later in pairwise(self.deliveries):
            count = later.total - earlier.total
            gaps += [(later.time - earlier.time) / count] * count
        return gaps


def count_deliveries(chunks: Sequence[Chunk], output_len: int) -> list[Delivery]:
    """Where a server gives no running count, its tokens are spread evenly over its chunks."""
    counted = [Delivery(chunk.time, chunk.total) for chunk in chunks if chunk.total is not None]
    if len(counted) == len(chunks) and counted[-1].total == output_len:
        return _merge(counted)
    if len(chunks) > output_len:  # so some chunks only open or close the stream
        chunks = [chunk for chunk in chunks if chunk.has_text] or chunks[-1:]
    return _merge(
        Delivery(chunk.time, max(1, number * output_len // len(chunks)))
        for number, chunk in enumerate(chunks, 1)
    )


def _merge(deliveries: Iterable[Delivery]) -> list[Delivery]:
    merged: list[Delivery] = []
    for delivery in deliveries:
        if delivery.total <= (merged[-1].total if merged else 0):
            continue
        if merged and merged[-1].time == delivery.time:
            merged.pop()
        merged.append(delivery)
    return merged
