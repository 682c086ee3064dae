"""What an API dialect provides, and how it reads a request's JSON.

A dialect turns bodies into requests and outputs into bodies. It never waits, so the server and
batch files can both run it, on any thread.
"""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeGuard, TypeVar

import msgspec

from engine_core.frontend.api.catalog import Catalog
from engine_core.frontend.api.errors import StatusError
from engine_core.frontend.api.response_store import OwnResponses, Record
from engine_core.frontend.api.served_model import ServedModel
from engine_core.frontend.outputs import RequestOutput
from engine_core.frontend.pipeline.input_processor import PreparedRequest
from engine_core.proto import checks
from engine_core.proto.errors import InvalidRequestError
from engine_core.proto.limits import MAX_JSON_DEPTH

T = TypeVar("T", covariant=True)

MAX_BRACKETS = 2**20
"""The parser holds the GIL, and would take seconds over millions of empty lists."""

Body = dict[str, Any]
S = TypeVar("S", bound=msgspec.Struct)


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


def read_body(raw: bytes) -> Body:
    """The result is shallow enough to recurse into, and can be encoded again: it has no NaN, no
    infinity and no lone surrogate."""
    if (count := raw.count(b"[") + raw.count(b"{")) > MAX_BRACKETS:
        message = f"The request has {count} opening brackets; the limit is {MAX_BRACKETS}."
        raise InvalidRequestError(message)
    return checked_body(parse_object(raw, "The request"))


def parse_object(raw: bytes | str, what: str) -> Body:
    # Python's parser admits NaN and lone surrogates, so they can be refused by field name.
    try:
        value = json.loads(raw)
    except RecursionError:
        raise InvalidRequestError(f"{what} is nested more than {MAX_JSON_DEPTH} deep.") from None
    except ValueError as error:
        raise InvalidRequestError(f"{what} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise InvalidRequestError(f"{what} must be a JSON object.")
    return value


def checked_body(body: Body) -> Body:
    """Check a body's names and values, and return it without its nulls, which mean "unset"."""
    for name, value in body.items():
        checks.json_value(checks.text("A field's name", name)[:100], value)
    return {name: value for name, value in body.items() if value is not None}


def convert(value: Body, struct: type[S], field: str | None = None, *, strict: bool = True) -> S:
    """`field` is where the value stands, if it is not the whole request. Unless `strict`, a
    number or a flag may come as text."""
    try:
        return msgspec.convert(value, struct, strict=strict)
    except msgspec.ValidationError as error:
        if isinstance(error.__cause__, InvalidRequestError):
            raise error.__cause__ from None
        problem, _, place = str(error).partition(" - at `$.")
        if not place and (missing := re.search(r"required field `(\w+)`", problem)):
            place = missing[1]
        param = ".".join(filter(None, (field, place.rstrip("`")))) or None
        raise InvalidRequestError(f"Bad {param or 'request'}: {problem[:200]}.", param) from None
