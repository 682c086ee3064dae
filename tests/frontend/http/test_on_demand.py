"""Two models behind two server processes, in memory that holds only one of them."""

import contextlib
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from engine_core.proto.messages import Call, Reply
from tests.frontend.http.servers import Server, request_bytes
from tests.frontend.http.test_workers import workers
from tests.processes import COMMAND, RawClient, wait_until

GREEDY = {"prompt": list(range(10, 110)), "max_tokens": 8, "temperature": 0, "logprobs": 0}


@pytest.fixture(scope="module")
def server(tiny_model, tiny_embedder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("on-demand")
    models = [
        {"model": str(tiny_model), "served-model-name": "chat"},
        {"model": str(tiny_embedder), "served-model-name": "vectors"},
    ]
    (folder / "models.yaml").write_text(json.dumps({"models": models}))
    flags = "--model-memory-bytes=150m", "--api-server-count=2", "--threads=1", "--enable-admin-api"
    store = "--kv-store", folder / "store", "--kv-store-loads=always"
    with Server("--config", folder / "models.yaml", *flags, *store) as server:
        yield server


def residences(server):
    return {each["id"]: each["residence"] for each in server.get("/v1/models").json["data"]}


def load_chat(server):
    reply = server.complete(**GREEDY).json
    wait_until(lambda: residences(server) == {"chat": "loaded", "vectors": "unloaded"})
    return reply


@contextlib.contextmanager
def chat_is_busy(server):
    """An update that never goes on keeps requests unfinished for as long as the test likes."""
    with RawClient(server.get("/status").json["cores"][0]["address"]) as raw:
        raw.send(Call(0, "begin_update", ["u", None, 0, 1e6]))
        while not isinstance(reply := raw.receive(), Reply):
            pass
        assert reply.failure is None
        yield


def chat_has_a_request(server):
    return (server.get("/status").json["cores"][0]["load"] or {}).get("waiting")


def test_an_unloaded_model_is_listed_and_healthy_and_only_real_work_loads_it(server):
    load_chat(server)
    loads = server.log.count("Loading ")
    for path in "/health", "/ready", "/is_sleeping":
        assert server.get(f"{path}?model=vectors").status == 200
    assert server.post("/tokenize", {"model": "vectors", "prompt": "a cat"}).status == 200
    assert server.post("/v1/embeddings", {"input": []}).status == 400
    report = server.get("/status").json
    assert report["models"][1]["residence"] == report["cores"][1]["state"] == "unloaded"
    assert server.metric("model_loaded", model_name="vectors") == 0
    table = subprocess.check_output([COMMAND, "status", "--url", server.url], text=True)
    assert "the model loads when a request asks for it" in table
    assert server.log.count("Loading ") == loads


def test_a_request_waits_for_anothers_to_end_which_then_starts_again_from_the_store(server):
    def embeddings_wait():
        return any(server.get("/status").json["models"][1]["waiting"] for _ in range(5))

    cold = load_chat(server)
    with ThreadPoolExecutor() as threads:
        with chat_is_busy(server):
            held = threads.submit(server.complete, **GREEDY)
            wait_until(lambda: chat_has_a_request(server))
            with server.socket() as impatient:
                impatient.sendall(request_bytes("/v1/embeddings", {"input": "a cat"}))
                wait_until(embeddings_wait)
            embedded = threads.submit(server.post, "/v1/embeddings", {"input": "a cat"})
            wait_until(embeddings_wait)
            assert residences(server) == {"chat": "loaded", "vectors": "unloaded"}
        assert held.result().json["choices"] == cold["choices"]
        assert len(embedded.result().json["data"][0]["embedding"]) == 48
    assert residences(server)["chat"] == "unloaded"

    warm = load_chat(server)
    assert warm["choices"] == cold["choices"]
    assert warm["usage"]["prompt_tokens_details"]["cached_tokens"] == 96
    assert "WARNING" not in server.log


def test_a_paused_model_makes_room_and_answers_once_any_process_resumes_it(server):
    expected = load_chat(server)["choices"]
    assert server.post("/pause?model=chat&mode=keep", {}).status == 200
    with ThreadPoolExecutor() as threads:
        held = [threads.submit(server.complete, **GREEDY) for _ in range(4)]
        try:
            wait_until(lambda: chat_has_a_request(server) == len(held))
            assert server.post("/v1/embeddings", {"input": "a cat"}).status == 200
            wait_until(lambda: residences(server) == {"chat": "unloaded", "vectors": "loaded"})
            assert not any(each.done() for each in held)
        finally:
            assert server.post("/resume?model=chat", {}).status == 200
        assert [each.result().json["choices"] for each in held] == [expected] * len(held)


def test_the_holds_of_killed_server_processes_end_with_them(server):
    load_chat(server)
    with chat_is_busy(server), server.socket() as client:
        client.sendall(request_bytes("/v1/completions", GREEDY))
        wait_until(lambda: chat_has_a_request(server))
        killed = list(map(psutil.Process, workers(server)))
        for worker in killed:
            worker.kill()
        psutil.wait_procs(killed)
        assert server.post("/v1/embeddings", {"input": "a cat"}).status == 200
    assert server.complete(**GREEDY).status == 200
