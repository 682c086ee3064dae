"""A core inside the caller's process, for debugging: a breakpoint in a step stops right here.

It trades the same frames as a core behind a socket, and steps when it is asked for output.
"""

from engine_core.core.engine import EngineCore
from engine_core.core.sessions import Sessions
from engine_core.proto import wire
from engine_core.proto.messages import Hello

_CLIENT = b"in process"


class InProcessCore:
    def __init__(self, engine: EngineCore) -> None:
        self._outbox: list[bytes] = []
        self._sessions: Sessions | None = Sessions(engine, self._deliver)
        self.send(wire.encode(Hello()))

    def send(self, frame: bytes) -> None:
        if self._sessions:
            self._sessions.receive(_CLIENT, [frame])

    def receive(self, timeout: float | None) -> list[bytes]:
        if self._sessions and self._sessions.has_work and not self._outbox:
            self._sessions.step()
        frames, self._outbox = self._outbox, []
        return frames

    def filenos(self) -> tuple[int, ...]:
        return ()

    def close(self) -> None:
        self._sessions = None  # frees the model

    def _deliver(self, client: bytes, frame: bytes) -> bool:
        self._outbox.append(frame)
        return True
