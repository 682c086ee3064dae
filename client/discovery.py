"""The cores that a client should have, when that is decided elsewhere: by the records of a DNS
name, or by a server's parent process. Other threads post lists to the client's `AddressBook`.

A core that is no longer listed stays while it is ready and no listed core is, so that requests
always have somewhere to go.

`dns://NAME:PORT` means a core on that port of each of the name's IPv4 addresses. A look-up can take
any time and cannot be interrupted, so each name has a thread that nothing waits for.
"""

import contextlib
import logging
import re
import socket
import threading
from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

from engine_core.client.pool import PoolEntry
from engine_core.proto.address import is_tcp, resolve_address
from engine_core.proto.errors import ConfigError
from engine_core.proto.secret import SECRET_VARIABLE, Keys, read_keys

logger = logging.getLogger(__name__)

SCHEME = "dns://"
LOOK_UP_SECONDS = 1.0

_NAME_AND_PORT = re.compile(r"((?:[\w-]{1,63}\.){0,126}[\w-]{1,63}\.?):(\d{1,5})", re.ASCII)
_NO_RECORDS = (socket.EAI_NONAME, socket.EAI_NODATA)


class Wakeup:
    """Lets one thread wake another that waits on descriptors. It is readable from a `set` until
    the next `clear`."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)

    def set(self) -> None:
        with contextlib.suppress(OSError):  # it is set already, or has been closed
            self._writer.send(b"!")

    def clear(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._reader.recv(4096)

    def fileno(self) -> int:
        return self._reader.fileno()

    def close(self) -> None:
        self._writer.close()
        self._reader.close()


class CoreAddress(NamedTuple):
    address: str
    keys: Keys | None
    rank: int | None = None  # by default, the client's next


class AddressBook:
    def __init__(self) -> None:
        self.wakeup = Wakeup()  # it is set while there is news
        self.closed = threading.Event()
        self._lock = threading.Lock()
        self._lists: dict[str, Sequence[CoreAddress]] = {}  # by source
        self._troubles: dict[str, str] = {}
        self._has_news = self._is_unsettled = False
        self._enrolled: set[str] = set()  # the addresses that the client has because of this

    def post(
        self, source: str, addresses: Sequence[CoreAddress] | None, trouble: str | None = None
    ) -> None:
        """From any thread. With no `addresses`, the source's last list stands."""
        with self._lock:
            if addresses is not None:
                self._lists[source] = addresses
            self._troubles.pop(source, None)
            if trouble:
                self._troubles[source] = trouble
            self._has_news = True
            self.wakeup.set()

    def follow_names(self, addresses: Sequence[str], secret_file: str | None) -> list[str]:
        """Keep looking up those that are DNS names, until this is closed. Return the others."""
        names = [each for each in addresses if isinstance(each, str) and each.startswith(SCHEME)]
        for address in names:
            name, port = _parse(address)
            if (keys := read_keys(secret_file)) is None:
                raise ConfigError(
                    f"{address} may lead anywhere, so it needs a shared secret. Give the cores and "
                    f"their frontends the same one, in {SECRET_VARIABLE} or with --secret-file."
                )
            follow = partial(self._follow, name, port, keys)
            threading.Thread(target=follow, name="discovery", daemon=True).start()
        return [address for address in addresses if address not in names]

    def troubles(self) -> list[str]:
        with self._lock:
            return list(self._troubles.values())

    def changes(self, cores: Collection[PoolEntry]) -> tuple[list[PoolEntry], list[CoreAddress]]:
        """Which cores to remove, and then which addresses to add."""
        if not (self._has_news or self._is_unsettled):
            return [], []
        with self._lock:
            self._has_news = False
            self.wakeup.clear()
            listed = {entry.address: entry for each in self._lists.values() for entry in each}

        def is_unlisted(core: PoolEntry) -> bool:
            entry = listed.get(core.address)
            matches = entry is not None and entry.rank in (None, core.rank)
            return core.address in self._enrolled and not matches

        unlisted = list(filter(is_unlisted, cores))
        relieved = any(each.state == "ready" and each not in unlisted for each in cores)
        wanted = {entry.rank for entry in listed.values()} | listed.keys()
        leaving = [
            each
            for each in unlisted
            if relieved or each.state != "ready" or wanted & {each.rank, each.address}
        ]
        self._is_unsettled = len(leaving) < len(unlisted)
        staying = {each.address for each in cores if each not in leaving}
        arriving = [entry for entry in listed.values() if entry.address not in staying]
        self._enrolled = self._enrolled & staying | {entry.address for entry in arriving}
        return leaving, arriving

    def close(self) -> None:
        self.closed.set()
        with self._lock:
            self.wakeup.close()

    def _follow(self, name: str, port: int, keys: Keys) -> None:
        logged = None
        while not self.closed.is_set():
            hosts, trouble = _look_up(name)
            if trouble and trouble != logged:
                logger.warning("%s", trouble)
            logged = trouble
            found = [CoreAddress(f"tcp://{host}:{port}", keys) for host in hosts or ()]
            self.post(f"{name}:{port}", None if hosts is None else found, trouble)
            self.closed.wait(LOOK_UP_SECONDS)


def locate(address: str, secret_file: str | None) -> CoreAddress:
    """A core's address as a user gave it, checked, and with the keys that it needs."""
    keys = read_keys(secret_file) if is_tcp(address) else None
    return CoreAddress(resolve_address(address, has_secret=keys is not None), keys)


def _parse(address: str) -> tuple[str, int]:
    match = _NAME_AND_PORT.fullmatch(address.removeprefix(SCHEME))
    if not match or not 0 < int(match[2]) < 2**16:
        raise ConfigError(f"{address!r} is not an address. Use {SCHEME}NAME:PORT.")
    return match[1], int(match[2])


def _look_up(name: str) -> tuple[list[str] | None, str | None]:
    """The name's addresses, or None if the resolver failed; and what is wrong, if anything."""
    try:
        records = socket.getaddrinfo(name, None, socket.AF_INET, socket.SOCK_STREAM)
    except OSError as error:
        if isinstance(error, socket.gaierror) and error.errno in _NO_RECORDS:
            return [], f"The name {name} has no IPv4 address."
        return None, f"Cannot look up {name}: {error.strerror or error}."
    return sorted({str(record[4][0]) for record in records}, key=socket.inet_aton), None
