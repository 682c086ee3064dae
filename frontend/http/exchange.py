"""One request on the wire: its headers and body, its answer or events, and its client leaving."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator

import msgspec
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from engine_core.frontend.api.dialect import Job
from engine_core.frontend.api.dialects import dialect_of
from engine_core.frontend.api.errors import StatusError, with_status
from engine_core.frontend.api.service import Service
from engine_core.frontend.pipeline.input_processor import read_trace_headers
from engine_core.proto import checks
from engine_core.proto.errors import EngineError

JSON = "application/json"
RANK_HEADER = "X-data-parallel-rank"

PIECE_BYTES = 4 * 2**20

KEEP_ALIVE_SECONDS = 10.0
"""The longest that a stream is silent. Clients and proxies give up after a minute or a few."""

_TICKS = 5

_ERROR_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}
_EVENT_END = b"\n\n"
_EVENT_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds events back
)


def json_response(body: object) -> Response:
    return Response(msgspec.json.encode(body), media_type=JSON)


def error_response(scope: Scope, error: EngineError) -> Response:
    """In the shape of the dialect that owns the request's path."""
    error = with_status(error)
    body = msgspec.json.encode(dialect_of(scope["path"]).error_body(error))
    return Response(body, error.status, _ERROR_HEADERS.get(error.status), JSON)


def apply_headers(scope: Scope, service: Service, job: Job) -> None:
    """Pin a job to the core that its headers name, and put it under their trace."""
    headers = Headers(scope=scope)
    if values := headers.getlist(RANK_HEADER):
        asked = ",".join(values).strip()
        ranks = {str(core.rank): core.rank for core in service.cores()}
        if asked not in ranks:
            checks.refuse(RANK_HEADER, f"one of {list(ranks.values())}", asked)
        for prepared in job.requests:
            prepared.request.data_parallel_rank = ranks[asked]
    if "traceparent" in headers:
        for prepared in job.requests:
            prepared.trace_headers.update(read_trace_headers(headers))


async def receive_body(
    request: Request, limit: int, on_piece: Callable[[int], None] = lambda size: None
) -> bytes:
    """Stop reading as soon as the body is known to be too large."""
    # The HTTP parser admits only digits, and any number of leading zeros, which int() does not.
    size = int(request.headers.get("content-length", "").lstrip("0") or 0)
    pieces: list[bytes] = []
    if size <= limit:
        size = 0
        async for piece in request.stream():
            pieces.append(piece)
            if (size := size + len(piece)) > limit:
                break
            on_piece(len(piece))
    if size > limit:
        message = f"The request has at least {size} bytes; the limit is {limit} (--max-body-bytes)."
        raise StatusError(413, "request_too_large", message)
    return b"".join(pieces)


class Sender:
    """Sends an answer only as fast as its client reads. The transport would buffer any amount,
    and keep it where no limit on answers counts it."""

    def __init__(self, send: Send) -> None:
        self.started = False
        self.inside_event = False
        self.lock = asyncio.Lock()  # held while events are worded and sent
        self._send = send
        self._silent_ticks = 0
        self._ended = False

    async def send_json(self, answer: bytes) -> None:
        length = (b"content-length", b"%d" % len(answer))
        await self._start([length, (b"content-type", JSON.encode())])
        await self.send_last(answer)

    async def send_events(self, events: AsyncGenerator[bytes, None]) -> None:
        """The status waits for the first event or keep-alive, so that a late refusal can still
        have its own."""
        async with contextlib.aclosing(events):
            async for event in events:
                await self._send_event(event)
        await self.send_last(b"")

    async def send_last(self, content: bytes) -> None:
        self._ended = True
        await self._write(content, more=False)

    @contextlib.contextmanager
    def kept_alive(self, keep_alive: Callable[[], bytes]) -> Iterator[None]:
        """Within the block, break each long silence of the stream with what `keep_alive` gives.
        A task counts the silence in ticks, so an event neither reads a clock nor sets a timer."""

        async def watch() -> None:
            while True:
                await asyncio.sleep(KEEP_ALIVE_SECONDS / _TICKS)
                async with self.lock:
                    self._silent_ticks += 1
                    if self._silent_ticks >= _TICKS and not self._ended:
                        await self._send_event(keep_alive())

        watching = asyncio.create_task(watch())
        try:
            yield
        finally:
            watching.cancel()

    async def _send_event(self, event: bytes) -> None:
        if not self.started:
            await self._start([*_EVENT_HEADERS])
        if event:
            await self._write(event, more=True)
            self._silent_ticks = 0

    async def _start(self, headers: list[tuple[bytes, bytes]]) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        self.started = True

    async def _write(self, content: bytes, more: bool) -> None:
        for piece, is_last in _pieces(content):
            follows = more or not is_last
            await self._send({"type": "http.response.body", "body": piece, "more_body": follows})
            self.inside_event = not piece.endswith(_EVENT_END)


def _pieces(content: bytes) -> Iterator[tuple[bytes, bool]]:
    """Split content for sending, and say of each piece whether it is the last. A piece ends at the
    end of a server-sent event where it can."""
    start = 0
    while len(content) - start > PIECE_BYTES:
        found = content.rfind(_EVENT_END, start, start + PIECE_BYTES)
        end = start + PIECE_BYTES if found < 0 else found + len(_EVENT_END)
        yield content[start:end], False
        start = end
    yield content[start:], True


@contextlib.asynccontextmanager
async def until_hangup(receive: Receive) -> AsyncIterator[None]:
    """If the client goes, cancel the block and raise `ClientDisconnect`. The body must have been
    read."""

    async def listen(scope: asyncio.Timeout) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        scope.reschedule(0)

    try:
        async with asyncio.timeout(None) as scope:
            listening = asyncio.create_task(listen(scope))
            try:
                yield
            finally:
                listening.cancel()
    except TimeoutError:
        if not scope.expired():  # it is the block's own
            raise
        raise ClientDisconnect from None
