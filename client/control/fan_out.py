"""Calls that go to several cores at once, and procedures that are made of such calls.

A procedure is a generator. It makes calls through its `Targets`, yields each `FanOutCall` that it
wants to wait for, and is sent that call's results or has its error thrown in. It never blocks, so
the blocking and the asyncio frontends run the same procedures. For example:

    def is_paused(targets):
        states = yield targets.call("get_state")
        return any(state["paused"] for state in states.values())
"""

import math
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import msgspec

from engine_core.client.routing import Router
from engine_core.client.session import Session
from engine_core.proto import wire
from engine_core.proto.errors import (
    ControlError,
    ControlTimeoutError,
    EngineDeadError,
    EngineError,
    InvalidRequestError,
)
from engine_core.proto.limits import MAX_MESSAGE_BYTES
from engine_core.proto.messages import Call, Reply

T = TypeVar("T")
Procedure = Generator["FanOutCall | None", dict[int, Any], T]
"""One that yields None is run again after the client's next event."""


class FanOutCall:
    """One call to several cores. A core that is lost meanwhile has no outcome."""

    def __init__(self, method: str, sessions: dict[int, Session], args: list[Any]) -> None:
        self.method, self.awaited = method, set(sessions)
        self.outcomes: dict[int, Any] = {}  # by rank: a result, or an error
        for rank, session in sessions.items():
            session.call(method, args, partial(self._on_reply, rank))

    def results(self) -> dict[int, Any]:
        outcomes = dict(sorted(self.outcomes.items()))
        errors = {rank: each for rank, each in outcomes.items() if isinstance(each, EngineError)}
        if not outcomes:
            raise EngineDeadError(f"Every core was lost before it answered {self.method}.")
        if len(errors) == len(outcomes):
            raise next(iter(errors.values()))
        if errors:
            causes = " ".join(f"Core {rank}: {error}" for rank, error in errors.items())
            raise ControlError(f"{self.method} failed on some of the cores. {causes}", outcomes)
        return outcomes

    def _on_reply(self, rank: int, reply: Reply | None) -> None:
        self.awaited.remove(rank)
        if reply:
            self.outcomes[rank] = wire.to_error(reply.failure) if reply.failure else reply.result


@dataclass(frozen=True)
class Targets:
    """The cores that were ready when a procedure began."""

    sessions: dict[int, Session]
    router: Router
    abort_waiting: Callable[[], None]  # ends the requests that were waiting in the client then
    newest_version: int  # of the weights
    timeout: float

    def call(self, method: str, *args: Any) -> FanOutCall:
        sessions = {rank: each for rank, each in self.sessions.items() if not each.closed}
        return FanOutCall(method, sessions, list(args))


@dataclass
class _Run:
    procedure: Procedure[Any]
    future: Future[Any]
    timeout: float
    deadline: float
    call: FanOutCall | None = None  # that it is waiting for


class Procedures:
    """The procedures that are under way."""

    def __init__(self) -> None:
        self._runs: list[_Run] = []

    def __len__(self) -> int:
        return len(self._runs)

    def start(self, procedure: Procedure[T], timeout: float = math.inf) -> Future[T]:
        """Cancelling the future ends the procedure, though not a call that it has made."""
        self._runs.append(run := _Run(procedure, Future(), timeout, time.monotonic() + timeout))
        self.advance(time.monotonic())
        return run.future

    def advance(self, now: float) -> bool:
        """Return whether any procedure moved."""
        moved = [_advance(run, now) for run in self._runs]
        self._runs = [run for run in self._runs if not run.future.done()]
        return any(moved)

    def next_timer(self, now: float) -> float | None:
        deadline = min((run.deadline for run in self._runs), default=math.inf)
        return max(deadline - now, 0.001) if deadline < math.inf else None


def _advance(run: _Run, now: float) -> bool:
    moved = False
    try:
        while not run.future.cancelled():
            if run.call and run.call.awaited:
                if now < run.deadline:
                    return moved
                raise _overdue(run.call, run.timeout)
            try:
                results = run.call and run.call.results()
            except EngineError as error:
                run.call = run.procedure.throw(error)
            else:
                run.call = run.procedure.send(results)  # type: ignore[arg-type]
            if run.call is None:
                return moved
            moved = True
    except StopIteration as stop:
        run.future.set_result(stop.value)
    except Exception as error:  # the caller's own tensors may raise anything
        run.future.set_exception(error)
    run.procedure.close()
    return True


def _overdue(late: FanOutCall, timeout: float) -> ControlTimeoutError:
    message = (
        f"The cores {sorted(late.awaited)} did not answer {late.method} within {timeout:g} s "
        "(timeout). A core may be waiting for its requests to end."
    )
    return ControlTimeoutError(message, dict(late.outcomes))


def check_sendable(name: str, value: object) -> None:
    """Refuse a caller's argument that could not cross the socket."""
    try:
        size = len(wire.encode(Call(0, "", [value])))
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.EncodeError) as error:
        raise InvalidRequestError(f"{name} must be plain data: {error}.", name) from None
    if size > (limit := MAX_MESSAGE_BYTES // 4):
        raise InvalidRequestError(f"{name} encodes to {size} bytes; the limit is {limit}.", name)
