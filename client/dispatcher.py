"""Which core has each request, and what becomes of it when that core goes. No I/O and no clock.

A request is resumed by adding it again with the tokens that it has delivered, so none is repeated
or dropped. It ends at the client's `max_model_len` on any core: a core with a longer context is
told to stop there, and a request that outgrows a core with a shorter one moves on. An answer
about images goes on only where a vision tower gives the bits that it began with.

A request that kills cores gives no token between their deaths. Nor does one that only waited
beside it, so such requests are told apart in two stages, and a token clears them at either:

- After two deaths they are *on probation*: each core gets one at a time, beside its other work.
- After three they are *suspects*: each runs alone on a core, and fails if that core dies too.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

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
class _Entry:
    """One sample of a request."""

    handle: int
    first_handle: int  # of the request's samples
    request: EngineCoreRequest
    max_model_len: int  # the client's
    delivered: list[int] = field(default_factory=list)
    rank: int | None = None
    prompt_tokens: int = 0  # what the router still counts against that core for it
    answered: bool = False  # by that core
    expects_refusal: bool = False  # since that core was unfit, and no other would take it
    displaced: bool = False  # it has lost a core, so it waits where a new request is refused
    held: bool = False  # it waits for its model to be in memory
    deaths: int = 0  # of its cores, since its last token
    weights_version: int | None = None  # that it must resume on, if any
    image_fingerprint: str | None = None  # the same, once it has images and tokens

    @property
    def num_produced(self) -> int:
        return len(self.request.output_token_ids) + len(self.delivered)

    @property
    def num_tokens(self) -> int:
        return len(self.request.prompt_token_ids) + self.num_produced

    @property
    def final_length(self) -> int:
        return self.length_on(self.max_model_len)

    def length_on(self, max_model_len: int) -> int:
        """How many tokens it has when a core with that context ends it with "length"."""
        most = 0 if self.request.pooling_params else self.request.sampling_params.max_tokens
        prompt = len(self.request.prompt_token_ids)
        return max_model_len if most is None else min(max_model_len, prompt + most)

    def fits(self, max_model_len: int) -> bool:
        """Whether that context has room for its next token."""
        return min(self.num_tokens + 1, self.final_length) <= max_model_len

    def failure(self, failure: Failure) -> EngineCoreOutput:
        return EngineCoreOutput(self.handle, self.num_produced, [], None, "error", failure=failure)


@dataclass(slots=True)
class _Trial:
    """A core that is set aside to run suspects alone. Before it gets one, it must finish this
    client's other requests and answer a ping."""

    rank: int
    pinged: bool = False
    heard: bool = False
    suspect: _Entry | None = None  # that it is running, until that one's first token


