"""Real cores and raw sockets, for tests that start, stop and misuse them."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import msgspec
import zmq

from engine_core.proto import wire
from engine_core.proto.messages import Call, Hello, Reply, Welcome

ROOT = Path(__file__).parent.parent
COMMAND = str(Path(sys.executable).with_name("engine-core"))
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATIENCE = 60
"""Seconds. It only bounds a test that is already failing."""


def wait_until(condition):
    """For a change in another process that sends no event."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def wavering_memory(folder, low, high):
    """An environment in which each launched core, once it has loaded its weights, finds some other
    number of bytes free."""
    (folder / "sitecustomize.py").write_text(
        "import random, sys, traceback, types\n"
        "if 'engine_core.core' in sys.orig_argv:\n"
        "    import psutil\n"
        "    def virtual_memory():\n"
        "        callers = {frame.f_code.co_name for frame, _ in traceback.walk_stack(None)}\n"
        f"        free = random.randint({low}, {high}) if 'reserve_pool' in callers else 2**30\n"
        "        return types.SimpleNamespace(available=free)\n"
        "    psutil.virtual_memory = virtual_memory\n"
    )
    paths = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
    return mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(paths))


class Core(subprocess.Popen):
    """A core in its own process. Leaving the `with` block ends it."""

    def __init__(self, command, **options):
        super().__init__(command, stdout=subprocess.PIPE, text=True, cwd=ROOT, **options)
        line = self.stdout.readline()
        assert line.startswith("Listening on "), line
        self.address = line.split()[-1]

    @classmethod
    def real(cls, model, address, *flags, **options):
        return cls([COMMAND, "--model", str(model), "--address", address, *flags], **options)

    @classmethod
    def fake(cls, address, stderr=None, **config):
        command = [sys.executable, "-m", "tests.fake_core", address, json.dumps(config)]
        return cls(command, stderr=stderr)

    def send_signal(self, number):
        """Its other threads may run on for a moment after SIGSTOP, so this waits for them."""
        super().send_signal(number)
        if number == signal.SIGSTOP and self.returncode is None:
            os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def stats(self):
        with RawClient(self.address) as client:
            return client.call("get_stats")

    def wait_until_idle(self):
        def idle():
            stats = self.stats()
            return not (stats["num_running_reqs"] or stats["num_waiting_reqs"]) and stats

        assert wait_until(idle)["kv_cache_usage"] == 0

    def __exit__(self, *exception):
        self.kill()
        super().__exit__(*exception)


class RawClient:
    """A bare socket, with none of the frontend's checks."""

    def __init__(self, address, hello=True, patience=PATIENCE):
        self.socket = zmq.Context.instance().socket(zmq.DEALER)
        self.socket.linger = 0
        self.socket.rcvtimeo = patience * 1000
        self.socket.connect(address)
        if hello:
            self.send(Hello())
            assert isinstance(self.receive(), Welcome)

    def send(self, message):
        self.socket.send(msgspec.msgpack.encode(message))

    def receive(self):
        return wire.decode_to_client(self.socket.recv())

    def outputs(self):
        while True:
            yield from self.receive().outputs

    def call(self, method):
        self.send(Call(0, method))
        while not isinstance(reply := self.receive(), Reply):
            pass
        return reply.failure or reply.result

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.socket.close()
