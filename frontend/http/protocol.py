"""uvicorn's HTTP parser, with a limit on headers and without its trouble over HTTP/2 offers."""

import re

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEADER_BYTES = 2**16
"""httptools has no limit of its own, and would buffer a header for as long as one is sent."""

_H2C_OFFER = re.compile(rb"\r\nupgrade: *h2c(?=\r\n)", re.IGNORECASE)


class BoundedProtocol(HttpToolsProtocol):
    _in_body = False
    _header_bytes = 0  # since the last piece of a body, so trailers count too

    def data_received(self, data: bytes) -> None:
        if not self._in_body:
            # Java's client offers HTTP/2 by default, and the parser then skips the request's body.
            head, blank, rest = data.partition(b"\r\n\r\n")
            data = _H2C_OFFER.sub(b"", head + blank) + rest
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's headers exceed {MAX_HEADER_BYTES} bytes.")

    def on_headers_complete(self) -> None:
        self._in_body = True
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._in_body, self._header_bytes = False, 0
        super().on_message_complete()
