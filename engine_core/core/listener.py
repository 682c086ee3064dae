"""The core's one socket. Clients dial in whenever they like, and no send ever waits."""

import contextlib
import fcntl
import os
from pathlib import Path

import zmq

from engine_core.proto.address import ipc_path, lock_path, remove_socket_files
from engine_core.proto.errors import ConfigError
from engine_core.proto.limits import MAX_MESSAGE_BYTES

MAX_QUEUED_FRAMES = 1_000_000
"""A backstop for a peer that never said hello; acknowledgements bound everyone else."""

GOODBYE_LINGER_MS = 200

# As plain ints: arithmetic on pyzmq's enums would show in every step.
_DONTWAIT, _SNDMORE = int(zmq.DONTWAIT), int(zmq.SNDMORE)
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)


class Listener:
    def __init__(self, address: str) -> None:
        self.address = address
        self._lock = _claim(path) if (path := ipc_path(address)) else None
        self._context = zmq.Context()
        self.socket = self._context.socket(zmq.ROUTER)
        self.socket.router_mandatory = True
        self.socket.maxmsgsize = MAX_MESSAGE_BYTES
        self.socket.sndhwm = MAX_QUEUED_FRAMES
        # A full receive queue would stop libzmq from answering heartbeats during a long step.
        self.socket.rcvhwm = 0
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
        self._context.destroy(linger=GOODBYE_LINGER_MS)
        if self._lock is not None:
            os.close(self._lock)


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
