"""`--api-server-count`: a parent that holds the port and the cores, and keeps workers running.

Every worker accepts from the one listening socket, so a connection goes to a worker that is free
to take it. With SO_REUSEPORT the kernel would keep dealing a frozen worker its share, and reset
those that were queued for a killed one. The parent itself is on no request's path.
"""

import asyncio
import contextlib
import itertools
import logging
import os
import signal
import socket
import sys
import tempfile
import time
from asyncio.subprocess import PIPE, Process
from pathlib import Path

import msgspec
from msgspec.structs import replace

from engine_core.client.launch.supervisor import Backoff
from engine_core.frontend.api.opening import OpenedModel
from engine_core.frontend.http import port, worker
from engine_core.frontend.http.options import ServerOptions
from engine_core.frontend.http.server import FLUSH_SECONDS, log_stopping, metrics_folder
from engine_core.frontend.telemetry.metrics import FOLDER_VARIABLE
from engine_core.proto.address import socket_folder
from engine_core.proto.errors import ConfigError, EngineDeadError
from engine_core.proto.launch import Launched

logger = logging.getLogger(__name__)

GRACE_SECONDS = FLUSH_SECONDS + 2
"""A worker that has not exited this long after its requests were due to end is killed."""

CORE_NEWS_SECONDS = 0.5
PING_SECONDS = 0.5

STARTING_SECONDS = 120.0
"""What a worker gets, beyond --api-server-timeout, while it imports and loads its tokenizer."""


def serve_with_workers(
    listener: socket.socket, opened: list[OpenedModel], options: ServerOptions
) -> None:
    """Serve until SIGTERM or SIGINT."""
    models = [
        worker.WorkerModel(client.info, client.model_files(), client.options, serving)
        for client, serving in opened
    ]
    config = worker.WorkerConfig(listener.fileno(), models, options, logger.getEffectiveLevel())
    asyncio.run(_WorkerPool(listener, config, opened).run())


