"""An OpenTelemetry span for each request. It holds counts and times, and never any text.

The provider is our own, so a program's global one is left alone. Spans leave from the SDK's thread
and through its bounded queue, so no request waits for a collector.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol
from urllib.parse import urlsplit

from engine_core.frontend.telemetry.stats import FinishedRequestStats
from engine_core.proto.errors import ConfigError, EngineError
from engine_core.proto.messages import EngineCoreRequest

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter
    from opentelemetry.trace import Span

FLUSH_SECONDS = 0.5
"""How long closing waits for the last spans to leave. The SDK would wait for 30."""

_MAX_ID_CHARS = 200


class Traced(Protocol):
    """A request in a frontend."""

    error: EngineError | None

    def summary(self) -> FinishedRequestStats: ...


def check_tracing(endpoint: str | None) -> None:
    """For use before a model is loaded, which may take minutes."""
    if endpoint is not None:
        _exporter_module(endpoint)


def _exporter_module(endpoint: str) -> Any:
    """OTLP over HTTP is given a path, and over gRPC it has none."""
    try:
        url = urlsplit(endpoint)
        over_http = bool(url.path.strip("/"))
        schemes = ("http", "https") if over_http else ("grpc", "http", "https")
        sound = url.scheme in schemes and url.hostname and url.port != 0
    except ValueError:
        sound = False
    if not sound:
        raise ConfigError(
            f"otlp_traces_endpoint is {endpoint!r}. Use grpc://HOST:4317 for gRPC, or "
            "http://HOST:4318/v1/traces for HTTP."
        )
    try:
        protocol = "http" if over_http else "grpc"
        return import_module(f"opentelemetry.exporter.otlp.proto.{protocol}.trace_exporter")
    except ImportError as error:
        raise ConfigError(
            f"otlp_traces_endpoint needs OpenTelemetry ({error}). "
            "Run: pip install 'engine-core[otel]'"
        ) from None


def _exporter(endpoint: str) -> SpanExporter:
    module = _exporter_module(endpoint)
    # gRPC's exporter knows only the schemes http and https.
    url = f"http{endpoint[4:]}" if urlsplit(endpoint).scheme == "grpc" else endpoint
    exporter: SpanExporter = module.OTLPSpanExporter(endpoint=url)
    return exporter


class RequestTracer:
    def __init__(self, endpoint: str, model: str) -> None:
        exporter = _exporter(endpoint)
        from opentelemetry import trace
        from opentelemetry.sdk.resources import SERVICE_NAME, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        service = {SERVICE_NAME: os.environ.get("OTEL_SERVICE_NAME") or "engine-core"}
        self._provider = TracerProvider(resource=Resource.create(service), shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("engine_core")
        self._extract = TraceContextTextMapPropagator().extract
        self._kind, self._failed = trace.SpanKind.SERVER, trace.StatusCode.ERROR
        self._model = model
        self._spans: dict[Traced, Span] = {}
        # Closing may come at exit, when no thread can be started any more.
        self._closing, self._closed = threading.Event(), threading.Event()
        threading.Thread(target=self._flush_on_closing, name="last spans", daemon=True).start()

    def begin(
        self,
        state: Traced,
        request: EngineCoreRequest,
        arrival_time: float,
        headers: dict[str, str],
    ) -> None:
        """Without a `traceparent`, the parent is the span that is current in this program."""
        self._spans[state] = self._tracer.start_span(
            "llm_request",
            self._extract(headers) if "traceparent" in headers else None,
            self._kind,
            _present({"gen_ai.request.model": self._model} | _asked(request)),
            start_time=int(arrival_time * 1e9),
        )

    def end(self, state: Traced) -> None:
        if (span := self._spans.pop(state, None)) is None:
            return
        span.set_attributes(_present(_outcome(state.summary())))
        # A reader that meets an error, such as the loss of every core, aborts on its way out.
        if isinstance(error := state.error or sys.exception(), EngineError):
            span.set_status(self._failed)  # with no message, since that may quote the request
            span.set_attribute("error.type", type(error).__name__)
        span.end()

    def close(self) -> None:
        for state in list(self._spans):
            self.end(state)
        self._closing.set()
        self._closed.wait(FLUSH_SECONDS)

    def _flush_on_closing(self) -> None:
        self._closing.wait()
        self._provider.shutdown()
        self._closed.set()


def _asked(request: EngineCoreRequest) -> dict[str, Any]:
    names = () if request.pooling_params else ("max_tokens", "temperature", "top_p", "n")
    asked = {f"gen_ai.request.{name}": getattr(request.sampling_params, name) for name in names}
    return {"gen_ai.request.id": request.request_id[:_MAX_ID_CHARS]} | asked


def _outcome(summary: FinishedRequestStats) -> dict[str, Any]:
    times = summary.metrics
    first_token = _between(times.arrival_time, times.first_token_time)
    last_token = _between(times.arrival_time, times.last_token_time)
    return {
        "gen_ai.response.finish_reasons": list(summary.finish_reasons),
        "gen_ai.usage.prompt_tokens": summary.num_prompt_tokens,
        "gen_ai.usage.cached_tokens": summary.num_cached_tokens,
        "gen_ai.usage.completion_tokens": summary.num_generation_tokens,
        "gen_ai.latency.e2e": (times.finished_time or time.time()) - times.arrival_time,
        "gen_ai.latency.time_in_queue": times.time_in_queue,
        "gen_ai.latency.time_to_first_token": first_token,
        "gen_ai.latency.time_in_model_prefill": _between(times.time_in_queue, first_token),
        "gen_ai.latency.time_in_model_decode": _between(first_token, last_token),
        "gen_ai.latency.time_in_model_inference": _between(times.time_in_queue, last_token),
    }


def _between(start: float | None, end: float | None) -> float | None:
    return None if start is None or end is None else max(end - start, 0.0)


def _present(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}
