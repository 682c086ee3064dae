"""The core's one socket. Clients dial in whenever they like, and no send ever waits."""

import contextlib
import fcntl
import hmac
import os
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import zmq

from engine_core.proto.address import ipc_path, is_tcp, lock_path, remove_socket_files
from engine_core.proto.errors import ConfigError
from engine_core.proto.limits import MAX_MESSAGE_BYTES
from engine_core.proto.secret import Keys

MAX_QUEUED_FRAMES = 1_000_000
"""A backstop for a peer that never said hello; acknowledgements bound everyone else."""

GOODBYE_LINGER_MS = 200
HEARTBEAT_INTERVAL_MS = 2000
HEARTBEAT_TIMEOUT_MS = 5000

# As plain ints: arithmetic on pyzmq's enums would show in every step.
_DONTWAIT, _SNDMORE = int(zmq.DONTWAIT), int(zmq.SNDMORE)
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)


class Listener:
    def __init__(self, address: str, keys: Keys | None = None) -> None:
        self.address = address
        self._lock = _claim(path) if (path := ipc_path(address)) else None
        self._context = zmq.Context()
        self.socket = self._context.socket(zmq.ROUTER)
        self.socket.router_mandatory = True
        self.socket.maxmsgsize = MAX_MESSAGE_BYTES
        self.socket.sndhwm = MAX_QUEUED_FRAMES
        # A full receive queue would stop libzmq from answering heartbeats during a long step.
        self.socket.rcvhwm = 0
        if is_tcp(address):  # a host that vanishes closes no connection
            self.socket.heartbeat_ivl = HEARTBEAT_INTERVAL_MS
            self.socket.heartbeat_timeout = HEARTBEAT_TIMEOUT_MS
        self._stop_guard = _guard(self._context, self.socket, keys) if keys else None
        try:
            self.socket.bind(address)
        except zmq.ZMQError as error:
            self.close()
            raise ConfigError(
                f"Cannot listen on {address}: {zmq.strerror(error.errno or 0)}."
            ) from None
        self.address = self.socket.getsockopt_string(zmq.LAST_ENDPOINT)  # port 0 is now a number

    def receive(self) -> list[bytes] | None:
        """The sender's id and then its frames, or None if nothing is waiting."""
        return self.socket.recv_multipart() if int(self.socket.get(_EVENTS)) & _POLLIN else None

    def send(self, client: bytes, frame: bytes) -> bool:
        try:
            self.socket.send(client, _DONTWAIT | _SNDMORE)
        except zmq.ZMQError as error:
            if error.errno in (zmq.EHOSTUNREACH, zmq.EAGAIN):
                return False
            raise
        self.socket.send(frame, _DONTWAIT)
        return True

    def close(self) -> None:
        remove_socket_files(self.address)
        if self._stop_guard:
            self._stop_guard()
        self._context.destroy(linger=GOODBYE_LINGER_MS)
        if self._lock is not None:
            os.close(self._lock)


def _guard(
    context: "zmq.Context[Any]", socket: "zmq.Socket[bytes]", keys: Keys
) -> Callable[[], None]:
    """Admit only clients that hold the secret, and return how to stop doing so.

    CURVE alone would admit anyone who has seen the core's public key.
    """
    from zmq.auth.thread import ThreadAuthenticator  # it brings asyncio and a thread

    def admits(domain: str, public_key: bytes) -> bool:
        return hmac.compare_digest(public_key, keys.client.public)

    authenticator = ThreadAuthenticator(context)
    authenticator.configure_curve_callback("engine-core", SimpleNamespace(callback=admits))
    authenticator.start()
    socket.curve_server = True
    socket.curve_publickey, socket.curve_secretkey = keys.core
    socket.zap_domain = b"engine-core"
    return authenticator.stop


def _claim(path: Path) -> int:
    """Lock an ipc path. A bind deletes whatever is there, be it a live core's socket or a file."""
    try:
        if path.exists() and not path.is_socket():
            raise ConfigError(f"Cannot listen on ipc://{path}: it exists and is not a socket.")
        while True:
            lock = os.open(lock_path(path), os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
            with contextlib.ExitStack() as unless_kept:
                unless_kept.callback(os.close, lock)
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.fstat(lock).st_nlink:  # or else its last holder has just removed it
                    unless_kept.pop_all()
                    return lock
    except BlockingIOError:
        raise ConfigError(
            f"Another core is listening on ipc://{path}. Stop it, or choose another --address."
        ) from None
    except OSError as error:
        raise ConfigError(f"Cannot listen on ipc://{path}: {error.strerror}.") from None
