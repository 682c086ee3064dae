"""Brings a core that restarts or comes late into the state of the rest: paused, or asleep.

Any number of clients may do this at once, since a core follows only until it gets an order of its
own. No other core is ever changed, so one that was put to sleep alone leaves the rest serving.
"""

import logging
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from engine_core.client.link import Link
from engine_core.proto.messages import SLEEP_TAGS, ControlState, Reply, SleepTag

logger = logging.getLogger(__name__)


class Stance(NamedTuple):
    """The arguments of a core's `follow`."""

    paused: bool = False
    asleep: tuple[SleepTag, ...] = ()
    dropped: bool = False  # the weights, as at level 2


AT_WORK = Stance()


class Usher:
    def __init__(self) -> None:
        self.stance = AT_WORK  # of the rest, as last known. Supervisors' threads read it.
        self._seen: dict[int, Stance] = {}  # of each of the rest, by rank
        self._told: dict[int, Stance | None] = {}  # last, to each that restarted or came late
        self._arrivals: set[int] = set()

    def greet(self, rank: int) -> None:
        self._told[rank] = None
        self._arrivals.add(rank)

    def settle(self) -> None:
        """No call is under way that the latest arrivals missed, so those at work stay so."""
        self._arrivals.clear()

    def review(self, links: Mapping[int, Link]) -> None:
        """Call it with the ready cores, when one has joined or changed."""
        self._told = {
            rank: told
            for rank, told in self._told.items()
            if rank in links and not links[rank].state.directed
        }
        stances = {rank: _stance_of(link.state) for rank, link in links.items()}
        followers = {
            rank
            for rank, told in self._told.items()
            if rank in self._arrivals or {stances[rank], told or AT_WORK} != {AT_WORK}
        }
        rest = {rank: stance for rank, stance in stances.items() if rank not in followers}
        if rest.items() - self._seen.items():  # losing a core changes nothing
            self.stance = _in_common(list(rest.values()))
        self._seen = rest
        for rank in followers:
            if (self._told[rank] or stances[rank]) != self.stance:
                self._told[rank] = self.stance
                links[rank].call("follow", list(self.stance), partial(_report, rank))

    def weights_will_sleep(self, rank: int) -> bool:
        told = self._told.get(rank)
        return told is not None and "weights" in told.asleep


def _stance_of(state: ControlState) -> Stance:
    dropped = "weights" in state.asleep and state.num_missing_weights > 0
    return Stance(state.paused, state.asleep, dropped)


def _in_common(stances: list[Stance]) -> Stance:
    asleep = tuple(tag for tag in SLEEP_TAGS if all(tag in each.asleep for each in stances))
    return Stance(
        all(each.paused for each in stances), asleep, all(each.dropped for each in stances)
    )


def _report(rank: int, reply: Reply | None) -> None:
    if reply and reply.failure:
        logger.warning("Core %d could not follow the others: %s", rank, reply.failure.message)
