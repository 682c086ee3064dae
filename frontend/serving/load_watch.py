"""Keeps the gauges current while someone reads them.

A core reports its load only with a client's own outputs, so a frontend that is idle on a shared
core has to ask. The core answers between steps, which a scrape must not wait for.
"""

import asyncio
import contextlib
import time

from engine_core.frontend.async_pipeline import AsyncPipeline
from engine_core.frontend.serving.metrics import Metrics
from engine_core.proto.errors import EngineDeadError

POLL_SECONDS = 0.25
WATCH_SECONDS = 120.0
"""How long polling outlasts a scrape: longer than a scraper's interval."""

FIRST_ANSWER_SECONDS = 0.02
"""How long the scrape that starts the polling gives the core."""


class LoadWatch:
    def __init__(self, driver: AsyncPipeline, metrics: Metrics) -> None:
        self._driver = driver
        self._metrics = metrics
        self._until = 0.0
        self._polling: asyncio.Task[None] | None = None

    async def scrape(self) -> bytes:
        self._until = time.monotonic() + WATCH_SECONDS
        if self._polling is None or self._polling.done():
            self._polling = asyncio.create_task(self._poll())
            await asyncio.sleep(FIRST_ANSWER_SECONDS)
        return self._metrics.render()

    async def _poll(self) -> None:
        with contextlib.suppress(EngineDeadError):  # closed
            while time.monotonic() < self._until:
                with self._driver.client() as client:
                    client.ask_for_stats()
                await asyncio.sleep(POLL_SECONDS)
