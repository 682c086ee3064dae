"""Which core has each request, and what becomes of it when that core goes. No I/O and no clock.

A request that kills cores gives no token between their deaths. Nor does one that only waited
beside it, so such requests are told apart in two stages, and a token clears them at either:

- After two deaths they are *on probation*: each core gets one at a time, beside its other work.
- After three they are *suspects*: each runs alone on a core, and fails if that core dies too.
"""

import math
from dataclasses import dataclass

from engine_core.client.request_entry import RequestEntry, runs_of_samples
from engine_core.client.routing import Router
from engine_core.proto.messages import (
    Abort,
    Add,
    ControlState,
    CoreInfo,
    EngineCoreOutput,
    EngineCoreOutputs,
    EngineCoreRequest,
    Failure,
    Message,
    Ping,
)

PROBATION_AFTER_DEATHS = 2
SUSPECT_AFTER_DEATHS = 3

Sends = list[tuple[int, Message]]
"""Messages to send, each with the rank of its core."""


@dataclass(slots=True)
class _Trial:
    """A core that is set aside to run suspects alone. Before it gets one, it must finish this
    client's other requests and answer a ping."""

    rank: int
    pinged: bool = False
    heard: bool = False
    suspect: RequestEntry | None = None  # that it is running, until that one's first token