class _WorkerPool:
    def __init__(
        self, listener: socket.socket, config: worker.WorkerConfig, opened: list[OpenedModel]
    ) -> None:
        self._listener = listener
        self._config = config
        self._names = [model.names[0] for model in opened]
        self._clients = [model.client for model in opened]
        self._addresses = [client.addresses() for client in self._clients]
        self._workers: set[Process] = set()
        self._num_starting = config.options.api_server_count
        self._stopping = asyncio.Event()
        self._start_failure: str | None = None
        self._worker_numbers = itertools.count()

    async def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal)
        news = asyncio.create_task(self._follow_cores())
        # It holds the workers' metrics and stored responses, and only this user can enter it.
        with tempfile.TemporaryDirectory(prefix="server-", dir=socket_folder()) as folder:
            metrics_folder(Path(folder)).mkdir()
            try:
                async with asyncio.TaskGroup() as tasks:
                    for _ in range(self._num_starting):
                        tasks.create_task(self._keep_a_worker(folder))
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
            finally:
                news.cancel()
        if self._start_failure:
            raise ConfigError(self._start_failure)

    async def _follow_cores(self) -> None:
        """Poll the clients, which log each core's loss and return, and tell the workers when the
        cores' addresses change."""
        while True:
            for client in self._clients:
                with contextlib.suppress(EngineDeadError):
                    while client.poll(block=False):
                        pass
            if (addresses := [client.addresses() for client in self._clients]) != self._addresses:
                self._addresses = addresses
                for process in self._workers:
                    _write(process, addresses)
            await asyncio.sleep(CORE_NEWS_SECONDS)

    async def _keep_a_worker(self, shared_folder: str) -> None:
        backoff = Backoff()
        while not self._stopping.is_set():
            began = time.monotonic()
            try:
                fate = await self._run_a_worker(shared_folder)
            except OSError as error:
                fate = f"A server process could not be started: {error}."
            if self._stopping.is_set():
                return
            if self._num_starting > 0:
                return self._give_up(fate)
            delay = backoff.delay_after(time.monotonic() - began)
            logger.warning("%s Starting another in %g s.", fate, delay)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), delay)

    def _give_up(self, fate: str) -> None:
        """End the other workers, and let their tasks return. Raising would cancel those tasks, and
        one that was already waiting for its worker's exit would leave it to a closed loop."""
        self._start_failure = fate
        self._stopping.set()
        self._tell_all(signal.SIGKILL)

    async def _run_a_worker(self, shared_folder: str) -> str:
        """Return why it ended."""
        process, config = await self._spawn(shared_folder)
        self._workers.add(process)
        try:
            if self._stopping.is_set():
                _send(process, worker.DRAIN)
            _write(process, config)
            _write(process, self._addresses)
            if fate := await self._watch(process):
                return fate
            status = await process.wait()
            how = f"was killed by signal {-status}" if status < 0 else f"exited with {status}"
            return f"Server process {process.pid} {how}."
        finally:
            _send(process, signal.SIGKILL)
            await process.wait()
            self._workers.remove(process)

    async def _spawn(self, shared_folder: str) -> tuple[Process, worker.WorkerConfig]:
        """The worker alone keeps its lines to the keeper open, so its holds end when it does."""
        config, inherited = self._next_config(), [self._config.listener_fd]
        with contextlib.ExitStack() as lines:
            for place, client in enumerate(self._clients):
                if line := client.launcher and client.launcher.open_link():
                    inherited.append(lines.enter_context(line).fileno())
                    config.models[place] = replace(config.models[place], keeper_fd=line.fileno())
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", worker.__name__),
                stdin=PIPE,
                stdout=PIPE,
                pass_fds=inherited,
                env=os.environ | {FOLDER_VARIABLE: str(metrics_folder(Path(shared_folder)))},
                # Ctrl-C then reaches only us, and a stopped worker is hung up on if we die.
                process_group=0,
            )
        return process, config

    def _next_config(self) -> worker.WorkerConfig:
        """Workers with one `--seed` would give a prompt the same samples, so each has its own."""
        number = next(self._worker_numbers)

        def reseeded(model: worker.WorkerModel) -> worker.WorkerModel:
            if (seed := model.serving.options.seed) is None:
                return model
            options = replace(model.serving.options, seed=seed ^ number)
            return replace(model, serving=replace(model.serving, options=options))

        return replace(self._config, models=list(map(reseeded, self._config.models)))

    async def _watch(self, process: Process) -> str | None:
        """Return why it cannot serve, or None once it has exited. Silence is counted in pings and
        not by the clock, so that a machine that was suspended loses no worker."""
        assert process.stdin and process.stdout
        timeout = self._config.options.api_server_timeout
        allowed, silence = timeout + STARTING_SECONDS, 0.0
        while silence < allowed:
            try:
                async with asyncio.timeout(PING_SECONDS):
                    line = await process.stdout.readline()
            except TimeoutError:
                if process.stdin.is_closing():
                    return None
                process.stdin.write(worker.BLANK)
                silence += PING_SECONDS
                continue
            silence = 0.0
            if not line:
                return None
            if line != worker.BLANK:
                if error := msgspec.json.decode(line, type=Launched).error:
                    return error
                allowed = timeout
                self._on_ready(process)
        return f"Server process {process.pid} was frozen for {allowed:g} s, and was killed."

    def _on_ready(self, process: Process) -> None:
        logger.info("Server process %d is ready.", process.pid)
        self._num_starting -= 1
        if self._num_starting == 0 and not self._stopping.is_set():
            port.announce(self._listener, self._config.options, self._names)

    def _on_signal(self) -> None:
        order, allowed = worker.CUT_OFF, 0.0
        if not self._stopping.is_set():
            self._stopping.set()
            self._listener.close()  # or connections would queue after the last worker had gone
            log_stopping(self._config.options)
            options = self._config.options
            order, allowed = worker.DRAIN, options.shutdown_delay + options.shutdown_timeout
        self._tell_all(order)
        loop = asyncio.get_running_loop()
        loop.call_later(allowed + GRACE_SECONDS, self._tell_all, signal.SIGKILL)

    def _tell_all(self, number: int) -> None:
        for process in self._workers:
            _send(process, number)


def _send(process: Process, number: int) -> None:
    """Signal a worker. `Process.send_signal` may reap the child, which makes the loop's own watcher
    complain."""
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process.pid, number)


def _write(process: Process, line: object) -> None:
    assert process.stdin
    process.stdin.write(msgspec.json.encode(line) + b"\n")
