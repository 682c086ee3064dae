"""One of several server processes on a port. It runs as `python -m`, and exits with its parent.

The parent writes a `WorkerConfig` as a line of JSON, and then a line with each model's addresses
whenever its cores change, so that every worker has the same ranks. The worker answers with one
`Launched` line.

The parent also writes a blank line twice a second, and the worker answers each with one. Once the
worker serves, that answer comes from its event loop, so that it stops if the loop does.
"""

import asyncio
import contextlib
import logging
import math
import os
import select
import shutil
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, NoReturn

import msgspec

from engine_core.client.core_client import CoreClient
from engine_core.client.discovery import AddressBook, CoreAddress
from engine_core.client.pool import RETRY_SECONDS
from engine_core.frontend.api.config import ServingConfig
from engine_core.frontend.api.opening import OpenedModel
from engine_core.frontend.http.options import ServerOptions
from engine_core.frontend.http.server import Server, open_app_state
from engine_core.frontend.telemetry.metrics import FOLDER_VARIABLE
from engine_core.proto.config import PoolConfig
from engine_core.proto.errors import EngineError
from engine_core.proto.launch import LOG_FORMAT, take_report_pipe
from engine_core.proto.messages import CoreInfo

DRAIN, CUT_OFF = signal.SIGUSR1, signal.SIGUSR2
"""The parent's orders. A service manager may send SIGTERM to every process, and that followed by
the parent's own must not count as a second signal."""

BLANK = b"\n"

CORES_SECONDS = 1.0
"""How long a starting worker waits for the other models' cores, once it has reached one model's."""


class WorkerModel(msgspec.Struct):
    """It has all that a worker would ask a core for, since the model's cores may be down."""

    like: CoreInfo
    files: dict[str, bytes]
    pool: PoolConfig
    serving: ServingConfig
    keeper_fd: int | None = None  # a line to the parent's keeper, if the models take turns


class WorkerConfig(msgspec.Struct):
    listener_fd: int
    models: list[WorkerModel]
    options: ServerOptions
    log_level: int


class _Echo:
    """Answers the parent's blank lines. Make it before standard output is redirected."""

    def __init__(self) -> None:
        self._pipe = os.dup(sys.stdout.fileno())
        self._loop: asyncio.AbstractEventLoop | None = None

    def move_to_loop(self) -> None:
        self._loop = asyncio.get_running_loop()

    def answer(self) -> None:
        if self._loop is None:
            return self._write()
        with contextlib.suppress(RuntimeError):  # the loop has closed, and we are about to exit
            self._loop.call_soon_threadsafe(self._write)

    def _write(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._pipe, BLANK)


class _Worker(Server):
    def signal_handlers(self) -> dict[int, Callable[[], None]]:
        return {DRAIN: self._drain, CUT_OFF: self._cut_off, signal.SIGTERM: self._retire}

    def _retire(self) -> None:
        """Stop accepting connections, and drain. Other workers may be staying, and take the new
        ones."""
        for server in self.servers if self.started else ():
            server.close()
        self._drain()


def main() -> None:
    folder = Path(os.environ[FOLDER_VARIABLE]).parent  # all that the workers share
    # Not `sys.stdin`, whose lock the interpreter needs as it exits.
    orders = open(sys.stdin.fileno(), "rb", closefd=False)  # noqa: SIM115
    if not (line := orders.readline()).endswith(b"\n"):
        _exit_as_orphan(folder)
    config = msgspec.json.decode(line, type=WorkerConfig)
    logging.basicConfig(format=LOG_FORMAT)
    # A worker may be replacing another while some core is down, and must not need that one.
    clients = [CoreClient.expect([], m.pool, m.like, m.files) for m in config.models]
    for client, model in zip(clients, config.models, strict=True):
        if model.keeper_fd is not None:
            client.follow_keeper(socket.socket(fileno=model.keeper_fd))
    echo = _Echo()
    arguments = (orders, [client.address_book for client in clients], echo, folder)
    threading.Thread(target=_follow_parent, args=arguments, daemon=True).start()

    report = take_report_pipe()

    def on_ready() -> None:
        echo.move_to_loop()
        report(None)

    try:
        _serve(clients, config, folder, on_ready)
    except EngineError as error:
        report(str(error))
        sys.exit(1)
    finally:
        # An orphan may get here first, and the thread that cleans up would die with it.
        hangups = select.poll()
        hangups.register(orders, select.POLLHUP)
        if hangups.poll(0):
            _exit_as_orphan(folder)


def _serve(
    clients: list[CoreClient], config: WorkerConfig, folder: Path, on_ready: Callable[[], None]
) -> None:
    with contextlib.ExitStack() as stack, socket.socket(fileno=config.listener_fd) as listener:
        models = [
            OpenedModel(stack.enter_context(contextlib.closing(client)), m.serving)
            for client, m in zip(clients, config.models, strict=True)
        ]
        state = open_app_state(models, config.options, folder)
        _await_cores(clients)
        logging.getLogger("engine_core").setLevel(config.log_level)
        # The parent tells of cores that come and go, which once is enough.
        logging.getLogger("engine_core.client").setLevel(logging.ERROR)
        _Worker(state, listener, on_ready).run_until_stopped()


def _await_cores(clients: list[CoreClient]) -> None:
    """Wait for a core of each model, but let no model that is down keep the others unserved."""
    deadline = math.inf
    while (waiting := list(filter(_has_no_core, clients))) and time.monotonic() < deadline:
        if len(waiting) < len(clients):
            deadline = min(deadline, time.monotonic() + CORES_SECONDS)
        if not any(client.advance() for client in waiting):
            select.select(waiting, [], [], RETRY_SECONDS["down"])


def _has_no_core(client: CoreClient) -> bool:
    try:
        client.check_health()
    except EngineError:
        return True
    return False


def _follow_parent(
    orders: BinaryIO, address_books: list[AddressBook], echo: _Echo, shared_folder: Path
) -> None:
    while (line := orders.readline()).endswith(b"\n"):
        if line == BLANK:
            echo.answer()
        else:
            lists = msgspec.json.decode(line, type=list[list[CoreAddress]])
            for address_book, addresses in zip(address_books, lists, strict=True):
                address_book.post("parent", addresses)
    _exit_as_orphan(shared_folder)


def _exit_as_orphan(shared_folder: Path) -> NoReturn:
    # Each worker does this last, so what one adds meanwhile is removed by that one.
    shutil.rmtree(shared_folder, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main()