class Dispatcher:
    def __init__(self) -> None:
        self.router = Router()
        self.entries: dict[int, RequestEntry] = {}  # by handle, in order of arrival
        self.weights_version = 0  # the newest; no request may run on an older one
        self.unfit: set[int] = set()  # asleep or behind: they get a request only to refuse it
        self._states: dict[int, ControlState] = {}  # by rank

        # An entry that no core has is in one of these: held, or else by its deaths.
        self.held: dict[int, RequestEntry] = {}
        self._homeless: dict[int, RequestEntry] = {}
        self._on_probation: dict[int, RequestEntry] = {}
        self._suspects: dict[int, RequestEntry] = {}
        self._probationers: dict[int, RequestEntry] = {}  # by the rank that has it
        self._trial: _Trial | None = None
        self._stranded: dict[int, float] = {}  # by handle: since when no core could hold it

    @property
    def num_waiting(self) -> int:
        return sum(map(len, self._queues))

    @property
    def is_paused(self) -> bool:
        """Whether a request may be waiting for a core to be resumed, woken or given weights."""
        return any(
            state.is_stopped and (self.num_waiting or self.router.num_requests(rank))
            for rank, state in self._states.items()
        )

    @property
    def stranded_since(self) -> float:
        """Since when some request has fitted no ready core. Infinity if none is stranded."""
        return min(self._stranded.values(), default=math.inf)

    def waiting_handles(self) -> list[int]:
        return [handle for queue in self._queues for handle in queue]

    def add(
        self, handle: int, request: EngineCoreRequest, max_model_len: int, held: bool = False
    ) -> None:
        """Queue a request until the next `place`, or if it is `held`, until `admit_held`. Its `n`
        samples take the handles from `handle` up."""
        for own, sample in enumerate(request.samples(), handle):
            entry = self.entries[own] = RequestEntry(own, handle, sample, max_model_len, held=held)
            self._queue_of(entry)[own] = entry

    def hold_all(self) -> None:
        """Call it only when no core is left."""
        for queue in self._homeless, self._on_probation, self._suspects:
            for entry in queue.values():
                entry.held = True
            self.held |= queue
            queue.clear()
        self._stranded.clear()

    def admit_held(self) -> None:
        for handle in sorted(self.held):  # the oldest first
            entry = self.held.pop(handle)
            entry.held = False
            self._queue_of(entry)[handle] = entry

    def abort(self, handles: list[int]) -> Sends:
        by_rank: dict[int, list[int]] = {}
        for entry in filter(None, map(self.entries.get, handles)):
            if entry.rank is not None:
                by_rank.setdefault(entry.rank, []).append(entry.handle)
            self._end(entry)
        return [(rank, Abort(own)) for rank, own in by_rank.items()]

    def place(self, now: float) -> Sends:
        """Find cores for the requests that have none. Call it after any other change."""
        if not self.router.ranks:
            return []
        sends = self._try_suspect(now) + self._try_probationers(now)
        for run in runs_of_samples(list(self._homeless.values())):
            if ranks := self._open_ranks(run[0], now):
                most = min(self.router.info(rank).max_n for rank in ranks)
                size = min(math.ceil(len(run) / len(ranks)), most)
                parts = (run[at : at + size] for at in range(0, len(run), size))
                sends += [self._send(part, ranks, now) for part in parts]
        return sends

    def give_up(self, stranded_before: float) -> list[EngineCoreOutput]:
        """Fail the requests that have fitted no ready core since `stranded_before`."""
        longest = max(self.router.info(rank).max_model_len for rank in self.router.ranks)
        overdue = [self.entries[h] for h, at in self._stranded.items() if at <= stranded_before]
        for entry in overdue:
            self._end(entry)
        return [each.last_output(each.why_stranded(longest)) for each in overdue]

    def core_joined(self, rank: int, info: CoreInfo, state: ControlState | None = None) -> None:
        self.router.add_core(rank, info)
        self._states[rank] = state or ControlState()
        self._stranded = {
            handle: since
            for handle, since in self._stranded.items()
            if not self.entries[handle].fits(info)
        }

    def core_left(self, rank: int, died: bool) -> list[EngineCoreOutput]:
        """Queue a lost core's requests again. If it died while running a suspect, that request
        fails instead, and its last output is returned."""
        kept = self._states.pop(rank).is_stopped  # it ran nothing, and might have got new weights
        failed = []
        for entry in [each for each in self.entries.values() if each.rank == rank]:
            if died and not kept and entry.deaths >= SUSPECT_AFTER_DEATHS:
                self._end(entry)
                failed.append(entry.last_output(_verdict(entry)))
                continue
            entry.deaths += died and not kept
            entry.weights_version = None if kept else entry.weights_version
            self._displace(entry)
        self._homeless = dict(sorted(self._homeless.items()))  # the oldest first
        self.router.remove_core(rank)
        if self._trial and self._trial.rank == rank:
            self._trial = None
        return failed

    def received(self, rank: int, message: EngineCoreOutputs, now: float) -> None:
        """Record a core's message, and edit it for the frontend: outputs that only make a request
        move are hidden, and `state` is always filled in."""
        before = self._states[rank]
        state = message.state = self._states[rank] = message.state or before
        if state.weights_version != before.weights_version:
            self._keep_across_update(rank, state.weights_version)
        message.outputs = [each for each in message.outputs if self._take(each, rank, state)]
        self.router.report(rank, message.stats, now)
        if self._trial and self._trial.rank == rank:
            self._trial.heard = self._trial.pinged

    def _keep_across_update(self, rank: int, version: int) -> None:
        """The requests that a core kept through an update go on with its new weights. So they may
        resume on those, even if the core is lost before their next token."""
        for entry in self.entries.values():
            if entry.rank == rank and entry.answered:
                entry.weights_version = version

    def _take(self, output: EngineCoreOutput, rank: int, state: ControlState) -> bool:
        """Record one output, and return whether the request's reader should see it."""
        if (entry := self.entries.get(output.handle)) is None:
            return True
        if not entry.answered:
            refused = output.failure and output.failure.kind == "unavailable"
            if refused and entry.displaced and state.is_resting:  # it fell asleep as we sent this
                self._displace(entry)
                return False
            self._release(entry, requests=0)
            entry.answered, entry.deaths = True, 0
            if entry.delivered:
                output.prefill = None  # the reader has had one
            if entry.request.mm_features:
                entry.image_fingerprint = self.router.info(rank).image_fingerprint
        entry.delivered += output.new_token_ids
        entry.weights_version = state.weights_version
        if output.finish_reason == "length" and entry.has_outgrown(self.router.info(rank)):
            output.finish_reason = None
            self._displace(entry)
        elif output.finish_reason:
            self._end(entry)
        return True

    def _able_ranks(self, entry: RequestEntry, now: float) -> list[int]:
        """The cores that hold the request and would serve it. If all would refuse it, a new request
        is sent anyway, to get the core's own error, while one that lost its core waits for a
        sleeping core to wake. An empty list means that it waits."""
        ranks = [rank for rank in self.router.ranks if entry.fits(self.router.info(rank))]
        if not ranks:
            self._stranded.setdefault(entry.handle, now)
        if fit := [rank for rank in ranks if rank not in self.unfit]:
            return fit
        return [] if entry.displaced and any(self._states[r].is_resting for r in ranks) else ranks

    def _open_ranks(self, entry: RequestEntry, now: float) -> list[int]:
        aside = self._trial and self._trial.rank
        ranks = [rank for rank in self._able_ranks(entry, now) if rank != aside]
        pinned = entry.request.data_parallel_rank
        return [pinned] if pinned is not None and pinned in ranks else ranks

    def _try_probationers(self, now: float) -> Sends:
        sends = []
        for rank in self.router.ranks - self._probationers.keys() if self._on_probation else ():
            able = (e for e in self._on_probation.values() if rank in self._open_ranks(e, now))
            if entry := next(able, None):
                self._probationers[rank] = entry
                sends.append(self._send([entry], [rank], now))
        return sends

    def _try_suspect(self, now: float) -> Sends:
        trial = self._trial
        if trial and trial.suspect:
            return []
        able = ((each, self._able_ranks(each, now)) for each in self._suspects.values())
        suspect, ranks = next((each for each in able if each[1]), (None, []))
        if suspect is None:
            self._trial = None
            return []
        if not trial or trial.rank not in ranks:
            trial = self._trial = _Trial(min(ranks, key=self.router.num_requests))
        if self.router.num_requests(trial.rank):
            return []
        if trial.heard:
            self._trial = _Trial(trial.rank, suspect=suspect)
            return [self._send([suspect], [trial.rank], now)]
        if trial.pinged:
            return []
        trial.pinged = True  # a core that was already frozen must not count against a suspect
        return [(trial.rank, Ping())]

    def _send(
        self, samples: list[RequestEntry], ranks: list[int], now: float
    ) -> tuple[int, Message]:
        """Assign samples of one request to one of `ranks`. They go in one message, so that the core
        holds their prompt once."""
        first = samples[0]
        rank, first.prompt_tokens = self.router.pick(first.resumed(), ranks, now, len(samples))
        for entry in samples:
            del self._queue_of(entry)[entry.handle]
            entry.rank, entry.answered, entry.expects_refusal = rank, False, rank in self.unfit
        request = first.request_for(self.router.info(rank), len(samples))
        return rank, Add(first.handle, request, self.weights_version, first.weights_version)

    @property
    def _queues(self) -> tuple[dict[int, RequestEntry], ...]:
        return self.held, self._homeless, self._on_probation, self._suspects

    def _queue_of(self, entry: RequestEntry) -> dict[int, RequestEntry]:
        if entry.held:
            return self.held
        if entry.deaths >= SUSPECT_AFTER_DEATHS:
            return self._suspects
        return self._on_probation if entry.deaths >= PROBATION_AFTER_DEATHS else self._homeless

    def _release(self, entry: RequestEntry, requests: int) -> None:
        """Stop counting an entry's prompt against its core, and let the next request on probation
        or the next suspect go. `requests` is 0 at its first output, and 1 when it leaves the
        core."""
        assert entry.rank is not None
        self.router.release(entry.rank, requests, entry.prompt_tokens)
        entry.prompt_tokens = 0
        if self._probationers.get(entry.rank) is entry:
            del self._probationers[entry.rank]
        if self._trial and self._trial.suspect is entry:
            self._trial.suspect = None

    def _displace(self, entry: RequestEntry) -> None:
        self._release(entry, requests=1)
        entry.rank = None
        entry.displaced |= entry.answered or not entry.expects_refusal
        self._queue_of(entry)[entry.handle] = entry

    def _end(self, entry: RequestEntry) -> None:
        del self.entries[entry.handle]
        self._stranded.pop(entry.handle, None)
        if entry.rank is None:
            del self._queue_of(entry)[entry.handle]
        else:
            self._release(entry, requests=1)


def _verdict(entry: RequestEntry) -> Failure:
    return Failure(
        "failed",
        f"This request seems to kill cores: {entry.deaths} died while they had it, and then one "
        "that had nothing else from this client.",
    )
