"""Starting, guarding, losing the core, and stopping."""

import os
import signal
import subprocess
import sys
import time
from importlib.metadata import version

import openai
import psutil
import pytest

from engine_core.frontend.http.access import ApiKey
from engine_core.models.checkpoint import Checkpoint
from tests.frontend.http.servers import ENDLESS, Server, ask, parse_events, request_bytes, say
from tests.processes import COMMAND, PATIENCE, REAL_MODEL, Core, wait_until

ORIGIN = "https://app.example"


@pytest.fixture(scope="module")
def guarded(fake_core):
    flags = ["--api-key", "first", "--api-key", "sécond", "--allowed-origins", ORIGIN]
    with Server.on(fake_core, *flags) as server:
        yield server


@pytest.mark.parametrize(
    "path",
    [
        "/v1/completions",
        "/v1/chat/completions",
        "/v1/models",
        "/tokenize",
        "/detokenize",
        "/tokenizer_info",
        "/metrics",
        "/status",
        "//",
        "/version",
        "/health/../metrics",
        "/nothing",
    ],
)
def test_with_a_key_every_route_needs_it(guarded, path):
    for offered in (None, "Bearer", "Bearer firs", "Bearer first1", "Basic first", "Bearer ÿ"):
        for method in ("GET", "POST", "OPTIONS"):
            reply = guarded.request(method, path, headers=offered and {"Authorization": offered})
            assert (reply.status, reply.error["code"]) == (401, "invalid_api_key")


def test_probes_need_no_key_and_any_of_the_keys_will_do(guarded):
    assert guarded.get("/health").status == guarded.get("/ready").status == 200
    assert guarded.get("/ping").status == guarded.post("/ping", b"").status == 200
    second = {"Authorization": "bearer sécond".encode()}
    assert guarded.get("/version", second).json == {"version": version("engine-core")}
    assert guarded.sdk.with_options(api_key="first").models.list().data
    with pytest.raises(openai.AuthenticationError):
        guarded.sdk.models.list()


def test_a_key_may_come_as_x_api_key_and_has_the_same_cache(guarded):
    def cached(headers):
        reply = guarded.post("/v1/completions", {"prompt": list(range(300, 340))}, headers)
        return reply.json["usage"]["prompt_tokens_details"]["cached_tokens"]

    for wrong in ("", "firs", "Bearer first"):
        assert guarded.get("/version", {"x-api-key": wrong}).status == 401
    assert cached({"Authorization": "Bearer first"}) == 0
    assert cached({"X-Api-Key": "first"}) == 32
    assert cached({"x-api-key": "first", "Authorization": "Bearer wrong"}) == 32
    assert cached({"x-api-key": "first", "Authorization": "Bearer sécond".encode()}) == 0


