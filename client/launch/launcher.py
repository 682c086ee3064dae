"""Gives each core that a frontend launches a supervisor, and its share of the machine."""

from engine_core.client.control.state_sync import StateSync
from engine_core.client.launch.ray import RaySupervisor
from engine_core.client.launch.supervisor import Supervisor
from engine_core.proto.config import EngineConfig, PoolConfig


class Launcher:
    def __init__(self, config: EngineConfig, options: PoolConfig, state_sync: StateSync) -> None:
        self._config, self._options, self._state_sync = config, options, state_sync
        self._first: Supervisor | None = None  # every later core inherits its core's context
        self._running: list[Supervisor] = []

    def launch(self) -> Supervisor:
        self._running = [each for each in self._running if not each.stopped]
        shares = max(self._options.data_parallel_size, len(self._running) + 1)
        common = self._config, self._state_sync, self._first, shares
        if self._options.data_parallel_backend == "ray":
            supervisor: Supervisor = RaySupervisor(*common)
        else:
            seat = min(set(range(shares)) - {each.seat for each in self._running})
            supervisor = Supervisor(*common, seat=seat)
        self._first = self._first or supervisor
        self._running.append(supervisor)
        return supervisor
