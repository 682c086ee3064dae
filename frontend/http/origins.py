"""Keeps other sites' pages from using the server through their visitors' browsers.

A page has two ways in. It can POST plain text to any address without asking first, and the browser
then names the page in `Origin`. Or its owner can point the page's own domain at 127.0.0.1 (DNS
rebinding), and the browser then names that domain in `Host`. Programs such as curl send no
`Origin`, so the content type need not be checked.
"""

import ipaddress
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from engine_core.frontend.http.exchange import error_response
from engine_core.frontend.http.options import ServerOptions
from engine_core.frontend.serving.dialect import Dialect
from engine_core.frontend.serving.errors import StatusError

LOCAL_NAMES = frozenset({"localhost", "host.docker.internal", "host.containers.internal"})
"""Nobody can own these, nor a name that ends in `.localhost`."""

_PORT = re.compile(r":\d*$")


class RefuseForeignPages:
    def __init__(
        self, app: ASGIApp, options: ServerOptions, address: str, dialect: Dialect
    ) -> None:
        """`address` is the IP address that the server listens on."""
        self._app = app
        self._dialect = dialect
        self._origins = set(options.allowed_origins or ())
        listed = options.allowed_hosts or []
        self._hosts = LOCAL_NAMES | {_name(host) for host in [options.host, *listed]}
        # A rebound page has no key, and a server that the network reaches has names of its own.
        private = ipaddress.ip_address(address).is_loopback and not options.api_key
        self._takes_any_host = "*" in listed or not (private or listed)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self.refusal(Headers(scope=scope))
        app = error_response(self._dialect, refusal) if refusal else self._app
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
