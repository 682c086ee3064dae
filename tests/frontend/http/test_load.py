"""Many clients, clients that leave, and what the metrics say of them."""

import asyncio
import contextlib
import http.client
import io
import resource
from types import SimpleNamespace

import pytest

from engine_core import LLM, SamplingParams
from tests.frontend.http.servers import ENDLESS, Server, parse_events, request_bytes, say
from tests.processes import Core, wait_until

ODD_NAME = 'a"b\\c{d}'


@pytest.fixture(scope="module")
def small_core(new_address):
    with Core.fake(new_address(), max_num_seqs=2) as core:
        yield core


@pytest.fixture(scope="module")
def small_server(small_core):
    flags = ["--max-num-queued-reqs", 4, "--log-stats-interval", 0.2]
    with Server.on(small_core, *flags, "--served-model-name", ODD_NAME) as server:
        yield server


def load(core):
    stats = core.stats()
    return stats["num_running_reqs"], stats["num_waiting_reqs"]


@contextlib.contextmanager
def sent(server, **body):
    """A request whose answer nobody reads. Leaving hangs up."""
    with server.socket() as connection:
        connection.sendall(request_bytes("/v1/completions", body))
        yield


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_aborts_a_request_that_is_queued_or_running(small_server, small_core, stream):
    aborted = small_server.metric("request_success_total", finished_reason="abort")
    with sent(small_server, **ENDLESS, n=2, stream=stream):
        wait_until(lambda: load(small_core) == (2, 0))
        with sent(small_server, **ENDLESS | {"prompt": ["a", "b"]}, stream=stream):
            wait_until(lambda: load(small_core) == (2, 2))
        wait_until(lambda: load(small_core) == (2, 0))
    small_core.wait_until_idle()
    wait_until(
        lambda: small_server.metric("request_success_total", finished_reason="abort") == aborted + 4
    )


def test_a_hang_up_in_the_middle_of_a_body_is_no_event(server):
    for path in ("/v1/completions", "/tokenize"):
        with server.socket() as connection:
            connection.sendall(request_bytes(path, ENDLESS)[:-5])
    assert server.complete(prompt="a").status == 200
    assert "ERROR" not in server.log


def test_a_full_queue_refuses_with_429_until_there_is_room(small_server, small_core):
    with small_server.stream(**ENDLESS, n=3):
        assert small_server.complete(prompt="a", n=2).status == 429
        with sent(small_server, **ENDLESS):
            wait_until(lambda: load(small_core) == (2, 2))
            reply = small_server.complete(prompt="a")
            assert (reply.status, reply.headers["retry-after"]) == (429, "1")
            assert "--max-num-queued-reqs" in reply.error["message"]
            assert small_server.get("/ready").status == 200
    small_core.wait_until_idle()
    assert small_server.complete(prompt="a", n=4).status == 200
    assert small_server.complete(prompt="a", n=5).status == 400


@pytest.mark.slow
def test_a_client_that_stops_reading_holds_up_nobody_and_loses_nothing(server):
    body = {"prompt": "a", "max_tokens": 300, "n": 16, "logprobs": 20, "return_token_ids": True}
    made = server.metric("generation_tokens_total")
    with server.stream(**body) as unread:
        wait_until(lambda: server.metric("generation_tokens_total") == made + 4800)
        assert server.complete(prompt="a").status == 200
        events = parse_events(unread.read())
    assert sum(len(event["choices"][0]["token_ids"]) for event in events) == 4800


@pytest.mark.slow
def test_3000_streams_at_once_each_get_their_own_text(server, fake_core):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 8192), most))

    async def text(number, all_connected):
        reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
        await all_connected.wait()
        body = {"prompt": say(f"number {number}"), "stream": True}
        writer.write(request_bytes("/v1/completions", body))
        raw = await reader.readuntil(b"\r\n0\r\n\r\n")
        writer.close()
        response = http.client.HTTPResponse(SimpleNamespace(makefile=lambda _: io.BytesIO(raw)))
        response.begin()
        return "".join(event["choices"][0]["text"] for event in parse_events(response.read()))

    async def texts():
        all_connected = asyncio.Barrier(3000)
        return await asyncio.gather(*(text(number, all_connected) for number in range(3000)))

    assert asyncio.run(texts()) == [f"number {number}" for number in range(3000)]
    fake_core.wait_until_idle()


def test_counters_and_histograms_follow_the_requests(small_server):
    expected = {
        "prompt_tokens_total": 80,
        "generation_tokens_total": 10,
        "prefix_cache_queries_total": 80,
        "prefix_cache_hits_total": 32,
        "num_preemptions_total": 0,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 8,
        "e2e_request_latency_seconds_count": 2,
        "request_queue_time_seconds_count": 2,
        "request_prefill_time_seconds_count": 2,
        "request_decode_time_seconds_count": 2,
        "request_prompt_tokens_sum": 80,
        "request_generation_tokens_sum": 10,
    }
    before = {name: small_server.metric(name) for name in expected}
    for _ in range(2):
        small_server.complete(prompt=[77] * 40, max_tokens=5)
    assert {name: small_server.metric(name) - before[name] for name in expected} == expected
    assert small_server.metric("cache_config_info", block_size="16", num_gpu_blocks="8192") == 1
    ours = [sample for sample in small_server.samples() if sample.name.startswith("vllm:")]
    assert {(each.labels["model_name"], each.labels["engine"]) for each in ours} == {
        (ODD_NAME, "0")
    }


def test_gauges_follow_another_clients_work_while_this_server_is_idle(small_server, small_core):
    def gauges():
        names = ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"]
        running, waiting, usage = map(small_server.metric, names)
        return running, waiting, 0 < usage < 1

    with LLM.connect(small_core.address) as other:
        outputs = other.stream("<|pause|>", SamplingParams(n=3, max_tokens=4000))
        next(outputs)
        wait_until(lambda: gauges() == (2, 1, True))
        outputs.close()
        wait_until(lambda: gauges() == (0, 0, False))


def test_a_busy_server_logs_its_throughput_and_load(small_server, small_core):
    start = len(small_server.log)
    with small_server.stream(**ENDLESS, n=3):
        wait_until(lambda: "tok/s; 2 running, 1 waiting; KV cache" in small_server.log[start:])
    small_core.wait_until_idle()
