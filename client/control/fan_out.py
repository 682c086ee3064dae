"""Runs procedures that control every core, and brings a core that is behind up to date.

A procedure is a generator. It makes calls through a `Crew`, yields each `Round` that it wants to
wait for, and is sent that round's results. It never blocks, so every frontend can share it.
"""

import logging
import time
from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import msgspec

from engine_core.client.link import Link
from engine_core.client.member import Activity
from engine_core.client.pool import Pool
from engine_core.client.routing import Router
from engine_core.client.usher import Usher
from engine_core.proto import wire
from engine_core.proto.errors import (
    ControlError,
    ControlTimeoutError,
    EngineDeadError,
    EngineError,
    InvalidRequestError,
)
from engine_core.proto.limits import MAX_MESSAGE_BYTES
from engine_core.proto.messages import Call, ControlState, Reply

logger = logging.getLogger(__name__)

T = TypeVar("T")
Procedure = Generator["Round", dict[int, Any], T]


class Round:
    """One call to several cores. A core that is lost meanwhile has no outcome."""

    def __init__(self, method: str, links: dict[int, Link], args: list[Any]) -> None:
        self.method, self.awaited = method, set(links)
        self.outcomes: dict[int, Any] = {}  # by rank: a result, or an error
        for rank, link in links.items():
            link.call(method, args, partial(self._on_reply, rank))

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
class Crew:
    """The cores that were ready when a procedure began."""

    links: dict[int, Link]
    router: Router
    newest_version: int  # of the weights
    timeout: float

    def call(self, method: str, *args: Any) -> Round:
        links = {rank: link for rank, link in self.links.items() if not link.closed}
        return Round(method, links, list(args))


@dataclass
class _Run:
    procedure: Procedure[Any]
    future: Future[Any]
    timeout: float
    deadline: float
    round: Round | None = None


class Controller:
    def __init__(self, pool: Pool, router: Router, usher: Usher) -> None:
        self.newest = ControlState()  # that of a core with the newest weights ever seen
        self._pool, self._router, self._usher = pool, router, usher
        self._runs: list[_Run] = []

    def run(self, procedure: Callable[[Crew], Procedure[T]], timeout: float) -> Future[T]:
        """Cancelling the future ends the procedure, though not a call that it has made."""
        begun = procedure(Crew(self._links(), self._router, self.newest.weights_version, timeout))
        self._runs.append(run := _Run(begun, Future(), timeout, time.monotonic() + timeout))
        self.advance(time.monotonic())
        return run.future

    def advance(self, now: float) -> bool:
        """Return whether any procedure moved."""
        moved = [self._advance(run, now) for run in self._runs]
        self._runs = [run for run in self._runs if not run.future.done()]
        if not self._runs:
            self._usher.settle()
        return any(moved)

    def is_paused(self, some_wait: bool) -> bool:
        """Whether a core may keep requests of ours waiting without end: its own, or with
        `some_wait`, those that no core has yet."""
        links = self._links().items()
        states = (link.state for r, link in links if some_wait or self._router.num_requests(r))
        return any(each.paused or each.asleep or each.num_missing_weights for each in states)

    def next_timer(self, now: float) -> float | None:
        return min((max(run.deadline - now, 0.001) for run in self._runs), default=None)

    def review(self) -> set[int]:
        """Call it when a core's state has changed. Return the ranks that would refuse requests."""
        links = self._links()
        self._usher.review(links)
        for link in links.values():
            if link.state.weights_version > self.newest.weights_version:
                self.newest = link.state
                self._router.forget_prefixes()
        for rank, link in links.items():
            self._restore(rank, link)
        return {rank for rank, link in links.items() if not self._is_fit(link.state)}

    def activity(self, link: Link) -> tuple[Activity, str | None]:
        """What a ready core is doing, and why that is not serving."""
        state, newest = link.state, self.newest.weights_version
        if state.asleep:
            return "asleep", f"it is asleep ({', '.join(state.asleep)}) until wake_up"
        if state.updating:
            return "updating", "its weights are being updated, and new requests wait"
        if missing := state.num_missing_weights:
            return "stale", f"it lacks {missing} of its weights until update_weights"
        if state.weights_version < newest:
            versions = f"version {state.weights_version} of the weights, and the newest is {newest}"
            failure = f" (it could not catch up: {why})" if (why := link.catch_up_failure) else ""
            return "stale", f"it has {versions}{failure}. Call update_weights with all of them"
        if state.paused:
            return "paused", "it is paused, and requests wait for resume_generation"
        return "serving", None

    def _links(self) -> dict[int, Link]:
        return {member.rank: member.link for member in self._pool.ready() if member.link}

    def _is_fit(self, state: ControlState) -> bool:
        current = state.weights_version == self.newest.weights_version
        return current and not (state.asleep or state.num_missing_weights)

    def _restore(self, rank: int, link: Link) -> None:
        """The core holds new requests back while it reads, so they may follow at once."""
        newest, state = self.newest, link.state
        version = newest.weights_version
        if state.updating or "weights" in state.asleep or self._usher.weights_will_sleep(rank):
            return
        if max(state.weights_version, link.told_version) >= version:
            return
        link.told_version, link.catch_up_failure = version, None

        def report(reply: Reply | None) -> None:
            if reply and reply.failure:
                link.catch_up_failure = reply.failure.message.rstrip(".")
                logger.warning("Core %d could not catch up: %s", rank, reply.failure.message)

        if newest.checkpoint:
            arguments = [newest.checkpoint, version, newest.weights_digest]
            link.call("restore_weights", arguments, report)
        else:
            logger.warning("Core %d has older weights, and waits for a whole update.", rank)

    def _advance(self, run: _Run, now: float) -> bool:
        moved = False
        try:
            while not run.future.cancelled():
                if run.round and run.round.awaited:
                    if now < run.deadline:
                        return moved
                    raise _overdue(run.round, run.timeout)
                results, moved = run.round and run.round.results(), True
                run.round = run.procedure.send(results)  # type: ignore[arg-type]
        except StopIteration as stop:
            run.future.set_result(stop.value)
        except Exception as error:  # the caller's own tensors may raise anything
            run.future.set_exception(error)
        run.procedure.close()
        return True


def check_sendable(name: str, value: object) -> None:
    try:
        size = len(wire.encode(Call(0, "", [value])))
    except (TypeError, ValueError, OverflowError, RecursionError, msgspec.EncodeError) as error:
        raise InvalidRequestError(f"{name} must be plain data: {error}.", name) from None
    if size > (limit := MAX_MESSAGE_BYTES // 4):
        raise InvalidRequestError(f"{name} encodes to {size} bytes; the limit is {limit}.", name)


def _overdue(late: Round, timeout: float) -> ControlTimeoutError:
    message = (
        f"The cores {sorted(late.awaited)} did not answer {late.method} within {timeout:g} s "
        "(timeout). A core may be waiting for its requests to end."
    )
    return ControlTimeoutError(message, dict(late.outcomes))
