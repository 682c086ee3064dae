"""A client's cores: dialling them, checking them, noticing their loss and dialling again.

Only cores with one fingerprint are ever ready together, so any can take over from any other.
"""

import logging
import math
import selectors
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import count
from typing import Literal, NamedTuple, NoReturn

import zmq

from engine_core.client.connection import Connection, Transport
from engine_core.client.control.state_sync import Activity
from engine_core.client.launch.supervisor import Supervisor
from engine_core.client.residency.link import Residence
from engine_core.client.session import Session
from engine_core.proto.errors import ConfigError, EngineDeadError
from engine_core.proto.messages import ControlState, CoreInfo, EngineCoreOutputs, SchedulerStats
from engine_core.proto.secret import Keys

logger = logging.getLogger(__name__)

REACH_SECONDS = 5.0
"""By default, how long a new address may have nobody listening."""

WELCOME_SECONDS = 120.0
"""By default, how long a live core may take to answer, since it may be loading or in a step."""

CoreState = Literal["starting", "ready", "down", "refused", "unloaded", "loading"]
"""Whether a client can reach a core. Only a "ready" one has an `Activity`."""

AWAY: tuple[CoreState, ...] = ("unloaded", "loading")
"""The states of a core whose model takes turns in memory with others. Neither is a fault."""

RETRY_SECONDS: dict[CoreState, float] = {"down": 0.1, "refused": 5.0}
JOINING_TICK_SECONDS = 0.01

RECOVERY_SECONDS = 10.0
RECOVERY_LAUNCHES = 3
"""By default, requests wait for a core that long, plus this many times what a launch took."""


@dataclass(frozen=True, slots=True)
class CoreStatus:
    rank: int
    address: str
    state: CoreState
    reason: str | None  # why it is not serving
    stats: SchedulerStats | None  # its last report, while it is ready
    pid: int | None  # of a core that this frontend launched
    info: CoreInfo | None  # while it is ready
    reported_at: float  # when `stats` came, by time.monotonic
    control: ControlState | None = None  # while it is ready
    activity: Activity | None = None  # while it is ready


