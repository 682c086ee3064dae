"""The client's half of the protocol on one connection: hello, acknowledgements and calls."""

from collections.abc import Callable
from itertools import count
from typing import Any, NamedTuple

from engine_core.client.connection import Transport
from engine_core.proto import wire
from engine_core.proto.messages import (
    Ack,
    Call,
    ControlState,
    CoreInfo,
    EngineCoreOutputs,
    Goodbye,
    Hello,
    Message,
    Reply,
    ToClient,
    Welcome,
)

MAX_UNACKED_BYTES = 2**20


class Loss(NamedTuple):
    reason: str
    died: bool = False  # as against a core that let us go


class Session:
    def __init__(self, transport: Transport) -> None:
        self.transport = transport
        self.info: CoreInfo | None = None
        self.state = ControlState()
        self.told_version = 0  # the newest weights that the core has been asked to catch up with
        self.catch_up_failure: str | None = None  # why it could not
        self.loss: Loss | None = None
        self.closed = False
        self._calls: dict[int, Callable[[Reply | None], None]] = {}
        self._call_ids = count()
        self._received_bytes = self._acked_bytes = 0
        self.send(Hello())

    def send(self, message: Message) -> None:
        self.transport.send(wire.encode(message))

    def call(self, method: str, args: list[Any], on_reply: Callable[[Reply | None], None]) -> None:
        """`on_reply` gets None if the session ends first."""
        call_id = next(self._call_ids)
        self._calls[call_id] = on_reply
        self.send(Call(call_id, method, args))

    def receive(self) -> list[EngineCoreOutputs] | None:
        """Take in what has arrived, or return None if nothing has. It may set `info` or `loss`."""
        if not (frames := self.transport.receive()):
            if self.transport.lost:
                self.loss = self.loss or Loss(self._why_lost(), died=True)
            return None
        outputs: list[EngineCoreOutputs] = []
        for frame in frames:
            self._received_bytes += len(frame)
            try:
                self._handle(wire.decode_to_client(frame), outputs)
            except wire.DECODE_ERRORS as error:
                self.loss = Loss(f"it sent something that a core would not ({error})")
            if self.loss:
                break
        self._acknowledge()
        return outputs

    def close(self) -> None:
        self.closed = True
        self.transport.close()
        while self._calls:
            self._calls.popitem()[1](None)

    def _handle(self, message: ToClient, outputs: list[EngineCoreOutputs]) -> None:
        match message:
            case EngineCoreOutputs():
                self.state = message.state or self.state
                outputs.append(message)
            case Welcome():
                self.info, self.state = message.info, message.state
            case Reply() if on_reply := self._calls.pop(message.call_id, None):
                on_reply(message)
            case Goodbye():
                self.loss = Loss(f"it dropped this client, because {message.reason}")

    def _acknowledge(self) -> None:
        unacked = self._received_bytes - self._acked_bytes
        if self.info and unacked >= min(MAX_UNACKED_BYTES, self.info.max_backlog_bytes // 4):
            self._acked_bytes = self._received_bytes
            self.send(Ack(self._received_bytes))

    def _why_lost(self) -> str:
        if self.transport.reached:
            return "it exited or stopped answering heartbeats"
        return (
            "the handshake failed, so it has another secret than ours, or is frozen, or is not a "
            "core"
        )
