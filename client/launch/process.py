"""Starts a core's process, which waits for the lines that `proto/launch.py` describes.

A core takes about as long to import its code as its launcher does, and needs no options for that.
So a command may start a *spare* one first, and this module imports next to nothing.
"""

import contextlib
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence

CoreProcess = subprocess.Popen[bytes]

SPARE_SECONDS = 10.0
"""A command that has launched no core by then has turned out to need none on this machine."""

_spares: list[CoreProcess] = []


def spawn_core(
    *,
    env: Mapping[str, str] | None = None,
    own_session: bool = False,
    inherited: Sequence[int] = (),
) -> CoreProcess:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "engine_core.core"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
        env=env,
        pass_fds=inherited,
        start_new_session=own_session,
    )


def take_core(inherited: Sequence[int] = ()) -> CoreProcess:
    """In a session of its own, so that Ctrl-C ends a request and not the engine."""
    if not inherited:  # a spare has no descriptors of ours
        with contextlib.suppress(IndexError):
            return _spares.pop()
    return spawn_core(own_session=True, inherited=inherited)


@contextlib.contextmanager
def spare_core() -> Iterator[None]:
    """The first `take_core` within the block gets a process that has been started now."""
    with contextlib.suppress(OSError):  # a launch will meet it again, and report it
        _spares.append(spawn_core(own_session=True))
    expiry = threading.Timer(SPARE_SECONDS, _end_spare)
    expiry.daemon = True
    expiry.start()
    try:
        yield
    finally:
        expiry.cancel()
        _end_spare()


def _end_spare() -> None:
    with contextlib.suppress(IndexError), _spares.pop() as process:
        process.kill()