class PoolEntry:
    """One core's place in the pool. It outlasts any one connection, and any one process."""

    def __init__(
        self,
        rank: int,
        address: str,
        keys: Keys | None,
        timeout: float | None,
        supervisor: Supervisor | None,
        dial: Callable[[], Transport] | None,
    ) -> None:
        self.rank = rank
        self.address = address
        self.keys = keys
        self.dial = dial  # in place of a socket
        self.supervisor = supervisor
        self.joined: Future[int] = Future()  # the rank, once the core has first been accepted
        self.joined.set_running_or_notify_cancel()
        self.state: CoreState = "starting"
        self.reason: str | None = None
        self.has_served = False
        self.is_late = False  # it was added after some core had served
        self.session: Session | None = None
        self.dial_at = 0.0  # when the session was made, or without one, when the next may be
        self.stats: SchedulerStats | None = None
        self.reported_at = 0.0
        self.heard_at = 0.0  # when it last reported, or was asked to
        self._timeout = timeout

    def status(self) -> CoreStatus:
        reason, pid = self.reason, None
        if self.supervisor:
            pid = self.supervisor.pid
            reason = self.supervisor.exit_reason or reason if self.state == "down" else reason
        elif self.state == "down" and self.session and self.session.transport.reached:
            reason = "it is listening, but is still loading or in a long step"
        info = self.session.info if self.session else None
        control = self.session.state if self.session and info else None
        report = self.stats, pid, info, self.reported_at, control
        return CoreStatus(self.rank, self.address, self.state, reason, *report)

    def expect(self) -> None:
        """Mark the core as down and as joined. Nobody waits for it, and it is dialled until it
        answers."""
        self.state, self.reason = "down", "nothing has answered there"
        self.joined.set_result(self.rank)

    def may_dial(self, now: float) -> bool:
        launching = self.supervisor and not self.supervisor.started.done()
        return self.session is None and not launching and now >= self.dial_at

    def has_moved(self) -> bool:
        """Whether the supervisor has restarted the core on another address than the one being
        dialled."""
        lost = self.session is not None and self.state != "ready"
        return lost and (self.supervisor or self).address != self.address

    def failure_to_join(self, now: float) -> BaseException | None:
        if self.supervisor:  # which goes on restarting a core that has once started
            started = self.supervisor.started
            return started.exception() if started.done() else None
        if self.reason:
            return EngineDeadError(f"Cannot use {self.address}: {self.reason}.")
        reached = bool(self.session and self.session.transport.reached)
        default = WELCOME_SECONDS if reached else REACH_SECONDS
        allowed = default if self._timeout is None else self._timeout
        if not self.session or now - self.dial_at <= allowed:
            return None
        return EngineDeadError(
            f"Something is listening on {self.address} but did not answer in {allowed:g} s. If it "
            "is a core that is still loading, raise the timeout."
            if reached
            else f"No core answered on {self.address} in {allowed:g} s. Check the address, or "
            "start one with `engine-core --model MODEL`."
        )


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
        self.cores: dict[int, PoolEntry] = {}
        self.info: CoreInfo | None = None  # of the first core that was accepted
        self.selector = selectors.DefaultSelector()  # every socket, behind one descriptor
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._ranks = count()
        self.has_served = False
        self.model_name: str | None = None  # for the log of a server with several models
        self.residence: Residence = "loaded"
        self._why_away: str | None = None
        self._due_back = 0.0  # when the cores of a model that has loaded should have answered

    @property
    def is_away(self) -> bool:
        """Whether the model is not loaded, or has just loaded and its cores are being dialled."""
        return self.residence != "loaded" or any(c.state in AWAY for c in self.cores.values())

    def set_residence(self, residence: Residence, reason: str | None, now: float) -> None:
        """It takes effect in the next `advance`."""
        self.residence, self._why_away, self._due_back = residence, reason, now + REACH_SECONDS

    def ready(self) -> list[PoolEntry]:
        return [core for core in self.cores.values() if core.state == "ready"]

    def sessions(self) -> dict[int, Session]:
        """Those of the ready cores, by rank."""
        return {core.rank: core.session for core in self.ready() if core.session}

    def add(
        self,
        address: str,
        keys: Keys | None = None,
        rank: int | None = None,
        *,
        timeout: float | None = None,
        supervisor: Supervisor | None = None,
        dial: Callable[[], Transport] | None = None,
    ) -> PoolEntry:
        if any(core.address == address for core in self.cores.values()):
            raise ConfigError(f"The core on {address} is already in use by this frontend.")
        rank = next(self._ranks) if rank is None else rank
        core = PoolEntry(rank, address, keys, timeout, supervisor, dial)
        core.is_late = self.has_served
        self.cores[core.rank] = core
        return core

    def remove(self, core: PoolEntry, error: BaseException | None = None) -> None:
        del self.cores[core.rank]
        self._hang_up(core)
        if core.supervisor:
            core.supervisor.stop()
        if not core.joined.done():
            core.joined.set_exception(error or EngineDeadError("The core was removed."))

    def close(self) -> None:
        for core in list(self.cores.values()):
            self.remove(core, EngineDeadError("The engine has been closed."))
        self.selector.close()
        self._context.destroy(linger=0)

    def next_timer(self, now: float) -> float | None:
        """Seconds until `advance` must be called even if no socket is readable, or None."""
        if self.residence != "loaded":
            return None
        timers = [
            JOINING_TICK_SECONDS if not core.joined.done() else max(0.0, core.dial_at - now)
            for core in self.cores.values()
            if not core.session or not core.joined.done()
        ]
        unready = (each for each in self.cores.values() if each.state != "ready")
        if any(each.supervisor or each.state in AWAY for each in unready):
            timers.append(RETRY_SECONDS["down"])  # it may come back on another address
        return min(timers, default=None)

    def advance(self, now: float) -> Iterator[tuple[int, Event]]:
        """Do what is due and read what has come, without waiting. Events carry their rank."""
        for core in list(self.cores.values()):
            if core.session:
                yield from ((core.rank, event) for event in self._read(core, core.session, now))
            if core.rank not in self.cores:
                continue
            if self.residence != "loaded":
                was_ready = core.state == "ready"
                self._hang_up(core)
                core.state, core.reason, core.stats = self.residence, self._why_away, None
                if was_ready:
                    yield core.rank, Left(died=False)
            elif core.state in AWAY and now > self._due_back:
                self._lose(core, "down", "it has not answered since its model was loaded", now)
                yield core.rank, None
            elif not core.joined.done() and (error := core.failure_to_join(now)):
                self.remove(core, error)
                yield core.rank, None
            elif core.may_dial(now) or core.has_moved():
                self._dial(core, now)
                yield core.rank, None

    def label(self, core: PoolEntry) -> str:
        model = f" of {self.model_name}" if self.model_name else ""
        return f"Core {core.rank}{model} on {core.address}"

    def _dial(self, core: PoolEntry, now: float) -> None:
        self._hang_up(core)
        core.address = (core.supervisor or core).address
        transport = core.dial() if core.dial else Connection(self._context, core.address, core.keys)
        core.session, core.dial_at = Session(transport), now
        for fileno in transport.filenos():
            self.selector.register(fileno, selectors.EVENT_READ)

    def _read(self, core: PoolEntry, session: Session, now: float) -> Iterator[Event]:
        if (messages := session.receive()) is not None:
            yield None
        if session.info and core.state != "ready":
            if objection := self._objection(session.info):
                self._lose(core, "refused", objection, now)
                if not core.joined.done():
                    self.remove(core, ConfigError(f"Cannot use {core.address}: {objection}."))
                return
            is_newcomer = core.has_served or core.is_late
            self._accept(core, session.info)
            yield Joined(session.info, session.state, is_newcomer)
        if core.state == "ready":
            for message in messages or ():
                core.stats, core.heard_at, core.reported_at = message.stats, now, now
                yield message
        if session.loss:
            was_ready = core.state == "ready"
            self._lose(core, "down", session.loss.reason, now)
            yield Left(session.loss.died) if was_ready else None

    def _objection(self, info: CoreInfo) -> str | None:
        for other in self.ready():
            if other.session and other.session.info and other.session.info.boot_id == info.boot_id:
                return f"it is the same core as {other.address}"
        theirs, ours = info.fingerprint, (self.info or info).fingerprint
        differences = [
            f"its {name} is {theirs.get(name)!r}, not {ours.get(name)!r}"
            for name in sorted(theirs.keys() | ours.keys())
            if theirs.get(name) != ours.get(name)
        ]
        return f"it would give other outputs: {'; '.join(differences)}" if differences else None

    def _accept(self, core: PoolEntry, info: CoreInfo) -> None:
        self.info = self.info or info
        if not core.joined.done():
            core.joined.set_result(core.rank)
        elif core.state not in AWAY:
            logger.info("%s is %s.", self.label(core), "back" if core.has_served else "ready")
        core.state, core.reason = "ready", None
        core.has_served = self.has_served = True

    def _lose(self, core: PoolEntry, state: CoreState, reason: str, now: float) -> None:
        if core.joined.done() and core.state != state and self.residence == "loaded":
            logger.warning("%s is %s: %s.", self.label(core), state, reason)
        core.state, core.reason, core.stats = state, reason, None
        core.dial_at = now + RETRY_SECONDS[state]
        self._hang_up(core)

    def _hang_up(self, core: PoolEntry) -> None:
        session, core.session = core.session, None
        if session:
            for fileno in session.transport.filenos():
                self.selector.unregister(fileno)
            session.close()


