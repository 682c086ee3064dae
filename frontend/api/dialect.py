"""What an API dialect provides. It turns bodies into requests and outputs into bodies, and never
waits, so the server and batch files can both run it, on any thread."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeGuard, TypeVar

from engine_core.frontend.api.errors import StatusError
from engine_core.frontend.api.json_body import Body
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

    def last_events(self, error: StatusError | None) -> bytes: ...


def is_streamed(job: Job) -> TypeGuard[StreamedJob]:
    return job.requests[0].request.sampling_params.streams


@dataclass(frozen=True, slots=True)
class NeedsImages(Generic[T]):
    """What a route gives for a body with images, which must be fetched and are slow to decode."""

    images: list[Any]
    resume: Callable[[list[Any]], T]  # with the bytes of each in place of its web address


Endpoint = Callable[[ServedModel, Body], Job | NeedsImages[Job]]
Lookup = Callable[[ServedModel, Body], Body | NeedsImages[Body]]


@dataclass(frozen=True, slots=True)
class Dialect:
    endpoints: Mapping[str, Endpoint]  # by path; each is a POST
    lookups: Mapping[tuple[str, str], Lookup]  # by method and path; they need no core
    error_body: Callable[[StatusError], Body]
