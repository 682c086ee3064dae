"""Rank 0's children: starting them, calling them, and giving up the core when one is lost.

They last as long as this process. Each exits when its socket closes, however we end. Each also has
a process group of its own, which spares it a terminal's Ctrl-C, and makes the kernel hang up on it
if it is stopped when we go.
"""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from engine_core.proto.address import remove_socket_files, socket_folder
from engine_core.proto.errors import EngineError

logger = logging.getLogger(__name__)

Abandon = Callable[[str], NoReturn]
"""Ends the process at once, from any thread, and says why."""

FROZEN_SECONDS = 2.0
"""A rank that is stopped for less, as by a profiler, is not lost."""


def abandon_core(address: str, report: Callable[[str], None] | None, reason: str) -> NoReturn:
    """The main thread may be in an exchange that will never end, so nothing is unwound."""
    logger.error("%s", reason)
    if report:  # a launcher that is still waiting for the core gives this as the cause
        report(reason)
    remove_socket_files(address)
    os._exit(1)


class Team:
    def __init__(self, size: int, abandon: Abandon, inherited: Sequence[int] = ()) -> None:
        """The children get the `inherited` descriptors."""
        self._abandon, self._inherited = abandon, inherited
        self._giving_up = threading.Lock()
        self._store = tempfile.TemporaryFile(dir=socket_folder())  # noqa: SIM115
        self.store = self._store.fileno()  # where the ranks find each other
        self.page_pipes: list[Connection[Any, Any]] = []  # for the block store's threads
        self._pipes = [self._start(rank) for rank in range(1, size)]

    def tell(self, method: str, *arguments: Any) -> None:
        """Has every child call a method of its `Follower`. One that fails in it is lost."""
        with self._connected():
            for pipe in self._pipes:
                pipe.send((method, arguments, False))

    def asked(self, method: str, *arguments: Any) -> AbstractContextManager[list[Any]]:
        return self.each_asked(method, [arguments] * len(self._pipes))

    @contextmanager
    def each_asked(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> Iterator[list[Any]]:
        """The children work while the block runs. After it the list holds their answers, or a
        child's refusal is raised."""
        answers: list[Any] = []
        with self._connected():
            for pipe, own in zip(self._pipes, arguments, strict=True):
                pipe.send((method, own, True))
        refusals: list[EngineError] = []
        try:
            yield answers
        except EngineError as error:  # the core may serve on, so no answer may be left unread
            refusals.append(error)
        with self._connected():
            answers += [pipe.recv() for pipe in self._pipes]
        if refusals := refusals or [each for each in answers if isinstance(each, EngineError)]:
            raise refusals[0]

    def broken(self, reason: str) -> NoReturn:
        time.sleep(FROZEN_SECONDS)  # a rank has most likely died, and its watcher knows how
        self._give_up(f"The ranks could not reach each other: {reason}")

    @contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError) as error:
            self.broken(repr(error))

    def _start(self, rank: int) -> "Connection[Any, Any]":
        (ours, theirs), (our_pages, their_pages) = Pipe(), Pipe()
        self.page_pipes.append(our_pages)
        with theirs, their_pages:
            arguments = map(str, (rank, their_pages.fileno()))
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "engine_core.core.ranks", *arguments],
                stdin=theirs.fileno(),
                stdout=sys.stderr,
                pass_fds=[self.store, their_pages.fileno(), *self._inherited],
                process_group=0,
            )
        threading.Thread(target=self._watch, args=(rank, process), daemon=True).start()
        return ours

    def _watch(self, rank: int, process: "subprocess.Popen[bytes]") -> None:
        """It sleeps in the kernel, so an idle team needs no heartbeats."""
        changes = os.WEXITED | os.WSTOPPED | os.WNOWAIT
        while True:
            change = os.waitid(os.P_PID, process.pid, changes)
            if change and change.si_code == os.CLD_STOPPED:
                time.sleep(FROZEN_SECONDS)
                change = os.waitid(os.P_PID, process.pid, changes | os.WNOHANG)
            if change:
                process.kill()
                self._give_up(f"Rank {rank} of the core {_fate(change)}.")

    def _give_up(self, reason: str) -> NoReturn:
        with self._giving_up:  # the first reason is the cause of any other
            self._abandon(reason)


def _fate(change: os.waitid_result) -> str:
    if change.si_code == os.CLD_STOPPED:
        return f"was frozen for {FROZEN_SECONDS:g} s"
    if change.si_code == os.CLD_EXITED:
        return f"exited with status {change.si_status}; see its standard error"
    if change.si_status == signal.SIGKILL:
        return "was killed by SIGKILL, which may mean that the machine ran out of memory"
    return f"was killed by signal {change.si_status} ({signal.strsignal(change.si_status)})"
