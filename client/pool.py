"""Keeps links to a set of cores: dials them, vets them, notices their loss and dials again.

Only cores that give the same bits are ever ready together, so any can take over from any other.
"""

import logging
import selectors
from collections.abc import Callable, Iterator
from itertools import count
from typing import NamedTuple

from engine_core.client.link import Link
from engine_core.client.member import CoreState, Member
from engine_core.client.supervisor import Supervisor
from engine_core.client.transport import Transport
from engine_core.proto.errors import ConfigError, EngineDeadError
from engine_core.proto.messages import ControlState, CoreInfo, EngineCoreOutputs
from engine_core.proto.secret import Keys

logger = logging.getLogger(__name__)

RETRY_SECONDS: dict[CoreState, float] = {"down": 0.1, "refused": 5.0}
JOINING_TICK_SECONDS = 0.01


class Joined(NamedTuple):
    info: CoreInfo
    state: ControlState
    is_newcomer: bool  # as against one of the cores that the client began with


class Left(NamedTuple):
    died: bool


Event = Joined | Left | EngineCoreOutputs | None
"""None says only that something happened, so that there may be more to read."""


class Pool:
    def __init__(self) -> None:
        self.members: dict[int, Member] = {}
        self.info: CoreInfo | None = None  # of the first core that was accepted
        self.selector = selectors.DefaultSelector()  # every link's sockets, behind one descriptor
        self._ranks = count()
        self._has_served = False

    def ready(self) -> list[Member]:
        return [member for member in self.members.values() if member.state == "ready"]

    def add(
        self,
        address: str,
        dial: Callable[[str, Keys | None], Transport],
        timeout: float | None = None,
        supervisor: Supervisor | None = None,
        keys: Keys | None = None,
        rank: int | None = None,
    ) -> Member:
        if any(member.address == address for member in self.members.values()):
            raise ConfigError(f"The core on {address} is already in use by this frontend.")
        rank = next(self._ranks) if rank is None else rank
        member = Member(rank, address, dial, timeout, supervisor, keys)
        member.is_late = self._has_served
        self.members[member.rank] = member
        return member

    def remove(self, member: Member, error: BaseException | None = None) -> None:
        del self.members[member.rank]
        self._hang_up(member)
        if member.supervisor:
            member.supervisor.stop()
        if not member.joined.done():
            member.joined.set_exception(error or EngineDeadError("The core was removed."))

    def close(self) -> None:
        for member in list(self.members.values()):
            self.remove(member, EngineDeadError("The engine has been closed."))
        self.selector.close()

    def next_timer(self, now: float) -> float | None:
        """In how many seconds `advance` has something to do even if no socket stirs."""
        timers = [
            JOINING_TICK_SECONDS if not member.joined.done() else max(0.0, member.dial_at - now)
            for member in self.members.values()
            if not member.link or not member.joined.done()
        ]
        if any(each.supervisor and each.state != "ready" for each in self.members.values()):
            timers.append(RETRY_SECONDS["down"])  # it may come back on another address
        return min(timers, default=None)

    def advance(self, now: float) -> Iterator[tuple[int, Event]]:
        """Do what is due and read what has come, without waiting. Events carry their rank."""
        for member in list(self.members.values()):
            if member.link:
                yield from ((member.rank, event) for event in self._read(member, member.link, now))
            if member.rank not in self.members:
                continue
            if not member.joined.done() and (error := member.failure_to_join(now)):
                self.remove(member, error)
                yield member.rank, None
            elif member.may_dial(now) or member.has_moved():
                self._hang_up(member)
                member.address = (member.supervisor or member).address
                member.link, member.dial_at = Link(member.dial(member.address, member.keys)), now
                for fileno in member.link.transport.filenos():
                    self.selector.register(fileno, selectors.EVENT_READ)
                yield member.rank, None

    def _read(self, member: Member, link: Link, now: float) -> Iterator[Event]:
        if (messages := link.receive()) is not None:
            yield None
        if link.info and member.state != "ready":
            if objection := self._objection(link.info):
                self._lose(member, "refused", objection, now)
                if not member.joined.done():
                    self.remove(member, ConfigError(f"Cannot use {member.address}: {objection}."))
                return
            is_newcomer = member.has_served or member.is_late
            self._accept(member, link.info)
            yield Joined(link.info, link.state, is_newcomer)
        if member.state == "ready":
            for message in messages or ():
                member.stats, member.heard_at, member.reported_at = message.stats, now, now
                yield message
        if link.loss:
            was_ready = member.state == "ready"
            self._lose(member, "down", link.loss.reason, now)
            yield Left(link.loss.died) if was_ready else None

    def _objection(self, info: CoreInfo) -> str | None:
        for other in self.ready():
            if other.link and other.link.info and other.link.info.boot_id == info.boot_id:
                return f"it is the same core as {other.address}"
        theirs, ours = info.fingerprint, (self.info or info).fingerprint
        differences = [
            f"its {name} is {theirs.get(name)!r}, not {ours.get(name)!r}"
            for name in sorted(theirs.keys() | ours.keys())
            if theirs.get(name) != ours.get(name)
        ]
        return f"it would give other outputs: {'; '.join(differences)}" if differences else None

    def _accept(self, member: Member, info: CoreInfo) -> None:
        self.info = self.info or info
        member.state, member.reason = "ready", None
        if member.joined.done():
            news = "back" if member.has_served else "ready"
            logger.info("Core %d on %s is %s.", member.rank, member.address, news)
        else:
            member.joined.set_result(member.rank)
        member.has_served = self._has_served = True

    def _lose(self, member: Member, state: CoreState, reason: str, now: float) -> None:
        if member.joined.done() and member.state != state:
            logger.warning("Core %d on %s is %s: %s.", member.rank, member.address, state, reason)
        member.state, member.reason, member.stats = state, reason, None
        member.dial_at = now + RETRY_SECONDS[state]
        self._hang_up(member)

    def _hang_up(self, member: Member) -> None:
        link, member.link = member.link, None
        if link:
            for fileno in link.transport.filenos():
                self.selector.unregister(fileno)
            link.close()
