"""Requires an API key on every path, including those that do not exist, but for the health probes
and the page. A browser cannot send a key before it has the page, which holds no data.

Keys share no cache, since a hit would confirm a guess at another's prompt. A request's
`cache_salt` is replaced by one made of its key and that salt, so no choice of salt reaches another
key's entries, and every server that has the key makes the same one.
"""

import hashlib
import hmac
import os
from functools import cached_property

from starlette.types import ASGIApp, Receive, Scope, Send

from engine_core.frontend.http.exchange import error_response
from engine_core.frontend.serving.dialect import Dialect
from engine_core.frontend.serving.errors import StatusError
from engine_core.frontend.serving.json_body import Body
from engine_core.proto import checks

OPEN_PATHS = frozenset({"/", "/health", "/ready"})


class ApiKey:
    def __init__(self, key: str) -> None:
        self._key = os.fsencode(key)
        self.digest = _digest(self._key)

    def cache_salt(self, own_salt: str) -> str:
        return hmac.new(self._stretched, own_salt.encode(), "sha256").hexdigest()

    @cached_property
    def _stretched(self) -> bytes:
        """Cores see the salts. This takes 50 ms, and so would each guess at a key from a salt."""
        return hashlib.scrypt(self._key, salt=b"engine-core cache", n=2**14, r=8, p=1)


class RequireApiKey:
    def __init__(self, app: ASGIApp, keys: list[str], dialect: Dialect) -> None:
        self._app = app
        self._keys = list(map(ApiKey, keys))
        self._dialect = dialect

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        key = scope["auth"] = self._offered_key(scope)
        if key or scope["path"] in OPEN_PATHS:
            return await self._app(scope, receive, send)
        message = "The API key is missing or wrong. Send `Authorization: Bearer KEY`."
        response = error_response(self._dialect, StatusError(401, "invalid_api_key", message))
        await response(scope, receive, send)

    def _offered_key(self, scope: Scope) -> ApiKey | None:
        scheme, _, text = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        offered = _digest(text.strip())
        matches = [key for key in self._keys if hmac.compare_digest(offered, key.digest)]
        return matches[0] if matches and scheme.lower() == b"bearer" else None


def salted(body: Body, scope: Scope) -> Body:
    """The body, kept to the caches of the key that it came with, if the server has keys."""
    key: ApiKey | None = scope.get("auth")
    if key is None:
        return body
    own_salt = checks.phrase("cache_salt", body["cache_salt"]) if "cache_salt" in body else ""
    return body | {"cache_salt": key.cache_salt(own_salt)}


def _digest(key: bytes) -> bytes:
    """Digests have one length, so the time to compare them does not give away the key's."""
    return hashlib.sha256(key).digest()
