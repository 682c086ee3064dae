"""The probes, the metrics and the status report.

A probe passes while any model passes it. An orchestrator stops or bypasses a server whose probe
fails, which would take the working models down with a broken one. `?model=` asks about one.
"""

import asyncio
from collections.abc import Callable

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from engine_core.client.core_client import CoreClient
from engine_core.frontend.api.errors import StatusError
from engine_core.frontend.api.models import Models
from engine_core.frontend.http import exchange
from engine_core.frontend.http.admission import Admission
from engine_core.frontend.telemetry.core_metrics import ModelCores
from engine_core.frontend.telemetry.metrics import Metrics
from engine_core.frontend.telemetry.status import LoadWatch, Report
from engine_core.proto.errors import EngineError


def monitoring_routes(models: Models, admission: Admission, metrics: Metrics) -> list[Route]:
    monitor = _Monitor(models, admission, metrics)
    return [
        Route("/status", monitor.status),
        Route("/health", monitor.health),
        Route("/ping", monitor.health, methods=["GET", "POST"]),  # SageMaker's probe
        Route("/ready", monitor.ready),
        Route("/metrics", monitor.metrics),
    ]


class _Monitor:
    def __init__(self, models: Models, admission: Admission, metrics: Metrics) -> None:
        self._models, self._admission, self._metrics = models, admission, metrics
        self._watches = {each.model: LoadWatch(each.driver.client) for each in models.services}

    async def health(self, request: Request) -> Response:
        return self._probe(request, CoreClient.check_health)

    async def ready(self, request: Request) -> Response:
        self._admission.check_ready()
        return self._probe(request, CoreClient.check_serving)

    async def metrics(self, _: Request) -> Response:
        fresh = await asyncio.gather(*(watch.fresh_cores() for watch in self._watches.values()))
        scraped = self._metrics.render(
            [
                ModelCores(m.name, cores, m.adapters)
                for m, cores in zip(self._watches, fresh, strict=True)
            ]
        )
        return Response(scraped, media_type=CONTENT_TYPE_LATEST)

    async def status(self, _: Request) -> Response:
        parts = (watch.report(model.name) for model, watch in self._watches.items())
        return exchange.json_response(Report.of(await asyncio.gather(*parts)))

    def _probe(self, request: Request, check: Callable[[CoreClient], None]) -> Response:
        """It needs no key, so its errors list no names."""
        services = self._models.services
        if name := request.query_params.get("model"):
            if (model := self._models.catalog.find(name)) is None:
                raise StatusError(404, "model_not_found", "There is no such model here.", "model")
            services = [self._models.service(model)]
        causes = []
        for service in services:
            try:
                with service.driver.client() as client:
                    check(client)
                return Response()
            except EngineError as error:
                causes.append(str(error))
        raise StatusError(503, "engine_unavailable", " ".join(causes))
