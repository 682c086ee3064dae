"""Runs a server, ours or a peer's, on loopback for as long as a measurement needs it."""

import contextlib
import http.client
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from engine_core.frontend.telemetry.terminal import printable
from engine_core.tools.bench.target import BenchError

HOST = "127.0.0.1"
START_SECONDS = 600
STOP_SECONDS = 10


@contextlib.contextmanager
def serving(command: list[str]) -> Iterator[int]:
    """Run a server on a free loopback port until the block ends."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    # Both servers read options from the environment too, but only the flags may count.
    settings = ("LLAMA_", "ENGINE_CORE_API_KEY", "VLLM_API_KEY")
    env = {name: value for name, value in os.environ.items() if not name.startswith(settings)}
    command = [*command, "--host", HOST, "--port", str(port)]
    with tempfile.NamedTemporaryFile() as log:
        server = subprocess.Popen(
            command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
        try:
            wait_until_ready(server, port)
            yield port
        except BenchError as error:
            lines = Path(log.name).read_text(errors="replace").splitlines()
            tail = "\n".join(map(printable, lines[-10:]))
            raise BenchError(f"{error}\nThe log of `{shlex.join(command)}` ends:\n{tail}") from None
        finally:
            stop(server)


def wait_until_ready(server: subprocess.Popen[bytes], port: int) -> None:
    deadline = time.monotonic() + START_SECONDS
    while list_models(port) is None:
        if server.poll() is not None:
            raise BenchError(f"The server exited with status {server.returncode} as it started.")
        if time.monotonic() > deadline:
            raise BenchError(f"The server was not ready after {START_SECONDS} s.")
        time.sleep(0.01)


def list_models(port: int) -> Any:
    """The server's /v1/models, or None until its model is loaded."""
    with (
        contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=10)) as connection,
        contextlib.suppress(OSError, http.client.HTTPException),
    ):
        connection.request("GET", "/v1/models")
        response = connection.getresponse()
        if response.status == 200:
            return msgspec.json.decode(response.read())["data"]
    return None


def stop(server: subprocess.Popen[bytes]) -> None:
    server.terminate()
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(STOP_SECONDS)
    finally:
        server.kill()
        server.wait()


def unwind_on_signals() -> None:
    """Turn signals into SystemExit, so that `serving` stops its server."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda got, _: sys.exit(128 + got))
