"""The Ray actor that holds one core's resources, and runs that core as its child process.

The core exits when the actor does, because its pipe closes, and Ray ends the actor when the
frontend that made it goes.
"""

import importlib
import os
import socket

import msgspec

from engine_core.client.core_process import CoreProcess, fate_of, send_line, spawn_core
from engine_core.proto.launch import Launched
from engine_core.proto.secret import SECRET_VARIABLE


class CoreHost:
    _process: CoreProcess

    def locate(self) -> tuple[str, str]:
        """The id of this node, and a free address on it."""
        ray = importlib.import_module("ray")
        with socket.socket() as trial:
            trial.bind((ray.util.get_node_ip_address(), 0))
            host, port = trial.getsockname()
        return ray.get_runtime_context().get_node_id(), f"tcp://{host}:{port}"

    def start(self, launch: bytes, secret: str) -> None:
        """The secret comes with a call, because Ray stores the arguments of a constructor."""
        self._process = spawn_core(env=os.environ | {SECRET_VARIABLE: secret})
        send_line(self._process, launch)

    def await_launch(self, inherited_context: bytes) -> Launched:
        assert self._process.stdout
        send_line(self._process, inherited_context)
        if line := self._process.stdout.readline():
            return msgspec.json.decode(line, type=Launched)
        return Launched(f"The core did not start: {fate_of(self._process)}.")

    def end(self) -> str:
        """Say what became of a core that no longer answers. A frozen one must be killed, since it
        would not see its pipe close."""
        with self._process:
            fate = fate_of(self._process)
            self._process.kill()
        return fate
