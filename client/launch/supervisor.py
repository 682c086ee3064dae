"""Keeps one core running as a child process: a thread launches it, and launches it again whenever
it dies or freezes. The core exits when its launcher does, for any reason, because its pipe closes.

A core starts as `python -m`. Forking is unsafe beside threads, and multiprocessing's spawn would
run the user's script a second time.
"""

import contextlib
import logging
import secrets
import selectors
import signal
import subprocess
import threading
import time
from concurrent.futures import Future
from contextlib import closing

import msgspec
import zmq

from engine_core.client.connection import Connection
from engine_core.client.control.state_sync import SERVING, StateSync
from engine_core.client.launch.process import CoreProcess, take_core
from engine_core.client.session import Session
from engine_core.proto.address import remove_socket_files, socket_folder
from engine_core.proto.config import EngineConfig
from engine_core.proto.errors import ConfigError, EngineDeadError, EngineError
from engine_core.proto.launch import WHOLE_MACHINE, Launch, Launched, Share
from engine_core.proto.limits import FLUSH_SECONDS
from engine_core.proto.messages import Reply
from engine_core.proto.secret import Keys

logger = logging.getLogger(__name__)

FIRST_DELAY_SECONDS = 0.1
MAX_DELAY_SECONDS = 5.0
EXIT_SECONDS = 1.0
SYNC_SECONDS = 5.0
TICK_SECONDS = 0.01
FROZEN = "it stopped answering heartbeats"


class Backoff:
    """How long to wait before restarting a process that keeps ending. The delay doubles each time,
    until a process has lasted for twice the longest delay."""

    def __init__(self) -> None:
        self._next = FIRST_DELAY_SECONDS

    def delay_after(self, lasted_seconds: float) -> float:
        delay = FIRST_DELAY_SECONDS if lasted_seconds > 2 * MAX_DELAY_SECONDS else self._next
        self._next = min(2 * delay, MAX_DELAY_SECONDS)
        return delay


def send_line(process: CoreProcess, line: bytes) -> None:
    assert process.stdin
    with contextlib.suppress(BrokenPipeError):  # it has exited, and `exit_reason` will say why
        process.stdin.write(line + b"\n")


def stop_gently(process: CoreProcess) -> None:
    """So that a core with a block store saves the blocks that are left. It may still be running."""
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(FLUSH_SECONDS + EXIT_SECONDS)


def exit_reason(process: CoreProcess) -> str:
    try:
        status = process.wait(EXIT_SECONDS)
    except subprocess.TimeoutExpired:
        return FROZEN
    if status == -signal.SIGKILL:
        return "it was killed by SIGKILL, which may mean that the machine ran out of memory"
    if status < 0:
        return f"it was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"it exited with status {status}; see its standard error" if status else "it was stopped"


