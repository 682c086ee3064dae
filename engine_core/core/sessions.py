"""The core's half of the protocol, with no socket: frames in, frames out.

A client exists from its hello until it vanishes or stops reading, and its requests end with it.
Nothing that one client sends, or fails to read, can delay or fail another.
"""

import logging
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import dataclass, field

from msgspec.structs import asdict, replace

from engine_core.core.calls import Calls
from engine_core.core.control import Control
from engine_core.core.engine import PREPARING_WAIT_SECONDS, EngineCore
from engine_core.proto import checks, wire
from engine_core.proto.errors import EngineError, EngineUnavailableError, InvalidRequestError
from engine_core.proto.messages import (
    PROTOCOL_VERSION,
    Abort,
    Ack,
    Add,
    Call,
    ControlState,
    EngineCoreOutput,
    EngineCoreOutputs,
    Goodbye,
    Hello,
    Message,
    Ping,
    Reply,
    SchedulerStats,
    Welcome,
)
from engine_core.proto.validation import check_takes_adapters
from engine_core.runner.interface import AdapterStore
from engine_core.scheduling.plan import SequenceKey
from engine_core.scheduling.scheduler import OutputsByClient

logger = logging.getLogger(__name__)

PROBE_SECONDS = 0.5
"""Only a send shows that a client is gone, so one with requests hears from the core this often."""

MAX_HANDLE = 2**64 - 1

Send = Callable[[bytes, bytes], bool]
"""Send a frame to a client without waiting. False means that the client is gone."""


