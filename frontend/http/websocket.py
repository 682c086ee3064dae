"""The Responses API over a WebSocket. Each response is admitted and limited as a POST would be.

One task reads messages and another runs responses, so that steering input and a hang-up are seen
while the model writes. Reading stops while a second request waits for its turn.
"""

import asyncio
import contextlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from starlette.types import Message, Receive, Scope, Send

from engine_core.frontend.api.errors import StatusError, with_status
from engine_core.frontend.api.fields import Body, read_body
from engine_core.frontend.api.models import Models
from engine_core.frontend.api.responses.routes import PATH, RESPONSES
from engine_core.frontend.api.responses.session import Session, SocketJob, WarmUp, refusal
from engine_core.frontend.api.service import Service
from engine_core.frontend.http.access import owner_of, salted
from engine_core.frontend.http.admission import Admission
from engine_core.frontend.http.exchange import Sender, apply_headers
from engine_core.proto import checks
from engine_core.proto.errors import EngineError

LIFE_SECONDS = 3600.0
"""The limit that clients expect. A response that runs at that time is finished first."""

_TOO_OLD = StatusError(
    400,
    "websocket_connection_limit_reached",
    "A connection lasts for 60 minutes. Open a new one.",
)


class _Frames(Sender):
    """Sends each line of its events as a message."""

    def __init__(self, send: Send, lock: asyncio.Lock) -> None:
        super().__init__(send)
        self.started, self.lock = True, lock

    async def _write(self, content: bytes, more: bool) -> None:
        for line in content.splitlines():
            await self._send({"type": "websocket.send", "text": line.decode()})


class _Create(NamedTuple):
    body: Body
    size: int


class ResponseSocket:
    def __init__(self, models: Models, admission: Admission, scope: Scope, send: Send) -> None:
        self._models, self._admission = models, admission
        self._scope, self._asgi_send = scope, send
        self._owner = owner_of(scope)
        self._session = Session()
        self._lock = asyncio.Lock()  # held while the session changes, and events are sent
        self._inbox = asyncio.Queue[_Create | StatusError | None](1)  # None only wakes the runner
        self._ended = asyncio.Event()

    async def serve(self, receive: Receive) -> None:
        await receive()
        await self._send({"type": "websocket.accept"})
        async with asyncio.TaskGroup() as group:
            tasks = group.create_task(self._read(receive)), group.create_task(self._run())
            await self._ended.wait()
            for task in tasks:
                task.cancel()

    async def _send(self, message: Message) -> None:
        try:
            await self._asgi_send(message)
        except (OSError, RuntimeError):  # the client has gone, or uvicorn has closed on it
            self._ended.set()

    async def _read(self, receive: Receive) -> None:
        while (message := await receive())["type"] == "websocket.receive":
            raw = message.get("bytes") or message.get("text", "").encode()
            try:
                body = await self._models.lanes.run(len(raw), partial(self._parse, raw))
            except EngineError as error:
                await self._inbox.put(with_status(error))
                continue
            if body["type"] == "response.create":
                await self._inbox.put(_Create(body, len(raw)))
                continue
            await self._tell(partial(self._session.steer, body, len(raw)))
            if self._inbox.empty():
                self._inbox.put_nowait(None)
        self._ended.set()

    def _parse(self, raw: bytes) -> Body:
        body = read_body(raw)
        if body.get("type") == "response.steer":
            return body
        if body.get("type") != "response.create":
            checks.refuse("type", "response.create or response.steer", body.get("type"))
        return salted(body, self._scope)

    async def _run(self) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + LIFE_SECONDS
        while loop.time() < deadline:
            message: _Create | StatusError | None = None
            if self._inbox.empty():
                await self._tell(self._session.pending)
            if self._inbox.empty() and (body := self._session.continuation()):
                message = _Create(body, 0)
            else:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout_at(deadline):
                        message = await self._inbox.get()
            if isinstance(message, StatusError):
                await self._tell(partial(refusal, message))
            elif message:
                await self._respond(message)
                if self._admission.leaving:  # the client should move to another server
                    break
        else:
            await self._tell(partial(refusal, _TOO_OLD))
        await self._send({"type": "websocket.close"})
        self._ended.set()

    async def _respond(self, message: _Create) -> None:
        session, failure = self._session, None
        await self._tell(partial(session.accept, *message))
        with contextlib.ExitStack() as admitted:  # a draining server waits for the last event too
            try:
                admitted.enter_context(self._admission.in_flight())
                service = self._models.choose(message.body, RESPONSES.tasks(PATH))
                work = partial(session.job, service.model)
                job = await service.interpret(message.size, work, self._owner)
                apply_headers(self._scope, service, job)
                with self._admission.room_for(job, service.model):
                    await self._stream(service, job)
            except EngineError as error:
                failure = with_status(error)
            await self._tell(partial(session.end, failure))

    async def _stream(self, service: Service, job: SocketJob) -> None:
        frames = _Frames(self._send, self._lock)
        await self._tell(partial(self._session.begin, job))
        if isinstance(job, WarmUp):
            await service.keep(job, self._owner)
            return await self._tell(partial(job.last_events, None))
        with frames.kept_alive(job.keep_alive):
            async with service.memory.room_for(job) as states:
                await frames.send_events(service.stream(job, self._lock, states, self._owner))

    async def _tell(self, events: Callable[[], bytes]) -> None:
        async with self._lock:
            await _Frames(self._send, self._lock).send_last(events())
