"""The server's listening socket."""

import contextlib
import errno
import socket
from collections.abc import Iterator

from engine_core.frontend.http.options import ServerOptions
from engine_core.proto.errors import ConfigError

BACKLOG = 4096


def bind(options: ServerOptions) -> socket.socket:
    """It does not listen yet, so a connection is refused until the model is ready."""
    listener = socket.socket(socket.AF_INET6 if ":" in options.host else socket.AF_INET)
    with _explaining(options):
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((options.host, options.port))
    return listener


def listen(listener: socket.socket, options: ServerOptions) -> None:
    with _explaining(options):
        listener.listen(BACKLOG)


def announce(listener: socket.socket, model_name: str) -> None:
    print(f"Serving {model_name} on {_url(listener)}", flush=True)


@contextlib.contextmanager
def _explaining(options: ServerOptions) -> Iterator[None]:
    try:
        yield
    except (OSError, TypeError) as error:  # the latter for a name that IDNA cannot encode
        taken = getattr(error, "errno", None) == errno.EADDRINUSE
        raise ConfigError(
            f"Cannot listen on {options.host}:{options.port}: {error}. "
            + ("Choose another --port." if taken else "Check --host and --port.")
        ) from None


def _url(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
