"""Runs jobs in `grammars.trial` processes, so that a costly one holds up no ordinary one.

Every job starts in the quick lane, which gives it little time. One that needs more starts again in
the slow lane. A lane's process is started for its first job, and ends with the core.
"""

import contextlib
import itertools
import json
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from dataclasses import dataclass, field
from queue import PriorityQueue
from typing import Any, Generic, TypeVar

from engine_core.proto.errors import EngineError
from engine_core.runner.preparation import unreadable

QUICK_CPU_SECONDS = 0.1
SLOW_CPU_SECONDS = 3.0

_FIELD = "structured_outputs"

_START = "from engine_core.runner.grammars.trial import main; main()"

T = TypeVar("T")


@dataclass(eq=False)
class Job(Generic[T]):
    call: list[Any]  # the name of a function in `grammars.trial`, and its arguments
    finish: Callable[[dict[str, Any]], T]  # from the reply to the result, off the core's loop
    urgent: bool = False  # it goes before the others, and `finish` takes no time
    fallback: list[Any] | None = None  # the call to make if that one is too costly
    abandoned: bool = False
    future: Future[T] = field(default_factory=Future)  # it fails only with an `EngineError`


class Lanes:
    def __init__(self) -> None:
        self._slow = _Lane(SLOW_CPU_SECONDS, None)
        self._quick = _Lane(QUICK_CPU_SECONDS, self._slow)

    def submit(self, job: Job[Any]) -> None:
        self._quick.submit(job)

    def abandon(self, job: Job[Any]) -> None:
        """No more work is done for it, and its future may never be done."""
        job.abandoned = True
        self._slow.interrupt(job)


class _Lane:
    def __init__(self, seconds: float, slower: "_Lane | None") -> None:
        self._seconds = seconds
        self._slower = slower
        self._waiting: PriorityQueue[tuple[bool, int, Job[Any]]] = PriorityQueue()
        self._arrivals = itertools.count()
        self._thread = ThreadPoolExecutor(1, _FIELD)
        self._finisher = ThreadPoolExecutor(1, _FIELD)  # so that the process can take the next job
        self._process: _Process | None = None
        self._running: Job[Any] | None = None
        self._lock = threading.Lock()

    def submit(self, job: Job[Any]) -> None:
        self._waiting.put((not job.urgent, next(self._arrivals), job))
        self._thread.submit(self._run_next)

    def interrupt(self, job: Job[Any]) -> None:
        with self._lock:
            if self._running is job and self._process:
                self._process.interrupt()

    def _run_next(self) -> None:
        *_, job = self._waiting.get()
        with _failing(job):
            reply = self._ask(job)
            if job.abandoned:
                return
            if not reply and self._slower:
                self._slower.submit(job)
            elif not reply and job.fallback:
                job.call, job.fallback = job.fallback, None
                self.submit(job)
            elif job.urgent:
                _finish(job, reply)
            else:
                self._finisher.submit(_finish, job, reply)

    def _ask(self, job: Job[Any]) -> dict[str, Any]:
        for _ in range(2):  # the process may have been killed since its last job
            if job.abandoned:
                return {}
            process = self._process = self._process or _Process()
            with self._lock:
                self._running = job
            reply = {} if job.abandoned else process.ask([self._seconds, *job.call])
            with self._lock:
                self._running = None
            if reply is not None:
                return reply
            self._process = None
            process.close()
        raise ChildProcessError("the process that tries grammars ended twice without an answer")


def _finish(job: Job[Any], reply: dict[str, Any]) -> None:
    with _failing(job):
        if not job.abandoned and job.future.set_running_or_notify_cancel():
            job.future.set_result(job.finish(reply))


@contextlib.contextmanager
def _failing(job: Job[Any]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        known = isinstance(error, EngineError)
        with contextlib.suppress(InvalidStateError):  # it was cancelled meanwhile
            job.future.set_exception(error if known else unreadable(_FIELD, error))


class _Process:
    def __init__(self) -> None:
        command = [sys.executable, "-P", "-c", _START]
        # A session of its own, so that Ctrl-C in a terminal does not reach it.
        self._child = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
        )
        self.interrupt = self._child.terminate
        self.close = weakref.finalize(self, _end, self._child)

    def ask(self, job: list[Any]) -> dict[str, Any] | None:
        """None if the process has ended."""
        assert self._child.stdin and self._child.stdout
        with contextlib.suppress(BrokenPipeError):
            self._child.stdin.write(json.dumps(job).encode() + b"\n")
            self._child.stdin.flush()
        line = self._child.stdout.readline()
        return json.loads(line) if line.endswith(b"\n") else None


def _end(child: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), child:  # leaving it closes the pipes, and waits
        child.terminate()
