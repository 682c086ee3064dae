"""The requests of a simulation and their times. The same traffic can be replayed at any rate."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import msgspec

from engine_core.proto.errors import ConfigError

PREFIX_BLOCK_TOKENS = 512
"""How many tokens one of a trace's prefix hashes stands for."""


class Shape(NamedTuple):
    """All that a scheduler sees of a request's text: its lengths and its shared prefix."""

    prompt_len: int
    output_len: int
    prefix_blocks: Sequence[int] = ()  # numbered from 0; equal numbers stand for equal tokens

    @property
    def total_len(self) -> int:
        return self.prompt_len + self.output_len


class DeadlineClass(msgspec.Struct, frozen=True):
    share: float = 1.0  # relative to the other classes'
    tbt_deadline_ms: float | None = None
    ttft_deadline_ms: float | None = None


class Arrival(NamedTuple):
    time: float  # seconds after the first
    shape: Shape
    class_index: int = 0


@dataclass(frozen=True)
class Traffic:
    arrivals: Sequence[Arrival]  # in order of time
    classes: Sequence[DeadlineClass] = (DeadlineClass(),)

    @property
    def rate(self) -> float | None:
        """Requests a second, between the first arrival and the last. None if they coincide."""
        span = self.arrivals[-1].time
        return (len(self.arrivals) - 1) / span if span else None

    def at_rate(self, rate: float) -> "Traffic":
        return self.sped_up(rate / self.known_rate())

    def sped_up(self, factor: float) -> "Traffic":
        arrivals = [each._replace(time=each.time / factor) for each in self.arrivals]
        return Traffic(arrivals, self.classes)

    def known_rate(self) -> float:
        if self.rate is None:
            raise ConfigError(
                "These requests all come at one moment, so they have no rate. Give more requests, "
                "or spread them with --request-rate."
            )
        return self.rate


def make_traffic(
    shapes: Sequence[Shape],
    times: Sequence[float] | None,
    classes: Sequence[DeadlineClass],
    seed: int = 0,
) -> Traffic:
    """Without `times`, arrivals are Poisson, at about one a second."""
    chance = random.Random(seed)
    indices = _deal(classes, len(shapes), chance)
    if times is None:
        times = list(accumulate(chance.expovariate(1) for _ in shapes))
    rows = zip(times, shapes, indices, strict=True)
    return Traffic([Arrival(time - times[0], shape, index) for time, shape, index in rows], classes)


def _deal(classes: Sequence[DeadlineClass], count: int, chance: random.Random) -> list[int]:
    """Each class gets its share to within one request, which independent draws would not ensure."""
    bounds = list(accumulate(each.share for each in classes))
    indices: list[int] = []
    for index, bound in enumerate(bounds):
        indices += [index] * (round(count * bound / bounds[-1]) - len(indices))
    chance.shuffle(indices)
    return indices
