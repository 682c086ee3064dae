"""The server's listening socket, and its TLS."""

import contextlib
import errno
import socket
import ssl
from collections.abc import Iterable, Iterator

from engine_core.frontend.http.options import ServerOptions
from engine_core.proto.errors import ConfigError

BACKLOG = 4096


def bind(options: ServerOptions) -> socket.socket:
    """Take the port without listening on it, so that connections are refused until the model is
    ready."""
    tls_context(options)  # a bad certificate is found before the model loads
    listener = socket.socket(socket.AF_INET6 if ":" in options.host else socket.AF_INET)
    with _explaining(options):
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((options.host, options.port))
    return listener


def listen(listener: socket.socket, options: ServerOptions) -> None:
    with _explaining(options):
        listener.listen(BACKLOG)


def announce(listener: socket.socket, options: ServerOptions, model_names: Iterable[str]) -> None:
    scheme = "https" if options.ssl_certfile else "http"
    print(f"Serving {', '.join(model_names)} on {scheme}://{_address(listener)}", flush=True)


def tls_context(options: ServerOptions) -> ssl.SSLContext | None:
    """None for plain HTTP."""
    certificate, key = options.ssl_certfile, options.ssl_keyfile
    if certificate is None:
        if key or options.ssl_ca_certs or options.ssl_cert_reqs or options.ssl_ciphers:
            raise ConfigError("The --ssl- flags need --ssl-certfile, the server's certificate.")
        return None
    if options.ssl_cert_reqs and not options.ssl_ca_certs:
        raise ConfigError("--ssl-cert-reqs needs --ssl-ca-certs, to check certificates against.")

    def refuse_password() -> str:  # OpenSSL would ask for it on the terminal
        raise ConfigError(f"The key in {key or certificate} has a password. Give one without.")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.verify_mode = ssl.VerifyMode(options.ssl_cert_reqs)
    pair = f"--ssl-certfile {certificate} with " + (
        f"--ssl-keyfile {key}" if key else "no --ssl-keyfile"
    )
    with _blaming(pair, "They must be a certificate and its key, as PEM."):
        context.load_cert_chain(certificate, key, refuse_password)
    if options.ssl_ca_certs:
        with _blaming(f"--ssl-ca-certs {options.ssl_ca_certs}", "It must be certificates, as PEM."):
            context.load_verify_locations(options.ssl_ca_certs)
    if options.ssl_ciphers:
        with _blaming(f"--ssl-ciphers {options.ssl_ciphers}", "`openssl ciphers` lists them."):
            context.set_ciphers(options.ssl_ciphers)
    return context


@contextlib.contextmanager
def _blaming(flags: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(
            f"Cannot use {flags}: {error.strerror or error.args[0]}. {remedy}"
        ) from None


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


def _address(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
