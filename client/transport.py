"""What a client needs of the path to a core."""

from typing import Protocol


class Transport(Protocol):
    """Carries frames. It has already said hello, so a welcome or a goodbye arrives first."""

    def send(self, frame: bytes) -> None:
        """Never waits."""

    def receive(self, timeout: float | None) -> list[bytes]:
        """Wait up to `timeout` seconds for frames; the list may be empty.

        Raise `EngineDeadError` once the core is lost and its last frame has been returned.
        """

    def filenos(self) -> tuple[int, ...]:
        """For an event loop. They signal edges: when one is readable, and after every send,
        call `receive(0)` until it returns nothing."""

    def close(self) -> None: ...
