"""Any number of cores, offered to a frontend as one that does not die.

This is all that a frontend sees of the client: it checks what it is given, and a `Coordinator` does
the work. For a model that takes turns in memory with others, that is a `Tenant`. Once a client is
made, nothing here blocks but `wait`, `ask`, `await_a_core` and `poll`, so the blocking and the
asyncio frontends share it.
"""

import contextlib
import dataclasses
import logging
import math
import os
import selectors
import socket
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from numbers import Real
from typing import Any, Self, TypeVar

from msgspec.structs import replace

from engine_core.client.connection import Transport
from engine_core.client.control import weights
from engine_core.client.control.fan_out import FanOutCall, Procedure, Targets
from engine_core.client.control.state_sync import RunState, StateSync
from engine_core.client.coordinator import Coordinator
from engine_core.client.discovery import AddressBook, CoreAddress, locate
from engine_core.client.dispatcher import Dispatcher
from engine_core.client.launch.launcher import Launcher
from engine_core.client.pool import CoreStatus, Pool, PoolEntry, RecoveryTimer
from engine_core.client.residency.link import Link, Residence
from engine_core.client.residency.tenant import Tenant
from engine_core.proto import checks, wire
from engine_core.proto.address import resolve_address
from engine_core.proto.config import EngineConfig, PoolConfig
from engine_core.proto.errors import ConfigError, EngineDeadError, InvalidRequestError
from engine_core.proto.limits import MAX_MESSAGE_BYTES
from engine_core.proto.messages import (
    AdapterRef,
    Add,
    CoreInfo,
    EngineCoreOutputs,
    EngineCoreRequest,
    Ping,
)
from engine_core.proto.validation import check_takes_adapters

logger = logging.getLogger(__name__)

T = TypeVar("T")

STALE_REPORT_SECONDS = 0.5
FIRST_NOTICE_SECONDS, NOTICE_SECONDS = 5.0, 30.0
MAX_BYTES_PER_TOKEN = 5


