"""Which requests may start: none beyond the queue's limit, and none once the server is draining."""

import asyncio
import contextlib
from collections.abc import Iterator

from engine_core.frontend.api.dialect import Job
from engine_core.frontend.api.errors import StatusError
from engine_core.proto.errors import InvalidRequestError


class Admission:
    def __init__(self, max_sequences: int) -> None:
        self._max_sequences = max_sequences
        self.leaving = False  # it is not ready, though it may still admit
        self._draining = False
        self._num_in_flight = self._num_sequences = 0
        self.drained = asyncio.Event()

    def drain(self) -> None:
        """Admit no more. `drained` is set once what is in flight has been answered."""
        self._draining = True
        self._check_drained()

    def check_ready(self) -> None:
        if self.leaving or self._draining:
            raise _shutting_down()

    @contextlib.contextmanager
    def in_flight(self) -> Iterator[None]:
        """Around a whole request. A full queue refuses it before its body is read."""
        if self._draining:
            raise _shutting_down()
        self._check_room(1)
        self._num_in_flight += 1
        try:
            yield
        finally:
            self._num_in_flight -= 1
            self._check_drained()

    @contextlib.contextmanager
    def room_for(self, job: Job) -> Iterator[None]:
        """A job keeps its room until it is answered, since its outputs are held that long."""
        count = sum(each.request.sampling_params.n for each in job.requests)
        if count > self._max_sequences:  # a retry would never succeed
            raise InvalidRequestError(
                f"The request has {count} sequences (prompts times n), and the queue holds "
                f"{self._max_sequences} (--max-num-queued-reqs). Split it up.",
                "n",
            )
        self._check_room(count)
        self._num_sequences += count
        try:
            yield
        finally:
            self._num_sequences -= count

    def _check_room(self, count: int) -> None:
        if self._num_sequences + count > self._max_sequences:
            raise StatusError(
                429,
                "queue_full",
                f"{self._num_sequences} sequences are in flight, and the limit is "
                f"{self._max_sequences} (--max-num-queued-reqs). Try again shortly.",
            )

    def _check_drained(self) -> None:
        if self._draining and not self._num_in_flight:
            self.drained.set()


def _shutting_down() -> StatusError:
    return StatusError(503, "shutting_down", "The server is shutting down.")
