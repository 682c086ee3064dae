"""How cores come into a pool: launched, given by address, or listed on the roster."""

import selectors
from collections.abc import Sequence
from functools import partial

import zmq

from engine_core.client.connection import Connection
from engine_core.client.discovery import follow_name, is_name
from engine_core.client.member import Member
from engine_core.client.pool import Pool
from engine_core.client.ray.supervisor import RaySupervisor
from engine_core.client.roster import Place, Roster
from engine_core.client.supervisor import Supervisor
from engine_core.client.usher import Usher
from engine_core.proto.address import is_tcp, resolve_address
from engine_core.proto.config import EngineConfig, PoolConfig
from engine_core.proto.errors import ConfigError
from engine_core.proto.secret import read_keys


class Recruiter:
    def __init__(
        self, pool: Pool, usher: Usher, options: PoolConfig, config: EngineConfig | None
    ) -> None:
        """With a `config`, it can launch cores."""
        self._pool = pool
        self._usher = usher
        self._options = options
        self._config = config
        self._first: Supervisor | None = None
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._dial = partial(Connection, self._context)
        self.roster = Roster()
        pool.selector.register(self.roster.bell, selectors.EVENT_READ)

    def launch(self, timeout: float | None) -> Member:
        if not self._config:
            raise ConfigError("This frontend launched no core, so add_core needs an address.")
        seats = [each.supervisor.seat for each in self._pool.members.values() if each.supervisor]
        shares = max(self._options.data_parallel_size, len(seats) + 1)
        if self._options.data_parallel_backend == "ray":
            owner: Supervisor = RaySupervisor(self._config, self._usher, self._first, shares)
        else:
            seat = min(set(range(shares)) - set(seats))
            owner = Supervisor(self._config, self._usher, self._first, shares, seat=seat)
        self._first = self._first or owner
        return self._pool.add(owner.address, self._dial, timeout, owner, owner.keys)

    def attach(self, place: Place, timeout: float | None = None) -> Member:
        return self._pool.add(place.address, self._dial, timeout, keys=place.keys, rank=place.rank)

    def locate(self, address: str) -> Place:
        keys = read_keys(self._options.secret_file) if is_tcp(address) else None
        return Place(resolve_address(address, has_secret=keys is not None), keys)

    def follow_names(self, addresses: Sequence[str]) -> list[str]:
        """Return the addresses that are not names."""
        for name in filter(is_name, addresses):
            follow_name(name, self._options.secret_file, self.roster)
        return [address for address in addresses if not is_name(address)]

    def close(self) -> None:
        """After the pool, whose sockets it made."""
        self.roster.close()
        self._context.destroy(linger=0)