class CoreClient:
    def __init__(self, options: PoolConfig, config: EngineConfig | None = None) -> None:
        """With a `config`, it can launch cores of its own."""
        self.address_book = AddressBook()
        self._options = options
        self._owner_pid = os.getpid()
        self._pool = Pool()
        self._pool.selector.register(self.address_book.wakeup, selectors.EVENT_READ)
        self._dispatcher = Dispatcher()
        self._state_sync = StateSync()
        troubles = self.address_book.troubles
        self._recovery = RecoveryTimer(self._pool, options.recovery_timeout, troubles)
        self._coordinator = Coordinator(
            self.address_book, self._pool, self._dispatcher, self._state_sync, self._recovery
        )
        self.launcher = config and Launcher(config, options, self._state_sync)
        self._files: dict[str, bytes] | None = None
        self._closed = False

    @classmethod
    def launch(
        cls,
        config: EngineConfig,
        options: PoolConfig,
        meanwhile: Callable[[], object] = lambda: None,
    ) -> Self:
        """`meanwhile` is work for this thread while the cores load."""
        client = cls(options, config)
        with client._closed_on_error():
            joining = [client.add_core() for _ in range(options.data_parallel_size)]
            meanwhile()
            for joined in joining:
                client.wait(joined)
        return client

    @classmethod
    def connect(cls, addresses: Sequence[str], timeout: float | None, options: PoolConfig) -> Self:
        """It waits for every core that is given by address, and for one core in any case."""
        _check_timeout(timeout)
        client, addresses = cls(options), addresses or [resolve_address(None)]
        with client._closed_on_error():
            fixed = client.address_book.follow_names(addresses, options.secret_file)
            for joined in [client.add_core(address, timeout) for address in fixed]:
                client.wait(joined)
            client.await_a_core(timeout)
            # The first that was given sets the context, and not the quickest to answer.
            client._pool.info = client._pool.ready()[0].status().info
        return client

    @classmethod
    def expect(
        cls,
        addresses: Sequence[str],
        options: PoolConfig,
        like: CoreInfo | None = None,
        files: dict[str, bytes] | None = None,
    ) -> Self:
        """Like `connect`, but it waits for none of the cores: each is down until it answers.
        They must have the fingerprint of `like`, or else of the first to answer. Given the model's
        `files`, it need not ask a core for them."""
        client = cls(options)
        client._pool.info, client._files = like, files
        client._recovery.begin()
        with client._closed_on_error():
            for address in client.address_book.follow_names(addresses, options.secret_file):
                client._pool.add(*locate(address, options.secret_file)).expect()
        return client

    @classmethod
    def over(cls, dial: Callable[[], Transport]) -> Self:
        """A client of one core that is reached without a socket."""
        client = cls(PoolConfig())
        with client._closed_on_error():
            client.wait(client._pool.add("this process", dial=dial).joined)
        return client

    # The cores

    @property
    def info(self) -> CoreInfo:
        """The first core's description. The others have its fingerprint, but their contexts may
        differ."""
        assert self._pool.info
        return self._pool.info

    @property
    def options(self) -> PoolConfig:
        """Options for another client of the same cores, with this client's recovery timeout filled
        in."""
        return replace(self._options, recovery_timeout=self._recovery.timeout)

    @property
    def residence(self) -> Residence:
        return self._pool.residence

    @property
    def run_state(self) -> RunState:
        """As last known. A core that starts now will take it."""
        return self._state_sync.run_state

    def name_in_logs(self, name: str) -> None:
        self._pool.model_name = name
        if self.launcher:
            self.launcher.name = name

    def follow_keeper(self, line: socket.socket) -> None:
        """Over a line from `Launcher.open_link`, which this client then owns."""
        self._coordinator = Tenant(**vars(self._coordinator), link=Link(line))
        self._pool.selector.register(line, selectors.EVENT_READ)
        self.advance()

    def cores(self) -> list[CoreStatus]:
        return list(map(self._status, self._pool.cores.values()))

    def addresses(self) -> list[CoreAddress]:
        """The cores as entries for another client's address book, so that it gets the same
        ranks."""
        return [CoreAddress(c.address, c.keys, c.rank) for c in self._pool.cores.values()]

    def add_core(self, address: str | None = None, timeout: float | None = None) -> Future[int]:
        """Attach to a core, or with no address launch one. The future gives its rank."""
        self.check_open()
        _check_timeout(timeout)
        if address is not None:
            return self._coordinator.attach(locate(address, self._options.secret_file), timeout)
        if not self.launcher:
            raise ConfigError("This frontend launched no core, so add_core needs an address.")
        return self._coordinator.launch(self.launcher)

    def remove_core(self, rank: int) -> None:
        """Move a core's requests elsewhere, and stop the core if we launched it."""
        self.check_open()
        cores = self._pool.cores
        if rank not in cores:
            raise ConfigError(f"There is no core {rank!r}; the ranks are {list(cores)}.")
        if all(each.rank == rank or not each.joined.done() for each in cores.values()):
            raise ConfigError(f"Core {rank} is the last one. Add another first.")
        self._coordinator.remove(cores[rank])
        self._coordinator.place()

    def ask_for_stats(self, older_than: float = 0) -> None:
        """Ping the cores whose last report is at least `older_than` seconds old. Unasked, a core
        reports its load only along with this client's outputs."""
        now = time.monotonic()
        for core in self._pool.ready():
            if core.session and now - core.heard_at >= older_than:
                core.heard_at = now
                core.session.send(Ping())

    # Requests

    def add(self, handle: int, request: EngineCoreRequest) -> None:
        """The request's `n` samples take the handles from `handle` up. It must have a seed, so
        that it can be resumed."""
        self._begin_waiting()
        pinned = request.data_parallel_rank
        if pinned is not None and pinned not in self._pool.cores:
            checks.refuse("data_parallel_rank", f"one of {list(self._pool.cores)}", pinned)
        frame = wire.encode(message := Add(handle, request, self._dispatcher.weights_version))
        # A core hangs up on a frame past its limit, and a resumed request is longer.
        room = min(MAX_BYTES_PER_TOKEN * self.info.max_model_len, MAX_MESSAGE_BYTES // 2)
        if len(frame) > (limit := MAX_MESSAGE_BYTES - room):
            raise InvalidRequestError(
                f"The request encodes to {len(frame)} bytes; the limit is {limit}."
            )
        self._coordinator.add(message, frame, self.info.max_model_len)
        if len(self._pool.cores) > 1:
            self.ask_for_stats(STALE_REPORT_SECONDS)

    def abort(self, handles: list[int]) -> None:
        """End these requests, wherever they are. It never raises."""
        if handles and not self._closed:
            self._coordinator.abort(handles)

    def rank_of(self, handles: Iterable[int]) -> int | None:
        """The rank of a core that has one of these requests."""
        entries = filter(None, map(self._dispatcher.entries.get, handles))
        return next((entry.rank for entry in entries if entry.rank is not None), None)

    @property
    def num_waiting(self) -> int:
        """How many requests are held here, because no core can have them yet."""
        return self._dispatcher.num_waiting

    # Calls

    def ask(self, method: str) -> Any:
        """Make a call on one core, and block for its result."""

        def procedure() -> Procedure[Any]:
            rank, session = next(iter(self._pool.sessions().items()))
            return (yield FanOutCall(method, {rank: session}, []))[rank]

        self.check_health()
        return self.wait(self._coordinator.start(procedure))

    def model_files(self) -> dict[str, bytes]:
        """The tokenizer and the like. The first call blocks."""
        if self._files is None:
            self._files = self.ask("get_model_files")
        return self._files

    def control(self, procedure: Callable[[Targets], Procedure[T]], timeout: float) -> Future[T]:
        """Start a procedure on every ready core."""
        self.check_health()
        coordinator = self._coordinator
        return coordinator.start(lambda: procedure(coordinator.targets(timeout)), timeout)

    def load_adapter(self, path: str) -> Future[AdapterRef]:
        """Have every ready core read it. Like a request, this waits for a core and outlasts one.
        A core that comes later reads the adapter when a request names it."""
        check_takes_adapters(self.info)
        self._begin_waiting()
        loaded = self._coordinator.start(lambda: weights.load_adapter(self._await_targets, path))
        if not loaded.done():  # several requests may wait for it, so none may cancel it
            loaded.set_running_or_notify_cancel()
        return loaded

    def unload_adapter(self, adapter: AdapterRef) -> None:
        """Let the cores free it. Nothing depends on their answer."""
        self._coordinator.targets().call("unload_adapter", adapter.digest)

    # Reading and waiting

    def advance(self) -> bool:
        """Read the sockets and act on what came, without waiting. Return whether anything happened;
        if so, call it again."""
        self.check_open()
        return self._coordinator.advance(time.monotonic())

    def poll(self, block: bool) -> list[tuple[int, EngineCoreOutputs]]:
        """The outputs that have arrived, each with its core's rank. An empty list means that
        nothing more is waiting. It raises as `check_alive` does. It does not block on a paused
        core, since the caller may be keeping out the thread that would resume it."""
        coordinator = self._coordinator
        while not coordinator.outputs:
            if not self.advance():
                self.check_alive()
                if not block or coordinator.is_paused:
                    break
                self._pool.selector.select(self.next_timer())
        outputs, coordinator.outputs = coordinator.outputs, []
        return outputs

    def wait(self, future: Future[T]) -> T:
        """Block for a result. Outputs that arrive meanwhile are kept for `poll`."""
        while not future.done():
            if not self.advance() and not future.done():
                self._pool.selector.select(self.next_timer())
        return future.result()

    def await_a_core(self, timeout: float | None = None) -> None:
        """Block until some core is ready, and now and then log why none is."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        notice_at = time.monotonic() + FIRST_NOTICE_SECONDS
        while not (self._pool.ready() or self._pool.is_away):
            if (now := time.monotonic()) >= deadline:
                self._recovery.fail(f"No core was ready in {timeout:g} s.")
            if now >= notice_at:
                logger.warning("Waiting for a core. %s", self._recovery.reasons())
                notice_at = now + NOTICE_SECONDS
            if not self.advance():
                timer, left = self.next_timer(), min(deadline, notice_at) - now
                self._pool.selector.select(left if timer is None else min(left, timer))

    def fileno(self) -> int:
        """A descriptor for an event loop. Call `poll` when it is readable, and when `next_timer` is
        up. Also call it after any other method: ZeroMQ signals new input only once, and a send can
        consume that signal."""
        return self._pool.selector.fileno()  # type: ignore[attr-defined,no-any-return,unused-ignore]

    def next_timer(self) -> float | None:
        return self._coordinator.next_timer(time.monotonic())

    # Health

    def check_open(self) -> None:
        if self._closed:
            raise EngineDeadError("The engine has been closed.")

    def check_alive(self) -> None:
        """Raise `EngineDeadError` if requests should no longer wait for a core."""
        self.check_open()
        self._recovery.check_in_time()

    def check_health(self) -> None:
        """Raise `EngineDeadError` unless some core is ready, or the model is only away."""
        self.check_open()
        self._recovery.check_some_ready()

    def check_serving(self) -> None:
        """Raise unless some core would take a request."""
        self.check_health()
        self._coordinator.check_serving()

    def close(self) -> None:
        # A forked child runs our exit handlers too, and must leave its parent's cores alone.
        if not self._closed and os.getpid() == self._owner_pid:
            self._closed = True
            self._coordinator.close()
            if self.launcher:
                self.launcher.cleanup.close()

    @contextlib.contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _await_targets(self) -> Procedure[Targets]:
        while not self._pool.ready():
            self.check_alive()
            yield None
        return self._coordinator.targets()

    def _status(self, core: PoolEntry) -> CoreStatus:
        if core.session and core.state == "ready":
            activity, reason = self._state_sync.activity(core.session)
            return dataclasses.replace(core.status(), activity=activity, reason=reason)
        return core.status()

    def _begin_waiting(self) -> None:
        self.check_open()
        if not self._coordinator.has_work:
            self._recovery.begin()  # a core may have come back while nobody looked


def _check_timeout(timeout: Any) -> None:
    """It is first used while outputs are read, where an error would end every request."""
    if timeout is not None and not (isinstance(timeout, Real) and float(timeout) >= 0):
        raise ConfigError(f"timeout must be a number of seconds, 0 or more, but got {timeout!r}.")
