"""The pages of all ranks, copied as one: a page is each rank's part, end to end.

Orders go with the steps' own, so a copy has the same place among the steps on every rank. The bytes
go through a second socket, between threads that run no step. A ticket ties the two together.
"""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate, count, pairwise
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from engine_core.backends.interface import Backend
from engine_core.backends.pages import Bytes, PageCopier
from engine_core.core.ranks.team import Team

_tickets, _sending = count(), threading.Lock()


class EveryRanksPages:
    """One thread at a time may do the slow half of a read."""

    batch_bytes = 2**24
    concurrent = False

    def __init__(self, own: PageCopier, widths: Sequence[int], team: Team) -> None:
        """`widths` are those of the other ranks."""
        self._own, self._team = own, team
        self._bounds = list(accumulate([own.width, *widths]))
        self.width = self._bounds[-1]

    def read(self, pages: Sequence[int]) -> Callable[[], Bytes]:
        self._team.tell("read_pages", ticket := next(_tickets), pages)
        own = self._own.read(pages)

        def gather() -> Bytes:
            others = [_receive(pipe, ticket).reshape(len(pages), -1) for pipe in self._pipes]
            return np.hstack([own(), *others])

        return gather

    def write(self, pages: Sequence[int], rows: Sequence[Bytes]) -> Callable[[], None]:
        own = self._own.write(pages, [row[: self._own.width] for row in rows])
        with _sending:
            ticket = next(_tickets)
            for pipe, (start, end) in zip(self._pipes, pairwise(self._bounds), strict=True):
                _send(pipe, (ticket, pages), np.stack([row[start:end] for row in rows]))

        def finish() -> None:
            self._team.tell("write_pages", ticket)
            own()

        return finish

    @property
    def _pipes(self) -> "list[Connection[Any, Any]]":
        return self._team.page_pipes


class FollowersPages:
    """The other end, on a rank above 0."""

    def __init__(self, backend: Backend[Any], pipe: "Connection[Any, Any]") -> None:
        self._backend, self._pipe = backend, pipe
        self._sender = ThreadPoolExecutor(1, "pages")
        self._writes: dict[int, Future[Callable[[], None]]] = {}
        threading.Thread(target=self._receive_writes, daemon=True).start()

    def read(self, ticket: int, pages: Sequence[int]) -> None:
        rows = self._copier.read(pages)
        self._sender.submit(lambda: _send(self._pipe, ticket, rows()))

    def write(self, ticket: int) -> None:
        self._writes.setdefault(ticket, Future()).result()()
        del self._writes[ticket]

    @property
    def _copier(self) -> PageCopier:
        assert self._backend.pages
        return self._backend.pages

    def _receive_writes(self) -> None:
        while True:
            try:
                (ticket, pages), content = self._pipe.recv(), self._pipe.recv_bytes()
            except (EOFError, OSError):
                return
            write = self._writes.setdefault(ticket, Future())
            try:
                write.set_result(self._stage(pages, content))
            except Exception as error:
                write.set_exception(error)

    def _stage(self, pages: Sequence[int], content: bytes) -> Callable[[], None]:
        copier, rows = self._copier, list(np.frombuffer(content, np.uint8).reshape(len(pages), -1))
        if copier.concurrent:  # it writes at once, and this rank may still be in an earlier step
            return lambda: copier.write(pages, rows)()
        return copier.write(pages, rows)


def _send(pipe: "Connection[Any, Any]", label: object, rows: Bytes) -> None:
    pipe.send(label)
    pipe.send_bytes(rows.reshape(-1).data)


def _receive(pipe: "Connection[Any, Any]", ticket: int) -> Bytes:
    """It passes over the reads that nobody finished."""
    while True:
        label, content = pipe.recv(), pipe.recv_bytes()
        if label == ticket:
            return np.frombuffer(content, np.uint8)