class RecoveryTimer:
    """How long requests wait for a core to come back, and what they are told if none does."""

    def __init__(
        self, pool: Pool, timeout: float | None, troubles: Callable[[], list[str]]
    ) -> None:
        """`troubles` says what keeps the client from finding cores."""
        self._pool, self._timeout, self._troubles = pool, timeout, troubles
        self._began_at: float | None = None  # while no core is ready

    def begin(self) -> None:
        """Start the clock afresh, unless some core is ready or the model is away."""
        if not (self._pool.ready() or self._pool.is_away):
            self._began_at = time.monotonic()

    def end(self) -> None:
        self._began_at = None

    @property
    def timeout(self) -> float:
        if self._timeout is not None:
            return self._timeout
        launches = [
            core.supervisor.first_started.result()
            for core in self._pool.cores.values()
            if core.supervisor and core.joined.done()
        ]
        return RECOVERY_SECONDS + RECOVERY_LAUNCHES * max(launches, default=0)

    @property
    def timeout_for_missing(self) -> float:
        """How long a request that is too long for every ready core waits. It is 0 unless some core
        is not ready, since only that one might hold it."""
        return self.timeout if len(self._pool.ready()) < len(self._pool.cores) else 0

    def time_left_since(self, stranded_at: float, now: float) -> float:
        """Seconds until a request that has fitted no core since `stranded_at` fails. While no core
        is ready it is infinite, because the usual timeout applies."""
        if stranded_at == math.inf or self._began_at is not None:
            return math.inf
        return stranded_at - (now - self.timeout_for_missing)

    def next_timer(self, now: float, stranded_at: float) -> float | None:
        left = self.time_left_since(stranded_at, now)
        if self._began_at is not None:
            left = self._began_at + self.timeout - now
        return max(left, 0.001) if left < math.inf else None

    def check_some_ready(self) -> None:
        if self._began_at is not None:
            self.fail("No core is ready.")

    def check_in_time(self) -> None:
        if self._began_at is not None and time.monotonic() >= self._began_at + self.timeout:
            self.fail(f"No core came back within {self.timeout:.0f} s (recovery_timeout).")

    def fail(self, opening: str) -> NoReturn:
        raise EngineDeadError(f"{opening} {self.reasons()}")

    def reasons(self) -> str:
        cores = (core.status() for core in self._pool.cores.values())
        reasons = (f"Core {c.rank} on {c.address}: {c.reason or c.state}." for c in cores)
        return " ".join([*self._troubles(), *reasons])
