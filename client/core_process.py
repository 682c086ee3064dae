"""Launching a core and owning it. It exits when we do, however we do, because its pipe closes.

It starts as `python -m`: fork is unsafe beside threads, and multiprocessing's spawn would run
the user's script a second time.
"""

import contextlib
import logging
import secrets
import signal
import subprocess
import sys

import msgspec

from engine_core.proto.address import remove_socket_files, socket_folder
from engine_core.proto.config import EngineConfig
from engine_core.proto.errors import ConfigError, EngineDeadError
from engine_core.proto.launch import Launch, Launched

EXIT_SECONDS = 1.0


class CoreProcess:
    def __init__(self, config: EngineConfig) -> None:
        """Start a core and wait until it is listening. A download may take any time."""
        self.address = f"ipc://{socket_folder() / secrets.token_hex(6)}.sock"
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "engine_core.core"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,  # so that Ctrl-C ends a request and not the engine
        )
        try:
            self._await_launch(config)
        except BaseException:
            self.stop()
            raise

    def fate(self) -> str:
        """What became of a core whose connection was lost, as the end of a sentence."""
        try:
            status = self._process.wait(EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            return "stopped answering heartbeats"
        if status == -signal.SIGKILL:
            return "was killed by SIGKILL, which may mean that the machine ran out of memory"
        if status < 0:
            return f"was killed by signal {-status} ({signal.strsignal(-status)})"
        return f"exited with status {status}; its standard error says why"

    def stop(self) -> None:
        # It holds nothing that needs saving, and a kill also ends one that is frozen.
        with self._process:
            self._process.kill()
        remove_socket_files(self.address)

    def _await_launch(self, config: EngineConfig) -> None:
        assert self._process.stdin and self._process.stdout
        launch = Launch(config, self.address, logging.getLogger("engine_core").getEffectiveLevel())
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(msgspec.json.encode(launch) + b"\n")
        if not (line := self._process.stdout.readline()):
            raise EngineDeadError(f"While starting, the core {self.fate()}.")
        if error := msgspec.json.decode(line, type=Launched).error:
            raise ConfigError(error)
