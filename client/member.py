"""One place in a client's pool of cores. It outlasts any one connection, and any one process."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Literal

from engine_core.client.link import Link
from engine_core.client.supervisor import Supervisor
from engine_core.client.transport import Transport
from engine_core.proto.errors import EngineDeadError
from engine_core.proto.messages import ControlState, CoreInfo, SchedulerStats
from engine_core.proto.secret import Keys

REACH_SECONDS = 5.0
"""By default, how long a new address may have nobody listening."""

WELCOME_SECONDS = 120.0
"""By default, how long a live core may take to answer, since it may be loading or in a step."""

CoreState = Literal["starting", "ready", "down", "refused"]
"""Whether a client can reach a core. Only a "ready" one has an `Activity`."""

Activity = Literal["serving", "paused", "asleep", "updating", "stale"]
"""A "stale" core lacks the newest weights, or some of them."""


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


class Member:
    def __init__(
        self,
        rank: int,
        address: str,
        dial: Callable[[str, Keys | None], Transport],
        timeout: float | None,
        supervisor: Supervisor | None = None,
        keys: Keys | None = None,
    ) -> None:
        self.rank = rank
        self.address = address
        self.keys = keys
        self.dial = dial
        self.supervisor = supervisor
        self.joined: Future[int] = Future()  # the rank, once the core has first been accepted
        self.joined.set_running_or_notify_cancel()
        self.state: CoreState = "starting"
        self.reason: str | None = None
        self.has_served = False
        self.is_late = False  # it was added after some core had served
        self.link: Link | None = None
        self.dial_at = 0.0  # when the link was made, or without one, when the next may be
        self.stats: SchedulerStats | None = None
        self.reported_at = 0.0
        self.heard_at = 0.0  # when it last reported, or was asked to
        self._timeout = timeout

    def status(self) -> CoreStatus:
        reason, pid = self.reason, None
        if self.supervisor:
            pid = self.supervisor.pid
            reason = self.supervisor.fate or reason if self.state == "down" else reason
        elif self.state == "down" and self.link and self.link.transport.reached:
            reason = "it is listening, but is still loading or in a long step"
        info = self.link.info if self.link else None
        control = self.link.state if self.link and info else None
        report = self.stats, pid, info, self.reported_at, control
        return CoreStatus(self.rank, self.address, self.state, reason, *report)

    def expect(self) -> None:
        """Treat it as a core that was lost and may return, so that it cannot fail to join."""
        self.state, self.reason = "down", "nothing has answered there"
        self.joined.set_result(self.rank)

    def may_dial(self, now: float) -> bool:
        launching = self.supervisor and not self.supervisor.started.done()
        return self.link is None and not launching and now >= self.dial_at

    def has_moved(self) -> bool:
        """Whether its supervisor has started it again elsewhere, so that we dial in vain."""
        lost = self.link is not None and self.state != "ready"
        return lost and (self.supervisor or self).address != self.address

    def failure_to_join(self, now: float) -> BaseException | None:
        if self.supervisor:  # which goes on restarting a core that has once started
            started = self.supervisor.started
            return started.exception() if started.done() else None
        if self.reason:
            return EngineDeadError(f"Cannot use {self.address}: {self.reason}.")
        reached = bool(self.link and self.link.transport.reached)
        default = WELCOME_SECONDS if reached else REACH_SECONDS
        allowed = default if self._timeout is None else self._timeout
        if not self.link or now - self.dial_at <= allowed:
            return None
        return EngineDeadError(
            f"Something is listening on {self.address} but did not answer in {allowed:g} s. If it "
            "is a core that is still loading, raise the timeout."
            if reached
            else f"No core answered on {self.address} in {allowed:g} s. Check the address, or "
            "start one with `engine-core --model MODEL`."
        )
