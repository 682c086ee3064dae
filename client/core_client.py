"""Any number of cores, offered to a frontend as one that does not die.

The client joins three parts that do the work. The pool keeps the connections, the dispatcher
decides which core has each request, and the state sync keeps restarted cores in step. Nothing here
blocks but `wait`, `await_a_core` and `poll`, so the blocking and the asyncio frontends share it.

If the model takes turns in memory with others, a `Tenant` holds it for requests and calls, which
wait while it is away. The frontend need not know.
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
from engine_core.client.control.fan_out import FanOutCall, Procedure, Procedures, Targets
from engine_core.client.control.state_sync import RunState, StateSync
from engine_core.client.discovery import AddressBook, CoreAddress, locate
from engine_core.client.dispatcher import Dispatcher, Sends
from engine_core.client.launch.launcher import Launcher
from engine_core.client.pool import CoreStatus, Joined, Left, Pool, PoolEntry, RecoveryTimer
from engine_core.client.residency.link import Link, Residence
from engine_core.client.residency.tenant import Tenant
from engine_core.proto import checks, wire
from engine_core.proto.address import resolve_address
from engine_core.proto.config import EngineConfig, PoolConfig
from engine_core.proto.errors import (
    ConfigError,
    EngineDeadError,
    EngineUnavailableError,
    InvalidRequestError,
)
from engine_core.proto.limits import MAX_MESSAGE_BYTES
from engine_core.proto.messages import (
    AdapterRef,
    Add,
    CoreInfo,
    EngineCoreOutput,
    EngineCoreOutputs,
    EngineCoreRequest,
    Ping,
    SchedulerStats,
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
        self._procedures = Procedures()
        self.launcher = config and Launcher(config, options, self._state_sync)
        troubles = self.address_book.troubles
        self._recovery = RecoveryTimer(self._pool, options.recovery_timeout, troubles)
        self._outputs: list[tuple[int, EngineCoreOutputs]] = []
        self._tenant: Tenant | None = None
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
        parts = self._pool, self._dispatcher, self._state_sync, self._recovery
        self._tenant = Tenant(Link(line), *parts)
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
        if address is not None and self._tenant:
            raise ConfigError("This model is loaded on demand, so it uses only its own cores.")
        if address is not None:
            located = locate(address, self._options.secret_file)
            return self._pool.add(*located, timeout=timeout).joined
        if not self.launcher:
            raise ConfigError("This frontend launched no core, so add_core needs an address.")
        if not self._tenant:
            return self._launch_core()

        def procedure() -> Procedure[int]:
            joined = self._launch_core()
            while not joined.done():
                yield None
            return joined.result()

        added = self._procedures.start(self._holding(procedure))
        if not added.done():  # the model must be held until the core has started
            added.set_running_or_notify_cancel()
        return added

    def remove_core(self, rank: int) -> None:
        """Move a core's requests elsewhere, and stop the core if we launched it."""
        self.check_open()
        cores = self._pool.cores
        if rank not in cores:
            raise ConfigError(f"There is no core {rank!r}; the ranks are {list(cores)}.")
        if all(each.rank == rank or not each.joined.done() for each in cores.values()):
            raise ConfigError(f"Core {rank} is the last one. Add another first.")
        self._remove(cores[rank])
        self._place()

    def ask_for_stats(self, older_than: float = 0) -> None:
        """Ping the cores whose last report is at least `older_than` seconds old. Unasked, a core
        reports its load only along with this client's outputs."""
        now = time.monotonic()
        for core in self._pool.ready():
            if now - core.heard_at >= older_than:
                core.heard_at = now
                self._send([(core.rank, Ping())])

    # Requests

    def add(self, handle: int, request: EngineCoreRequest) -> None:
        """The request's `n` samples take the handles from `handle` up. It must have a seed, so
        that it can be resumed."""
        self._begin_waiting()
        self._check_worth_loading()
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
        self._dispatcher.add(handle, request, self.info.max_model_len, held=bool(self._tenant))
        self._tell_keeper()
        self._send(self._dispatcher.place(time.monotonic()), (message, frame))
        if len(self._pool.cores) > 1:
            self.ask_for_stats(STALE_REPORT_SECONDS)

    def abort(self, handles: list[int]) -> None:
        """End these requests, wherever they are. It never raises."""
        if handles and not self._closed:
            self._send(self._dispatcher.abort(handles))
            self._place()
            self._tell_keeper()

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
        return self.wait(self._procedures.start(self._holding(procedure)))

    def model_files(self) -> dict[str, bytes]:
        """The tokenizer and the like. The first call blocks."""
        if self._files is None:
            self._files = self.ask("get_model_files")
        return self._files

    def control(self, procedure: Callable[[Targets], Procedure[T]], timeout: float) -> Future[T]:
        """Start a procedure on every ready core."""
        self.check_health()
        held = self._holding(lambda: procedure(self._targets(timeout)), timeout)
        return self._procedures.start(held, timeout)

    def load_adapter(self, path: str) -> Future[AdapterRef]:
        """Have every ready core read it. Like a request, this waits for a core and outlasts one.
        A core that comes later reads the adapter when a request names it."""
        check_takes_adapters(self.info)
        self._begin_waiting()
        read = self._holding(lambda: weights.load_adapter(self._await_targets, path))
        loaded = self._procedures.start(read)
        if not loaded.done():  # several requests may wait for it, so none may cancel it
            loaded.set_running_or_notify_cancel()
        return loaded

    def unload_adapter(self, adapter: AdapterRef) -> None:
        """Let the cores free it. Nothing depends on their answer."""
        self._targets().call("unload_adapter", adapter.digest)

    # Reading and waiting

    def advance(self) -> bool:
        """Read the sockets and act on what came, without waiting. Return whether anything happened;
        if so, call it again."""
        self.check_open()
        now, stirred = time.monotonic(), self._follow_address_book()
        stirred |= bool(self._tenant and self._tenant.read(now))
        changed = False
        for rank, event in self._pool.advance(now):
            stirred = True
            match event:
                case EngineCoreOutputs():
                    changed |= event.state is not None
                    self._dispatcher.received(rank, event, now)
                    self._outputs.append((rank, event))
                case Joined():
                    changed = True
                    self._dispatcher.core_joined(rank, event.info, event.state)
                    self._recovery.end()
                    if event.is_newcomer:
                        self._state_sync.core_arrived(rank)
                case Left():
                    self._leave(rank, event.died)
        if changed:
            self._review_states()
        if self._tenant and stirred and (refused := self._tenant.admit()):
            self._report(next(iter(self._pool.cores), 0), refused)
        if stirred:
            self._place()
        if self._recovery.time_left_since(self._dispatcher.stranded_since, now) <= 0:
            stirred = True
            failed = self._dispatcher.give_up(now - self._recovery.timeout_for_missing)
            self._report(self._pool.ready()[0].rank, failed)
        stirred |= self._procedures.advance(now)
        if not self._procedures:
            self._state_sync.settle()
        self._tell_keeper()
        return stirred

    def poll(self, block: bool) -> list[tuple[int, EngineCoreOutputs]]:
        """The outputs that have arrived, each with its core's rank. An empty list means that
        nothing more is waiting. It raises as `check_alive` does. It does not block on a paused
        core, since the caller may be keeping out the thread that would resume it."""
        while not self._outputs:
            if not self.advance():
                self.check_alive()
                if not block or self._dispatcher.is_paused:
                    break
                self._pool.selector.select(self.next_timer())
        outputs, self._outputs = self._outputs, []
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
        now = time.monotonic()
        timers = [self._pool.next_timer(now), self._procedures.next_timer(now)]
        if self._anything_waits:
            timers.append(self._recovery.next_timer(now, self._dispatcher.stranded_since))
        return min((timer for timer in timers if timer is not None), default=None)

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
        self._check_worth_loading()
        unfit = [core.rank in self._dispatcher.unfit for core in self._pool.ready()]
        if unfit and all(unfit):
            raise EngineUnavailableError("Every core is asleep, or lacks the newest weights.")

    def close(self) -> None:
        # A forked child runs our exit handlers too, and must leave its parent's cores alone.
        if not self._closed and os.getpid() == self._owner_pid:
            self._closed = True
            self._pool.close()
            if self._tenant:
                self._tenant.close()
            self._procedures.advance(time.monotonic())  # each has lost its cores, and ends
            self.address_book.close()
            if self.launcher:
                self.launcher.cleanup.close()

    @property
    def _anything_waits(self) -> bool:
        return bool(self._dispatcher.entries or self._procedures)

    @contextlib.contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _check_worth_loading(self) -> None:
        """Its new cores would go to sleep, and refuse the request that they were loaded for."""
        if self.residence == "unloaded" and self.run_state.asleep:
            raise EngineUnavailableError("The model is asleep until wake_up.")

    def _launch_core(self) -> Future[int]:
        assert self.launcher
        supervisor = self.launcher.launch()
        return self._pool.add(supervisor.address, supervisor.keys, supervisor=supervisor).joined

    def _holding(
        self, start: Callable[[], Procedure[T]], timeout: float = math.inf
    ) -> Procedure[T]:
        return self._tenant.holding(start, timeout) if self._tenant else start()

    def _tell_keeper(self) -> None:
        if self._tenant:
            self._tenant.tell_keeper()

    def _targets(self, timeout: float = math.inf) -> Targets:
        version = self._state_sync.newest.weights_version
        return Targets(self._pool.sessions(), self._dispatcher.router, version, timeout)

    def _await_targets(self) -> Procedure[Targets]:
        while not self._pool.ready():
            self.check_alive()
            yield None
        return self._targets()

    def _status(self, core: PoolEntry) -> CoreStatus:
        if core.session and core.state == "ready":
            activity, reason = self._state_sync.activity(core.session)
            return dataclasses.replace(core.status(), activity=activity, reason=reason)
        return core.status()

    def _review_states(self) -> None:
        sync, dispatcher, sessions = self._state_sync, self._dispatcher, self._pool.sessions()
        sync.review(sessions)
        dispatcher.unfit = {r for r, each in sessions.items() if sync.would_refuse(each.state)}
        if sync.newest.weights_version > dispatcher.weights_version:
            dispatcher.weights_version = sync.newest.weights_version
            dispatcher.router.forget_prefixes()

    def _follow_address_book(self) -> bool:
        leaving, arriving = self.address_book.changes(self._pool.cores.values())
        for core in leaving:
            logger.info("%s is no longer listed.", self._pool.label(core))
            self._remove(core)
        for listed in arriving:
            self._pool.add(*listed).expect()
        return bool(leaving or arriving)

    def _remove(self, core: PoolEntry) -> None:
        self._pool.remove(core)
        if core.state == "ready":
            self._leave(core.rank, died=False)

    def _leave(self, rank: int, died: bool) -> None:
        self._report(rank, self._dispatcher.core_left(rank, died))
        self._recovery.begin()

    def _begin_waiting(self) -> None:
        self.check_open()
        if not self._anything_waits:
            self._recovery.begin()  # a core may have come back while nobody looked

    def _report(self, rank: int, failed: list[EngineCoreOutput]) -> None:
        """Tell the readers of requests that were ended here, as that core would."""
        core = self._pool.cores.get(rank)
        stats = (core and core.stats) or SchedulerStats()
        self._outputs.append((rank, EngineCoreOutputs(failed, stats)))

    def _place(self) -> None:
        self._send(self._dispatcher.place(time.monotonic()))

    def _send(self, sends: Sends, encoded: tuple[Add, bytes] | None = None) -> None:
        """`encoded` is a message whose frame has been made already."""
        for rank, message in sends:
            if session := self._pool.cores[rank].session:
                frame = encoded and message == encoded[0] and encoded[1]
                session.transport.send(frame or wire.encode(message))


def _check_timeout(timeout: Any) -> None:
    """It is first used while outputs are read, where an error would end every request."""
    if timeout is not None and not (isinstance(timeout, Real) and float(timeout) >= 0):
        raise ConfigError(f"timeout must be a number of seconds, 0 or more, but got {timeout!r}.")
