"""Reading a request's JSON: its limits, the fields that every dialect takes, and those we lack.

A field that nobody has heard of is ignored, and logged once. One that the API defines and that
would change the answer is refused, unless its value asks for nothing.
"""

import contextlib
import json
import logging
import re
import reprlib
import secrets
from collections.abc import Mapping, Set
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from engine_core.proto import checks
from engine_core.proto.errors import InvalidRequestError
from engine_core.proto.limits import MAX_JSON_DEPTH
from engine_core.proto.sampling_params import RequestOutputKind, SamplingParams

logger = logging.getLogger(__name__)

MAX_BRACKETS = 2**20
"""The parser holds the GIL, and would take seconds over millions of empty lists."""

MAX_LOGGED = 100

SAMPLING_FIELDS = frozenset(SamplingParams.__struct_fields__) - {
    "detokenize",
    "logprobs",
    "output_kind",
    "structured_outputs",
}
"""Those that a body may give under their own names. `SamplingParams` checks them itself."""

Body = dict[str, Any]
S = TypeVar("S", bound=msgspec.Struct)

Unsupported = Mapping[str, tuple[tuple[Any, ...], str]]
"""By field: the values that ask for nothing, and the remedy."""

_logged: set[tuple[str, str]] = set()


class Fields(msgspec.Struct, kw_only=True):
    """An object in a request. Nulls are dropped at the top level only."""


class Request(Fields, kw_only=True):
    model: str | None = None
    cache_salt: str | None = None


class JobRequest(Request, kw_only=True):
    """A request that runs on a core, as against one that the model's files can answer."""

    priority: int = 0
    request_id: Annotated[str, Meta(max_length=256)] | None = None

    def label(self, prefix: str) -> str:
        """The id of its answer."""
        return prefix + (self.request_id or secrets.token_hex(16))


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


def screen_fields(body: Body, known: Set[str], unsupported: Unsupported) -> None:
    """Refuse or log each field that is not `known`."""
    for name in body.keys() - known:
        if name not in unsupported:
            log_ignored("unknown request field", name)
        elif body[name] not in unsupported[name][0]:
            raise InvalidRequestError(f"{name} is not supported. {unsupported[name][1]}", name)


def log_ignored(kind: str, name: str) -> None:
    """Say, once for each name, that a part of a request has no effect."""
    entry = kind, reprlib.repr(name)
    if entry not in _logged and len(_logged) < MAX_LOGGED:
        _logged.add(entry)
        logger.warning("Ignoring the %s %s.", *entry)


def read_sampling(body: Body, stream: bool, names: Set[str] = SAMPLING_FIELDS) -> dict[str, Any]:
    """Keywords for `SamplingParams`: those of `names` that the body sets, and the output's kind."""
    fields = {name: body[name] for name in body.keys() & names}
    if isinstance(bias := fields.get("logit_bias"), dict):
        fields["logit_bias"] = {_token_id(key): value for key, value in bias.items()}
    kind = RequestOutputKind.DELTA if stream else RequestOutputKind.FINAL_ONLY
    return fields | {"output_kind": kind}


def _token_id(key: str) -> int:
    with contextlib.suppress(ValueError):
        return int(key)
    checks.refuse("logit_bias", "a map from token ids to numbers", key)
