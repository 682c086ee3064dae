"""Where reports come from: the cores themselves, or a server that uses them."""

import contextlib
import http.client
import select
import time
from collections.abc import Sequence
from typing import Protocol
from urllib.parse import quote, urlsplit

import msgspec

from engine_core.client.core_client import CoreClient
from engine_core.client.discovery import SCHEME
from engine_core.frontend.api.opening import describe_core, group_by_model
from engine_core.frontend.http.options import API_KEY_VARIABLE
from engine_core.frontend.telemetry.status import ModelReport, Report, Reporter
from engine_core.proto import wire
from engine_core.proto.address import default_address
from engine_core.proto.config import PoolConfig
from engine_core.proto.errors import ConfigError, EngineDeadError, EngineError
from engine_core.proto.messages import CoreInfo

LOOK_SECONDS = 0.25
MAX_REPORT_BYTES = 2**22

_CONNECTIONS: dict[str, type[http.client.HTTPConnection]] = {
    "http": http.client.HTTPConnection,
    "https": http.client.HTTPSConnection,
}


class Source(Protocol):
    def look(self) -> Report:
        """Takes about `LOOK_SECONDS`. After an `EngineDeadError`, a later call may still work."""

    def close(self) -> None: ...


class CoreSource:
    """It begins with all cores in one pool. If that refuses some, they may be another model's."""

    def __init__(self, addresses: Sequence[str], options: PoolConfig) -> None:
        self._addresses, self._options = list(addresses or [default_address()]), options
        self._infos: dict[str, CoreInfo] = {}  # of the cores that have been asked alone
        self._pools = {CoreClient.expect(self._addresses, options): Reporter()}

    def look(self) -> Report:
        self._listen()
        cores = (core for client in self._pools for core in client.cores())
        if any(core.state == "refused" for core in cores) and self._regroup():
            self._listen()
        parts = []
        for client, reporter in self._pools.items():
            own = client.cores()
            infos = (core.info or self._infos.get(core.address) for core in own)
            model = next((info.model for info in infos if info), None)
            parts.append((ModelReport(model), reporter.report(model, own, time.monotonic())))
        return Report.of(parts)

    def close(self) -> None:
        for client in self._pools:
            client.close()

    def _listen(self) -> None:
        for client in self._pools:
            client.ask_for_stats()
        deadline = time.monotonic() + LOOK_SECONDS
        while (left := deadline - time.monotonic()) > 0:
            for client in self._pools:
                with contextlib.suppress(EngineDeadError):  # the rows will say why
                    while client.poll(block=False):
                        pass
            timers = [each for client in self._pools if (each := client.next_timer()) is not None]
            select.select(list(self._pools), [], [], min([left, *timers]))

    def _regroup(self) -> bool:
        """Give each model a pool, and return whether that changed any. Cores that have never
        answered stay with the first model."""
        num_known = len(self._infos)
        for address in self._addresses:
            if address not in self._infos and not address.startswith(SCHEME):
                with contextlib.suppress(EngineError):
                    self._infos[address] = describe_core(address, self._options, LOOK_SECONDS)
        groups = group_by_model(self._infos)
        if len(self._infos) == num_known or len(groups) < 2:
            return False
        groups[0] += [each for each in self._addresses if each not in self._infos]
        self.close()
        self._pools = {CoreClient.expect(each, self._options): Reporter() for each in groups}
        return True


class ServerSource:
    """It follows no redirect and uses no proxy, so the key goes only where it was meant to."""

    def __init__(self, url: str, api_key: bytes | None, timeout: float) -> None:
        try:
            parts = urlsplit(url)
            kind = _CONNECTIONS[parts.scheme]
            if not parts.hostname:
                raise ValueError
            self._connection = kind(parts.hostname, parts.port or kind.default_port)
            self._path = quote(parts.path.rstrip("/").removesuffix("/v1"), "/%") + "/status"
        except (KeyError, ValueError, http.client.InvalidURL):
            raise ConfigError(f"--url {url!r} is not like http://127.0.0.1:8000.") from None
        if api_key and (b"\n" in api_key.strip() or b"\r" in api_key.strip()):
            raise ConfigError("The API key has a line break in it, which HTTP cannot carry.")
        self._connection.timeout = timeout
        self._url = url
        self._headers = {"Authorization": b"Bearer " + api_key.strip()} if api_key else {}

    def look(self) -> Report:
        time.sleep(LOOK_SECONDS)
        try:
            self._connection.request("GET", self._path, headers=self._headers)
            response = self._connection.getresponse()
            body = response.read(MAX_REPORT_BYTES)
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            self.close()
            raise EngineDeadError(f"No server answered on {self._url}: {error!r}.") from None
        if response.status == 401:
            raise ConfigError(
                f"{self._url} needs its API key, and we have none or a wrong one. Give it with "
                f"--api-key or in {API_KEY_VARIABLE}."
            )
        try:
            return msgspec.json.decode(body, type=Report)
        except wire.DECODE_ERRORS:
            self.close()
            raise EngineDeadError(
                f"{self._url} answered {self._path} with status {response.status} and no report. "
                "Is it `engine-core serve`?"
            ) from None

    def close(self) -> None:
        self._connection.close()
