"""A core as a child process, on this machine or in a Ray actor. It exits when its pipe closes.

It starts as `python -m`: fork is unsafe beside threads, and multiprocessing's spawn would run
the user's script a second time.
"""

import contextlib
import signal
import subprocess
import sys
from collections.abc import Mapping

EXIT_SECONDS = 1.0
FROZEN = "it stopped answering heartbeats"

CoreProcess = subprocess.Popen[bytes]


def spawn_core(*, env: Mapping[str, str] | None = None, own_session: bool = False) -> CoreProcess:
    """It waits for the lines that `proto/launch.py` describes."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "engine_core.core"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
        env=env,
        start_new_session=own_session,
    )


def send_line(process: CoreProcess, line: bytes) -> None:
    assert process.stdin
    with contextlib.suppress(BrokenPipeError):  # it has exited, and its fate will say why
        process.stdin.write(line + b"\n")


def fate_of(process: CoreProcess) -> str:
    try:
        status = process.wait(EXIT_SECONDS)
    except subprocess.TimeoutExpired:
        return FROZEN
    if status == -signal.SIGKILL:
        return "it was killed by SIGKILL, which may mean that the machine ran out of memory"
    if status < 0:
        return f"it was killed by signal {-status} ({signal.strsignal(-status)})"
    return f"it exited with status {status}; see its standard error" if status else "it was stopped"
