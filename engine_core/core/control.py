"""Whether the core runs requests: pausing, sleeping, and updating its weights.

The engine steps only while it is awake, not paused, and has every weight. A call that must wait or
that reads files is a generator, which the loop advances between steps. So the core answers other
calls meanwhile, and the watchdog times each piece and not the whole.
"""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Annotated, Any, Protocol

from msgspec import Meta
from msgspec.structs import asdict, replace

from engine_core.core.engine import EngineCore
from engine_core.core.model_host import ModelHost
from engine_core.models.weight_table import some_of
from engine_core.proto.errors import EngineUnavailableError, InvalidRequestError
from engine_core.proto.messages import (
    SLEEP_TAGS,
    Add,
    ControlState,
    Counter,
    PauseMode,
    SleepLevel,
    SleepTag,
    TensorSpec,
)
from engine_core.scheduling.scheduler import OutputsByClient

Waits = Generator[None, None, Any]
Seconds = Annotated[float, Meta(gt=0)]


class Clients(Protocol):
    def deliver(self, outputs: OutputsByClient) -> None: ...

    def abort_all(self) -> None:
        """End every request, and tell its client."""


@dataclass(slots=True)
class _Update:
    owner: bytes
    name: str  # chosen by the owner
    deadline: float
    checkpoint: str | None
    writing: bool = False  # what ran before it is out of the way


