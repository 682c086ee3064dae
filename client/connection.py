"""The socket to one core, and whether that core is still there.

libzmq's own threads trade heartbeats, so a core in a long step counts as alive and a frozen one
does not. A lost connection stays lost. Trying again takes a new socket, so that no message meant
for one core reaches its successor, and nothing from a core that thaws reaches the client.
"""

import contextlib
import uuid
from typing import Protocol

import zmq
from zmq.utils.monitor import recv_monitor_message

from engine_core.proto.address import is_tcp
from engine_core.proto.secret import Keys

HEARTBEAT_INTERVAL_MS = 500
HEARTBEAT_TIMEOUT_MS = 3000
REDIAL_MS = 50
MAX_FRAMES_AT_ONCE = 256

_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)


class Connection:
    def __init__(
        self, context: "zmq.Context[zmq.Socket[bytes]]", address: str, keys: Keys | None
    ) -> None:
        """Dial until something answers."""
        self.reached = self.lost = False
        self._socket = context.socket(zmq.DEALER)
        self._socket.linger = 0
        self._socket.reconnect_ivl = REDIAL_MS
        self._socket.heartbeat_ivl = HEARTBEAT_INTERVAL_MS
        self._socket.heartbeat_timeout = self._socket.handshake_ivl = HEARTBEAT_TIMEOUT_MS
        # A full queue would hold up heartbeats. Acknowledgements bound what the core sends.
        self._socket.rcvhwm = self._socket.sndhwm = 0
        if keys and is_tcp(address):
            self._socket.curve_serverkey = keys.core.public
            self._socket.curve_publickey, self._socket.curve_secretkey = keys.client
        # A frozen core's kernel still accepts connections, so trust only the handshake.
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        self._monitor = self._socket.get_monitor_socket(events, f"inproc://{uuid.uuid4()}")
        self._socket.connect(address)

    def send(self, frame: bytes) -> None:
        # libzmq gives up on a peer that breaks its protocol, and then has nowhere to queue.
        with contextlib.suppress(zmq.Again):
            self._socket.send(frame, zmq.DONTWAIT)

    def receive(self) -> list[bytes]:
        while not self.lost and _readable(self._monitor):
            if recv_monitor_message(self._monitor)["event"] == zmq.EVENT_DISCONNECTED:
                self.lost = True
            else:
                self.reached = True
        frames: list[bytes] = []
        while len(frames) < MAX_FRAMES_AT_ONCE and _readable(self._socket):
            frames.append(self._socket.recv())
        return frames

    def filenos(self) -> tuple[int, ...]:
        return self._socket.fileno(), self._monitor.fileno()

    def close(self) -> None:
        # First, or libzmq's thread would block on an event that nobody is left to take.
        self._socket.disable_monitor()
        self._monitor.close(linger=0)
        self._socket.close()


def _readable(socket: "zmq.Socket[bytes]") -> bool:
    return bool(int(socket.get(_EVENTS)) & _POLLIN)


class Transport(Protocol):
    """Carries frames, and never waits."""

    reached: bool  # something that speaks ZMQ, and knows our secret, has answered
    lost: bool  # for good; frames that came before may still be waiting

    def send(self, frame: bytes) -> None: ...

    def receive(self) -> list[bytes]:
        """Some of the frames that have arrived."""

    def filenos(self) -> tuple[int, ...]:
        """They signal edges: when one is readable, and after every send, call `receive` until it
        returns nothing."""

    def close(self) -> None: ...
