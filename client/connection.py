"""The socket to one core, and whether that core is still there.

libzmq's own threads trade heartbeats, so a core in a long step is alive and a frozen one is not.
A lost core stays lost: a new one on the same address knows nothing of our requests.
"""

import time

import zmq
from zmq.utils.monitor import recv_monitor_message

from engine_core.client.core_process import CoreProcess
from engine_core.proto import wire
from engine_core.proto.errors import EngineDeadError
from engine_core.proto.messages import Hello

HEARTBEAT_INTERVAL_MS = 500
HEARTBEAT_TIMEOUT_MS = 3000

REACH_SECONDS = 5.0
"""By default, how long an address may have nobody listening."""

WELCOME_SECONDS = 120.0
"""By default, how long a live core may take to answer, since it may be loading or in a step."""

MAX_FRAMES_AT_ONCE = 256


class Connection:
    def __init__(
        self, address: str, timeout: float | None = None, process: CoreProcess | None = None
    ) -> None:
        """Dial a core and wait for its first frame. Closing also stops `process`."""
        self._address = address
        self._process = process
        self._reached = False
        self._lost = False
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.DEALER)
        self._socket.linger = 0
        self._socket.heartbeat_ivl = HEARTBEAT_INTERVAL_MS
        self._socket.heartbeat_timeout = HEARTBEAT_TIMEOUT_MS
        # A full queue would hold up heartbeats. Acknowledgements bound what the core sends.
        self._socket.rcvhwm = self._socket.sndhwm = 0
        # A frozen core's kernel still accepts connections, so trust only the handshake.
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        self._monitor = self._socket.get_monitor_socket(events)
        self._poller = zmq.Poller()
        self._poller.register(self._socket, zmq.POLLIN)
        self._poller.register(self._monitor, zmq.POLLIN)
        try:
            self._socket.connect(address)
            self.send(wire.encode(Hello()))
            self._await_answer(timeout)
        except BaseException:
            self.close()
            raise

    def send(self, frame: bytes) -> None:
        self._socket.send(frame, zmq.DONTWAIT)

    def receive(self, timeout: float | None) -> list[bytes]:
        self._poll(0 if self._lost else timeout)
        frames: list[bytes] = []
        while len(frames) < MAX_FRAMES_AT_ONCE and self._has_frame():
            frames.append(self._socket.recv())
        if self._lost and not frames:
            raise EngineDeadError(self._cause_of_loss())
        return frames

    def filenos(self) -> tuple[int, ...]:
        return self._socket.fileno(), self._monitor.fileno()

    def close(self) -> None:
        self._context.destroy(linger=0)
        if self._process:
            self._process.stop()

    def _has_frame(self) -> bool:
        return bool(int(self._socket.get(zmq.EVENTS)) & zmq.POLLIN.value)

    def _poll(self, timeout: float | None) -> None:
        ready = dict(self._poller.poll(None if timeout is None else round(timeout * 1000)))
        while self._monitor in ready and self._monitor.poll(0):
            if recv_monitor_message(self._monitor)["event"] == zmq.EVENT_DISCONNECTED:
                self._lost = True
            else:
                self._reached = True

    def _await_answer(self, timeout: float | None) -> None:
        started = time.monotonic()
        while not self._has_frame():
            if self._lost:
                raise EngineDeadError(self._cause_of_loss())
            default = WELCOME_SECONDS if self._reached else REACH_SECONDS
            allowed = default if timeout is None else timeout
            if (left := started + allowed - time.monotonic()) <= 0:
                raise EngineDeadError(
                    f"Something is listening on {self._address} but did not answer in {allowed:g} "
                    "s. If it is a core that is still loading, raise the timeout."
                    if self._reached
                    else f"No core answered on {self._address} in {allowed:g} s. Check the "
                    "address, or start one with `engine-core --model MODEL`."
                )
            self._poll(left)

    def _cause_of_loss(self) -> str:
        if not self._reached:
            return f"What is listening on {self._address} is not a core."
        if self._process:
            return f"The core {self._process.fate()}."
        return f"Lost the core on {self._address}: it exited or stopped answering heartbeats."
