"""What a core tells an orchestrator, and how a server leaves a load balancer."""

import http.client
import signal
import socket

import pytest

from engine_core import ConfigError
from engine_core.core.probes import Probes
from tests.frontend.http.servers import SLOW, Server, say
from tests.frontend.http.test_workers import frozen, text
from tests.processes import PATIENCE, wait_until
from tests.resolver import free_port


def test_a_loading_core_is_alive_but_not_ready():
    def statuses():
        found = []
        for path in ("/health", "/ready", "/other"):
            connection = http.client.HTTPConnection("127.0.0.2", port, PATIENCE)
            connection.request("GET", path)
            found.append(connection.getresponse().status)
            connection.close()
        return found

    probes = Probes("tcp://127.0.0.2:0", port := free_port())
    with socket.create_connection(("127.0.0.2", port)):  # one that says nothing holds up no other
        assert statuses() == [200, 503, 404]
        probes.ready = True
        assert statuses() == [200, 200, 404]
    for bad in (port, 0, 2**16):
        with pytest.raises(ConfigError, match="--probe-port"):
            Probes("tcp://127.0.0.2:0", bad)


def test_during_the_shutdown_delay_a_server_is_unready_but_answers_and_sheds_connections(
    chatless_core,
):
    def complete():
        connection.request("POST", "/v1/completions", '{"prompt": "a"}')
        response = connection.getresponse()
        response.read()
        return response.status, response.will_close

    with (
        Server.on(chatless_core, "--shutdown-delay", 600) as server,
        server.connection() as connection,
    ):
        assert complete() == (200, False)
        server.send_signal(signal.SIGTERM)
        wait_until(lambda: server.get("/ready").status == 503)
        assert complete() == (200, True)
        assert server.get("/health").status == server.complete(prompt="a").status == 200
        server.send_signal(signal.SIGTERM)
        assert server.wait(PATIENCE) == 0


def test_after_the_delay_idle_connections_are_closed_and_streams_finish(chatless_core):
    with Server.on(chatless_core, "--shutdown-delay", 0.01) as server, server.connection() as idle:
        idle.request("GET", "/health")
        idle.getresponse().read()
        with server.stream(prompt=SLOW + say("x" * 50), max_tokens=99) as stream:
            with frozen(chatless_core.pid):
                server.terminate()
                assert idle.sock.recv(1) == b""
                assert server.complete(prompt="a").error["code"] == "shutting_down"
            assert text(stream) == "x" * 50
        assert server.wait(PATIENCE) == 0
