"""What an API dialect provides: a table of routes, and for each call that needs the model a job.

A dialect turns bodies into requests and outputs into bodies. It never waits, so the server and
batch files can both run it, on any thread.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeGuard, TypeVar

from engine_core.frontend.api.catalog import Catalog
from engine_core.frontend.api.errors import StatusError
from engine_core.frontend.api.fields import Body
from engine_core.frontend.api.response_store import OwnResponses, Record
from engine_core.frontend.api.served_model import ServedModel
from engine_core.frontend.outputs import RequestOutput
from engine_core.frontend.pipeline.input_processor import PreparedRequest

T = TypeVar("T", covariant=True)


class Job(Protocol):
    """One call that needs the core: what to run, and how to word what comes back."""

    requests: list[PreparedRequest]
    grammar_field: str | None  # the caller's field that became the structured output, if any

    def answer(self, outputs: list[Any]) -> Body:
        """The whole answer, from each request's one output."""


class Echo(NamedTuple):
    """What an answer repeats of its prompts."""

    json_bytes: int  # of their text and token ids, over all of its choices
    logprob_copies: int  # how often it writes each prompt's logprobs, if it has them


class StreamedJob(Job, Protocol):
    """A job that generates. If its requests stream, it is answered with its events."""

    num_sent_tokens: int  # those of every call of `events` but the last

    def echo(self) -> Echo: ...

    def events(self, position: int, output: RequestOutput) -> bytes:
        """The server-sent events for one output of `requests[position]`."""

    def keep_alive(self) -> bytes:
        """What to send when nothing has been sent for a while. It may come before any output or
        between two, but never while another method runs, nor after the last events."""

    def last_events(self, error: StatusError | None) -> bytes: ...


class StoredJob(Job, Protocol):
    """A job whose answer may be stored. That is done before the client sees the answer's end."""

    record: Record | None  # once the answer is complete


def is_stored(job: Job) -> TypeGuard[StoredJob]:
    return hasattr(job, "record")


def is_streamed(job: Job) -> TypeGuard[StreamedJob]:
    return job.requests[0].request.sampling_params.streams


@dataclass(frozen=True, slots=True)
class NeedsImages(Generic[T]):
    """What a route gives for a body with images, which must be fetched and are slow to decode."""

    images: list[Any]
    resume: Callable[[list[Any]], T]  # with the bytes of each in place of its web address
    field: str = "messages"  # where the body has them


@dataclass(frozen=True, slots=True)
class NeedsStore(Generic[T]):
    """What a route gives for a body that names a stored response."""

    use: Callable[[OwnResponses], Any]  # it runs once, on the store's thread
    resume: Callable[[Any], "Step[T]"]  # with what that returned


Step: TypeAlias = T | NeedsImages[T] | NeedsStore[T]
"""A route's result, or what it must have first."""

Endpoint = Callable[[ServedModel, Body], Step[Job]]
Lookup = Callable[[ServedModel, Body], Step[Body]]
Listing = Callable[[Catalog, Body], Step[Body]]


@dataclass(frozen=True, slots=True)
class Dialect:
    endpoints: Mapping[str, Endpoint]  # by path; each is a POST
    lookups: Mapping[tuple[str, str], Lookup]  # by method and path; they need a tokenizer only
    error_body: Callable[[StatusError], Body]
    listings: Mapping[tuple[str, str], Listing] = field(default_factory=dict)  # of no one model
    pooling_tasks: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # by endpoint

    def tasks(self, path: str) -> tuple[str, ...]:
        """A model must support one of these to answer an endpoint."""
        return self.pooling_tasks.get(path, ("generate",))
