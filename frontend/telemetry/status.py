"""The figures that `engine-core status`, `GET /status` and the page share.

A core reports running totals. Its speed comes from two of its reports, and never from two that
have a restart between them.
"""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Self

import msgspec

from engine_core.client.control.state_sync import Activity
from engine_core.client.core_client import CoreClient
from engine_core.client.pool import CoreState, CoreStatus
from engine_core.client.residency.link import Residence
from engine_core.proto.errors import EngineDeadError

SPEED_WINDOW_SECONDS = 2.0
MIN_SPEED_SECONDS = 0.4
"""Over less time than this, one step more or less would be most of the figure."""

MAX_GAP_SECONDS = 30.0
"""Reports further apart than this say nothing of the present speed."""

POLL_SECONDS = 0.25
WATCH_SECONDS = 120.0
"""How long polling outlasts a reading: longer than a scraper's interval."""

FIRST_ANSWER_SECONDS = 0.2
"""How long the reading that starts the polling gives the cores, since all it has is old."""


class Load(msgspec.Struct):
    """A whole core's, over all of its clients."""

    running: int
    waiting: int
    kv_cache_usage: float
    prefix_cache_hit_rate: float | None  # since it started; None before its first prompt
    tokens_per_second: float | None  # generated; None until there are two reports
    age_seconds: float  # a core reports between steps, so this grows during a long one
    kv_store_hits: int = 0  # tokens since it started, which the hit rate counts too


class CoreReport(msgspec.Struct):
    rank: int
    address: str
    state: CoreState
    reason: str | None  # why it is not serving
    load: Load | None  # None unless it is ready and has reported
    activity: Activity | None = None  # None unless it is ready
    model: str | None = None  # each model's cores are ranked from 0


class ModelReport(msgspec.Struct):
    name: str | None  # None until one of its cores has answered
    waiting: int = 0  # requests that the frontend holds, because no core can have them yet
    residence: Residence = "loaded"


class Report(msgspec.Struct):
    model: str | None  # the first
    cores: list[CoreReport]
    waiting: int = 0  # over all models
    models: list[ModelReport] = []

    @classmethod
    def of(cls, parts: Sequence[tuple[ModelReport, list[CoreReport]]]) -> Self:
        models = [model for model, _ in parts]
        cores = [core for _, own in parts for core in own]
        return cls(models[0].name, cores, sum(model.waiting for model in models), models)


class _Reading(NamedTuple):
    time: float
    tokens: int


class Reporter:
    def __init__(self) -> None:
        self._readings: dict[str, deque[_Reading]] = {}  # by boot id

    def observe(self, cores: list[CoreStatus]) -> None:
        """Call it a few times a second."""
        earlier, self._readings = self._readings, {}
        for core in cores:
            if core.info and core.stats:
                readings = earlier.get(core.info.boot_id, deque())
                _append(readings, _Reading(core.reported_at, core.stats.num_generation_tokens))
                self._readings[core.info.boot_id] = readings

    def report(self, model: str | None, cores: list[CoreStatus], now: float) -> list[CoreReport]:
        self.observe(cores)
        return [
            CoreReport(c.rank, c.address, c.state, c.reason, self._load(c, now), c.activity, model)
            for c in cores
        ]

    def _load(self, core: CoreStatus, now: float) -> Load | None:
        if not (core.info and (stats := core.stats)):
            return None
        queries = stats.prefix_cache_queries
        return Load(
            stats.num_running_reqs,
            stats.num_waiting_reqs,
            stats.kv_cache_usage,
            stats.prefix_cache_hits / queries if queries else None,
            _speed(self._readings[core.info.boot_id], now),
            round(now - core.reported_at, 3),
            stats.external_prefix_cache_hits,
        )


def _append(readings: deque[_Reading], new: _Reading) -> None:
    if readings and new.time - readings[-1].time > MAX_GAP_SECONDS:
        readings.clear()
    if not readings or new.time > readings[-1].time:
        readings.append(new)
    while len(readings) > 2 and new.time - readings[0].time > SPEED_WINDOW_SECONDS:
        readings.popleft()


def _speed(readings: deque[_Reading], now: float) -> float | None:
    first, last = readings[0], readings[-1]
    if last.time - first.time < MIN_SPEED_SECONDS:
        return None
    if now - last.time > max(SPEED_WINDOW_SECONDS, last.time - first.time):
        return 0.0  # it is stuck in a step, and its last speed would hide that
    return (last.tokens - first.tokens) / (last.time - first.time)


class LoadWatch:
    """Keeps one model's figures current while someone reads them, as metrics or as a report.

    A core reports its load only with a client's own outputs, so a server that is idle on a shared
    core has to ask. The core answers between steps, which a reader must not wait long for.
    """

    def __init__(self, client: Callable[[], AbstractContextManager[CoreClient]]) -> None:
        self._client = client
        self._reporter = Reporter()
        self._began = self._until = 0.0
        self._polling: asyncio.Task[None] | None = None

    async def report(self, model: str) -> tuple[ModelReport, list[CoreReport]]:
        cores = self._reporter.report(model, await self.fresh_cores(), time.monotonic())
        with self._client() as client:
            return ModelReport(model, client.num_waiting, client.residence), cores

    async def fresh_cores(self) -> list[CoreStatus]:
        self._until = time.monotonic() + WATCH_SECONDS
        if self._polling is None or self._polling.done():
            self._began = time.monotonic()
            self._polling = asyncio.create_task(self._poll())
        while True:
            with self._client() as client:
                cores = client.cores()
            silent = any(c.state == "ready" and c.reported_at < self._began for c in cores)
            if not silent or time.monotonic() > self._began + FIRST_ANSWER_SECONDS:
                return cores
            await asyncio.sleep(0.002)

    async def _poll(self) -> None:
        with contextlib.suppress(EngineDeadError):  # the server is stopping
            while time.monotonic() < self._until:
                with self._client() as client:
                    client.ask_for_stats()
                    self._reporter.observe(client.cores())
                await asyncio.sleep(POLL_SECONDS)
