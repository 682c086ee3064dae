"""Keeps one core running somewhere on a Ray cluster.

A Ray actor holds the core's resources and runs the core as its child process. Each restart takes a
new actor, which Ray places wherever there is room, so the core's address changes. The client's own
heartbeats detect a loss, since they notice a dead node long before Ray does.
"""

import importlib
import logging
import os
import secrets
import selectors
import socket
import time
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from typing import Any, NamedTuple

import msgspec
import zmq
from msgspec.structs import replace

from engine_core.client.connection import Connection
from engine_core.client.control.state_sync import StateSync
from engine_core.client.discovery import Wakeup
from engine_core.client.launch.process import CoreProcess, spawn_core
from engine_core.client.launch.supervisor import (
    EXIT_SECONDS,
    Supervisor,
    exit_reason,
    send_line,
    stop_gently,
)
from engine_core.proto.config import EngineConfig
from engine_core.proto.errors import ConfigError, EngineDeadError, EngineError
from engine_core.proto.launch import Launched
from engine_core.proto.limits import FLUSH_SECONDS
from engine_core.proto.secret import SECRET_VARIABLE, derive_keys

logger = logging.getLogger(__name__)

PLACEMENT_NOTICE_SECONDS = 10.0
PLACEMENT_SECONDS = 600.0
"""Time enough for an autoscaler to add a node."""

REACH_SECONDS = 10.0
TICK_SECONDS = 0.1

_SECRET = secrets.token_hex(32)
"""For every core that this process launches. It is never written down."""


class Resources(NamedTuple):
    """One core's resources."""

    cpus: int
    gpus: int

    def __str__(self) -> str:
        gpus = {0: "", 1: " and a GPU"}.get(self.gpus, f" and {self.gpus} GPUs")
        return f"{self.cpus} CPU{'s' * (self.cpus > 1)}{gpus}"


def join_cluster() -> Any:
    """The `ray` module, connected. It never starts a cluster, and uses the caller's connection if
    there is one."""
    try:
        ray = importlib.import_module("ray")
    except ImportError as error:
        raise ConfigError(
            f"data_parallel_backend is 'ray', but Ray cannot be imported: {error}. Install "
            "engine-core with its `ray` extra, here and on every node."
        ) from None
    if not ray.is_initialized():
        address = os.environ.get("RAY_ADDRESS") or "auto"
        if address == "local":
            raise ConfigError("RAY_ADDRESS is 'local', but must be a running cluster's address.")
        try:
            ray.init(address=address)
        except (OSError, ValueError, RuntimeError) as error:
            raise ConfigError(
                f"Cannot join the Ray cluster at {address!r}: {str(error).rstrip('.')}. Start one "
                "with `ray start --head`, or set RAY_ADDRESS."
            ) from None
    return ray


