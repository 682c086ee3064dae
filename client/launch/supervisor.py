"""Keeps one core running on one address: a thread launches it, and again whenever it dies or
freezes. The core exits when we do, however we do, because its pipe closes.
"""

import logging
import secrets
import selectors
import threading
import time
from concurrent.futures import Future
from contextlib import closing

import msgspec
import zmq

from engine_core.client.backoff import Backoff
from engine_core.client.connection import Connection
from engine_core.client.core_process import (
    EXIT_SECONDS,
    FROZEN,
    CoreProcess,
    fate_of,
    send_line,
    spawn_core,
)
from engine_core.client.link import Link
from engine_core.client.usher import AT_WORK, Usher
from engine_core.proto.address import remove_socket_files, socket_folder
from engine_core.proto.config import EngineConfig
from engine_core.proto.errors import ConfigError, EngineDeadError, EngineError
from engine_core.proto.launch import Launch, Launched
from engine_core.proto.messages import Reply
from engine_core.proto.secret import Keys

logger = logging.getLogger(__name__)

USHER_SECONDS = 5.0
TICK_SECONDS = 0.01


class Supervisor:
    keys: Keys | None = None  # what it takes to reach the core

    def __init__(
        self,
        config: EngineConfig,
        usher: Usher,
        first: "Supervisor | None",
        machine_shares: int,
        address: str | None = None,
        seat: int = 0,
    ) -> None:
        """`first` supervises the frontend's first core, whose context every later one inherits."""
        self.address = address or f"ipc://{socket_folder() / secrets.token_hex(6)}.sock"
        self.started: Future[float] = Future()  # how many seconds the first launch took
        self.fate: str | None = None  # why the last core ended
        self.pid: int | None = None
        self.seat = seat
        level = logging.getLogger("engine_core").getEffectiveLevel()
        self._launch = Launch(config, self.address, level, machine_shares, seat)
        self._usher = usher
        self._context: Future[int] = first._context if first else Future()
        self._is_first = first is None
        self._process: CoreProcess | None = None
        self._stopping = threading.Event()
        self._spawning = threading.Lock()
        self._thread = threading.Thread(target=self._supervise, name="supervisor", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        # A core holds nothing that needs saving, and a kill also ends one that is frozen.
        with self._spawning:
            self._stopping.set()
            if self._process:
                self._process.kill()
        if threading.current_thread() is not self._thread:  # a collection may run on any thread
            self._thread.join()

    def _supervise(self) -> None:
        backoff = Backoff()
        while True:
            try:
                served = self._run_once()
            except (EngineError, OSError) as error:
                if not self.started.done():
                    self.started.set_exception(error)
                    return
                served, self.fate = 0.0, f"it did not start again: {error}"
            delay = backoff.delay_after(served)
            if not self._stopping.is_set():
                logger.warning("Restarting a core in %g s: %s.", delay, self.fate)
            if self._stopping.wait(delay):
                return

    def _run_once(self) -> float:
        """Run a core until it is lost, and return for how many seconds it served."""
        launched_at = time.monotonic()
        with self._spawning:
            if self._stopping.is_set():
                raise EngineDeadError("The engine has been closed.")
            # In a session of its own, so that Ctrl-C ends a request and not the engine.
            process = self._process = spawn_core(own_session=True)
        self.pid = process.pid
        try:
            with (
                zmq.Context() as context,
                closing(Connection(context, self.address, None)) as pulse,
            ):
                send_line(process, msgspec.json.encode(self._launch))
                send_line(process, self._inherited_context())
                self._on_launched(_await_launch(process, pulse))
                self._usher_in(context, self.address)
                ready_at = time.monotonic()
                if not self.started.done():
                    self.started.set_result(ready_at - launched_at)
                self.fate = fate_of(process) if _await_pipe(process, pulse) else FROZEN
            return time.monotonic() - ready_at
        finally:
            with process:
                process.kill()
            self.pid = None
            remove_socket_files(self.address)

    def _inherited_context(self) -> bytes:
        """The second line for a core. The cores load meanwhile, so none waits long."""
        while not (self._context.done() or self._is_first):
            if self._stopping.wait(TICK_SECONDS):
                raise EngineDeadError("The engine has been closed.")
        return msgspec.json.encode(self._context.result() if self._context.done() else None)

    def _on_launched(self, launched: Launched) -> None:
        if launched.error:
            raise ConfigError(launched.error)
        if not self._context.done():
            self._context.set_result(launched.max_model_len)

    def _usher_in(self, context: "zmq.Context[zmq.Socket[bytes]]", address: str) -> None:
        """The client would, but a blocking one does not look while its caller trains."""
        if (stance := self._usher.stance) == AT_WORK:
            return
        replies: list[Reply | None] = []
        deadline = time.monotonic() + USHER_SECONDS
        with closing(Link(Connection(context, address, self.keys))) as link:
            link.call("follow", list(stance), replies.append)
            # A core that died just now is never reached, and so is never lost.
            while not (replies or link.loss) and (link.info or time.monotonic() < deadline):
                if self._stopping.wait(TICK_SECONDS):
                    return
                link.receive()


def _await_launch(process: CoreProcess, pulse: Connection) -> Launched:
    """There is no deadline, since a download may take any time. A core listens while it loads."""
    assert process.stdout
    if not _await_pipe(process, pulse):
        raise EngineDeadError(f"The core did not start: {FROZEN}.")
    if not (line := process.stdout.readline()):
        raise EngineDeadError(f"The core did not start: {fate_of(process)}.")
    return msgspec.json.decode(line, type=Launched)


def _await_pipe(process: CoreProcess, pulse: Connection) -> bool:
    """Wait for a core's standard output to have a line or close. False if the core froze first."""
    assert process.stdout
    with selectors.DefaultSelector() as selector:
        pipe = selector.register(process.stdout, selectors.EVENT_READ)
        for fileno in pulse.filenos():
            selector.register(fileno, selectors.EVENT_READ)
        while pulse.receive() or not pulse.lost:
            if pipe in dict(selector.select()):
                return True
        for fileno in pulse.filenos():
            selector.unregister(fileno)
        return bool(selector.select(EXIT_SECONDS))  # one that is leaving closes its socket first
