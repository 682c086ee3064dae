"""Any number of cores, offered as one that does not die. It joins the pool to the dispatcher.

It waits only where it is told to, so the blocking and the asyncio frontends share it.
"""

import contextlib
import dataclasses
import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from numbers import Real
from typing import Any, Self, TypeVar

from msgspec.structs import replace

from engine_core.client.calls import PendingCall, agreed_adapter
from engine_core.client.control import Controller, Crew, Procedure
from engine_core.client.dispatcher import SUSPECT_AFTER_DEATHS, Dispatcher, Sends
from engine_core.client.member import REACH_SECONDS, CoreStatus, Member
from engine_core.client.outage import Outage
from engine_core.client.pool import Joined, Left, Pool
from engine_core.client.recruiter import Recruiter
from engine_core.client.roster import Place
from engine_core.client.transport import Transport
from engine_core.client.usher import Usher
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
    ControlState,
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
NOTICE_SECONDS = 30.0

MAX_BYTES_PER_TOKEN = 5


class CoreClient:
    def __init__(self, options: PoolConfig, config: EngineConfig | None = None) -> None:
        """With a `config`, it can launch cores of its own."""
        self._options = options
        self._owner_pid = os.getpid()
        self._pool = Pool()
        self._usher = Usher()
        self._recruiter = Recruiter(self._pool, self._usher, options, config)
        self.roster = self._recruiter.roster
        self._dispatcher = Dispatcher()
        self._controller = Controller(self._pool, self._dispatcher.router, self._usher)
        self._outputs: list[tuple[int, EngineCoreOutputs]] = []
        self._states: dict[int, ControlState] = {}  # by rank, as of the last of those outputs
        self._patient_calls: list[PendingCall] = []  # those that are sent again if need be
        self._outage = Outage(self._pool, self.roster, options.recovery_timeout)
        self._closed = False

    @classmethod
    def launch(cls, config: EngineConfig, options: PoolConfig) -> Self:
        client = cls(options, config)
        with client._closed_on_error():
            for joined in [client.add_core() for _ in range(options.data_parallel_size)]:
                client.wait(joined)
        return client

    @classmethod
    def connect(cls, addresses: Sequence[str], timeout: float | None, options: PoolConfig) -> Self:
        """It waits for every core that is given by address, and for one core in any case."""
        _check_timeout(timeout)
        client = cls(options)
        with client._closed_on_error():
            fixed = client._recruiter.follow_names(addresses or [resolve_address(None)])
            for joined in [client.add_core(address, timeout) for address in fixed]:
                client.wait(joined)
            client.await_a_core(timeout)
            # The first that was given sets the context, and not the quickest to answer.
            client._pool.info = client._pool.ready()[0].status().info
        return client

    @classmethod
    def expect(
        cls, addresses: Sequence[str], options: PoolConfig, like: CoreInfo | None = None
    ) -> Self:
        """Like `connect`, but it waits for none of the cores: each is down until it answers.
        They must have the fingerprint of `like`, or else of the first to answer."""
        client = cls(options)
        client._pool.info = like
        client._outage.begin()
        recruiter = client._recruiter
        with client._closed_on_error():
            for address in recruiter.follow_names(addresses):
                recruiter.attach(recruiter.locate(address)).expect()
        return client

    @classmethod
    def over(cls, dial: Callable[[], Transport]) -> Self:
        client = cls(PoolConfig())
        with client._closed_on_error():
            client.wait(client._pool.add("this process", lambda *_: dial()).joined)
        return client

    @property
    def info(self) -> CoreInfo:
        """The first core's. Every other has its fingerprint, though perhaps not its context."""
        assert self._pool.info
        return self._pool.info

    @property
    def options(self) -> PoolConfig:
        """What another client of the same cores needs, to wait for them as long as this does."""
        return replace(self._options, recovery_timeout=self._outage.patience)

    def cores(self) -> list[CoreStatus]:
        return list(map(self._status, self._pool.members.values()))

    @property
    def num_waiting(self) -> int:
        """How many requests are held here, because no core can have them yet."""
        return self._dispatcher.num_waiting

    def places(self) -> list[Place]:
        """For the roster of another client, which then has the same cores under the same ranks."""
        return [Place(each.address, each.keys, each.rank) for each in self._pool.members.values()]

    def add_core(self, address: str | None = None, timeout: float | None = None) -> Future[int]:
        """Attach to a core, or with no address launch one. The future gives its rank."""
        self.check_open()
        _check_timeout(timeout)
        if address is None:
            return self._recruiter.launch(timeout).joined
        return self._recruiter.attach(self._recruiter.locate(address), timeout).joined

    def remove_core(self, rank: int) -> None:
        """Move a core's requests elsewhere, and stop the core if we launched it."""
        self.check_open()
        if rank not in self._pool.members:
            raise ConfigError(
                f"There is no core {rank!r}; the ranks are {list(self._pool.members)}."
            )
        member = self._pool.members[rank]
        if all(each is member or not each.joined.done() for each in self._pool.members.values()):
            raise ConfigError(f"Core {rank} is the last one. Add another first.")
        self._remove(member)
        self._place()

    def add(self, handle: int, request: EngineCoreRequest) -> None:
        """The request's `n` samples take the handles from `handle` up. Its seed is resolved, so
        that it can be resumed."""
        self._begin_waiting()
        pinned = request.data_parallel_rank
        if pinned is not None and pinned not in self._pool.members:
            checks.refuse("data_parallel_rank", f"one of {list(self._pool.members)}", pinned)
        frame = wire.encode(message := Add(handle, request, self._dispatcher.weights_version))
        # A core hangs up on a frame past its limit, and a resumed request is longer.
        limit = MAX_MESSAGE_BYTES - min(
            MAX_BYTES_PER_TOKEN * self.info.max_model_len, MAX_MESSAGE_BYTES // 2
        )
        if len(frame) > limit:
            raise InvalidRequestError(
                f"The request encodes to {len(frame)} bytes; the limit is {limit}."
            )
        self._dispatcher.add(handle, request, self.info.max_model_len)
        self._send(self._dispatcher.place(time.monotonic()), (message, frame))
        if len(self._pool.members) > 1:
            self.ask_for_stats(STALE_REPORT_SECONDS)

    def abort(self, handles: list[int]) -> None:
        """Never raises."""
        if handles and not self._closed:
            self._send(self._dispatcher.abort(handles))
            self._place()

    def rank_of(self, handles: Iterable[int]) -> int | None:
        """Of a core that has one of these requests."""
        entries = filter(None, map(self._dispatcher.entries.get, handles))
        return next((entry.rank for entry in entries if entry.rank is not None), None)

    def ask_for_stats(self, older_than: float = 0) -> None:
        """A core reports only with a client's outputs. This asks those with none for us."""
        now = time.monotonic()
        for member in self._pool.ready():
            if now - member.heard_at >= older_than:
                member.heard_at = now
                self._send([(member.rank, Ping())])

    def call(self, method: str, *args: Any, on_one: bool = False) -> Future[dict[int, Any]]:
        """Start a utility call on every ready core. It gives each result by rank, leaving out a
        core that is lost meanwhile, and fails if that is all of them."""
        self.check_health()
        call = PendingCall(method, args)
        call.send(self._pool.ready()[: 1 if on_one else None])
        return call.future

    def control(self, procedure: Callable[[Crew], Procedure[T]], timeout: float) -> Future[T]:
        """Start a procedure on every ready core."""
        self.check_health()
        return self._controller.run(procedure, timeout)

    def load_adapter(self, path: str) -> Future[AdapterRef]:
        """Have every ready core read it. Like a request, this waits for a core and outlasts one.
        A core that comes later reads it when a request names it."""
        check_takes_adapters(self.info)
        self._begin_waiting()
        call = PendingCall("load_adapter", [path], SUSPECT_AFTER_DEATHS)
        self._patient_calls.append(call)
        self._place_calls()
        return agreed_adapter(path, call.future)

    def unload_adapter(self, adapter: AdapterRef) -> None:
        """Let the cores free it. Nothing depends on their answer."""
        PendingCall("unload_adapter", [adapter.digest]).send(self._pool.ready())

    def wait(self, future: Future[Any]) -> Any:
        """Block for a result. Outputs that arrive meanwhile are kept for `poll`."""
        while not future.done():
            if not self.advance() and not future.done():
                self._pool.selector.select(self.next_timer())
        return future.result()

    def await_a_core(self, timeout: float | None = None) -> None:
        """Block until some core is ready, and now and then log why none is."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        notice_at = time.monotonic() + REACH_SECONDS
        while not self._pool.ready():
            if (now := time.monotonic()) >= deadline:
                self._outage.fail(f"No core was ready in {timeout:g} s.")
            if now >= notice_at:
                logger.warning("Waiting for a core. %s", self._outage.reasons())
                notice_at = now + NOTICE_SECONDS
            if not self.advance():
                timer, left = self.next_timer(), min(deadline, notice_at) - now
                self._pool.selector.select(left if timer is None else min(left, timer))

    def poll(self, block: bool) -> list[tuple[int, EngineCoreOutputs]]:
        """The outputs that have arrived, each with its core's rank. An empty list means that
        nothing more is waiting. It raises as `check_alive` does. It does not block on a paused
        core, since the caller may be keeping out the thread that would resume it."""
        while not self._outputs:
            if not self.advance():
                self.check_alive()
                if not block or self._controller.is_paused(bool(self.num_waiting)):
                    break
                self._pool.selector.select(self.next_timer())
        outputs, self._outputs = self._outputs, []
        return outputs

    def advance(self) -> bool:
        """Read and act without waiting. Return whether anything happened, and so more may have."""
        self.check_open()
        now, stirred = time.monotonic(), self._heed_roster()
        changed = False
        for rank, event in self._pool.advance(now):
            stirred = True
            match event:
                case EngineCoreOutputs():
                    changed |= event.state is not None
                    event.state = self._states[rank] = event.state or self._states[rank]
                    self._dispatcher.received(rank, event, now)
                    self._outputs.append((rank, event))
                case Joined():
                    self._dispatcher.core_joined(rank, event.info, event.state)
                    self._outage.end()
                    self._states[rank], changed = event.state, True
                    if event.is_newcomer:
                        self._usher.greet(rank)
                case Left():
                    self._leave(rank, event.died)
        if changed:
            self._dispatcher.unfit = self._controller.review()
            self._dispatcher.weights_version = self._controller.newest.weights_version
        if stirred:
            self._place()
        if self._time_left_for_stranded(now) <= 0:
            stirred = True
            self._report(self._pool.ready()[0].rank, self._dispatcher.give_up(now - self._patience))
        if self._patient_calls:
            self._place_calls()
        return self._controller.advance(now) or stirred

    def fileno(self) -> int:
        """For an event loop. Poll when it is readable, when `next_timer` is up, and after any
        other call, which may have swallowed the edge that would have made it readable."""
        return self._pool.selector.fileno()  # type: ignore[attr-defined,no-any-return,unused-ignore]

    def next_timer(self) -> float | None:
        now = time.monotonic()
        timers = [self._pool.next_timer(now), self._controller.next_timer(now)]
        if self._anything_waits:
            timers.append(self._outage.next_timer(now))
        if (left := self._time_left_for_stranded(now)) < math.inf:
            timers.append(max(left, 0.001))
        return min((timer for timer in timers if timer is not None), default=None)

    def check_open(self) -> None:
        if self._closed:
            raise EngineDeadError("The engine has been closed.")

    def check_health(self) -> None:
        """Raise `EngineDeadError` unless some core is ready."""
        self.check_open()
        self._outage.check_over()

    def check_serving(self) -> None:
        """Raise unless some core would take a request."""
        self.check_health()
        if all(member.rank in self._dispatcher.unfit for member in self._pool.ready()):
            raise EngineUnavailableError("Every core is asleep, or lacks the newest weights.")

    def check_alive(self) -> None:
        """Raise `EngineDeadError` if requests should no longer wait for a core."""
        self.check_open()
        self._outage.check_bearable()

    def close(self) -> None:
        # A forked child runs our exit handlers too, and must leave its parent's cores alone.
        if not self._closed and os.getpid() == self._owner_pid:
            self._closed = True
            self._pool.close()
            self._controller.advance(time.monotonic())  # every procedure has lost its cores
            self._place_calls()
            self._recruiter.close()

    @property
    def _anything_waits(self) -> bool:
        return bool(self._dispatcher.entries or self._patient_calls)

    @property
    def _patience(self) -> float:
        """A request that is too long for every ready core waits only while another may return."""
        return self._outage.patience if len(self._pool.ready()) < len(self._pool.members) else 0

    def _time_left_for_stranded(self, now: float) -> float:
        since = self._dispatcher.stranded_since
        if since == math.inf or not self._pool.ready():
            return math.inf
        return since - (now - self._patience)

    @contextlib.contextmanager
    def _closed_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _status(self, member: Member) -> CoreStatus:
        status = member.status()
        if member.link and member.state == "ready":
            activity, reason = self._controller.activity(member.link)
            return dataclasses.replace(status, activity=activity, reason=reason)
        return status

    def _heed_roster(self) -> bool:
        leaving, arriving = self.roster.changes(self._pool.members.values())
        for member in leaving:
            logger.info("Core %d on %s is no longer listed.", member.rank, member.address)
            self._remove(member)
        for place in arriving:
            self._recruiter.attach(place).expect()
        return bool(leaving or arriving)

    def _remove(self, member: Member) -> None:
        self._pool.remove(member)
        if member.state == "ready":
            self._leave(member.rank, died=False)

    def _begin_waiting(self) -> None:
        self.check_open()
        if not self._anything_waits:
            self._outage.begin()  # a core may have come back while nobody looked

    def _leave(self, rank: int, died: bool) -> None:
        self._report(rank, self._dispatcher.core_left(rank, died))
        self._outage.begin()

    def _report(self, rank: int, failed: list[EngineCoreOutput]) -> None:
        """Tell the readers of requests that were ended here, as that core would."""
        member = self._pool.members.get(rank)
        stats = (member and member.stats) or SchedulerStats()
        self._outputs.append((rank, EngineCoreOutputs(failed, stats)))

    def _place(self) -> None:
        self._send(self._dispatcher.place(time.monotonic()))

    def _place_calls(self) -> None:
        for call in [each for each in self._patient_calls if each.needs_cores]:
            try:
                self.check_alive()
            except EngineDeadError as error:
                call.future.set_exception(error)
            else:
                if members := self._pool.ready():
                    call.send(members)
        self._patient_calls = [each for each in self._patient_calls if not each.future.done()]

    def _send(self, sends: Sends, encoded: tuple[Add, bytes] | None = None) -> None:
        """`encoded` is a message whose frame has been made already."""
        for rank, message in sends:
            if link := self._pool.members[rank].link:
                frame = encoded and message == encoded[0] and encoded[1]
                link.transport.send(frame or wire.encode(message))


def _check_timeout(timeout: Any) -> None:
    """It is first used while outputs are read, where an error would end every request."""
    if timeout is not None and not (isinstance(timeout, Real) and float(timeout) >= 0):
        raise ConfigError(f"timeout must be a number of seconds, 0 or more, but got {timeout!r}.")
