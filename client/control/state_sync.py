"""Brings a core that restarts or joins late into the state of the other cores.

There are two things to copy. The *run state* says whether the cores are paused or asleep: a new
core is told to `follow` the others, and does so until it gets an order of its own. The *weights*
may have been updated: a new core is told to read the checkpoint that the others read.

Any number of clients may do this at once. No other core is ever changed, so a core that was put to
sleep by itself leaves the rest serving.
"""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Literal, NamedTuple

from engine_core.client.session import Session
from engine_core.proto.messages import SLEEP_TAGS, ControlState, Reply, SleepTag

logger = logging.getLogger(__name__)

Activity = Literal["serving", "paused", "asleep", "updating", "stale"]
"""What a ready core is doing. A "stale" one lacks the newest weights, or some of them."""


class RunState(NamedTuple):
    """The arguments of a core's `follow`."""

    paused: bool = False
    asleep: tuple[SleepTag, ...] = ()
    dropped: bool = False  # the weights, as at level 2


SERVING = RunState()


class StateSync:
    def __init__(self) -> None:
        self.run_state = SERVING  # of the other cores, as last known. Supervisors' threads read it.
        self.newest = ControlState()  # that of a core with the newest weights ever seen
        self._seen: dict[int, RunState] = {}  # of each of the other cores, by rank
        self._told: dict[int, RunState | None] = {}  # last, to each that restarted or came late
        self._arrivals: set[int] = set()

    def core_arrived(self, rank: int) -> None:
        """Note a core that has restarted, or that joined after some core had served."""
        self._told[rank] = None
        self._arrivals.add(rank)

    def settle(self) -> None:
        """Call it when no control call is under way. Until then a new core follows the others even
        if it is serving, because a pause or a sleep that it missed may be about to take effect."""
        self._arrivals.clear()

    def review(self, sessions: Mapping[int, Session]) -> None:
        """Tell new cores to copy the others' state. Call it with the ready cores, whenever one has
        joined or changed its state."""
        self._copy_run_state(sessions)
        for session in sessions.values():
            if session.state.weights_version > self.newest.weights_version:
                self.newest = session.state
        for rank, session in sessions.items():
            self._restore_weights(rank, session)

    def would_refuse(self, state: ControlState) -> bool:
        """Whether a core in that state refuses new requests."""
        return state.is_resting or state.weights_version != self.newest.weights_version

    def activity(self, session: Session) -> tuple[Activity, str | None]:
        """What a ready core is doing, and why that is not serving."""
        state, newest = session.state, self.newest.weights_version
        if state.asleep:
            return "asleep", f"it is asleep ({', '.join(state.asleep)}) until wake_up"
        if state.updating:
            return "updating", "its weights are being updated, and new requests wait"
        if missing := state.num_missing_weights:
            return "stale", f"it lacks {missing} of its weights until update_weights"
        if state.weights_version < newest:
            versions = f"version {state.weights_version} of the weights, and the newest is {newest}"
            why = session.catch_up_failure
            failure = f" (it could not catch up: {why})" if why else ""
            return "stale", f"it has {versions}{failure}. Call update_weights with all of them"
        if state.paused:
            return "paused", "it is paused, and requests wait for resume_generation"
        return "serving", None

    def _copy_run_state(self, sessions: Mapping[int, Session]) -> None:
        self._told = {
            rank: told
            for rank, told in self._told.items()
            if rank in sessions and not sessions[rank].state.directed
        }
        states = {rank: _run_state_of(session.state) for rank, session in sessions.items()}
        followers = {
            rank
            for rank, told in self._told.items()
            if rank in self._arrivals or {states[rank], told or SERVING} != {SERVING}
        }
        others = {rank: state for rank, state in states.items() if rank not in followers}
        if others.items() - self._seen.items():  # losing a core changes nothing
            self.run_state = _in_common(list(others.values()))
        self._seen = others
        for rank in followers:
            if (self._told[rank] or states[rank]) != self.run_state:
                self._told[rank] = self.run_state
                sessions[rank].call("follow", list(self.run_state), partial(_on_followed, rank))

    def _restore_weights(self, rank: int, session: Session) -> None:
        """Tell a core with old weights to read the newest checkpoint. It holds new requests back
        while it reads, so they may be sent at once."""
        newest, state = self.newest, session.state
        version = newest.weights_version
        if state.updating or "weights" in state.asleep + (self._told.get(rank) or SERVING).asleep:
            return
        if max(state.weights_version, session.told_version) >= version:
            return
        session.told_version, session.catch_up_failure = version, None
        if newest.checkpoint:
            arguments = [newest.checkpoint, version, newest.weights_digest]
            session.call("restore_weights", arguments, partial(_on_restored, rank, session))
        else:
            logger.warning("Core %d has older weights, and waits for a whole update.", rank)


def _run_state_of(state: ControlState) -> RunState:
    dropped = "weights" in state.asleep and state.num_missing_weights > 0
    return RunState(state.paused, state.asleep, dropped)


def _in_common(states: list[RunState]) -> RunState:
    asleep = tuple(tag for tag in SLEEP_TAGS if all(tag in each.asleep for each in states))
    paused, dropped = all(each.paused for each in states), all(each.dropped for each in states)
    return RunState(paused, asleep, dropped)


def _on_followed(rank: int, reply: Reply | None) -> None:
    if reply and reply.failure:
        logger.warning("Core %d could not follow the others: %s", rank, reply.failure.message)


def _on_restored(rank: int, session: Session, reply: Reply | None) -> None:
    if reply and reply.failure:
        session.catch_up_failure = reply.failure.message.rstrip(".")
        logger.warning("Core %d could not catch up: %s", rank, reply.failure.message)
