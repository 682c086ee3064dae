"""Which models are in memory, when not all fit. No I/O and no clock.

Work asks for its model with a *ticket*, and holds the model from the grant until it releases that.

- A model that is held never leaves, and the models in memory always fit.
- Models wait in line, and none takes room that one before it is waiting for.
- Idle models leave first, the least recently used first, and none that need not.
- If busy models must leave, they are *closed*: new work waits while theirs finishes.
- A model that has loaded grants every ticket that waited. It is not closed before its *turn* is
  over, so that under steady load more time goes to serving than to loading.
"""

import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Literal, NamedTuple

from engine_core.client.residency.budget import Needs, fit

SHORTEST_TURN_SECONDS = 1.0
TURN_LOADS = 2
"""A turn lasts this many times as long as the model took to load."""

LINGER_SECONDS = 0.25
"""A model that is idle for this long gives up the rest of its turn. A client's next request often
follows its last within that."""

FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 1.0, 60.0
"""After a load has failed, the model's tickets are refused for a time, which doubles. Otherwise
each request for a broken model would drive out a sound one."""

Ticket = Hashable


class Load(NamedTuple):
    model: int


class Unload(NamedTuple):
    model: int


class Grant(NamedTuple):
    ticket: Ticket


class Refuse(NamedTuple):
    ticket: Ticket
    reason: str


Action = Load | Unload | Grant | Refuse


@dataclass(eq=False, slots=True)
class Model:
    index: int
    name: str
    needs: Needs
    is_pinned: bool = False  # it has weights that could not be loaded again
    state: Literal["unloaded", "loading", "loaded", "unloading"] = "unloaded"
    holders: set[Ticket] = field(default_factory=set)
    waiting: dict[Ticket, bool] = field(default_factory=dict)  # whether each is urgent
    place: int = 0  # in the line, while it is not loaded and has tickets waiting
    is_closed: bool = False
    load_began: float = 0.0
    turn_ends: float = math.inf
    last_used: float = -math.inf
    failure: str = ""
    retry_at: float = -math.inf
    retry_delay: float = FIRST_RETRY_SECONDS

    @property
    def is_idle(self) -> bool:
        return self.state == "loaded" and not self.holders and (self.is_closed or not self.waiting)


