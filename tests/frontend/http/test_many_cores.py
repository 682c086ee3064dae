"""One server on several cores: pinning, each core's metrics, and streams that outlive a core."""

import signal

import psutil
import pytest

from tests.frontend.http.servers import ENDLESS, SLOW, Server, on_core, parse_events
from tests.processes import Core, wait_until

CROWDING = {"prompt": "a", "n": 4, "max_tokens": 100}
"""More than a pool of 16 blocks holds at once."""


@pytest.fixture
def cores(new_address):
    with (
        Core.fake(new_address(), chats=False) as first,
        Core.fake(new_address(), num_blocks=16, chats=False) as second,
    ):
        yield first, second


@pytest.fixture
def pair(cores):
    with Server.on(cores[0], "--connect", cores[1].address) as server:
        yield server


def by_core(server, name):
    return [server.metric(name, engine=rank) for rank in "01"]


def test_a_header_pins_a_request_and_each_core_has_its_own_metrics(pair):
    for rank, tokens in (0, 3), (1, 5), (1, 5):
        reply = pair.post("/v1/completions", {"prompt": "a", "max_tokens": tokens}, on_core(rank))
        assert reply.status == 200
    assert by_core(pair, "generation_tokens_total") == [3, 10]
    assert by_core(pair, "e2e_request_latency_seconds_count") == [1, 2]
    assert pair.metric("cache_config_info", engine="1", num_gpu_blocks="16") == 1
    with pair.stream(on_core(0), **ENDLESS, n=2):
        wait_until(lambda: by_core(pair, "num_requests_running") == [2, 0])

    for bad in ("2", "-1", "", "one", "1.0", "0,1", "9" * 5000, "é"):
        reply = pair.post("/v1/completions", {"prompt": "a"}, on_core(bad))
        assert (reply.status, reply.error["param"]) == (400, "X-data-parallel-rank")
        assert "one of [0, 1]" in reply.error["message"]


def test_a_cores_counters_outlast_it_and_its_gauges_do_not(pair, cores):
    def crowd(core):
        pair.post("/v1/completions", CROWDING, on_core(1))
        return core.stats()["num_preemptions"]

    def preempted():
        return pair.metric("num_preemptions_total", engine="1")

    core = cores[1]
    first = crowd(core)
    assert by_core(pair, "num_preemptions_total") == [0, first] and first > 0
    with pair.stream(on_core(1), prompt=SLOW, max_tokens=200):
        core.send_signal(signal.SIGSTOP)
        wait_until(lambda: by_core(pair, "engine_up") == [1, 0])
        assert pair.metric("num_requests_running", engine="1") == 0
    assert (preempted(), pair.get("/ready").status) == (first, 200)

    core.send_signal(signal.SIGCONT)
    wait_until(lambda: pair.get("/status").json["cores"][1]["load"])
    assert preempted() == first  # the same run of the core, so they are not counted again

    core.kill()
    core.wait()
    wait_until(lambda: by_core(pair, "engine_up") == [1, 0])
    with Core.fake(core.address, num_blocks=20, chats=False) as successor:
        wait_until(lambda: by_core(pair, "engine_up") == [1, 1])
        second = crowd(successor)
        assert preempted() == first + second and second > 0
        assert pair.metric("cache_config_info", engine="1", num_gpu_blocks="20") == 1


def contents(raw):
    """How tokens are grouped into events follows the clock, so join them."""
    *events, last = parse_events(raw)
    joined = {}
    for choice in (choice for event in events for choice in event["choices"]):
        parts = joined.setdefault(choice["index"], {"text": b"", "ids": [], "scores": []})
        parts["text"] += choice["text"].encode()
        parts["ids"] += choice["token_ids"]
        parts["scores"] += choice["logprobs"]["token_logprobs"]
        parts["end"] = choice["finish_reason"]
    return joined, last["usage"]


def test_a_stream_has_the_same_content_when_its_core_is_killed(tiny_model):
    body = {"prompt": "hello", "n": 12, "max_tokens": 300, "ignore_eos": True, "seed": 3}
    body |= {"logprobs": 1, "return_token_ids": True, "stream_options": {"include_usage": True}}
    with Server("--model", tiny_model, "--max-num-seqs", 1, "--threads", 1) as server:
        with server.stream(**body) as stream:
            undisturbed = contents(stream.read())
        [victim] = psutil.Process(server.pid).children()
        with server.stream(**body) as stream:
            victim.suspend()
            made = server.metric("generation_tokens_total")
            victim.kill()
            assert contents(stream.read()) == undisturbed
        assert made < 2 * 12 * 300, "the kill came too late to prove anything"
