"""`--api-server-count`: several server processes on one port."""

import asyncio
import contextlib
import json
import os
import re
import signal
import subprocess

import psutil

from engine_core.frontend.http import worker
from tests.frontend.http.servers import ENDLESS, SLOW, Server, on_core, parse_events, say
from tests.processes import COMMAND, PATIENCE, Core, wait_until

TWO = ("--api-server-count", 2)


def workers(server):
    """Every one that has become ready so far, the oldest first."""
    return [int(pid) for pid in re.findall(r"Server process (\d+) is ready", server.log)]


@contextlib.contextmanager
def frozen(pid):
    process = psutil.Process(pid)
    process.suspend()
    try:
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def is_refused(server):
    try:
        server.socket().close()
    except ConnectionError:
        return True
    return False


def text(stream):
    return "".join(event["choices"][0]["text"] for event in parse_events(stream.read()))


def test_every_worker_gives_the_same_sums_and_a_frozen_one_gets_no_connection(new_address):
    def figures():
        names = ["generation_tokens_total", "e2e_request_latency_seconds_count"]
        return [server.metric(name) for name in [*names, "num_preemptions_total"]]

    with (
        Core.fake(new_address(), num_blocks=16, chats=False) as core,
        Server.on(core, *TWO) as server,
    ):
        first, second = workers(server)
        for idle in (first, second):
            with frozen(idle):
                for _ in range(5):
                    assert server.complete(prompt="a", n=4, max_tokens=100).status == 200
        expected = [4000, 10, core.stats()["num_preemptions"]]
        assert expected[2] > 0
        for idle in (first, second):
            with frozen(idle):
                assert figures() == expected
        os.kill(first, signal.SIGKILL)
        wait_until(lambda: len(workers(server)) == 3)
        with frozen(second):
            assert figures() == expected
            with server.stream(prompt=SLOW, max_tokens=200):
                assert server.metric("num_requests_running") == 1


def test_a_killed_worker_takes_only_its_own_requests_and_is_replaced_while_a_core_is_down(
    new_address, chatless_core
):
    with (
        Core.fake(new_address(), chats=False) as core,
        Server.on(core, "--connect", chatless_core.address, *TWO) as server,
        contextlib.ExitStack() as streams,
    ):
        victim, other = workers(server)
        with frozen(other):
            streams.enter_context(server.stream(on_core(1), **ENDLESS))
        with frozen(victim):
            prompt = SLOW + say("x" * 80)
            spared = streams.enter_context(server.stream(on_core(0), prompt=prompt, max_tokens=99))
            core.kill()
            os.kill(victim, signal.SIGKILL)
        assert text(spared) == "x" * 80
        chatless_core.wait_until_idle()
        wait_until(lambda: len(workers(server)) == 3)
        with frozen(other):
            assert server.complete(prompt="a").status == 200
            assert [each["state"] for each in server.get("/status").json["cores"]] == [
                "down",
                "ready",
            ]
            with Core.fake(core.address, chats=False):
                wait_until(lambda: server.metric("engine_up", engine="0") == 1)


def test_a_worker_that_stays_frozen_is_replaced(chatless_core):
    with Server.on(chatless_core, *TWO, "--api-server-timeout", 3) as server:
        stuck = workers(server)[0]
        with frozen(stuck):
            wait_until(lambda: len(workers(server)) >= 3)
            assert not psutil.pid_exists(stuck)
        assert f"Server process {stuck} was frozen for 3 s" in server.log
        assert server.complete(prompt="a").status == 200


def test_a_worker_whose_loop_is_stuck_does_not_answer_its_parent(capfd):
    async def main():
        echo.move_to_loop()
        echo.answer()
        assert capfd.readouterr().out == ""
        await asyncio.sleep(0)
        assert capfd.readouterr().out == "\n"

    echo = worker._Echo()
    asyncio.run(main())


def test_a_worker_that_is_told_to_stop_leaves_new_connections_to_the_others(chatless_core):
    with Server.on(chatless_core, *TWO) as server, contextlib.ExitStack() as streams:
        leaving, staying = workers(server)
        with frozen(staying):
            streams.enter_context(server.stream(**ENDLESS))
        os.kill(leaving, signal.SIGTERM)
        sockets = psutil.Process(leaving).net_connections
        wait_until(lambda: all(each.status != "LISTEN" for each in sockets()))
        assert {server.get("/ready").status for _ in range(20)} == {200}
        streams.close()
        wait_until(lambda: len(workers(server)) == 3)


def test_sigterm_drains_every_worker(chatless_core, own_sockets):
    with Server.on(chatless_core, *TWO) as server, contextlib.ExitStack() as stack:
        finite = []
        with contextlib.ExitStack() as endless:
            for idle in workers(server):
                with frozen(idle):
                    body = {"prompt": SLOW + say("x" * 80), "max_tokens": 99}
                    finite.append(stack.enter_context(server.stream(**body)))
                    endless.enter_context(server.stream(**ENDLESS))
            server.terminate()
            for idle in workers(server):
                with frozen(idle):
                    wait_until(lambda: server.get("/ready").status == 503)
        assert [text(stream) for stream in finite] == ["x" * 80] * 2
        assert server.wait(PATIENCE) == 0
    assert list(own_sockets.iterdir()) == []


def test_a_second_signal_ends_requests_with_an_error_and_a_frozen_worker_too(chatless_core):
    with Server.on(chatless_core, *TWO) as server:
        stuck = workers(server)[0]
        with frozen(stuck), server.stream(**ENDLESS) as stream:
            server.terminate()
            wait_until(lambda: server.get("/ready").status == 503)
            server.send_signal(signal.SIGINT)
            assert parse_events(stream.read())[-1]["error"]["type"] == "server_error"
            assert server.wait(PATIENCE) == 0 and not psutil.pid_exists(stuck)


def test_the_parent_restarts_cores_and_leaves_nothing_when_it_is_killed(tiny_model, own_sockets):
    body = {"prompt": "hello", "seed": 1, "max_tokens": 20}
    environment = os.environ | {"ENGINE_CORE_API_KEY": "k"}
    with Server("--model", tiny_model, *TWO, env=environment) as server:

        def answer():
            return server.post("/v1/completions", body, {"Authorization": "Bearer k"})

        parent, expected = psutil.Process(server.pid), answer().json["choices"]
        assert server.complete(**body).status == 401
        [core] = [child for child in parent.children() if child.pid not in workers(server)]
        core.kill()
        assert answer().json["choices"] == expected
        command = [COMMAND, "status", "--json", "--url", server.url, "--api-key", "k"]
        assert json.loads(subprocess.check_output(command))["cores"][0]["state"] == "ready"
        family = parent.children(recursive=True)
        assert len(family) == 3
        server.kill()
        wait_until(lambda: all(map(is_gone, family)))
    assert list(own_sockets.iterdir()) == []
    wait_until(lambda: is_refused(server))


def test_a_worker_that_cannot_start_ends_the_server_with_one_line(
    chatless_core, tmp_path, own_sockets
):
    (tmp_path / "bad.jinja").write_text("{% for %}")
    flags = [
        "--connect",
        chatless_core.address,
        "--port",
        0,
        "--chat-template",
        tmp_path / "bad.jinja",
    ]
    result = subprocess.run([COMMAND, "serve", *map(str, [*flags, *TWO])], capture_output=True)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1 and b"Expected an expression" in line
    assert list(own_sockets.iterdir()) == []
