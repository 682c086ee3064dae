"""Carries out the `ResidencyPolicy`: it loads and unloads models, and answers their clients' links.

It runs on a thread of its own in the launching process, so it needs nothing of a frontend's loop.
"""

import asyncio
import contextlib
import logging
import math
import socket
import threading
import time
from collections.abc import Coroutine, Sequence
from typing import Any

from msgspec.structs import replace

from engine_core.client.launch.launcher import Launcher
from engine_core.client.residency import link
from engine_core.client.residency.budget import Budget
from engine_core.client.residency.link import Change, Release, Residence, Verdict, Want
from engine_core.client.residency.policy import Grant, Load, Refuse, ResidencyPolicy, Unload
from engine_core.proto.errors import EngineError

logger = logging.getLogger(__name__)

_REASONS: dict[Residence, str | None] = {
    "loaded": None,
    "loading": "the model is being loaded",
    "unloaded": "the model loads when a request asks for it",
}


class Keeper:
    """It lasts until each of the launchers has been closed."""

    def __init__(self, budget: Budget, launchers: Sequence[Launcher]) -> None:
        self._budget, self._launchers = budget, launchers
        models = [(str(each.name), budget.needs(model)) for model, each in enumerate(launchers)]
        self._policy = ResidencyPolicy(budget.capacity, models)
        self._changes = [Change("unloaded", _REASONS["unloaded"])] * len(launchers)
        self._links: list[set[asyncio.StreamWriter]] = [set() for _ in launchers]
        self._tasks: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._num_open = len(launchers)
        for model, launcher in enumerate(launchers):
            launcher.cleanup.callback(self._leave)
            if launcher.is_loaded:
                self._policy.preloaded(model)
                self._changes[model] = Change("loaded")
        self._loop, self._stopping = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="keeper", daemon=True)
        self._thread.start()

    def open_link(self, model: int) -> socket.socket:
        """For a client in any process. The model's residence is already there to be read."""
        ours, theirs = socket.socketpair()
        asyncio.run_coroutine_threadsafe(self._accept(model, ours), self._loop).result()
        return theirs

    def _leave(self) -> None:
        self._num_open -= 1
        if not self._num_open:
            self._loop.call_soon_threadsafe(self._stopping.set)
            if threading.current_thread() is not self._thread:  # a collection may run on any thread
                self._thread.join()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._stopping.wait())

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _accept(self, model: int, line: socket.socket) -> None:
        reader, writer = await asyncio.open_connection(sock=line)
        self._links[model].add(writer)
        self._tell(model, writer)
        self._start(self._listen(model, reader, writer))

    async def _listen(
        self, model: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        tickets: set[int] = set()
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while (line := await reader.readline()).endswith(b"\n"):
                match link.TO_KEEPER.decode(line):
                    case Want(ticket, urgent):
                        tickets.add(ticket)
                        self._policy.want(model, (writer, ticket), urgent)
                    case Release(ticket):
                        tickets.remove(ticket)
                        self._policy.release((writer, ticket), time.monotonic())
                self._decide()
        self._links[model].remove(writer)
        for ticket in tickets:
            self._policy.release((writer, ticket), time.monotonic())
        self._decide()

    def _decide(self) -> None:
        if self._stopping.is_set():
            return
        for model, launcher in zip(self._policy.models, self._launchers, strict=True):
            model.needs = self._budget.needs(model.index, launcher.seats)
            model.is_pinned = not launcher.can_reload
        for action in self._policy.decide(now := time.monotonic()):
            match action:
                case Load(index):
                    self._announce(index, "loading")
                    self._start(self._load(index))
                case Unload(index):
                    self._announce(index, "unloaded")
                    self._start(self._unload(index))
                case Grant((asyncio.StreamWriter() as writer, int(ticket))):
                    _write(writer, Verdict(ticket))
                case Refuse((asyncio.StreamWriter() as writer, int(ticket)), reason):
                    _write(writer, Verdict(ticket, reason))
        if self._timer:
            self._timer.cancel()
        if self._policy.next_timer < math.inf:
            self._timer = self._loop.call_later(self._policy.next_timer - now, self._decide)

    async def _load(self, model: int) -> None:
        launcher, began = self._launchers[model], time.monotonic()
        logger.info("Loading %s.", launcher.name)
        try:
            await asyncio.to_thread(launcher.reload)
        except (EngineError, OSError) as error:
            if launcher.seats:  # or else the server is stopping
                logger.warning("%s could not be loaded: %s", launcher.name, error)
            self._policy.failed(model, str(error), time.monotonic())
            self._announce(model, "unloaded", f"it could not be loaded: {str(error).rstrip('.')}")
        else:
            logger.info("%s is ready after %.1f s.", launcher.name, time.monotonic() - began)
            self._policy.loaded(model, time.monotonic())
            self._announce(model, "loaded")
        self._decide()

    async def _unload(self, model: int) -> None:
        logger.info("Unloading %s, to make room.", self._launchers[model].name)
        await asyncio.to_thread(self._launchers[model].unload)
        self._policy.unloaded(model)
        self._decide()

    def _announce(self, model: int, residence: Residence, reason: str | None = None) -> None:
        self._changes[model] = Change(residence, reason or _REASONS[residence])
        for writer in self._links[model]:
            self._tell(model, writer)

    def _tell(self, model: int, writer: asyncio.StreamWriter) -> None:
        change, sync = self._changes[model], self._launchers[model].state_sync
        _write(writer, replace(change, newest=sync.newest, run_state=sync.run_state))


def _write(writer: asyncio.StreamWriter, message: Verdict | Change) -> None:
    if not writer.is_closing():
        writer.write(link.encode(message))
