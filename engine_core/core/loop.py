"""The core's one thread: read what has arrived, run a step, and sleep when there is no work.

A `Watchdog` ends the process if this loop is stuck for `step_timeout` seconds.
"""

import contextlib
import faulthandler
import gc
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

import zmq

from engine_core.core.engine import EngineCore
from engine_core.core.listener import Listener
from engine_core.core.sessions import PROBE_SECONDS, Sessions
from engine_core.proto.config import EngineConfig
from engine_core.proto.limits import FLUSH_SECONDS
from engine_core.proto.secret import Keys

MAX_READING_SECONDS = 0.02
"""Between two steps, so that a flood of messages cannot stop the streams."""


class Watchdog:
    """Ends a core whose loop is stuck. libzmq would go on answering heartbeats for it.

    It rests only while the loop waits for a message. So work that may rightly take longer than a
    step, such as reading a checkpoint, must return to the loop piece by piece.

    faulthandler's timer is a C thread, so it fires even if the stuck code holds the GIL, and it
    prints where every thread stood.
    """

    def __init__(self, step_timeout: float) -> None:
        self._timeout = step_timeout
        self._slack = min(1.0, step_timeout / 4)
        self._armed_at: float | None = None

    def feed(self) -> None:
        """Call before each piece of work. Arming starts a thread, so it is done now and then."""
        now = time.monotonic()
        if self._armed_at is None or now - self._armed_at > self._slack:
            faulthandler.dump_traceback_later(self._timeout + self._slack, exit=True)
            self._armed_at = now

    @contextlib.contextmanager
    def resting(self) -> Iterator[None]:
        faulthandler.cancel_dump_traceback_later()
        self._armed_at = None
        yield
        self.feed()


def run_core(
    config: EngineConfig,
    address: str,
    assemble: Callable[[EngineConfig], EngineCore],
    on_ready: Callable[[str], None] = lambda address: None,
    keys: Keys | None = None,
) -> NoReturn:
    """Serve until SIGTERM or SIGINT, and then end the process."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Bind first: a taken address should be refused before the model is loaded, not after.
    with (
        contextlib.suppress(KeyboardInterrupt),
        contextlib.closing(Listener(address, keys)) as listener,
    ):
        sessions = Sessions(assemble(config), listener.send)
        gc.freeze()  # or each full collection would stall the streams to walk every import
        on_ready(listener.address)
        try:
            _loop(listener, sessions, Watchdog(config.step_timeout))
        except KeyboardInterrupt:
            Watchdog(FLUSH_SECONDS).feed()  # saving may meet a lock that the signal left held
            sessions.dismiss_all("it was told to stop")
    # An ordinary exit waits for other threads. The signal may have left one of their locks held.
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    os._exit(0)


def _loop(listener: Listener, sessions: Sessions, watchdog: Watchdog) -> None:
    with _signal_socket() as signalled:
        poller = zmq.Poller()
        poller.register(listener.socket, zmq.POLLIN)
        poller.register(signalled, zmq.POLLIN)
        while True:
            if not sessions.has_work:
                timeout_ms = int(1000 * PROBE_SECONDS) if sessions.awaits_update else None
                with watchdog.resting():
                    if signalled.fileno() in dict(poller.poll(timeout_ms)):
                        signalled.recv(4096)  # an extension may handle a signal and go on
            stop_reading = time.monotonic() + MAX_READING_SECONDS
            while time.monotonic() < stop_reading and (frames := listener.receive()):
                watchdog.feed()
                sessions.receive(frames[0], frames[1:])
            if sessions.has_work or sessions.awaits_update:
                watchdog.feed()
                sessions.step()


@contextlib.contextmanager
def _signal_socket() -> Iterator[socket.socket]:
    """Readable after a signal, even one that lands just before a poll or on another thread."""
    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        previous = signal.set_wakeup_fd(writer.fileno())
        try:
            yield reader
        finally:
            signal.set_wakeup_fd(previous)
