"""Keeps the cores' figures current while someone reads them, as metrics or as a report.

A core reports its load only with a client's own outputs, so a frontend that is idle on a shared
core has to ask. The core answers between steps, which a reader must not wait long for.
"""

import asyncio
import contextlib
import time

from engine_core.client.member import CoreStatus
from engine_core.frontend.serving.metrics import Metrics
from engine_core.frontend.serving.service import Service
from engine_core.frontend.status.report import Report, Reporter
from engine_core.proto.errors import EngineDeadError

POLL_SECONDS = 0.25
WATCH_SECONDS = 120.0
"""How long polling outlasts a reading: longer than a scraper's interval."""

FIRST_ANSWER_SECONDS = 0.2
"""How long the reading that starts the polling gives the cores, since all it has is old."""


class LoadWatch:
    def __init__(self, service: Service, metrics: Metrics) -> None:
        self._service = service
        self._metrics = metrics
        self._reporter = Reporter()
        self._began = self._until = 0.0
        self._polling: asyncio.Task[None] | None = None

    async def scrape(self) -> bytes:
        return self._metrics.render(await self._fresh_cores(), self._service.model.adapters)

    async def report(self) -> Report:
        cores = await self._fresh_cores()
        with self._service.driver.client() as client:
            waiting = client.num_waiting
        return self._reporter.report(self._service.model.names[0], cores, time.monotonic(), waiting)

    async def _fresh_cores(self) -> list[CoreStatus]:
        self._until = time.monotonic() + WATCH_SECONDS
        if self._polling is None or self._polling.done():
            self._began = time.monotonic()
            self._polling = asyncio.create_task(self._poll())
        while True:
            cores = self._service.cores()
            silent = any(c.state == "ready" and c.reported_at < self._began for c in cores)
            if not silent or time.monotonic() > self._began + FIRST_ANSWER_SECONDS:
                return cores
            await asyncio.sleep(0.002)

    async def _poll(self) -> None:
        with contextlib.suppress(EngineDeadError):  # the server is stopping
            while time.monotonic() < self._until:
                with self._service.driver.client() as client:
                    client.ask_for_stats()
                    self._reporter.observe(client.cores())
                await asyncio.sleep(POLL_SECONDS)