@dataclass(slots=True)
class Session:
    client: bytes
    state: ControlState  # as it was last told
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
        self._held = OrderedDict[SequenceKey, Add]()  # while control keeps new requests waiting
        self._control = Control(engine, self)
        scheduler, profiler = engine.scheduler, engine.profiler
        methods: dict[str, Callable[..., object]] = {
            **self._control.calls,
            "flush_kv_store": scheduler.store.flush,
            "get_model_files": lambda: engine.model_files,
            "get_stats": self._stats,
            "get_step_time_model": self._step_time_model,
            "load_adapter": self._load_adapter,
            "reset_encoder_cache": scheduler.reset_encoder_cache,
            "reset_prefix_cache": scheduler.reset_prefix_cache,
            "start_profile": profiler.start,
            "stop_profile": profiler.stop,
            "unload_adapter": self._unload_adapter,
        }
        self._calls = Calls(methods, self._answer)
        profiler.watch(self, receive="receive", _send="send")

    @property
    def has_work(self) -> bool:
        return self._control.engine_runs or self._calls.has_work or self._has_news

    @property
    def awaits_update(self) -> bool:
        """Then step every PROBE_SECONDS, or a client that vanished would hold the core for ever."""
        return self._control.state.updating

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
                    self._abort((client, handle))
                self._send_load(session)
            case Ping():
                self._send_load(session)
            case Ack():
                session.acked_bytes = message.received_bytes
            case Call():
                self._control.caller = client
                self._calls.start(client, message)

    def step(self) -> None:
        if self.awaits_update:
            self._control.end_overdue_update()
            self._probe_idle()
        if self._calls.has_work:
            self._calls.advance(0 if self._control.engine_runs else PREPARING_WAIT_SECONDS)
        if self._has_news:
            self._follow_control()
        if self._control.engine_runs:
            self.deliver(self._engine.step())

    def deliver(self, outputs: OutputsByClient) -> None:
        stats = self._load()
        overdue = self._engine.clock() - PROBE_SECONDS
        for session in list(self._sessions.values()):
            own = outputs.get(session.client, [])
            if own or (session.handles and session.last_sent_at < overdue):
                session.handles.difference_update(out.handle for out in own if out.finish_reason)
                self._send(session, EngineCoreOutputs(own, stats))

    def abort_all(self) -> None:
        outputs: OutputsByClient = defaultdict(list)
        for client, session in self._sessions.items():
            for handle in sorted(session.handles):
                produced = self._abort((client, handle))
                outputs[client].append(EngineCoreOutput(handle, produced, [], None, "abort"))
        self.deliver(outputs)

    def dismiss_all(self, reason: str) -> None:
        """The core's last act. Their requests are left as they are, because a signal may have
        interrupted a change to the scheduler's queues."""
        self._engine.scheduler.store.flush()  # first, for the cores that take the requests over
        for client in self._sessions:
            self._send_frame(client, wire.encode(Goodbye(reason)))
        self._sessions.clear()

    def _greet(self, client: bytes, hello: Hello) -> None:
        self._forget(client)
        if hello.protocol_version != PROTOCOL_VERSION:
            versions = f"protocol {PROTOCOL_VERSION}, and the client {hello.protocol_version}"
            self._dismiss(client, f"the core speaks {versions}")
            return
        self._probe_idle()
        self._sessions[client] = Session(client, self._control.state)
        self._send(self._sessions[client], Welcome(self._engine.info, self._control.state))

    def _add(self, session: Session, message: Add | wire.InvalidAdd) -> None:
        count = message.request.num_samples if isinstance(message, Add) else 1
        handles = range(message.handle, message.handle + count)
        if taken := session.handles.intersection(handles):
            # An error under this handle would read as the end of the request that has it.
            return self._dismiss(session.client, f"handle {min(taken)} was added while in use")
        if handles[-1] > MAX_HANDLE:
            return self._dismiss(session.client, f"a handle may be at most {MAX_HANDLE}")
        if isinstance(message, wire.InvalidAdd):
            return self._refuse(session, handles, message.error)
        try:
            samples = self._engine.accept(message.request)
        except InvalidRequestError as error:
            return self._refuse(session, handles, error)
        session.handles.update(handles)
        for handle, sample in zip(handles, samples, strict=True):
            self._held[session.client, handle] = replace(message, handle=handle, request=sample)
        self._admit_held()

    def _admit_held(self) -> None:
        while self._held and not self._control.holds_requests:
            key, message = self._held.popitem(last=False)
            try:
                self._control.check_serves(message)
                self._engine.add(key, message.request)
            except (InvalidRequestError, EngineUnavailableError) as error:
                self._refuse(self._sessions[key[0]], [message.handle], error)

    def _refuse(self, session: Session, handles: Sequence[int], error: EngineError) -> None:
        session.handles.difference_update(handles)
        refusals = [wire.refusal(handle, error) for handle in handles]
        self._send(session, EngineCoreOutputs(refusals, self._load()))

    def _abort(self, key: SequenceKey) -> int:
        """Return how many tokens it had produced."""
        held = self._held.pop(key, None)
        return len(held.request.output_token_ids) if held else self._engine.abort(key)

    @property
    def _has_news(self) -> bool:
        """Each client is asked, since one may have heard of a state that is already undone."""
        state = self._control.state
        untold = any(session.state != state for session in self._sessions.values())
        return untold or bool(self._held and not self._control.holds_requests)

    def _follow_control(self) -> None:
        for session in list(self._sessions.values()):
            self._tell_state(session)
        self._admit_held()

    def _tell_state(self, session: Session) -> None:
        if session.state != self._control.state:
            self._send_load(session)

    def _answer(self, client: bytes, reply: Reply) -> None:
        if session := self._sessions.get(client):
            self._tell_state(session)
            self._send(session, reply)

    def _load(self) -> SchedulerStats:
        stats = self._engine.scheduler.stats()
        stats.num_waiting_reqs += len(self._held)
        return stats

    def _load_adapter(self, path: str) -> futures.Future[str]:
        return self._adapters().load(checks.phrase("path", path))

    def _unload_adapter(self, digest: str) -> None:
        self._adapters().unload(checks.phrase("digest", digest))

    def _adapters(self) -> AdapterStore:
        check_takes_adapters(self._engine.info)
        assert self._engine.adapters
        return self._engine.adapters

    def _stats(self) -> dict[str, float]:
        self._probe_idle()
        counts = {"num_clients": len(self._sessions), "num_dropped_messages": self._num_dropped}
        return asdict(self._load()) | counts

    def _step_time_model(self) -> dict[str, object]:
        step_times, cache = self._engine.scheduler.step_times, self._engine.scheduler.kv_cache
        facts = {"steps": step_times.recent_steps(), "cache_groups": cache.footprint.groups}
        return asdict(step_times.model) | facts

    def _probe_idle(self) -> None:
        """Forget the clients that left with no request running. An idle core sets no timer, so
        this is done when the table is about to grow or be counted."""
        probe = EngineCoreOutputs([], self._load())
        overdue = self._engine.clock() - PROBE_SECONDS
        for session in [each for each in self._sessions.values() if each.last_sent_at < overdue]:
            self._send(session, probe)

    def _send_load(self, session: Session) -> None:
        self._send(session, EngineCoreOutputs([], self._load()))

    def _send(self, session: Session, message: Message) -> None:
        limit = self._engine.info.max_backlog_bytes
        if session.sent_bytes - session.acked_bytes > limit:
            reason = f"it left more than {limit} bytes of output unread (max_client_backlog_bytes)"
            logger.warning("Dropped a client: %s.", reason)
            self._dismiss(session.client, reason)
            return
        if isinstance(message, EngineCoreOutputs) and session.state != self._control.state:
            session.state = self._control.state
            message = EngineCoreOutputs(message.outputs, message.stats, session.state)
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
                self._abort((client, handle))
            self._calls.forget(client)
            self._control.forget(client)

    def _count_dropped(self) -> None:
        self._num_dropped += 1
        if self._num_dropped.bit_count() == 1:  # 1, 2, 4, ...: a flood must not fill the log
            logger.warning("Dropped an unreadable message (%d so far).", self._num_dropped)
