"""Keeps one core running somewhere on a Ray cluster. Each life of the core has a new actor, which
Ray places wherever there is room, and so a new address.

Loss is told by our own heartbeats, which notice a lost node long before Ray does.
"""

import logging
import os
import secrets
import selectors
import time
from contextlib import closing, suppress
from typing import Any

import msgspec
import zmq
from msgspec.structs import replace

from engine_core.client.bell import Bell
from engine_core.client.connection import Connection
from engine_core.client.core_process import EXIT_SECONDS
from engine_core.client.ray.cluster import join_cluster, plan_claim
from engine_core.client.ray.host import CoreHost
from engine_core.client.supervisor import Supervisor
from engine_core.client.usher import Usher
from engine_core.proto.config import EngineConfig
from engine_core.proto.errors import ConfigError, EngineDeadError, EngineError
from engine_core.proto.secret import derive_keys

logger = logging.getLogger(__name__)

PLACEMENT_NOTICE_SECONDS = 10.0
PLACEMENT_SECONDS = 600.0
"""Time enough for an autoscaler to add a node."""

REACH_SECONDS = 10.0
TICK_SECONDS = 0.1

_SECRET = secrets.token_hex(32)
"""For every core that this process launches. It is never written down."""


class RaySupervisor(Supervisor):
    def __init__(
        self, config: EngineConfig, usher: Usher, first: Supervisor | None, size: int
    ) -> None:
        """For one of `size` cores."""
        self._ray = join_cluster()
        self._claim = plan_claim(config, size, list(self._nodes().values()))
        self._bell = Bell()
        self.keys = derive_keys(_SECRET)
        if os.path.exists(config.model):  # an actor has a working folder of its own
            config = replace(config, model=os.path.abspath(config.model))
        config = replace(config, threads=self._claim.cpus)
        super().__init__(config, usher, first, size, f"ray://{secrets.token_hex(4)}")

    def stop(self) -> None:
        self._stopping.set()
        self._bell.ring()
        super().stop()

    def _supervise(self) -> None:
        with closing(self._bell):
            super()._supervise()

    def _run_once(self) -> float:
        launched_at, host = time.monotonic(), None
        try:
            self._check_wanted()
            host = self._ray.remote(CoreHost).options(
                num_cpus=self._claim.cpus,
                num_gpus=self._claim.gpus,
                scheduling_strategy="SPREAD",
                max_concurrency=2,  # so that a core can be ended while it loads
            ).remote()  # fmt: skip
            return self._run_on(host, launched_at)
        except EngineError:
            raise
        except Exception as error:  # Ray's errors have no one base
            raise EngineDeadError(f"Ray could not run the core: {error}") from None
        finally:
            if host is not None and self._ray.is_initialized():
                with suppress(self._ray.exceptions.RayError):
                    self._ray.kill(host)

    def _run_on(self, host: Any, launched_at: float) -> float:
        node_id, address = self._await_placement(host)
        seats = int(self._nodes().get(node_id, {}).get("CPU", 0)) // self._claim.cpus
        shares = 1 if self._claim.gpus else max(1, min(seats, self._launch.machine_shares))
        launch = replace(self._launch, address=address, machine_shares=shares)
        started = host.start.remote(msgspec.json.encode(launch), _SECRET)
        while not self._is_done(started):
            pass
        self._ray.get(started)
        with zmq.Context() as context, closing(Connection(context, address, self.keys)) as pulse:
            self._await_launch(host, pulse, address)
            self._usher_in(context, address)
            self.address, ready_at = address, time.monotonic()
            if not self.started.done():
                self.started.set_result(ready_at - launched_at)
            self._await_loss(pulse)
        served = time.monotonic() - ready_at
        self.fate = self._end(host)
        return served

    def _await_placement(self, host: Any) -> tuple[str, str]:
        located, began = host.locate.remote(), time.monotonic()
        no_room = f"Ray has found no node with {self._claim} to spare"
        while not self._is_done(located):
            if (waited := time.monotonic() - began) > PLACEMENT_SECONDS:
                raise ConfigError(f"{no_room}. Add a node, or lower threads or data_parallel_size.")
            if waited > PLACEMENT_NOTICE_SECONDS and self.fate != no_room:
                self.fate = no_room
                logger.warning("A core is waiting: %s.", no_room)
        node_id, address = self._ray.get(located)
        return node_id, address

    def _await_launch(self, host: Any, pulse: Connection, address: str) -> None:
        """There is no deadline, since a download may take any time."""
        launched = host.await_launch.remote(self._inherited_context())
        while not self._is_done(launched):
            pulse.receive()
            if pulse.lost and not self._is_done(launched, EXIT_SECONDS):
                raise EngineDeadError(f"The core did not start: {self._end(host)}.")
        self._on_launched(self._ray.get(launched))
        deadline = time.monotonic() + REACH_SECONDS
        while pulse.receive() or not pulse.reached:
            if time.monotonic() > deadline:
                raise EngineDeadError(
                    f"The core listens on {address}, which cannot be reached from here. Let this "
                    "machine open tcp connections to any port of Ray's nodes."
                )
            self._stopping.wait(TICK_SECONDS)
            self._check_wanted()

    def _await_loss(self, pulse: Connection) -> None:
        with selectors.DefaultSelector() as selector:
            for fileno in (*pulse.filenos(), self._bell.fileno()):
                selector.register(fileno, selectors.EVENT_READ)
            while (pulse.receive() or not pulse.lost) and not self._stopping.is_set():
                selector.select()

    def _end(self, host: Any) -> str:
        """Return the core's fate."""
        self._check_wanted()
        ended = host.end.remote()
        with suppress(self._ray.exceptions.RayError):
            if self._is_done(ended, 2 * EXIT_SECONDS):
                return str(self._ray.get(ended))
        return "its Ray node or actor was lost"

    def _is_done(self, call: Any, timeout: float = TICK_SECONDS) -> bool:
        self._check_wanted()
        return bool(self._ray.wait([call], timeout=timeout)[0])

    def _check_wanted(self) -> None:
        if self._stopping.is_set():
            raise EngineDeadError("The engine has been closed.")
        if not self._ray.is_initialized():  # any call would then start a cluster of its own
            raise EngineDeadError("This process has left the Ray cluster.")

    def _nodes(self) -> dict[str, dict[str, float]]:
        return {node["NodeID"]: node["Resources"] for node in self._ray.nodes() if node["Alive"]}
