"""Which core has each request, and what becomes of it when that core goes. No I/O and no clock.

A request is resumed by adding it again with the tokens that it has delivered, so none is repeated
or dropped. One that has seen several cores die may be the cause. It is then run with nothing of
ours beside it, so that it takes no other down, and fails only if that core dies on it too.
"""

from dataclasses import dataclass, field

from msgspec.structs import replace

from engine_core.client.routing import Router
from engine_core.proto.messages import (
    Abort,
    Add,
    CoreInfo,
    EngineCoreOutput,
    EngineCoreOutputs,
    EngineCoreRequest,
    Failure,
    Message,
    Ping,
)

SUSPECT_AFTER_DEATHS = 3

Sends = list[tuple[int, Message]]
"""Messages to send, each with the rank of its core."""


@dataclass(slots=True)
class _Entry:
    request: EngineCoreRequest
    delivered: list[int] = field(default_factory=list)
    rank: int | None = None
    prompt_tokens: int = 0  # what the router still counts against that core for it
    answered: bool = False  # by that core
    deaths: int = 0
    weights_version: int = 0  # that made the last of `delivered`


@dataclass(slots=True)
class _Trial:
    """A core set aside for suspects. It must empty, and then show that it is alive."""

    rank: int
    pinged: bool = False
    heard: bool = False


class Dispatcher:
    def __init__(self) -> None:
        self.router = Router()
        self.entries: dict[int, _Entry] = {}  # by handle, in order of arrival
        self._homeless: dict[int, _Entry] = {}
        self._suspects: dict[int, _Entry] = {}  # until they end, on a core or not
        self._trial: _Trial | None = None
        self.weights_version = 0  # the newest; no request may run on an older one
        self.unfit: set[int] = set()  # asleep or behind: they get a request only to refuse it

    @property
    def num_waiting(self) -> int:
        return len(self.entries) - sum(map(self.router.num_requests, self.router.ranks))

    def add(self, handle: int, request: EngineCoreRequest) -> None:
        self.entries[handle] = self._homeless[handle] = _Entry(request)

    def abort(self, handles: list[int]) -> Sends:
        by_rank: dict[int, list[int]] = {}
        for handle in handles:
            if handle in self.entries and (rank := self._end(handle).rank) is not None:
                by_rank.setdefault(rank, []).append(handle)
        return [(rank, Abort(own)) for rank, own in by_rank.items()]

    def place(self, now: float) -> Sends:
        """Find cores for the requests that have none. Call it after any other change."""
        sends = self._try_suspect(now) if self._suspects or self._trial else []
        if self._homeless:
            ranks = [r for r in self.router.ranks if not self._trial or r != self._trial.rank]
            if ranks := [rank for rank in ranks if rank not in self.unfit] or ranks:
                sends += [self._send(handle, ranks, now) for handle in self._homeless]
                self._homeless.clear()
        return sends

    def core_joined(self, rank: int, info: CoreInfo) -> None:
        self.router.add_core(rank, info)

    def core_left(self, rank: int, died: bool) -> list[EngineCoreOutput]:
        """Return the last output of a request that is now known to kill cores."""
        failed = []
        for handle, entry in [each for each in self.entries.items() if each[1].rank == rank]:
            if died and handle in self._suspects and not entry.answered:
                failed.append(_verdict(handle, self._end(handle)))
                continue
            entry.rank = None
            entry.deaths += died
            suspect = entry.deaths >= SUSPECT_AFTER_DEATHS
            (self._suspects if suspect else self._homeless)[handle] = entry
        self._homeless = dict(sorted(self._homeless.items()))  # the oldest first
        self.router.remove_core(rank)
        if self._trial and self._trial.rank == rank:
            self._trial = None
        return failed

    def received(self, rank: int, message: EngineCoreOutputs, now: float) -> None:
        version = message.state.weights_version if message.state else 0
        for output in message.outputs:
            if (entry := self.entries.get(output.handle)) is None:
                continue
            if not entry.answered:
                self.router.release(rank, 0, entry.prompt_tokens)
                entry.answered, entry.prompt_tokens = True, 0
                if entry.delivered:
                    output.prefill = None  # the reader has had one
            entry.delivered += output.new_token_ids
            entry.weights_version = version
            if output.finish_reason:
                self._end(output.handle)
        self.router.report(rank, message.stats, now)
        if self._trial and self._trial.rank == rank:
            self._trial.heard = self._trial.pinged

    def _send(self, handle: int, ranks: list[int], now: float) -> tuple[int, Message]:
        entry = self.entries[handle]
        request = entry.request
        if entry.delivered:
            request = replace(request, output_token_ids=request.output_token_ids + entry.delivered)
        pinned = request.data_parallel_rank
        choices = [pinned] if pinned is not None and pinned in ranks else ranks
        entry.rank, entry.prompt_tokens = self.router.pick(request, choices, now)
        entry.answered = False
        began_on = entry.weights_version if entry.delivered else None
        return entry.rank, Add(handle, request, self.weights_version, began_on)

    def _try_suspect(self, now: float) -> Sends:
        if not self._suspects or not self.router.ranks:
            self._trial = None
            return []
        trial = self._trial = self._trial or _Trial(
            min(self.router.ranks, key=self.router.num_requests)
        )
        if self.router.num_requests(trial.rank):
            return []
        if trial.heard:
            trial.pinged = trial.heard = False
            return [self._send(next(iter(self._suspects)), [trial.rank], now)]
        if trial.pinged:
            return []
        trial.pinged = True  # a core that was already frozen must not count against a suspect
        return [(trial.rank, Ping())]

    def _end(self, handle: int) -> _Entry:
        entry = self.entries.pop(handle)
        self._homeless.pop(handle, None)
        self._suspects.pop(handle, None)
        if entry.rank is not None:
            self.router.release(entry.rank, 1, entry.prompt_tokens)
        return entry


def _verdict(handle: int, entry: _Entry) -> EngineCoreOutput:
    message = (
        f"This request seems to kill cores: {entry.deaths} died while they had it, and then one "
        "that had nothing else from this client."
    )
    produced = len(entry.request.output_token_ids) + len(entry.delivered)
    return EngineCoreOutput(handle, produced, [], None, "error", failure=Failure("failed", message))
