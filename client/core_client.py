"""The client's half of the protocol. It waits only where it is told to, so the blocking and the
asyncio frontends share it."""

import os
from concurrent.futures import Future
from itertools import count
from typing import Any, Self

from engine_core.client.connection import Connection
from engine_core.client.core_process import CoreProcess
from engine_core.client.transport import Transport
from engine_core.proto import wire
from engine_core.proto.address import resolve_address
from engine_core.proto.config import EngineConfig
from engine_core.proto.errors import EngineDeadError, InvalidRequestError
from engine_core.proto.limits import MAX_MESSAGE_BYTES
from engine_core.proto.messages import (
    Abort,
    Ack,
    Add,
    Call,
    CoreInfo,
    EngineCoreOutputs,
    EngineCoreRequest,
    Goodbye,
    Message,
    Reply,
    ToClient,
    Welcome,
)

MAX_UNACKED_BYTES = 2**20


class CoreClient:
    info: CoreInfo

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._owner_pid = os.getpid()
        self._calls: dict[int, Future[Any]] = {}
        self._call_ids = count()
        self._outputs: list[EngineCoreOutputs] = []
        self._received_bytes = self._acked_bytes = 0
        self._closed = False
        self._death: str | None = None
        while not hasattr(self, "info"):
            self._read(None)
            if self._death:
                self.close()
                self.check_alive()

    @classmethod
    def launch(cls, config: EngineConfig) -> Self:
        process = CoreProcess(config)
        return cls(Connection(process.address, process=process))

    @classmethod
    def connect(cls, address: str | None, timeout: float | None) -> Self:
        return cls(Connection(resolve_address(address), timeout))

    def add(self, handle: int, request: EngineCoreRequest) -> None:
        self.check_alive()
        self._send(Add(handle, request))

    def abort(self, handles: list[int]) -> None:
        """Never raises: a dead core's requests have ended anyway."""
        if handles and not self._death:
            self._send(Abort(handles))

    def call(self, method: str) -> Future[Any]:
        """Start a utility call. `poll` or `wait` completes it."""
        self.check_alive()
        call_id = next(self._call_ids)
        future = self._calls[call_id] = Future()
        future.set_running_or_notify_cancel()  # once sent, it cannot be cancelled
        self._send(Call(call_id, method))
        return future

    def wait(self, call: Future[Any]) -> Any:
        """Block for a call's result. Outputs that arrive meanwhile are kept for `poll`."""
        while not call.done():
            self._read(None)
        return call.result()

    def poll(self, timeout: float | None) -> list[EngineCoreOutputs]:
        """The outputs that arrive within `timeout` seconds. With a timeout of 0, an empty list
        means that nothing more is waiting. Raise `EngineDeadError` after the last of them."""
        if not self._outputs:
            heard = self._read(timeout)
            while heard and not self._outputs:
                heard = self._read(0)
        outputs, self._outputs = self._outputs, []
        if not outputs:
            self.check_alive()
        return outputs

    def check_alive(self) -> None:
        if self._death:
            raise EngineDeadError(self._death)

    def filenos(self) -> tuple[int, ...]:
        return self._transport.filenos()

    def close(self) -> None:
        # A forked child runs our exit handlers too, and must leave its parent's core alone.
        if not self._closed and os.getpid() == self._owner_pid:
            self._closed = True
            self._die("The engine has been closed.")
            self._transport.close()

    def _send(self, message: Message) -> None:
        frame = wire.encode(message)
        if len(frame) > MAX_MESSAGE_BYTES:  # the core would hang up without a word
            raise InvalidRequestError(
                f"The request encodes to {len(frame)} bytes; the limit is {MAX_MESSAGE_BYTES}."
            )
        self._transport.send(frame)

    def _read(self, timeout: float | None) -> bool:
        """Take in what arrives, and return whether anything did."""
        if self._death:
            return False
        try:
            frames = self._transport.receive(timeout)
        except EngineDeadError as error:
            self._die(str(error))
            return False
        for frame in frames:
            self._received_bytes += len(frame)
            try:
                self._handle(wire.decode_to_client(frame))
            except wire.DECODE_ERRORS as error:
                self._die(f"The peer sent something that a core would not: {error}.")
        if frames and not self._death:
            self._acknowledge()
        return bool(frames)

    def _handle(self, message: ToClient) -> None:
        match message:
            case EngineCoreOutputs():
                self._outputs.append(message)
            case Welcome():
                self.info = message.info
            case Reply() if future := self._calls.pop(message.call_id, None):
                if message.failure:
                    future.set_exception(wire.to_error(message.failure))
                else:
                    future.set_result(message.result)
            case Goodbye():
                self._die(f"The core dropped this client: {message.reason}.")

    def _acknowledge(self) -> None:
        threshold = min(MAX_UNACKED_BYTES, self.info.max_backlog_bytes // 4)
        if self._received_bytes - self._acked_bytes >= threshold:
            self._acked_bytes = self._received_bytes
            self._send(Ack(self._received_bytes))

    def _die(self, cause: str) -> None:
        self._death = self._death or cause
        while self._calls:
            self._calls.popitem()[1].set_exception(EngineDeadError(self._death))
