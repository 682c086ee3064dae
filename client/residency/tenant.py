"""The coordinator of a client whose model takes turns in memory with others.

New requests and calls wait until the keeper grants them the model, and then hold it until they end.
Meanwhile the pool does not take an unloaded model's cores for lost ones.

Requests do not hold a model that is paused or asleep, or they could keep the others out for ever.
If it leaves, they wait here until a call such as `resume` loads it, and go on as after a restart.
"""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

from engine_core.client.control.fan_out import Procedure
from engine_core.client.control.state_sync import SERVING
from engine_core.client.coordinator import Coordinator
from engine_core.client.discovery import CoreAddress
from engine_core.client.launch.launcher import Launcher
from engine_core.client.residency.link import Change, Link
from engine_core.proto.errors import (
    ConfigError,
    ControlTimeoutError,
    EngineDeadError,
    EngineUnavailableError,
)
from engine_core.proto.messages import Add, Failure

T = TypeVar("T")

_ASLEEP = "The model is asleep until wake_up."


@dataclass(kw_only=True)
class Tenant(Coordinator):
    link: Link
    _is_stopped: bool = False  # every core was, when last seen, and the model has not loaded since
    _was_away: bool = False
    _is_closed: bool = False

    def attach(self, address: CoreAddress, timeout: float | None) -> Future[int]:
        raise ConfigError("This model is loaded on demand, so it uses only its own cores.")

    def launch(self, launcher: Launcher) -> Future[int]:
        def procedure() -> Procedure[int]:
            joined = Coordinator.launch(self, launcher)
            while not joined.done():
                yield None
            return joined.result()

        added = self.start(procedure)
        if not added.done():  # the model must be held until the core has started
            added.set_running_or_notify_cancel()
        return added

    def check_serving(self) -> None:
        if self._would_load_asleep:
            raise EngineUnavailableError(_ASLEEP)
        super().check_serving()

    @property
    def is_paused(self) -> bool:
        return self._is_stopped or super().is_paused

    def add(self, message: Add, frame: bytes, max_model_len: int) -> None:
        if self._would_load_asleep:
            raise EngineUnavailableError(_ASLEEP)
        self.dispatcher.add(message.handle, message.request, max_model_len, held=True)
        self._tell_keeper()

    def abort(self, handles: list[int]) -> None:
        super().abort(handles)
        self._tell_keeper()

    def start(self, begin: Callable[[], Procedure[T]], timeout: float = math.inf) -> Future[T]:
        return self.procedures.start(self._holding(begin, timeout), timeout)

    def advance(self, now: float) -> bool:
        stirred = super().advance(now)
        self._tell_keeper()
        return stirred

    def close(self) -> None:
        self._is_closed = True
        self.link.close()
        super().close()

    @property
    def _would_load_asleep(self) -> bool:
        """Then its new cores would refuse the request that they were loaded for."""
        return self.pool.residence == "unloaded" and bool(self.state_sync.run_state.asleep)

    def _read(self, now: float) -> bool:
        """It takes one of the keeper's messages at a time, so that the pool acts on each."""
        if isinstance(message := self.link.receive(), Change):
            self._follow(message, now)
        if not super()._read(now) and message is None:
            return False
        was_away, self._was_away = self._was_away, self.pool.is_away
        if self.pool.is_away:
            self.recovery.end()
        elif was_away:
            self.recovery.begin()
        if self.pool.residence != "loaded":
            self.dispatcher.hold_all()
        self._admit()
        return True

    def _follow(self, change: Change, now: float) -> None:
        self.pool.set_residence(change.residence, change.reason, now)
        if change.residence != "unloaded":  # perhaps for another process's `resume`
            self._is_stopped = False
        if change.newest.weights_version > self.state_sync.newest.weights_version:
            self.state_sync.newest = change.newest
        if not self.pool.has_served:
            self.state_sync.run_state = change.run_state

    def _review_states(self) -> None:
        super()._review_states()
        self._is_stopped = all(each.state.is_stopped for each in self.pool.sessions().values())

    def _admit(self) -> None:
        """Let the held requests run if they may, or end them if they are refused."""
        held = self.dispatcher.held
        if self._would_load_asleep:
            new = [handle for handle, entry in held.items() if not entry.displaced]
            self._cut_off(new, Failure("unavailable", _ASLEEP))
        # Not before all of the cores have answered, or the first would get every request.
        is_returning = self.pool.is_away and self.pool.residence == "loaded"
        try:
            if not is_returning and self.link.admits_requests():
                self.dispatcher.admit_held()
        except EngineUnavailableError as refusal:
            self._cut_off(list(held), Failure("unavailable", str(refusal)))

    def _tell_keeper(self) -> None:
        num_held = len(self.dispatcher.held)
        # Cores that were stopped only by a lack of weights come back serving.
        stays_stopped = self._is_stopped and self.state_sync.run_state != SERVING
        self.link.follow_requests(
            waiting=num_held > 0 and not (stays_stopped and self.pool.residence == "unloaded"),
            running=len(self.dispatcher.entries) > num_held and not self._is_stopped,
        )

    def _holding(self, begin: Callable[[], Procedure[T]], timeout: float) -> Procedure[T]:
        """That procedure, begun once the model is loaded. The model then stays until its end."""
        ticket, deadline = self.link.want(urgent=True), time.monotonic() + timeout
        try:
            while not self.link.is_granted(ticket) or self.pool.is_away:
                if self._is_closed:
                    raise EngineDeadError("The engine has been closed.")
                if time.monotonic() >= deadline:
                    message = f"The model was not loaded within {timeout:g} s (timeout)."
                    raise ControlTimeoutError(message, {})
                yield None
            self.recovery.check_some_ready()
            return (yield from begin())
        finally:
            self._tell_keeper()  # first, so that requests which it has resumed keep the model
            self.link.release(ticket)