class ResidencyPolicy:
    """Call `decide` after any other method, and at `next_timer`, and carry out its actions."""

    def __init__(self, capacity: Needs, models: Sequence[tuple[str, Needs]]) -> None:
        self.models = [Model(index, *each) for index, each in enumerate(models)]
        self.next_timer = math.inf
        self._capacity = capacity
        self._tickets: dict[Ticket, Model] = {}
        self._places = count()
        self._actions: list[Action] = []

    def want(self, model: int, ticket: Ticket, urgent: bool = False) -> None:
        """A closed model still grants an urgent ticket. That is for a call, which its running
        requests may be waiting for, or for requests that its cores have already."""
        wanted = self._tickets[ticket] = self.models[model]
        if not wanted.waiting:
            wanted.place = next(self._places)
        wanted.waiting[ticket] = urgent

    def release(self, ticket: Ticket, now: float) -> None:
        """Whether it was granted, refused or still waiting."""
        if model := self._tickets.pop(ticket, None):
            model.waiting.pop(ticket, None)
            if ticket in model.holders:
                model.holders.remove(ticket)
                model.last_used = now

    def preloaded(self, model: int) -> None:
        """For one that is in memory from the start. It has no turn to wait out."""
        self.models[model].state, self.models[model].turn_ends = "loaded", -math.inf

    def loaded(self, model: int, now: float) -> None:
        own = self.models[model]
        own.state, own.retry_delay, own.last_used = "loaded", FIRST_RETRY_SECONDS, now
        own.turn_ends = now + max(SHORTEST_TURN_SECONDS, TURN_LOADS * (now - own.load_began))
        self._grant(own, list(own.waiting), now)

    def failed(self, model: int, reason: str, now: float) -> None:
        """The load has failed, and has left nothing in memory."""
        own = self.models[model]
        own.state, own.retry_at = "unloaded", now + own.retry_delay
        own.failure = f"{own.name} could not be loaded: {reason}"
        own.retry_delay = min(2 * own.retry_delay, LONGEST_RETRY_SECONDS)
        self._refuse(own, own.failure)

    def unloaded(self, model: int) -> None:
        self.models[model].state = "unloaded"

    def decide(self, now: float) -> list[Action]:
        self.next_timer = math.inf
        closed = self._serve_line(now)
        for model in self.models:
            model.is_closed = model in closed
            if model.state == "loaded":
                open_to = (
                    t for t, urgent in model.waiting.items() if urgent or not model.is_closed
                )
                self._grant(model, list(open_to), now)
        actions, self._actions = self._actions, []
        return actions

    def _serve_line(self, now: float) -> set[Model]:
        """Plan room for each waiting model in turn. Returns the models to close."""
        staying = {each for each in self.models if each.state in ("loading", "loaded")}
        line = [each for each in self.models if each.waiting and each not in staying]
        plans: list[set[Model]] = []  # what is to be in memory as each earlier one gets in
        closed: set[Model] = set()
        for model in sorted(line, key=lambda each: each.place):
            if refusal := self._refusal(model, now):
                self._refuse(model, refusal)
            elif (leavers := self._choose_leavers(model, staying, line)) is not None:
                closed |= self._clear(leavers, now)
                present = {each for each in self.models if each.state != "unloaded"}
                has_room = all(self._fit({model, *each}) for each in (present, *plans))
                if model.state == "unloaded" and not leavers and has_room:
                    model.state, model.load_began, model.turn_ends = "loading", now, math.inf
                    self._actions.append(Load(model.index))
                    plans = [each | {model} for each in plans]
                plans.append(staying := staying - leavers | {model})
        return closed

    def _refusal(self, model: Model, now: float) -> str | None:
        if now < model.retry_at:
            return model.failure
        pinned = [each for each in self.models if each.is_pinned and each.state == "loaded"]
        if self._fit([model, *pinned]):
            return None
        return (
            f"{model.name} does not fit beside {' and '.join(each.name for each in pinned)}, whose "
            "updated weights exist only in memory. Update those from a checkpoint's folder that "
            "stays, and the models can take turns again."
        )

    def _choose_leavers(
        self, model: Model, staying: set[Model], line: Collection[Model]
    ) -> set[Model] | None:
        """None if it must wait until the models before it have had their turns."""
        free_to_go = (each for each in staying if not each.is_pinned and each not in line)
        leavers: list[Model] = []
        for each in sorted(
            free_to_go, key=lambda m: (not m.is_idle, not m.is_closed, m.last_used, m.index)
        ):
            if self._fit(staying - {*leavers} | {model}):
                break
            leavers.append(each)
        if not self._fit(staying - {*leavers} | {model}):
            return None
        for each in leavers[::-1]:  # a large one may have made a small one's leaving needless
            if self._fit(staying - {*leavers} | {model, each}):
                leavers.remove(each)
        return set(leavers)

    def _clear(self, leavers: set[Model], now: float) -> set[Model]:
        """They leave together or not at all, since the model that needs their room may lose its
        tickets. Returns them if they are closed."""
        if not leavers:
            return set()
        due = max(each.turn_ends for each in leavers)
        is_held = any(each.holders or any(each.waiting.values()) for each in leavers)
        if all(each.state == "loaded" and not each.waiting for each in leavers) and not is_held:
            due = min(due, max(each.last_used for each in leavers) + LINGER_SECONDS)
        if now < due:
            self.next_timer = min(self.next_timer, due)
            return set()
        if is_held:
            return leavers
        for each in sorted(leavers, key=lambda each: each.index):
            each.state, each.place = "unloading", next(self._places)
            self._actions.append(Unload(each.index))
        return set()

    def _fit(self, models: Collection[Model]) -> bool:
        return fit(self._capacity, (each.needs for each in models))

    def _grant(self, model: Model, tickets: list[Ticket], now: float) -> None:
        for ticket in tickets:
            del model.waiting[ticket]
            model.holders.add(ticket)
            model.last_used = now
            self._actions.append(Grant(ticket))

    def _refuse(self, model: Model, reason: str) -> None:
        for ticket in model.waiting:
            del self._tickets[ticket]
            self._actions.append(Refuse(ticket, reason))
        model.waiting.clear()
