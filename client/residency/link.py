"""A client's line to the keeper that loads and unloads its model, and the tickets that it holds.

The line is a socket pair with a JSON message a line, so a server's workers use it as its parent
does, and the tickets of a process that dies are released. All of a client's running requests share
one ticket, and all of its waiting ones another. Each call has its own.
"""

import contextlib
import socket
from collections import deque
from itertools import count
from typing import Literal

import msgspec

from engine_core.client.control.state_sync import SERVING, RunState
from engine_core.proto.errors import EngineUnavailableError
from engine_core.proto.messages import ControlState

Residence = Literal["loaded", "loading", "unloaded"]


class Want(msgspec.Struct, tag=True):
    ticket: int
    urgent: bool


class Release(msgspec.Struct, tag=True):
    ticket: int


class Verdict(msgspec.Struct, tag=True):
    ticket: int
    refusal: str | None = None


class Change(msgspec.Struct, tag=True):
    residence: Residence
    reason: str | None = None  # why it is not loaded
    # These are for a worker that has started since the cores were last in memory.
    newest: ControlState = ControlState()
    run_state: RunState = SERVING


TO_KEEPER = msgspec.json.Decoder(Want | Release)
_TO_CLIENT = msgspec.json.Decoder(Verdict | Change)


def encode(message: msgspec.Struct) -> bytes:
    return msgspec.json.encode(message) + b"\n"


class Link:
    def __init__(self, line: socket.socket) -> None:
        self._socket, self._partial = line, b""
        self._inbox: deque[bytes] = deque()
        self._numbers = count()
        self._verdicts: dict[int, Verdict | None] = {}  # by ticket, until it is released
        self._waiting: int | None = None  # the ticket of the requests that wait
        self._running: int | None = None

    def close(self) -> None:
        self._socket.close()

    def receive(self) -> Verdict | Change | None:
        """The next message, if one has come. A `Change` is for the caller to act on."""
        if not self._inbox:
            with contextlib.suppress(BlockingIOError, ConnectionError):
                received = self._partial + self._socket.recv(2**16, socket.MSG_DONTWAIT)
                *lines, self._partial = received.split(b"\n")
                self._inbox += lines
        if not self._inbox:
            return None
        message: Verdict | Change = _TO_CLIENT.decode(self._inbox.popleft())
        if isinstance(message, Verdict) and message.ticket in self._verdicts:
            self._verdicts[message.ticket] = message
        return message

    def want(self, urgent: bool) -> int:
        self._verdicts[ticket := next(self._numbers)] = None
        self._send(Want(ticket, urgent))
        return ticket

    def is_granted(self, ticket: int) -> bool:
        """It raises `EngineUnavailableError` if the ticket was refused."""
        if (verdict := self._verdicts[ticket]) and verdict.refusal:
            raise EngineUnavailableError(verdict.refusal)
        return verdict is not None

    def release(self, ticket: int | None) -> None:
        if ticket is not None:
            del self._verdicts[ticket]
            self._send(Release(ticket))

    def follow_requests(self, waiting: bool, running: bool) -> None:
        """Say whether the client has requests of each kind."""
        if waiting and self._waiting is None:
            self._waiting = self.want(urgent=False)
        elif not waiting:
            self.release(self._waiting)
            self._waiting = None
        if running and self._running is None:  # they were paused, and have gone on
            self._running = self.want(urgent=True)
        elif not running:
            self.release(self._running)
            self._running = None

    def admits_requests(self) -> bool:
        """Whether those that wait may run now, in which case they must. It raises as `is_granted`
        does."""
        if self._waiting is None or not self.is_granted(self._waiting):
            return False
        self.release(self._running)
        self._running, self._waiting = self._waiting, None
        return True

    def _send(self, message: Want | Release) -> None:
        with contextlib.suppress(OSError):  # the server is stopping
            self._socket.sendall(encode(message))
