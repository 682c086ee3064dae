"""Spans, as a collector on loopback receives them."""

import asyncio
import queue
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc
from opentelemetry.sdk.trace import TracerProvider

from engine_core import (
    LLM,
    AsyncLLM,
    ConfigError,
    EngineDeadError,
    InvalidRequestError,
    LLMEngine,
    SamplingParams,
    StructuredOutputsParams,
)
from engine_core.frontend.telemetry import tracing
from tests.frontend.http.servers import ENDLESS, SLOW, Server, ask
from tests.processes import PATIENCE, Core

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
HEADERS = {"Traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "vendor=7"}
SECRET = "a secret prompt"
THREE = SamplingParams(max_tokens=3, ignore_eos=True)


class Collector:
    """It speaks both protocols."""

    def __init__(self):
        self.spans, self.received = queue.SimpleQueue(), []
        collector = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                collector.Export(otlp.ExportTraceServiceRequest.FromString(body), None)
                self.send_response(200)
                self.end_headers()

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        self.http = f"http://127.0.0.1:{self._http.server_port}/v1/traces"
        self._grpc = grpc.server(ThreadPoolExecutor(1))
        otlp_grpc.add_TraceServiceServicer_to_server(self, self._grpc)
        self.grpc = f"grpc://127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}"
        self._grpc.start()

    def Export(self, request, _):
        self.received.append(request)
        for resource in request.resource_spans:
            for span in (span for scope in resource.scope_spans for span in scope.spans):
                self.spans.put(span)
        return otlp.ExportTraceServiceResponse()

    def next(self):
        span = self.spans.get(timeout=PATIENCE)
        return span, {each.key: _plain(each.value) for each in span.attributes}

    def close(self):
        self._http.shutdown()
        self._http.server_close()
        self._grpc.stop(None).wait()


def _plain(value):
    if (kind := value.WhichOneof("value")) == "array_value":
        return [_plain(each) for each in value.array_value.values]
    return getattr(value, kind)


@pytest.fixture(autouse=True)
def direct(monkeypatch):
    for name in ("no_proxy", "no_grpc_proxy"):
        monkeypatch.setenv(name, "127.0.0.1")


@pytest.fixture
def collector(monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
    collector = Collector()
    yield collector
    collector.close()
    assert SECRET not in str(collector.received)


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_request_is_a_span_under_its_callers(fake_core, collector, protocol):
    params = SamplingParams(max_tokens=3, n=2, temperature=0.5, top_p=0.75, ignore_eos=True)

    async def run(llm):
        return [each async for each in llm.generate(SECRET, params, "mine", trace_headers=HEADERS)]

    endpoint = getattr(collector, protocol)
    with AsyncLLM.connect(fake_core.address, otlp_traces_endpoint=endpoint) as llm:
        *_, output = asyncio.run(run(llm))
        span, values = collector.next()
    assert (span.name, span.kind, span.status.code) == ("llm_request", span.SPAN_KIND_SERVER, 0)
    assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE, PARENT)
    assert span.trace_state == "vendor=7"
    expected = {"id": "mine", "max_tokens": 3, "n": 2, "temperature": 0.5, "top_p": 0.75}
    assert {name: values[f"gen_ai.request.{name}"] for name in expected} == expected
    assert values["gen_ai.usage.prompt_tokens"] == len(output.prompt_token_ids)
    assert values["gen_ai.usage.completion_tokens"] == 6
    assert values["gen_ai.response.finish_reasons"] == ["length", "length"]
    times = output.metrics
    assert span.start_time_unix_nano == int(times.arrival_time * 1e9)
    assert values["gen_ai.latency.e2e"] == times.finished_time - times.arrival_time
    assert values["gen_ai.latency.time_in_queue"] == times.time_in_queue
    first_token = times.first_token_time - times.arrival_time
    assert values["gen_ai.latency.time_to_first_token"] == first_token
    decode = times.last_token_time - times.first_token_time
    assert values["gen_ai.latency.time_in_model_decode"] == pytest.approx(decode, abs=1e-6)


def test_the_parent_is_the_header_or_else_the_current_span(fake_core, collector):
    with LLMEngine.connect(fake_core.address, otlp_traces_endpoint=collector.http) as engine:
        with TracerProvider(shutdown_on_exit=False).get_tracer("t").start_as_current_span("s") as s:
            engine.generate("hi", THREE)
        assert int(collector.next()[0].parent_span_id.hex(), 16) == s.get_span_context().span_id

        for name, header in (("unsampled", f"00-{TRACE}-{PARENT}-00"), ("malformed", "00-zz")):
            engine.add_request(name, "hi", THREE, trace_headers={"traceparent": header})
            while engine.has_unfinished_requests():
                engine.step()
        span, values = collector.next()
        assert (values["gen_ai.request.id"], span.parent_span_id) == ("malformed", b"")

        for bad in ("00-zz", {"traceparent": 5}):
            with pytest.raises(InvalidRequestError, match="trace_headers"):
                engine.add_request("bad", "hi", trace_headers=bad)


def test_aborted_failed_and_unfinished_requests_have_spans(tiny_core, collector, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "1000000")  # so only closing sends them
    monkeypatch.setattr(tracing, "FLUSH_SECONDS", PATIENCE)
    broken = SamplingParams(structured_outputs=StructuredOutputsParams(regex=f"({SECRET}"))
    with LLMEngine.connect(tiny_core.address, otlp_traces_endpoint=collector.http) as engine:
        engine.add_request("aborted", SECRET, THREE)
        engine.abort_request("aborted")
        with pytest.raises(InvalidRequestError):
            engine.generate(SECRET, broken, "failed")
        engine.add_request("unfinished", SECRET, THREE)
    assert collector.spans.qsize() == 3
    assert [
        (v["gen_ai.request.id"], *v["gen_ai.response.finish_reasons"], span.status.code)
        for span, v in (collector.next() for _ in range(3))
    ] == [("aborted", "abort", 0), ("failed", "error", 2), ("unfinished", "abort", 0)]


def test_losing_every_core_is_an_error_in_the_span(collector, new_address):
    with Core.fake(new_address()) as core:
        llm = LLM.connect(core.address, otlp_traces_endpoint=collector.http, recovery_timeout=0)
        with llm, pytest.raises(EngineDeadError):
            for _ in llm.stream(SLOW, SamplingParams(max_tokens=4000)):
                core.kill()
        assert collector.next()[1]["error.type"] == "EngineDeadError"


def test_the_servers_workers_trace_answers_and_hangups(fake_core, collector):
    flags = ("--otlp-traces-endpoint", collector.http, "--api-server-count", 2)
    with Server.on(fake_core, *flags) as server:
        body = {"messages": ask(SECRET), "max_tokens": 2}
        answer = server.post("/v1/chat/completions", body, HEADERS).json
        span, values = collector.next()
        assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE, PARENT)
        assert values["gen_ai.request.id"] == answer["id"]
        assert values["gen_ai.usage.prompt_tokens"] == answer["usage"]["prompt_tokens"]
        with server.stream(**ENDLESS):
            pass
        span, values = collector.next()
        assert (span.parent_span_id, values["gen_ai.response.finish_reasons"]) == (b"", ["abort"])


