"""What a launcher and the core that it owns say over the core's standard input and output.

The launcher writes two lines of JSON and keeps the pipe open; the core exits when it closes. The
first line is a `Launch`. The second is the context that the core inherits: the `max_model_len` of
the launcher's first core, or null for that core itself. A core needs it only once its model is
loaded, so several can load at once. The core answers with one `Launched` line.
"""

import contextlib
import gc
import os
import sys
from collections.abc import Callable, Iterator
from typing import Protocol

import msgspec

from engine_core.proto.config import EngineConfig

LOG_FORMAT = "%(asctime)s %(levelname)s %(message)s"


class Board(msgspec.Struct, frozen=True):
    """Where the cores of several models tell each other that they are busy."""

    descriptor: int  # of a file of 8-byte slots, which the core inherits
    processors: int  # how many they divide


class Share(msgspec.Struct, frozen=True):
    """What a core gets of a machine that it shares with other models."""

    board: Board | None = None
    pool_bytes: int | None = None  # the most that each rank's KV pool takes by default


WHOLE_MACHINE = Share()


class Launch(msgspec.Struct, tag=True):
    config: EngineConfig
    address: str
    log_level: int
    machine_shares: int  # by default the core takes one in this many of the CPUs and the memory
    # Which of those shares, if the launcher deals them out. It chooses the core's NUMA nodes, or
    # the GPU that is this far after `config.device`.
    seat: int | None = None
    share: Share = WHOLE_MACHINE


class Launched(msgspec.Struct):
    error: str | None = None  # why the core could not start
    max_model_len: int = 0  # of a core that did


class Report(Protocol):
    def __call__(self, error: str | None, max_model_len: int = 0) -> None: ...


def take_answer_pipe() -> Callable[[msgspec.Struct], None]:
    """Keep standard output for the answer to the launcher, and return the function that writes it.

    What a library may print goes to standard error from here on.
    """
    reports = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def answer(message: msgspec.Struct) -> None:
        with contextlib.suppress(BrokenPipeError):  # the launcher has gone, and we are about to
            os.write(reports, msgspec.json.encode(message) + b"\n")

    return answer


def take_report_pipe() -> Report:
    """The same, for an answer that is a `Launched`."""
    answer = take_answer_pipe()
    return lambda error, max_model_len=0: answer(Launched(error, max_model_len))


@contextlib.contextmanager
def lasting_objects() -> Iterator[None]:
    """For imports in a process of our own. The garbage collector would walk their objects again and
    again, and once more at the exit, for a sixth of the time that importing takes."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()
