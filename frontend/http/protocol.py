"""uvicorn's HTTP connection, with limits on a request's headers and on how slow a client may be,
and without its trouble over HTTP/2 offers.

Time is counted in ticks of the loop, so a server that was itself held up blames no client.
"""

import asyncio
import re

import msgspec
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from engine_core.frontend.api.dialects import dialect_of
from engine_core.frontend.api.errors import StatusError

MAX_HEADER_BYTES = 2**16
"""httptools has no limit of its own, and would buffer a header for as long as one is sent."""

UPLOAD_SECONDS = 20
"""For a request's headers, and for the longest pause in its body."""

MIN_BYTES_PER_SECOND = 4096
"""A body may fall `UPLOAD_SECONDS` behind this rate."""

UNREAD_SECONDS = 600.0
"""How long a client may leave its answer unread, while that keeps its place in the queue."""

TICK_SECONDS = 1.0

_H2C_OFFER = re.compile(rb"\r\nupgrade: *h2c(?=\r\n)", re.IGNORECASE)

_TOO_LARGE = StatusError(
    400, "headers_too_large", f"The request's headers exceed {MAX_HEADER_BYTES} bytes."
)
_TOO_SLOW = StatusError(
    408,
    "request_timeout",
    f"The request came too slowly. Its headers have {UPLOAD_SECONDS} seconds, and its body may "
    f"fall that far behind {MIN_BYTES_PER_SECOND} bytes a second.",
)


class BoundedProtocol(HttpToolsProtocol):
    _in_message = _in_body = _upgraded = False
    _unparsed_bytes = 0  # since the last piece of a body, so trailers count too
    _header_bytes = 0  # of those that the parser has finished with
    _seconds_left: float = UPLOAD_SECONDS
    _ticker: asyncio.TimerHandle | None = None
    _unread: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._close_when_idle()

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in (self._ticker, self._unread):
            if timer:
                timer.cancel()
        self._unset_keepalive_if_required()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if not self._in_body:
            # Java's client offers HTTP/2 by default, and the parser then skips the request's body.
            head, blank, rest = data.partition(b"\r\n\r\n")
            data = _H2C_OFFER.sub(b"", head + blank) + rest
        self._unparsed_bytes += len(data)
        super().data_received(data)
        if self._unparsed_bytes > MAX_HEADER_BYTES:
            self._refuse(_TOO_LARGE)
        elif self._in_message or self._unparsed_bytes:  # the parser skips blank lines unannounced
            self._ticker = self._ticker or self.loop.call_later(TICK_SECONDS, self._tick)
        elif not self._answering:  # this was the end of a body that was refused unread
            self._close_when_idle()

    def on_message_begin(self) -> None:
        self._in_message = True
        super().on_message_begin()

    def on_url(self, url: bytes) -> None:
        self._count_header(len(url))
        super().on_url(url)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._count_header(len(name) + len(value) + len(b": \r\n"))
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._in_body, self._seconds_left = True, UPLOAD_SECONDS

    def on_body(self, body: bytes) -> None:
        self._unparsed_bytes = 0
        earned = len(body) / MIN_BYTES_PER_SECOND
        self._seconds_left = min(self._seconds_left + earned, UPLOAD_SECONDS)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._in_message = self._in_body = False
        self._unparsed_bytes = self._header_bytes = 0
        self._seconds_left = UPLOAD_SECONDS
        if self._ticker:
            self._ticker.cancel()
            self._ticker = None
        super().on_message_complete()

    def handle_websocket_upgrade(self) -> None:
        if self._answering:  # it was pipelined, and two protocols cannot share the connection
            return self.transport.abort()
        self._upgraded = True
        super().handle_websocket_upgrade()

    def pause_writing(self) -> None:
        self._unread = self.loop.call_later(UNREAD_SECONDS, self.transport.abort)
        super().pause_writing()

    def resume_writing(self) -> None:
        if self._unread:
            self._unread.cancel()
        super().resume_writing()

    def send_400_response(self, msg: str) -> None:
        too_large = self._header_bytes > MAX_HEADER_BYTES
        self._refuse(_TOO_LARGE if too_large else StatusError(400, "invalid_http", msg))

    @property
    def _answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    @property
    def _answering_an_earlier_request(self) -> bool:
        return bool(self.pipeline) if self._in_body else self._answering

    def _count_header(self, size: int) -> None:
        self._header_bytes += size
        if self._header_bytes > MAX_HEADER_BYTES:
            raise OverflowError  # it stops the parser, and uvicorn calls `send_400_response`

    def _tick(self) -> None:
        if not (self.flow.read_paused or self._answering_an_earlier_request):
            self._seconds_left -= TICK_SECONDS
        if self._seconds_left > 0:
            self._ticker = self.loop.call_later(TICK_SECONDS, self._tick)
        elif self._in_message:
            self._refuse(_TOO_SLOW)
        else:
            self.transport.close()

    def _close_when_idle(self) -> None:
        """Start the keep-alive timer. uvicorn itself starts it only at the end of an answer."""
        if self._upgraded:  # the connection is now a WebSocket's
            return
        self.timeout_keep_alive_task = self.loop.call_later(
            self.timeout_keep_alive, self.timeout_keep_alive_handler
        )

    def _refuse(self, error: StatusError) -> None:
        """Hang up, and say why unless that would be taken for another answer, or a part of one."""
        answered = self._in_body and self.cycle.response_started
        if not (answered or self._answering_an_earlier_request or self.transport.is_closing()):
            path = self.scope["path"] if self._in_body else ""  # it is parsed with the last header
            body = msgspec.json.encode(dialect_of(path).error_body(error))
            head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n"
            self.transport.write(STATUS_LINE[error.status] + head % len(body) + b"\r\n" + body)
        if self._answering:  # as uvicorn would, but only once all that is buffered has been read
            self.cycle.disconnected = True
            self.cycle.message_event.set()
        self.transport.close()
