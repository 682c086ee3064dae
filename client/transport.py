"""What a client needs of the path to a core."""

from typing import Protocol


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
