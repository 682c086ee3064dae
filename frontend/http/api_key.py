"""Requires an API key on every path, including those that do not exist, but for the health probes
and the page. A browser cannot send a key before it has the page, which holds no data."""

import hashlib
import hmac
import os

from starlette.types import ASGIApp, Receive, Scope, Send

from engine_core.frontend.http.exchange import error_response
from engine_core.frontend.serving.dialect import Dialect
from engine_core.frontend.serving.errors import StatusError

OPEN_PATHS = frozenset({"/", "/health", "/ready"})


class RequireApiKey:
    def __init__(self, app: ASGIApp, keys: list[str], dialect: Dialect) -> None:
        self._app = app
        self._digests = [_digest(os.fsencode(key)) for key in keys]
        self._dialect = dialect

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in OPEN_PATHS or self._has_key(scope):
            return await self._app(scope, receive, send)
        message = "The API key is missing or wrong. Send `Authorization: Bearer KEY`."
        response = error_response(self._dialect, StatusError(401, "invalid_api_key", message))
        await response(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        offered = _digest(key.strip())
        matches = [hmac.compare_digest(offered, digest) for digest in self._digests]
        return scheme.lower() == b"bearer" and any(matches)


def _digest(key: bytes) -> bytes:
    """Digests have one length, so the time to compare them does not give away the key's."""
    return hashlib.sha256(key).digest()