class Dispatcher:
    def __init__(self) -> None:
        self.router = Router()
        self.entries: dict[int, _Entry] = {}  # by handle, in order of arrival
        self.weights_version = 0  # the newest; no request may run on an older one
        self.unfit: set[int] = set()  # asleep or behind: they get a request only to refuse it
        self._states: dict[int, ControlState] = {}  # by rank

        # An entry that no core has is in one of these: held, or else by its deaths.
        self._held: dict[int, _Entry] = {}
        self._homeless: dict[int, _Entry] = {}
        self._on_probation: dict[int, _Entry] = {}
        self._suspects: dict[int, _Entry] = {}
        self._probationers: dict[int, _Entry] = {}  # by the rank that has it
        self._trial: _Trial | None = None
        self._stranded: dict[int, float] = {}  # by handle: since when no core could hold it

    @property
    def num_waiting(self) -> int:
        return sum(map(len, (self._held, self._homeless, self._on_probation, self._suspects)))

    @property
    def num_held(self) -> int:
        return len(self._held)

    @property
    def is_paused(self) -> bool:
        """Whether a request may be waiting for a core to be resumed, woken or given weights."""
        return any(
            (state.paused or _rests(state)) and (self.num_waiting or self.router.num_requests(rank))
            for rank, state in self._states.items()
        )

    @property
    def stranded_since(self) -> float:
        """Since when some request has fitted no ready core. Infinity if none is stranded."""
        return min(self._stranded.values(), default=math.inf)

    def add(
        self, handle: int, request: EngineCoreRequest, max_model_len: int, held: bool = False
    ) -> None:
        """Queue a request until the next `place`, or if it is `held`, until `admit_held`. Its `n`
        samples take the handles from `handle` up."""
        for own, sample in enumerate(request.samples(), handle):
            entry = self.entries[own] = _Entry(own, handle, sample, max_model_len, held=held)
            self._queue_of(entry)[own] = entry

    def admit_held(self) -> None:
        for entry in self._held.values():
            entry.held = False
        self._homeless |= self._held
        self._held = {}

    def refuse_held(self, reason: str) -> list[EngineCoreOutput]:
        refused = list(self._held.values())
        for entry in refused:
            self._end(entry)
        return [each.failure(Failure("unavailable", reason)) for each in refused]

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
        for run in _runs_of_samples(list(self._homeless.values())):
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
        return [
            each.failure(_no_like_core(each) if each.fits(longest) else _too_long(each, longest))
            for each in overdue
        ]

    def core_joined(self, rank: int, info: CoreInfo, state: ControlState | None = None) -> None:
        self.router.add_core(rank, info)
        self._states[rank] = state or ControlState()
        self._stranded = {
            handle: since
            for handle, since in self._stranded.items()
            if not self._fits(self.entries[handle], rank)
        }

    def core_left(self, rank: int, died: bool) -> list[EngineCoreOutput]:
        """Queue a lost core's requests again. If it died while running a suspect, that request
        fails instead, and its last output is returned."""
        state, failed = self._states.pop(rank), []
        kept = state.paused or _rests(state)  # the core ran nothing, and might have got new weights
        for entry in [each for each in self.entries.values() if each.rank == rank]:
            if died and not kept and entry.deaths >= SUSPECT_AFTER_DEATHS:
                self._end(entry)
                failed.append(entry.failure(_verdict(entry)))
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
            if refused and entry.displaced and _rests(state):  # it fell asleep as we sent this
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
        if output.finish_reason == "length" and self._outgrew(entry, rank):
            output.finish_reason = None
            self._displace(entry)
        elif output.finish_reason:
            self._end(entry)
        return True

    def _outgrew(self, entry: _Entry, rank: int) -> bool:
        context = self.router.info(rank).max_model_len
        return entry.num_tokens == context < entry.final_length

    def _fits(self, entry: _Entry, rank: int) -> bool:
        info = self.router.info(rank)
        is_like = entry.image_fingerprint in (None, info.image_fingerprint)
        return is_like and entry.fits(info.max_model_len)

    def _able_ranks(self, entry: _Entry, now: float) -> list[int]:
        """The cores that hold the request and would serve it. If all would refuse it, a new request
        is sent anyway, to get the core's own error, while one that lost its core waits for a
        sleeping core to wake. An empty list means that it waits."""
        if not (ranks := [rank for rank in self.router.ranks if self._fits(entry, rank)]):
            self._stranded.setdefault(entry.handle, now)
        if fit := [rank for rank in ranks if rank not in self.unfit]:
            return fit
        return [] if entry.displaced and any(_rests(self._states[r]) for r in ranks) else ranks

    def _open_ranks(self, entry: _Entry, now: float) -> list[int]:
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

    def _send(self, samples: list[_Entry], ranks: list[int], now: float) -> tuple[int, Message]:
        """Assign samples of one request to one of `ranks`. They go in one message, so that the core
        holds their prompt once."""
        first = samples[0]
        request, params = first.request, first.request.sampling_params
        if first.delivered:
            request = replace(request, output_token_ids=request.output_token_ids + first.delivered)
        rank, first.prompt_tokens = self.router.pick(request, ranks, now, len(samples))
        for entry in samples:
            del self._queue_of(entry)[entry.handle]
            entry.rank, entry.answered, entry.expects_refusal = rank, False, rank in self.unfit
        if len(samples) > 1:
            params = params.clone(n=len(samples))
        if first.final_length < first.length_on(self.router.info(rank).max_model_len):
            most = first.final_length - len(request.prompt_token_ids)
            params = params.clone(max_tokens=most, min_tokens=min(params.min_tokens, most))
        if params is not request.sampling_params:
            request = replace(request, sampling_params=params)
        return rank, Add(first.handle, request, self.weights_version, first.weights_version)

    def _queue_of(self, entry: _Entry) -> dict[int, _Entry]:
        if entry.held:
            return self._held
        if entry.deaths >= SUSPECT_AFTER_DEATHS:
            return self._suspects
        return self._on_probation if entry.deaths >= PROBATION_AFTER_DEATHS else self._homeless

    def _release(self, entry: _Entry, requests: int) -> None:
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

    def _displace(self, entry: _Entry) -> None:
        self._release(entry, requests=1)
        entry.rank = None
        entry.displaced |= entry.answered or not entry.expects_refusal
        self._queue_of(entry)[entry.handle] = entry

    def _end(self, entry: _Entry) -> None:
        del self.entries[entry.handle]
        self._stranded.pop(entry.handle, None)
        if entry.rank is None:
            del self._queue_of(entry)[entry.handle]
        else:
            self._release(entry, requests=1)


def _runs_of_samples(entries: list[_Entry]) -> Iterator[list[_Entry]]:
    """Group the entries that can share a message: consecutive samples of one request that have no
    tokens yet. Any other entry is a group by itself."""
    run: list[_Entry] = []
    for entry in entries:
        if run and not _follows(entry, run[-1]):
            yield run
            run = []
        run.append(entry)
    if run:
        yield run


def _follows(entry: _Entry, last: _Entry) -> bool:
    is_next = entry.first_handle == last.first_handle and entry.handle == last.handle + 1
    return is_next and not (entry.delivered or last.delivered)


def _rests(state: ControlState) -> bool:
    """Whether a core is asleep or lacks weights. It then keeps its requests, and refuses new
    ones."""
    return bool(state.asleep or state.num_missing_weights)


def _verdict(entry: _Entry) -> Failure:
    return Failure(
        "failed",
        f"This request seems to kill cores: {entry.deaths} died while they had it, and then one "
        "that had nothing else from this client.",
    )


def _no_like_core(entry: _Entry) -> Failure:
    return Failure(
        "unavailable",
        f"The request has images, and began on a core with {entry.image_fingerprint}. No core "
        "like that is ready to continue it, and another might change the answer. Send it again.",
    )


def _too_long(entry: _Entry, longest: int) -> Failure:
    return Failure(
        "context_length",
        f"The request has {entry.num_tokens} tokens, and no ready core has room for more than "
        f"{longest}. The first core held {entry.max_model_len}: give the others as much memory for "
        "their KV pools, or restart the frontend.",
        "prompt",
    )
