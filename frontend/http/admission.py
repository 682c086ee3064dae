"""Which requests may start: none beyond the queue's limit, and none once the server is draining."""

import asyncio
import contextlib
from collections.abc import Iterator

from engine_core.frontend.serving.dialect import Job
from engine_core.frontend.serving.errors import StatusError
from engine_core.frontend.serving.service import Service
from engine_core.proto.errors import InvalidRequestError


class Admission:
    def __init__(self, service: Service, max_sequences: int) -> None:
        self._service = service
        self._max_sequences = max_sequences
        self._draining = False
        self._num_in_flight = 0
        self.drained = asyncio.Event()

    def drain(self) -> None:
        """Admit no more. `drained` is set once what is in flight has been answered."""
        self._draining = True
        self._check_drained()

    def check_open(self) -> None:
        if self._draining:
            raise StatusError(503, "shutting_down", "The server is shutting down.")

    @contextlib.contextmanager
    def in_flight(self) -> Iterator[None]:
        """Around a whole request. A full queue refuses it before its body is read."""
        self.check_open()
        self._check_room(1)
        self._num_in_flight += 1
        try:
            yield
        finally:
            self._num_in_flight -= 1
            self._check_drained()

    def check_fits(self, job: Job) -> None:
        """Call it with no await before the job starts, so that nothing else takes the room."""
        count = sum(each.request.sampling_params.n for each in job.requests)
        if count > self._max_sequences:  # a retry would never succeed
            raise InvalidRequestError(
                f"The request has {count} sequences (prompts times n), and the queue holds "
                f"{self._max_sequences} (--max-num-queued-reqs). Split it up.",
                "n",
            )
        self._check_room(count)

    def _check_room(self, count: int) -> None:
        if (held := self._service.num_sequences) + count > self._max_sequences:
            raise StatusError(
                429,
                "queue_full",
                f"{held} sequences are waiting or running, and the limit is "
                f"{self._max_sequences} (--max-num-queued-reqs). Try again shortly.",
            )

    def _check_drained(self) -> None:
        if self._draining and not self._num_in_flight:
            self.drained.set()
