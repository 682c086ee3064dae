"""The part of a client whose model takes turns in memory with others.

It holds the model while the client has requests or calls, keeps new ones waiting until the keeper
grants them, and keeps the pool from taking an unloaded model's cores for lost ones.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from engine_core.client.control.fan_out import Procedure
from engine_core.client.control.state_sync import StateSync
from engine_core.client.dispatcher import Dispatcher
from engine_core.client.pool import Pool, RecoveryTimer
from engine_core.client.residency.link import Change, Link
from engine_core.proto.errors import ControlTimeoutError, EngineDeadError, EngineUnavailableError
from engine_core.proto.messages import EngineCoreOutput

T = TypeVar("T")


@dataclass
class Tenant:
    link: Link
    pool: Pool
    dispatcher: Dispatcher
    state_sync: StateSync
    recovery: RecoveryTimer
    _was_away: bool = False
    _is_closed: bool = False

    def read(self, now: float) -> bool:
        """Call it before the pool advances. It takes one message, so that the pool acts on each
        change, and returns whether there was one."""
        if isinstance(message := self.link.receive(), Change):
            self.pool.set_residence(message.residence, message.reason, now)
            if message.newest.weights_version > self.state_sync.newest.weights_version:
                self.state_sync.newest = message.newest
            if not self.pool.has_served:
                self.state_sync.run_state = message.run_state
        return message is not None

    def admit(self) -> list[EngineCoreOutput]:
        """Call it after the pool has advanced. It lets the waiting requests run if they may, or
        returns their last outputs if they were refused."""
        was_away, self._was_away = self._was_away, self.pool.is_away
        if self.pool.is_away:
            self.recovery.end()
        elif was_away:
            self.recovery.begin()
        try:
            # Not before all of the cores have answered, or the first would get every request.
            is_returning = self.pool.is_away and self.pool.residence == "loaded"
            if not is_returning and self.link.admits_requests():
                self.dispatcher.admit_held()
        except EngineUnavailableError as refusal:
            return self.dispatcher.refuse_held(str(refusal))
        return []

    def tell_keeper(self) -> None:
        """Call it after requests have come or gone."""
        held = self.dispatcher.num_held
        self.link.follow_requests(held > 0, len(self.dispatcher.entries) > held)

    def holding(self, start: Callable[[], Procedure[T]], timeout: float = math.inf) -> Procedure[T]:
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
            return (yield from start())
        finally:
            self.link.release(ticket)

    def close(self) -> None:
        self._is_closed = True
        self.link.close()
