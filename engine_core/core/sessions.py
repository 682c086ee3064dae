"""The core's half of the protocol, with no socket: frames in, frames out.

A client exists from its hello until it vanishes or stops reading, and its requests end with it.
Nothing that one client sends, or fails to read, can delay or fail another.
"""

import logging
import reprlib
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from engine_core.core.engine import EngineCore
from engine_core.proto import wire
from engine_core.proto.errors import InvalidRequestError
from engine_core.proto.messages import (
    PROTOCOL_VERSION,
    Abort,
    Ack,
    Add,
    Call,
    EngineCoreOutputs,
    Failure,
    Goodbye,
    Hello,
    Message,
    Ping,
    Reply,
    Welcome,
)

logger = logging.getLogger(__name__)

PROBE_SECONDS = 0.5
"""Only a send shows that a client is gone, so one with requests hears from the core this often."""

Send = Callable[[bytes, bytes], bool]
"""Send a frame to a client without waiting. False means that the client is gone."""


@dataclass(slots=True)
class Session:
    client: bytes
    handles: set[int] = field(default_factory=set)
    sent_bytes: int = 0
    acked_bytes: int = 0
    last_sent_at: float = 0.0


class Sessions:
    def __init__(self, engine: EngineCore, send: Send) -> None:
        self._engine = engine
        self._send_frame = send
        self._sessions: dict[bytes, Session] = {}
        self._num_dropped = 0
        self._calls: dict[str, Callable[[], object]] = {
            "get_model_files": lambda: engine.model_files,
            "get_stats": self._stats,
            "reset_prefix_cache": engine.scheduler.kv_cache.reset_prefix_cache,
        }

    @property
    def has_work(self) -> bool:
        return self._engine.has_work

    def receive(self, client: bytes, frames: list[bytes]) -> None:
        message = wire.decode_to_core(frames[0]) if len(frames) == 1 else None
        session = self._sessions.get(client)
        match message:
            case None:
                self._count_dropped()
            case Hello():
                self._greet(client, message)
            case _ if session is None:
                self._dismiss(client, "this core has had no hello on this connection")
            case Add() | wire.InvalidAdd():
                self._add(session, message)
            case Abort():
                for handle in message.handles:
                    session.handles.discard(handle)
                    self._engine.abort((client, handle))
                self._send(session, EngineCoreOutputs([], self._engine.scheduler.stats()))
            case Ping():
                self._send(session, EngineCoreOutputs([], self._engine.scheduler.stats()))
            case Ack():
                session.acked_bytes = message.received_bytes
            case Call():
                self._send(session, self._answer(message))

    def step(self) -> None:
        outputs = self._engine.step()
        stats = self._engine.scheduler.stats()
        overdue = self._engine.clock() - PROBE_SECONDS
        for session in list(self._sessions.values()):
            own = outputs.get(session.client, [])
            if own or (session.handles and session.last_sent_at < overdue):
                session.handles.difference_update(out.handle for out in own if out.finish_reason)
                self._send(session, EngineCoreOutputs(own, stats))

    def dismiss_all(self, reason: str) -> None:
        for client in list(self._sessions):
            self._dismiss(client, reason)

    def _greet(self, client: bytes, hello: Hello) -> None:
        self._forget(client)
        if hello.protocol_version != PROTOCOL_VERSION:
            versions = f"protocol {PROTOCOL_VERSION}, and the client {hello.protocol_version}"
            self._dismiss(client, f"the core speaks {versions}")
            return
        self._probe_idle()
        self._sessions[client] = Session(client)
        self._send(self._sessions[client], Welcome(self._engine.info))

    def _add(self, session: Session, message: Add | wire.InvalidAdd) -> None:
        if message.handle in session.handles:
            # An error under this handle would read as the end of the request that has it.
            self._dismiss(session.client, f"handle {message.handle} was added while in use")
        elif isinstance(message, wire.InvalidAdd):
            self._refuse(session, message.handle, message.error)
        else:
            try:
                self._engine.add((session.client, message.handle), message.request)
                session.handles.add(message.handle)
            except InvalidRequestError as error:
                self._refuse(session, message.handle, error)

    def _refuse(self, session: Session, handle: int, error: InvalidRequestError) -> None:
        refusal = wire.refusal(handle, error)
        self._send(session, EngineCoreOutputs([refusal], self._engine.scheduler.stats()))

    def _answer(self, call: Call) -> Reply:
        if call.method in self._calls:
            return Reply(call.call_id, self._calls[call.method]())
        message = f"There is no call {reprlib.repr(call.method)}; try {', '.join(self._calls)}."
        return Reply(call.call_id, failure=Failure("invalid_request", message, "method"))

    def _stats(self) -> dict[str, float]:
        self._probe_idle()
        counts = {"num_clients": len(self._sessions), "num_dropped_messages": self._num_dropped}
        return msgspec.structs.asdict(self._engine.scheduler.stats()) | counts

    def _probe_idle(self) -> None:
        """Forget the clients that left with no request running. An idle core sets no timer, so
        this is done when the table is about to grow or be counted."""
        probe = EngineCoreOutputs([], self._engine.scheduler.stats())
        overdue = self._engine.clock() - PROBE_SECONDS
        for session in [each for each in self._sessions.values() if each.last_sent_at < overdue]:
            self._send(session, probe)

    def _send(self, session: Session, message: Message) -> None:
        limit = self._engine.info.max_backlog_bytes
        if session.sent_bytes - session.acked_bytes > limit:
            reason = f"it left more than {limit} bytes of output unread (max_client_backlog_bytes)"
            logger.warning("Dropped a client: %s.", reason)
            self._dismiss(session.client, reason)
            return
        frame = wire.encode(message)
        session.sent_bytes += len(frame)
        session.last_sent_at = self._engine.clock()
        if not self._send_frame(session.client, frame):
            self._forget(session.client)

    def _dismiss(self, client: bytes, reason: str) -> None:
        self._forget(client)
        self._send_frame(client, wire.encode(Goodbye(reason)))

    def _forget(self, client: bytes) -> None:
        if session := self._sessions.pop(client, None):
            for handle in session.handles:
                self._engine.abort((client, handle))

    def _count_dropped(self) -> None:
        self._num_dropped += 1
        if self._num_dropped.bit_count() == 1:  # 1, 2, 4, ...: a flood must not fill the log
            logger.warning("Dropped an unreadable message (%d so far).", self._num_dropped)
