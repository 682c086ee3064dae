"""Which requests the server takes on. There must be room for the body and in the model's queue, and
the server must not be draining."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterable, Iterator

from starlette.requests import Request

from engine_core.frontend.api.dialect import Job
from engine_core.frontend.api.errors import StatusError
from engine_core.frontend.api.served_model import ServedModel
from engine_core.frontend.http.exchange import receive_body
from engine_core.proto.errors import InvalidRequestError

MAX_BODIES = 64
"""All bodies together may take this many times `--max-body-bytes`, until they have been parsed."""

SMALL_BODY_BYTES = 2**16
"""A body this small is never turned away. A connection's headers may take as much."""


class Uploads:
    """Bounds the memory of the bodies that are arriving or waiting to be parsed. Bytes count as
    they come, so a client that only announces a large body takes no room from the others."""

    def __init__(self, max_body_bytes: int) -> None:
        self._max_body_bytes, self._limit = max_body_bytes, MAX_BODIES * max_body_bytes
        self._num_bytes = 0

    @contextlib.asynccontextmanager
    async def receive(self, request: Request) -> AsyncIterator[bytes]:
        """Read a request's body, and count it until the block ends."""
        own = 0

        def count(size: int) -> None:
            nonlocal own
            own += size
            self._num_bytes += size
            if self._num_bytes > self._limit and own > SMALL_BODY_BYTES:
                message = (
                    f"The bodies that are being read have passed {self._limit} bytes together "
                    f"({MAX_BODIES} times --max-body-bytes). Try again shortly."
                )
                raise StatusError(429, "queue_full", message)

        try:
            yield await receive_body(request, self._max_body_bytes, count)
        finally:
            self._num_bytes -= own


class Admission:
    """Each model has a queue of its own, so one that is stuck turns no other's requests away."""

    def __init__(self, max_sequences: int, models: Iterable[ServedModel]) -> None:
        self._max_sequences = max_sequences
        self.leaving = False  # it is not ready, though it may still admit
        self._draining = False
        self._num_in_flight = 0
        self._num_sequences = dict.fromkeys(models, 0)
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
        """Count a request from its arrival to its answer. If every queue is full, it is refused
        before its body is read."""
        if self._draining:
            raise _shutting_down()
        self._check_room(min(self._num_sequences.values()), 1)
        self._num_in_flight += 1
        try:
            yield
        finally:
            self._num_in_flight -= 1
            self._check_drained()

    @contextlib.contextmanager
    def room_for(self, job: Job, model: ServedModel) -> Iterator[None]:
        """Hold places in the queue for all of a job's sequences. They are held until the whole job
        is answered, since its outputs stay in memory that long."""
        count = sum(each.request.sampling_params.n for each in job.requests)
        if count > self._max_sequences:  # a retry would never succeed
            raise InvalidRequestError(
                f"The request has {count} sequences (prompts times n), and the queue holds "
                f"{self._max_sequences} (--max-num-queued-reqs). Split it up.",
                "n",
            )
        self._check_room(self._num_sequences[model], count)
        self._num_sequences[model] += count
        try:
            yield
        finally:
            self._num_sequences[model] -= count

    def _check_room(self, taken: int, count: int) -> None:
        if taken + count > self._max_sequences:
            raise StatusError(
                429,
                "queue_full",
                f"{taken} sequences are in flight, and the limit is "
                f"{self._max_sequences} (--max-num-queued-reqs). Try again shortly.",
            )

    def _check_drained(self) -> None:
        if self._draining and not self._num_in_flight:
            self.drained.set()


def _shutting_down() -> StatusError:
    return StatusError(503, "shutting_down", "The server is shutting down.")
