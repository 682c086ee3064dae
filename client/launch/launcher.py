"""Gives each core that a frontend launches a supervisor, and its share of the machine."""

import contextlib
import os
import socket
from collections.abc import Callable, Collection

from engine_core.client.control.state_sync import StateSync
from engine_core.client.launch.ray import RaySupervisor
from engine_core.client.launch.supervisor import Supervisor
from engine_core.proto.config import EngineConfig, PoolConfig
from engine_core.proto.launch import WHOLE_MACHINE


class Launcher:
    """A keeper's threads may read it, and call `unload` and `reload`."""

    def __init__(self, config: EngineConfig, options: PoolConfig, state_sync: StateSync) -> None:
        self._config, self._options, self.state_sync = config, options, state_sync
        self._first: Supervisor | None = None  # every later core inherits its core's context
        self._supervisors: list[Supervisor] = []
        self.is_loaded = False
        self.cleanup = contextlib.ExitStack()  # for when the client closes

        # These are set for a model that shares the machine with others.
        self.name: str | None = None
        self.share = WHOLE_MACHINE
        self.check_room: Callable[[Collection[int]], None] = lambda seats: None
        self.open_link: Callable[[], socket.socket | None] = lambda: None

    @property
    def seats(self) -> set[int]:
        return {each.seat for each in self._running() if each.seat is not None}

    @property
    def can_reload(self) -> bool:
        """Whether new cores could get the newest weights."""
        newest = self.state_sync.newest
        return not newest.weights_version or os.path.exists(newest.checkpoint or "")

    def launch(self) -> Supervisor:
        self._supervisors = self._running()
        shares = max(self._options.data_parallel_size, len(self._supervisors) + 1)
        common = self._config, self.state_sync, self._first, shares
        if self._options.data_parallel_backend == "ray":
            supervisor: Supervisor = RaySupervisor(*common)
        else:
            seat = min(set(range(shares)) - self.seats)
            self.check_room(self.seats | {seat})
            supervisor = Supervisor(*common, seat=seat, share=self.share)
        supervisor.model_name = self.name
        self._first = self._first or supervisor
        self._supervisors = [*self._supervisors, supervisor]
        self.is_loaded = True
        return supervisor

    def unload(self) -> None:
        """End every core, and return once their memory is free."""
        for supervisor in self._running():
            supervisor.unload()
        self.is_loaded = False

    def reload(self) -> None:
        """Start them again, on the addresses that they had. If one fails, none is left."""
        self.is_loaded = True
        try:
            for started in [supervisor.reload() for supervisor in self._running()]:
                started.result()
        except BaseException:
            self.unload()
            raise

    def _running(self) -> list[Supervisor]:
        return [each for each in self._supervisors if not each.stopped]