class Control:
    def __init__(self, engine: EngineCore, clients: Clients) -> None:
        self._engine, self._clients = engine, clients
        self.state = ControlState()
        self.caller = b""  # the client whose call is being started
        self._update: _Update | None = None
        self._missing: list[str] = []
        self._num_draining = 0
        self._is_waking = False
        self.calls: dict[str, Callable[..., object]] = {
            method.__name__: method
            for method in (
                self.pause,
                self.resume,
                self.sleep,
                self.wake_up,
                self.follow,
                self.get_state,
                self.begin_update,
                self.write_weights,
                self.read_weights,
                self.check_update,
                self.finish_update,
                self.cancel_update,
                self.restore_weights,
                self.collective_rpc,
                self.execute_dummy_batch,
            )
        }

    @property
    def engine_runs(self) -> bool:
        """Whether it has work, and may do it."""
        state, update = self.state, self._update
        stopped = state.paused or state.asleep or self._missing or (update and update.writing)
        return not stopped and self._engine.has_work

    @property
    def holds_requests(self) -> bool:
        """New ones wait, and are judged when that is over."""
        state = self.state
        return not state.asleep and bool(state.paused or self._update or self._num_draining)

    def check_serves(self, add: Add) -> None:
        version = self.state.weights_version
        if self.state.asleep:
            tags = ", ".join(self.state.asleep)
            raise EngineUnavailableError(f"The engine is asleep ({tags}). Call wake_up first.")
        if self._missing:
            raise EngineUnavailableError(
                f"The engine lacks {len(self._missing)} of its weights ({some_of(self._missing)}), "
                "after a sleep at level 2, a failed update or a restart. Call update_weights."
            )
        if version < add.min_weights_version:
            raise EngineUnavailableError(
                f"The core has version {version} of the weights, and version "
                f"{add.min_weights_version} is the newest. It restarted, or missed an update. Call "
                "update_weights with all of them."
            )
        if add.max_weights_version is not None and version > add.max_weights_version:
            raise EngineUnavailableError(
                f"The request began on version {add.max_weights_version} of the weights and lost "
                f"its core, and this one has version {version}. Send it again."
            )

    def forget(self, client: bytes) -> None:
        if self._update and self._update.owner == client:
            self.cancel_update(self._update.name)

    def end_overdue_update(self) -> None:
        if self._update and self._engine.clock() > self._update.deadline:
            self.cancel_update(self._update.name)

    def get_state(self) -> dict[str, Any]:
        return asdict(self.state)

    def pause(self, mode: PauseMode, clear_cache: bool) -> Waits:
        self._change(directed=True)
        yield from self._settle(mode)
        self._change(paused=True)
        if clear_cache:
            self._engine.scheduler.forget_computed()
        return self.get_state()

    def resume(self) -> dict[str, Any]:
        self._change(directed=True, paused=False)
        return self.get_state()

    def sleep(self, level: SleepLevel, mode: PauseMode) -> Waits:
        self._check_sleep(level)
        self._change(directed=True)
        yield from self._settle(mode)
        self._sleep(level)
        return self.get_state()

    def wake_up(self, tags: list[SleepTag] | None) -> Waits:
        self._change(directed=True)
        yield from self._wake(set(SLEEP_TAGS if tags is None else tags))
        return self.get_state()

    def follow(self, paused: bool, asleep: list[SleepTag], dropped: bool) -> Waits:
        """Take the state of the other cores. Any number of clients may ask at once, and what one
        saw of the others never overrules an order to this core."""
        while self._update and not self.state.directed:
            yield
        if not self.state.directed:
            yield from self._settle("wait")
        if self.state.directed:
            return
        self._change(paused=paused)
        if dropped or set(asleep) - {"scheduling", *self.state.asleep}:
            self._sleep(2 if dropped else 1)
        yield from self._wake(set(SLEEP_TAGS) - set(asleep))
        if asleep:
            self._sleep(0)

    def begin_update(
        self,
        name: str,
        source: list[TensorSpec] | str | None,
        newest_version: Counter,
        timeout: Seconds,
    ) -> Waits:
        """It gives the present version, once the requests that the core had have ended."""
        self._check_no_update()
        self._check_awake("weights")
        checkpoint = self._host.begin_update(source, self.state.weights_version < newest_version)
        update = self._update = _Update(
            self.caller, name, self._engine.clock() + timeout, checkpoint
        )
        self._change(updating=True)
        while self._update is update and self.engine_runs:
            yield
        self._open(name, begun=False).writing = True
        self._drain()
        return self.state.weights_version

    def write_weights(self, name: str, tensor: str, first_row: Counter, content: bytes) -> None:
        self._open(name)
        self._host.write(tensor, first_row, content)

    def read_weights(self, name: str) -> Waits:
        while self._open(name) and self._host.read_next():
            yield

    def check_update(self, name: str) -> str | None:
        self._open(name)
        return self._host.digest_after_update()

    def finish_update(self, name: str, version: Counter) -> dict[str, Any]:
        checkpoint, digest = self._open(name).checkpoint, self.check_update(name)
        if version <= self.state.weights_version:
            message = f"version must be above {self.state.weights_version}, but got {version}."
            raise InvalidRequestError(message, "version")
        self._host.finish_update()
        self._change(weights_version=version, weights_digest=digest, checkpoint=checkpoint)
        self.cancel_update(name)
        return self.get_state()

    def cancel_update(self, name: str) -> None:
        if (update := self._update) and update.name == name:
            self._update = None
            self._host.cancel_update()
            if update.writing:
                self._engine.scheduler.forget_computed()
            self._count_missing()
            self._change(updating=False)

    def restore_weights(self, checkpoint: str, version: Counter, digest: str) -> Waits:
        """Catch up with the other cores. Any number of clients may ask at once."""
        while self._is_waking:
            yield
        if self._update or self.state.weights_version >= version:
            return
        self.caller, name = b"", f"restoring {version}"  # it goes on if the client leaves
        try:
            yield from self.begin_update(name, checkpoint, version, float("inf"))
            yield from self.read_weights(name)
            if self.check_update(name) != digest:
                raise InvalidRequestError(f"{checkpoint} has changed since the others read it.")
            self.finish_update(name, version)
        finally:
            self.cancel_update(name)

    def collective_rpc(self, method: str, args: list[Any], kwargs: dict[str, Any]) -> object:
        self._drain()
        self._engine.scheduler.store.flush()
        try:
            return self._host.call_extension(method, args, kwargs)
        finally:
            self._engine.scheduler.store.reset()

    def execute_dummy_batch(self) -> None:
        self._check_awake("weights", "kv_cache")
        self._drain()
        self._engine.run_dummy_batch()

    @property
    def _host(self) -> ModelHost:
        if self._engine.host is None:
            raise InvalidRequestError("This core has no model to act on.")
        return self._engine.host

    def _settle(self, mode: PauseMode) -> Waits:
        """Afterwards no step is in flight, and requests are left only if they are to be kept."""
        self._num_draining += 1
        try:
            while self._is_waking or (mode == "wait" and self.engine_runs):
                yield
        finally:
            self._num_draining -= 1
        self._drain()
        if mode == "abort":
            self._clients.abort_all()

    def _check_sleep(self, level: SleepLevel) -> None:
        if level:
            self._host.check_sleep(level)
            self._check_no_update()

    def _sleep(self, level: SleepLevel) -> None:
        self._check_sleep(level)
        if level:
            self._engine.scheduler.store.flush()
            self._engine.scheduler.forget_computed()
            self._host.sleep(level)
            self._count_missing()
        self._change(asleep=SLEEP_TAGS if level else self.state.asleep or ("scheduling",))

    def _wake(self, wanted: set[SleepTag]) -> Waits:
        """Scheduling wakes with the last of the others."""
        while self._is_waking:
            yield
        asleep = set(self.state.asleep)
        left = asleep - wanted - {"scheduling"}
        if "weights" in asleep & wanted:
            self._host.wake_weights()
            self._is_waking = True
            try:
                yield from self._host.reload_drafts()
            finally:
                self._is_waking = False
        if asleep - {"scheduling"} and not left:  # the pool is made last, whenever it was asked for
            self._host.wake_kv_cache()
        self._change(
            asleep=tuple(tag for tag in SLEEP_TAGS if left and tag in {*left, "scheduling"})
        )

    def _drain(self) -> None:
        while self._engine.has_step_in_flight:
            self._clients.deliver(self._engine.finish_step())

    def _open(self, name: str, *, begun: bool = True) -> _Update:
        if not (self._update and self._update.name == name and self._update.writing == begun):
            raise InvalidRequestError("That update is not open: it has ended, or run out of time.")
        return self._update

    def _check_no_update(self) -> None:
        if self._update:
            raise EngineUnavailableError("The weights are being updated. Wait for that to end.")

    def _check_awake(self, *tags: SleepTag) -> None:
        if set(tags) & set(self.state.asleep):
            message = f"The engine is asleep. Call wake_up(tags={list(tags)}) first."
            raise EngineUnavailableError(message)

    def _count_missing(self) -> None:
        self._missing = self._host.missing()
        self._change(num_missing_weights=len(self._missing))

    def _change(self, **changes: Any) -> None:
        self.state = replace(self.state, **changes)