def test_a_silent_collector_holds_up_neither_requests_nor_the_exit(fake_core):
    """An export may take for ever here, and the SDK's own wait at exit is longer than ours."""
    script = """
import sys
from engine_core import LLM
frontends = [LLM.connect(sys.argv[1], otlp_traces_endpoint=each) for each in sys.argv[2:]]
for llm in frontends * 3:
    llm.generate("hi", use_tqdm=False)
"""
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "100000")
        patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "1")
        place = f"127.0.0.1:{silent.getsockname()[1]}"
        endpoints = [f"grpc://{place}", f"http://{place}/v1/traces"]
        command = [sys.executable, "-c", script, fake_core.address, *endpoints]
        subprocess.run(command, check=True, timeout=29)


@pytest.mark.parametrize(
    "endpoint", ["", "localhost:4317", "grpc://h:1/v1/traces", "ftp://h", "http://h:x", "http://["]
)
def test_a_bad_endpoint_is_refused_before_a_model_is_looked_for(endpoint):
    with pytest.raises(ConfigError, match="Use grpc://HOST:4317"):
        LLM("/no/such/model", otlp_traces_endpoint=endpoint)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry.exporter.otlp.proto.grpc.trace_exporter", None)
    with pytest.raises(ConfigError, match=r"engine-core\[otel\]"):
        LLM("/no/such/model", otlp_traces_endpoint="grpc://127.0.0.1:1")
