"""A core inside the caller's process, for debugging: a breakpoint in a step stops right here.

It trades the same frames as a core behind a socket, and steps when it is asked for output.
"""

from engine_core.core.engine import EngineCore
from engine_core.core.sessions import Sessions

_CLIENT = b"in process"


class InProcessCore:
    reached = True
    lost = False

    def __init__(self, engine: EngineCore) -> None:
        self._outbox: list[bytes] = []
        self._sessions = Sessions(engine, self._deliver)

    def send(self, frame: bytes) -> None:
        self._sessions.receive(_CLIENT, [frame])

    def receive(self) -> list[bytes]:
        while self._sessions.has_work and not self._outbox:
            self._sessions.step()
        frames, self._outbox = self._outbox, []
        return frames

    def filenos(self) -> tuple[int, ...]:
        return ()

    def close(self) -> None:
        self._sessions.dismiss_all("it was closed")

    def _deliver(self, client: bytes, frame: bytes) -> bool:
        self._outbox.append(frame)
        return True