def plan_resources(
    config: EngineConfig, size: int, nodes: Sequence[Mapping[str, float]]
) -> Resources:
    """A GPU a rank if a node has any, and by default the most CPUs with which `size` cores fit."""
    if config.device not in ("auto", "cpu", "cuda"):
        raise ConfigError(
            f"device is {config.device!r}, but Ray picks each core's GPU. Use 'cuda'."
        )
    if config.device != "auto":
        on_gpus = config.device == "cuda"
    elif config.backend in ("cpu", "cuda"):
        on_gpus = config.backend == "cuda"
    else:
        on_gpus = any(node.get("GPU", 0) >= 1 for node in nodes)

    ranks = config.tensor_parallel_size

    def seats(cpus: int) -> float:
        return sum(
            min(node.get("CPU", 0) // cpus, node.get("GPU", 0) // ranks if on_gpus else size)
            for node in nodes
        )

    # With GPUs, leave every one of them usable, whether by a replacement or by another job.
    wanted = max(size, seats(1)) if on_gpus else size
    most = int(max((node.get("CPU", 0) for node in nodes), default=0))
    fitting = max((cpus for cpus in range(1, most + 1) if seats(cpus) >= wanted), default=1)
    return Resources(config.threads or fitting, ranks if on_gpus else 0)


class CoreActor:
    """Its core exits when it does, and Ray ends it when the frontend that made it goes."""

    _process: CoreProcess

    def locate(self) -> tuple[str, str]:
        """The id of this node, and a free address on it."""
        ray = importlib.import_module("ray")
        with socket.socket() as trial:
            trial.bind((ray.util.get_node_ip_address(), 0))
            host, port = trial.getsockname()
        return ray.get_runtime_context().get_node_id(), f"tcp://{host}:{port}"

    def start(self, launch: bytes, secret: str) -> None:
        """The secret comes with a call, because Ray stores the arguments of a constructor."""
        self._process = spawn_core(env=os.environ | {SECRET_VARIABLE: secret})
        send_line(self._process, launch)

    def await_launch(self, inherited_context: bytes) -> Launched:
        assert self._process.stdout
        send_line(self._process, inherited_context)
        if line := self._process.stdout.readline():
            return msgspec.json.decode(line, type=Launched)
        return Launched(f"The core did not start: {exit_reason(self._process)}.")

    def stop(self) -> None:
        stop_gently(self._process)

    def end(self) -> str:
        """Say what became of a core that no longer answers. A frozen one must be killed, since it
        would not see its pipe close."""
        with self._process:
            reason = exit_reason(self._process)
            self._process.kill()
        return reason


class RaySupervisor(Supervisor):
    def __init__(
        self, config: EngineConfig, state_sync: StateSync, first: Supervisor | None, size: int
    ) -> None:
        """For one of `size` cores."""
        self._ray = join_cluster()
        self._resources = plan_resources(config, size, list(self._nodes().values()))
        self._wakeup = Wakeup()
        self.keys = derive_keys(_SECRET)
        for name in ("model", "draft_model", "tokenizer", "generation_config", "download_dir"):
            path = getattr(config, name)  # an actor has a working folder of its own
            if path in (None, "auto", "vllm"):
                continue
            if os.path.exists(path) or os.path.isdir(path.rpartition(":")[0]):  # folder:Q4_K_M
                config = replace(config, **{name: os.path.abspath(path)})
        if (store := config.kv_store) and ":" not in store and not store.startswith("~"):
            config = replace(config, kv_store=os.path.abspath(store))
        config = replace(config, threads=self._resources.cpus)
        super().__init__(config, state_sync, first, size, f"ray://{secrets.token_hex(4)}")

    def stop(self) -> None:
        self._stopping.set()
        self._wakeup.set()
        super().stop()

    def _supervise(self) -> None:
        with closing(self._wakeup):
            super()._supervise()

    def _run_once(self) -> float:
        launched_at, actor = time.monotonic(), None
        try:
            self._check_wanted()
            actor = self._ray.remote(CoreActor).options(
                num_cpus=self._resources.cpus,
                num_gpus=self._resources.gpus,
                scheduling_strategy="SPREAD",
                max_concurrency=2,  # so that a core can be ended while it loads
            ).remote()  # fmt: skip
            return self._run_on(actor, launched_at)
        except EngineError:
            raise
        except Exception as error:  # Ray's errors have no one base
            raise EngineDeadError(f"Ray could not run the core: {error}") from None
        finally:
            if actor is not None and self._ray.is_initialized():
                with suppress(self._ray.exceptions.RayError):
                    self._ray.kill(actor)

    def _run_on(self, actor: Any, launched_at: float) -> float:
        node_id, address = self._await_placement(actor)
        seats = int(self._nodes().get(node_id, {}).get("CPU", 0)) // self._resources.cpus
        shares = 1 if self._resources.gpus else max(1, min(seats, self._launch.machine_shares))
        launch = replace(self._launch, address=address, machine_shares=shares)
        started = actor.start.remote(msgspec.json.encode(launch), _SECRET)
        while not self._is_done(started):
            pass
        self._ray.get(started)
        with (
            zmq.Context() as context,
            closing(Connection(context, address, self.keys)) as heartbeat,
        ):
            self._await_launch(actor, heartbeat, address)
            self._sync_state(context, address)
            self.address, ready_at = address, time.monotonic()
            if not self.started.done():
                self.started.set_result(ready_at - launched_at)
            self._await_loss(heartbeat)
        if self._stopping.is_set() and launch.config.kv_store and self._ray.is_initialized():
            self._ray.wait([actor.stop.remote()], timeout=FLUSH_SECONDS + 2 * EXIT_SECONDS)
        served = time.monotonic() - ready_at
        self.exit_reason = self._end(actor)
        return served

    def _await_placement(self, actor: Any) -> tuple[str, str]:
        located, began = actor.locate.remote(), time.monotonic()
        no_room = f"Ray has found no node with {self._resources} to spare"
        while not self._is_done(located):
            if (waited := time.monotonic() - began) > PLACEMENT_SECONDS:
                raise ConfigError(f"{no_room}. Add a node, or lower threads or data_parallel_size.")
            if waited > PLACEMENT_NOTICE_SECONDS and self.exit_reason != no_room:
                self.exit_reason = no_room
                logger.warning("A core is waiting: %s.", no_room)
        node_id, address = self._ray.get(located)
        return node_id, address

    def _await_launch(self, actor: Any, heartbeat: Connection, address: str) -> None:
        """There is no deadline, since a download may take any time."""
        launched = actor.await_launch.remote(self._inherited_context())
        while not self._is_done(launched):
            heartbeat.receive()
            if heartbeat.lost and not self._is_done(launched, EXIT_SECONDS):
                raise EngineDeadError(f"The core did not start: {self._end(actor)}.")
        self._on_launched(self._ray.get(launched))
        deadline = time.monotonic() + REACH_SECONDS
        while heartbeat.receive() or not heartbeat.reached:
            if time.monotonic() > deadline:
                raise EngineDeadError(
                    f"The core listens on {address}, which cannot be reached from here. Let this "
                    "machine open tcp connections to any port of Ray's nodes."
                )
            self._stopping.wait(TICK_SECONDS)
            self._check_wanted()

    def _await_loss(self, heartbeat: Connection) -> None:
        with selectors.DefaultSelector() as selector:
            for fileno in (*heartbeat.filenos(), self._wakeup.fileno()):
                selector.register(fileno, selectors.EVENT_READ)
            while (heartbeat.receive() or not heartbeat.lost) and not self._stopping.is_set():
                selector.select()

    def _end(self, actor: Any) -> str:
        """Return why the core ended."""
        self._check_wanted()
        ended = actor.end.remote()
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
