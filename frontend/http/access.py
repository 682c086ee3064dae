"""Who may call the server. A caller must hold an API key, if there are any, and a web page must be
the server's own or a listed one."""

import hashlib
import hmac
import ipaddress
import os
import re
from functools import cached_property

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from engine_core.frontend.api.errors import StatusError
from engine_core.frontend.api.fields import Body
from engine_core.frontend.http.exchange import error_response
from engine_core.frontend.http.options import ServerOptions
from engine_core.proto import checks

OPEN_PATHS = frozenset({"/", "/health", "/ping", "/ready"})

LOCAL_NAMES = frozenset({"localhost", "host.docker.internal", "host.containers.internal"})
"""Nobody can own these, nor a name that ends in `.localhost`."""

_PORT = re.compile(r":\d*$")


class ApiKey:
    """Keys share no cache, since a hit would confirm a guess at another's prompt. A request's
    `cache_salt` is replaced by one made of its key and that salt. So no choice of salt reaches
    another key's entries, and every server that has the key makes the same salt."""

    def __init__(self, key: str) -> None:
        self._key = os.fsencode(key)
        self.digest = _digest(self._key)

    def cache_salt(self, own_salt: str) -> str:
        return hmac.new(self._stretched, own_salt.encode(), "sha256").hexdigest()

    @cached_property
    def _stretched(self) -> bytes:
        """The key, hashed slowly. Cores see the salts that are made from it, and each guess at a
        key from a salt then costs 50 ms."""
        return hashlib.scrypt(self._key, salt=b"engine-core cache", n=2**14, r=8, p=1)


class RequireApiKey:
    """On every path, including those that do not exist, but for the health probes and the page. A
    browser cannot send a key before it has the page, which holds no data."""

    def __init__(self, app: ASGIApp, keys: list[str]) -> None:
        self._app = app
        self._keys = list(map(ApiKey, keys))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        key = scope["auth"] = self._offered_key(scope)
        if key or scope["path"] in OPEN_PATHS:
            return await self._app(scope, receive, send)
        message = (
            "The API key is missing or wrong. Send `Authorization: Bearer KEY` or `x-api-key: KEY`."
        )
        response = error_response(scope, StatusError(401, "invalid_api_key", message))
        await response(scope, receive, send)

    def _offered_key(self, scope: Scope) -> ApiKey | None:
        """Either header will do, and the bearer token goes first. Some clients send both."""
        headers = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        texts = token if scheme.lower() == b"bearer" else None, headers.get(b"x-api-key")
        digests = [_digest(text.strip()) for text in texts if text is not None]
        matches = [
            key for each in digests for key in self._keys if hmac.compare_digest(each, key.digest)
        ]
        return matches[0] if matches else None


def salted(body: Body, scope: Scope) -> Body:
    """The body, kept to the caches of the key that it came with, if the server has keys."""
    key: ApiKey | None = scope.get("auth")
    if key is None:
        return body
    own_salt = checks.phrase("cache_salt", body["cache_salt"]) if "cache_salt" in body else ""
    return body | {"cache_salt": key.cache_salt(own_salt)}


def owner_of(scope: Scope) -> str:
    """Whose stored responses a request may use."""
    key: ApiKey | None = scope.get("auth")
    return key.cache_salt("") if key else ""


def _digest(key: bytes) -> bytes:
    """Digests have one length, so the time to compare them does not give away the key's."""
    return hashlib.sha256(key).digest()


class RefuseForeignPages:
    """Keeps other sites' pages from using the server through their visitors' browsers.

    A page has two ways in. It can POST plain text to any address without asking first, and the
    browser then names the page in `Origin`. Or its owner can point the page's own domain at
    127.0.0.1 (DNS rebinding), and the browser then names that domain in `Host`. Programs such as
    curl send no `Origin`, so the content type need not be checked.
    """

    def __init__(self, app: ASGIApp, options: ServerOptions, address: str) -> None:
        """`address` is the IP address that the server listens on."""
        self._app = app
        self._origins = set(options.allowed_origins or ())
        listed = options.allowed_hosts or []
        self._hosts = LOCAL_NAMES | {_name(host) for host in [options.host, *listed]}
        # A rebound page has no key, and a server that the network reaches has names of its own.
        private = ipaddress.ip_address(address).is_loopback and not options.api_key
        self._takes_any_host = "*" in listed or not (private or listed)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self.refusal(Headers(scope=scope))
        app = error_response(scope, refusal) if refusal else self._app
        await app(scope, receive, send)

    def refusal(self, headers: Headers) -> StatusError | None:
        host, origin = headers.get("host", ""), headers.get("origin")
        if host and not self._takes_any_host and not self._is_ours(_name(host)):
            message = (
                f"This server does not answer to the Host {_quoted(host)}. Call it as localhost "
                "or by its IP address, or start it with that name in --allowed-hosts."
            )
            return StatusError(403, "host_not_allowed", message)
        if origin is None or self._origins & {origin, "*"}:
            return None
        # Behind a proxy that rewrites Host, only the browser knows that the page is our own.
        own = origin.lower() in (f"http://{host.lower()}", f"https://{host.lower()}")
        if own or headers.get("sec-fetch-site") == "same-origin":
            return None
        message = (
            f"Pages from the Origin {_quoted(origin)} may not call this server. To let them, "
            "start it with that origin in --allowed-origins."
        )
        return StatusError(403, "origin_not_allowed", message)

    def _is_ours(self, name: str) -> bool:
        if name in self._hosts or name.endswith(".localhost"):
            return True
        try:
            ipaddress.ip_address(name.removeprefix("[").removesuffix("]"))
        except ValueError:
            return False
        return True  # an address is not looked up, so it cannot be rebound


def _name(host: str) -> str:
    return _PORT.sub("", host).lower().removesuffix(".")


def _quoted(header: str) -> str:
    return repr(header[:200])