def test_only_listed_origins_may_call_from_a_page(guarded, server):
    def allowed(server, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        headers["Access-Control-Request-Headers"] = "authorization"
        reply = server.request("OPTIONS", "/v1/completions", headers=headers)
        return reply.status == 200 and reply.headers["access-control-allow-origin"] == origin

    assert allowed(guarded, ORIGIN)
    assert not allowed(guarded, "https://other.example") and not allowed(server, ORIGIN)
    refusal = guarded.get("/v1/models", {"Origin": ORIGIN})
    assert refusal.headers["access-control-allow-origin"] == ORIGIN


def test_keys_share_no_cache_whatever_salt_they_send(guarded, server):
    def cached(key, **salt):
        body = {"prompt": list(range(200, 240)), **salt}
        reply = guarded.post("/v1/completions", body, {"Authorization": f"Bearer {key}".encode()})
        return reply.json["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached(key) for key in ("first", "sécond", "first", "sécond")] == [0, 0, 32, 32]
    assert [cached(key, cache_salt="s") for key in ("first", "sécond", "first")] == [0, 0, 32]
    firsts = ApiKey("first").cache_salt("")  # as any process or frontend with that key makes it
    assert [cached("sécond", cache_salt=salt) for salt in ("first", firsts)] == [0, 0]
    for salt, expected in ((None, 0), (firsts, 32)):
        usage = server.complete(prompt=list(range(200, 240)), cache_salt=salt).json["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == expected


def test_a_key_changes_neither_tokenizing_nor_the_check_of_a_salt(guarded):
    key = {"Authorization": "Bearer first"}
    assert guarded.post("/tokenize", {"prompt": "a"}, key).status == 200
    assert "cache_salt" not in guarded.log
    for salt in ("", 7):
        reply = guarded.post("/v1/completions", {"prompt": "a", "cache_salt": salt}, key)
        assert (reply.status, reply.error["param"]) == (400, "cache_salt")


def test_an_idle_server_never_wakes(guarded):
    def slept_through():
        before = psutil.Process(guarded.pid).num_ctx_switches()
        time.sleep(0.6)  # the window is the test: it spans a heartbeat and any polling loop
        return psutil.Process(guarded.pid).num_ctx_switches() == before

    wait_until(slept_through)


def test_it_listens_on_loopback_only_and_keeps_connections(server):
    sockets = psutil.Process(server.pid).net_connections()
    assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
    with server.connection() as connection:
        for _ in range(2):
            connection.request("POST", "/v1/completions", '{"prompt": "a", "stream": true}')
            response = connection.getresponse()
            assert parse_events(response.read()) and not response.will_close


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_with_no_core_requests_end_and_probes_fail_until_one_is_back(new_address, fate):
    with (
        Core.fake(new_address(), chats=False) as core,
        Server.on(core, "--recovery-timeout", 0.2) as server,
        server.socket() as unstreamed,
        server.stream(**ENDLESS) as stream,
    ):
        unstreamed.sendall(request_bytes("/v1/completions", ENDLESS))
        wait_until(lambda: server.metric("num_requests_running") == 2)
        core.send_signal(fate)
        assert parse_events(stream.read())[-1]["error"]["code"] == "engine_unavailable"
        assert unstreamed.recv(12) == b"HTTP/1.1 503"
        assert server.get("/ping").status == server.post("/ping", b"").status == 503
        for reply in (server.get("/health"), server.get("/ready"), server.complete(prompt="a")):
            assert reply.status == 503 and core.address in reply.error["message"]
        wait_until(lambda: server.metric("num_requests_running") == 0)
        assert server.log.count("is down") == 1
        core.kill()
        core.wait()
        with Core.fake(core.address, chats=False):
            wait_until(lambda: "is back" in server.log)  # with no request to prompt it
            for reply in (server.get("/health"), server.get("/ready"), server.complete(prompt="a")):
                assert reply.status == 200


def test_probes_and_metrics_do_not_wait_for_a_step_and_no_stream_starts_before_a_token(new_address):
    with Core.fake(new_address()) as core, Server.on(core) as server, server.socket() as waiting:
        with server.stream(**ENDLESS):
            body = {"messages": ask("<|hang|>"), "stream": True}
            waiting.sendall(request_bytes("/v1/chat/completions", body))
            for _ in range(50):
                for path in ("/health", "/ready", "/metrics", "/status"):
                    assert server.get(path).status == 200
        waiting.setblocking(False)
        with pytest.raises(BlockingIOError):
            waiting.recv(1)


def test_sigterm_finishes_what_is_in_flight_and_refuses_the_rest(new_address):
    with (
        Core.fake(new_address(), chats=False) as core,
        Server.on(core) as server,
        server.stream(prompt="<|pause|>" + say("x" * 50), max_tokens=99) as finite,
    ):
        with server.stream(**ENDLESS):
            server.terminate()
            wait_until(lambda: server.get("/ready").status == 503)
            refusal = server.complete(prompt="a")
            assert (refusal.error["code"], refusal.headers["retry-after"]) == ("shutting_down", "1")
            assert server.get("/health").status == 200
        events = parse_events(finite.read())
        assert "".join(event["choices"][0]["text"] for event in events) == "x" * 50
        assert server.wait(PATIENCE) == 0


@pytest.mark.parametrize(("timeout", "signals"), [(0.1, 1), (1000, 2)])
def test_the_timeout_or_a_second_signal_ends_requests_with_an_error(
    chatless_core, timeout, signals
):
    with (
        Server.on(chatless_core, "--shutdown-timeout", timeout) as server,
        server.socket() as stalled,
        server.stream(**ENDLESS) as stream,
    ):
        stalled.sendall(request_bytes("/v1/completions", ENDLESS)[:-5])
        assert server.get("/ready").status == 200
        for number in (signal.SIGTERM, signal.SIGINT)[:signals]:
            server.send_signal(number)
        assert parse_events(stream.read())[-1]["error"]["type"] == "server_error"
        assert server.wait(PATIENCE) == 0
    chatless_core.wait_until_idle()


def test_a_launched_core_ends_with_its_server_and_the_key_may_come_from_the_environment(
    tiny_model, own_sockets
):
    with Server("--model", tiny_model, env=os.environ | {"ENGINE_CORE_API_KEY": "k"}) as server:
        [core] = psutil.Process(server.pid).children()
        assert server.complete(prompt="a").status == 401
        reply = server.post("/v1/completions", {"prompt": "a"}, {"Authorization": "Bearer k"})
        assert reply.status == 200
        server.terminate()
        assert server.wait(PATIENCE) == 0
    assert not core.is_running() and not list(own_sockets.iterdir())


def refusal(*flags):
    result = subprocess.run([COMMAND, "serve", *map(str, flags)], capture_output=True, text=True)
    assert result.returncode == 1 and result.stderr.count("\n") == 1, result.stderr
    return result.stderr


def test_mistakes_in_the_flags_are_found_before_a_model_loads(server, tmp_path):
    (tmp_path / "latin.jinja").write_bytes("é".encode("latin-1"))
    missing = ["--model", tmp_path / "missing"]
    assert "another --port" in refusal(*missing, "--port", server.port)
    assert "--port" in refusal(*missing, "--port", 70000)
    assert "--api-key" in refusal(*missing, "--api-key", "")
    assert "No such file" in refusal(*missing, "--chat-template", tmp_path / "none.jinja")
    assert "UTF-8" in refusal(*missing, "--chat-template", tmp_path / "latin.jinja")


@pytest.mark.parametrize(
    ("source", "problem"), [("{% for %}", "Expected an expression"), ("text", "leaves out")]
)
def test_a_template_that_cannot_work_is_refused_at_the_start(fake_core, tmp_path, source, problem):
    (tmp_path / "bad.jinja").write_text(source)
    flags = ["--connect", fake_core.address, "--port", 0, "--chat-template", tmp_path / "bad.jinja"]
    assert problem in refusal(*flags)


@pytest.mark.parametrize("command", ["serve", "batch"])
def test_help_loads_no_model_library(command):
    arguments = [sys.executable, "-X", "importtime", COMMAND, command, "--help"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "--chat-template" in result.stdout
    assert "torch" not in result.stderr and "transformers" not in result.stderr


def test_a_cached_model_chats_without_the_slow_libraries():
    Checkpoint.open(REAL_MODEL, None, with_weights=True)
    with Server("--model", REAL_MODEL, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}) as server:
        assert server.chat(messages=ask("a"), max_tokens=1).status == 200
        imported = set(server.log.split())  # by the server and by its core
    assert {"uvicorn", "engine_core.core.assembly"} <= imported
    assert not {"transformers", "torch", "huggingface_hub.hf_api"} & imported


def test_a_model_with_no_chat_template_is_served_without_transformers(chatless_core):
    with Server.on(chatless_core, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}) as server:
        assert server.complete(prompt="a").status == 200
        assert "no chat template" in server.chat(messages=ask("a")).error["message"]
        assert {"uvicorn", "transformers"} & set(server.log.split()) == {"uvicorn"}
