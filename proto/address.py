"""Where cores listen: an ipc socket, tcp on loopback, or with a shared secret tcp anywhere."""

import ipaddress
import os
import re
import stat
from pathlib import Path

from engine_core.proto.errors import ConfigError

MAX_IPC_PATH_BYTES = 103  # sun_path holds 107 on Linux and 103 on macOS

_HOST_AND_PORT = re.compile(r"(\*|[A-Za-z0-9][A-Za-z0-9_.-]*):[0-9]{1,5}")


def socket_folder() -> Path:
    """A folder that only this user can enter. It ignores TMPDIR, which may be too long for a
    socket's path and may differ between a core's shell and a client's."""
    runtime = os.environ.get("XDG_RUNTIME_DIR", "")
    usable = len(os.fsencode(runtime)) < 60 and os.access(runtime, os.W_OK)
    folder = Path(runtime if usable else "/tmp") / f"engine-core-{os.getuid()}"
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise ConfigError(
            f"Cannot make {folder}: {error.strerror}. Set XDG_RUNTIME_DIR to a writable folder."
        ) from None
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise ConfigError(f"{folder} is not private to you. Remove it, or set XDG_RUNTIME_DIR.")
    return folder


def default_address() -> str:
    return f"ipc://{socket_folder() / 'default.sock'}"


def ipc_path(address: str) -> Path | None:
    return Path(address.removeprefix("ipc://")) if address.startswith("ipc://") else None


def lock_path(socket_path: Path) -> Path:
    """The file that a core holds locked for as long as the socket's path is its own."""
    return Path(f"{socket_path}.lock")


def remove_socket_files(address: str) -> None:
    """libzmq leaves an ipc socket's file behind."""
    if path := ipc_path(address):
        path.unlink(missing_ok=True)
        lock_path(path).unlink(missing_ok=True)


def is_tcp(address: object) -> bool:
    return isinstance(address, str) and address.startswith("tcp://")


def resolve_address(address: str | None, has_secret: bool = False) -> str:
    """The address as ZMQ should be given it, or a `ConfigError`."""
    if address is None:
        return default_address()
    if not isinstance(address, str) or not address.isprintable():
        raise ConfigError(f"An address is a printable string, but got {address!r}.")
    scheme, _, place = address.partition("://")
    if scheme == "ipc" and place and place[0] not in "@*":
        path = os.path.abspath(place)
        if (size := len(os.fsencode(path))) > MAX_IPC_PATH_BYTES:
            raise ConfigError(
                f"The socket path {path} has {size} bytes; the limit is {MAX_IPC_PATH_BYTES}."
            )
        return f"ipc://{path}"
    host, _, port = place.rpartition(":")
    if scheme != "tcp" or not _HOST_AND_PORT.fullmatch(place) or int(port) >= 2**16:
        raise ConfigError(f"{address!r} is not an address. Use ipc://PATH or tcp://HOST:PORT.")
    host = {"localhost": "127.0.0.1", "*": "0.0.0.0"}.get(host, host)
    if not has_secret and not _is_loopback(host):
        raise ConfigError(
            f"{address} is not on loopback, so it needs a shared secret. Give the core and its "
            "frontends the same one, in ENGINE_CORE_SECRET or with --secret-file."
        )
    return f"tcp://{host}:{int(port)}"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.IPv4Address(host).is_loopback
    except ValueError:
        return False
