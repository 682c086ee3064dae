"""Joins the parts of a client, by passing what happens in each to the others. It never blocks.

The address book says which cores there should be, and the pool keeps the connections to them. The
dispatcher decides which core has each request, and the state sync keeps restarted cores in step.
"""

import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from engine_core.client.control.fan_out import Procedure, Procedures, Targets
from engine_core.client.control.state_sync import StateSync
from engine_core.client.discovery import AddressBook, CoreAddress
from engine_core.client.dispatcher import Dispatcher, Sends
from engine_core.client.launch.launcher import Launcher
from engine_core.client.pool import Joined, Left, Pool, PoolEntry, RecoveryTimer
from engine_core.proto import wire
from engine_core.proto.errors import EngineUnavailableError
from engine_core.proto.messages import (
    Add,
    EngineCoreOutput,
    EngineCoreOutputs,
    Failure,
    SchedulerStats,
)

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass
class Coordinator:
    address_book: AddressBook
    pool: Pool
    dispatcher: Dispatcher
    state_sync: StateSync
    recovery: RecoveryTimer
    procedures: Procedures = field(default_factory=Procedures)
    outputs: list[tuple[int, EngineCoreOutputs]] = field(default_factory=list)  # not yet polled

    # The cores

    def attach(self, address: CoreAddress, timeout: float | None) -> Future[int]:
        return self.pool.add(*address, timeout=timeout).joined

    def launch(self, launcher: Launcher) -> Future[int]:
        supervisor = launcher.launch()
        return self.pool.add(supervisor.address, supervisor.keys, supervisor=supervisor).joined

    def remove(self, core: PoolEntry) -> None:
        """Call `place` afterwards, to move its requests."""
        self.pool.remove(core)
        if core.state == "ready":
            self._leave(core.rank, died=False)

    def check_serving(self) -> None:
        unfit = [core.rank in self.dispatcher.unfit for core in self.pool.ready()]
        if unfit and all(unfit):
            raise EngineUnavailableError("Every core is asleep, or lacks the newest weights.")

    # Requests and calls

    @property
    def has_work(self) -> bool:
        return bool(self.dispatcher.entries or self.procedures)

    @property
    def is_paused(self) -> bool:
        """Whether a request may be waiting for a call, such as `resume`."""
        return self.dispatcher.is_paused

    def add(self, message: Add, frame: bytes, max_model_len: int) -> None:
        """`frame` is the message, encoded."""
        self.dispatcher.add(message.handle, message.request, max_model_len)
        self._send(self.dispatcher.place(time.monotonic()), (message, frame))

    def abort(self, handles: list[int]) -> None:
        self._send(self.dispatcher.abort(handles))
        self.place()

    def place(self) -> None:
        self._send(self.dispatcher.place(time.monotonic()))

    def start(self, begin: Callable[[], Procedure[T]], timeout: float = math.inf) -> Future[T]:
        return self.procedures.start(begin(), timeout)

    def targets(self, timeout: float = math.inf) -> Targets:
        version = self.state_sync.newest.weights_version
        abort_waiting = partial(self._cut_off, self.dispatcher.waiting_handles())
        return Targets(
            self.pool.sessions(), self.dispatcher.router, abort_waiting, version, timeout
        )

    # Events

    def advance(self, now: float) -> bool:
        """Read the sockets and act on what came. Return whether anything happened."""
        if stirred := self._read(now):
            self.place()
        if self.recovery.time_left_since(self.dispatcher.stranded_since, now) <= 0:
            stirred = True
            failed = self.dispatcher.give_up(now - self.recovery.timeout_for_missing)
            self._report(self.pool.ready()[0].rank, failed)
        stirred |= self.procedures.advance(now)
        if not self.procedures:
            self.state_sync.settle()
        return stirred

    def next_timer(self, now: float) -> float | None:
        timers = [self.pool.next_timer(now), self.procedures.next_timer(now)]
        if self.has_work:
            timers.append(self.recovery.next_timer(now, self.dispatcher.stranded_since))
        return min((timer for timer in timers if timer is not None), default=None)

    def close(self) -> None:
        self.pool.close()
        self.procedures.advance(time.monotonic())  # each has lost its cores, and ends
        self.address_book.close()

    def _read(self, now: float) -> bool:
        stirred = self._follow_address_book()
        for rank, event in self.pool.advance(now):
            stirred = True
            match event:
                case EngineCoreOutputs():
                    has_changed = event.state is not None
                    self.dispatcher.received(rank, event, now)
                    self.outputs.append((rank, event))
                    if has_changed:  # at once, since the core may have left by the end of the loop
                        self._review_states()
                case Joined():
                    self.dispatcher.core_joined(rank, event.info, event.state)
                    self.recovery.end()
                    if event.is_newcomer:
                        self.state_sync.core_arrived(rank)
                    self._review_states()
                case Left():
                    self._leave(rank, event.died)
        return stirred

    def _follow_address_book(self) -> bool:
        leaving, arriving = self.address_book.changes(self.pool.cores.values())
        for core in leaving:
            logger.info("%s is no longer listed.", self.pool.label(core))
            self.remove(core)
        for listed in arriving:
            self.pool.add(*listed).expect()
        return bool(leaving or arriving)

    def _review_states(self) -> None:
        sync, dispatcher, sessions = self.state_sync, self.dispatcher, self.pool.sessions()
        sync.review(sessions)
        dispatcher.unfit = {r for r, each in sessions.items() if sync.would_refuse(each.state)}
        if sync.newest.weights_version > dispatcher.weights_version:
            dispatcher.weights_version = sync.newest.weights_version
            dispatcher.router.forget_prefixes()

    def _leave(self, rank: int, died: bool) -> None:
        self._report(rank, self.dispatcher.core_left(rank, died))
        self.recovery.begin()

    def _cut_off(self, handles: list[int], failure: Failure | None = None) -> None:
        """End those of the requests that are unfinished, and tell their readers."""
        if entries := list(filter(None, map(self.dispatcher.entries.get, handles))):
            self._send(self.dispatcher.abort(handles))
            ended = [entry.last_output(failure) for entry in entries]
            self._report(next(iter(self.pool.cores), 0), ended)

    def _report(self, rank: int, ended: list[EngineCoreOutput]) -> None:
        """Tell the readers of requests that were ended here, as that core would."""
        core = self.pool.cores.get(rank)
        stats = (core and core.stats) or SchedulerStats()
        self.outputs.append((rank, EngineCoreOutputs(ended, stats)))

    def _send(self, sends: Sends, encoded: tuple[Add, bytes] | None = None) -> None:
        """`encoded` is a message whose frame has been made already."""
        for rank, message in sends:
            if session := self.pool.cores[rank].session:
                frame = encoded and message == encoded[0] and encoded[1]
                session.transport.send(frame or wire.encode(message))