class Supervisor:
    keys: Keys | None = None  # what it takes to reach the core
    model_name: str | None = None  # for the log of a server with several models

    def __init__(
        self,
        config: EngineConfig,
        state_sync: StateSync,
        first: "Supervisor | None",
        machine_shares: int,
        address: str | None = None,
        seat: int | None = None,
        share: Share = WHOLE_MACHINE,
    ) -> None:
        """`first` supervises the frontend's first core, whose context every later one inherits."""
        self.address = address or f"ipc://{socket_folder() / secrets.token_hex(6)}.sock"
        self.started: Future[float] = Future()  # how many seconds the launch took
        self.first_started = self.started  # `reload` replaces that one
        self.stopped = False
        self.exit_reason: str | None = None  # why the last core ended
        self.pid: int | None = None
        self.seat = seat
        level = logging.getLogger("engine_core").getEffectiveLevel()
        self._launch = Launch(config, self.address, level, machine_shares, seat, share)
        self._state_sync = state_sync
        self._context: Future[int] = first._context if first else Future()
        self._is_first = first is None
        self._process: CoreProcess | None = None
        self._stopping = threading.Event()
        self._spawning = threading.Lock()
        self._start_thread()

    def stop(self) -> None:
        self.stopped = True
        self.unload()

    def reload(self) -> Future[float]:
        """Undo `unload`. As at first, a core that fails to start is not tried again."""
        with self._spawning:
            if self.stopped:
                raise EngineDeadError("The engine has been closed.")
            self.started, self.exit_reason = Future(), None
            self._stopping.clear()
            self._start_thread()
            return self.started

    def unload(self) -> None:
        with self._spawning:
            self._stopping.set()
            if self._process:
                if self._launch.config.kv_store:
                    stop_gently(self._process)
                self._process.kill()  # which also ends one that is frozen
        if threading.current_thread() is not self._thread:  # a collection may run on any thread
            self._thread.join()

    def _start_thread(self) -> None:
        self._thread = threading.Thread(target=self._supervise, name="supervisor", daemon=True)
        self._thread.start()

    def _supervise(self) -> None:
        backoff = Backoff()
        while True:
            try:
                served = self._run_once()
            except (EngineError, OSError) as error:
                if not self.started.done():
                    self.started.set_exception(error)
                    return
                served, self.exit_reason = 0.0, f"it did not start again: {error}"
            delay = backoff.delay_after(served)
            if not self._stopping.is_set():
                core = f"core of {self.model_name}" if self.model_name else "core"
                logger.warning("Restarting a %s in %g s: %s.", core, delay, self.exit_reason)
            if self._stopping.wait(delay):
                return

    def _run_once(self) -> float:
        """Run a core until it is lost, and return for how many seconds it served."""
        launched_at = time.monotonic()
        with self._spawning:
            if self._stopping.is_set():
                raise EngineDeadError("The engine has been closed.")
            board = self._launch.share.board
            process = self._process = take_core([board.descriptor] if board else [])
        self.pid = process.pid
        try:
            with (
                zmq.Context() as context,
                closing(Connection(context, self.address, None)) as heartbeat,
            ):
                send_line(process, msgspec.json.encode(self._launch))
                send_line(process, self._inherited_context())
                self._on_launched(_await_launch(process, heartbeat))
                self._sync_state(context, self.address)
                ready_at = time.monotonic()
                if not self.started.done():
                    self.started.set_result(ready_at - launched_at)
                exited = _await_pipe(process, heartbeat)
                self.exit_reason = exit_reason(process) if exited else FROZEN
            return time.monotonic() - ready_at
        finally:
            with process:
                process.kill()
            self.pid = None
            remove_socket_files(self.address)

    def _inherited_context(self) -> bytes:
        """The second line that a core reads: the first core's context, or null for that core
        itself. A later core waits here until the first has started, and loads its model
        meanwhile."""
        while not (self._context.done() or self._is_first):
            if self._stopping.wait(TICK_SECONDS):
                raise EngineDeadError("The engine has been closed.")
        return msgspec.json.encode(self._context.result() if self._context.done() else None)

    def _on_launched(self, launched: Launched) -> None:
        if launched.error:
            raise ConfigError(launched.error)
        if not self._context.done():
            self._context.set_result(launched.max_model_len)

    def _sync_state(self, context: "zmq.Context[zmq.Socket[bytes]]", address: str) -> None:
        """Pause the new core, or put it to sleep, if the others are paused or asleep. The client
        would do that too, but a blocking client reads its sockets only when it is called, and its
        caller may be busy training."""
        if (run_state := self._state_sync.run_state) == SERVING:
            return
        replies: list[Reply | None] = []
        deadline = time.monotonic() + SYNC_SECONDS
        with closing(Session(Connection(context, address, self.keys))) as session:
            session.call("follow", list(run_state), replies.append)
            # A core that died just now is never reached, and so is never lost.
            while not (replies or session.loss) and (session.info or time.monotonic() < deadline):
                if self._stopping.wait(TICK_SECONDS):
                    return
                session.receive()


def _await_launch(process: CoreProcess, heartbeat: Connection) -> Launched:
    """Wait for the core's report that it has started. There is no deadline, since a download may
    take any time. The core answers heartbeats while it loads, so a freeze is still noticed."""
    assert process.stdout
    if not _await_pipe(process, heartbeat):
        raise EngineDeadError(f"The core did not start: {FROZEN}.")
    if not (line := process.stdout.readline()):
        raise EngineDeadError(f"The core did not start: {exit_reason(process)}.")
    return msgspec.json.decode(line, type=Launched)


def _await_pipe(process: CoreProcess, heartbeat: Connection) -> bool:
    """Wait for a core's standard output to have a line or close. False if the core froze first."""
    assert process.stdout
    with selectors.DefaultSelector() as selector:
        pipe = selector.register(process.stdout, selectors.EVENT_READ)
        for fileno in heartbeat.filenos():
            selector.register(fileno, selectors.EVENT_READ)
        while heartbeat.receive() or not heartbeat.lost:
            if pipe in dict(selector.select()):
                return True
        for fileno in heartbeat.filenos():
            selector.unregister(fileno)
        return bool(selector.select(EXIT_SECONDS))  # one that is leaving closes its socket first
