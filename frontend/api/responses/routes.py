"""The dialect's table of routes, and the routes that need no core."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Literal

from msgspec import Meta

from engine_core.frontend.api.catalog import Catalog
from engine_core.frontend.api.dialect import Dialect, Job, NeedsStore, Step
from engine_core.frontend.api.errors import StatusError
from engine_core.frontend.api.fields import Body, Fields, convert
from engine_core.frontend.api.openai.generation import error_body
from engine_core.frontend.api.response_store import OwnResponses
from engine_core.frontend.api.responses.jobs import CompactionJob, ResponseJob
from engine_core.frontend.api.responses.requests import Turn, not_stored, read_turn
from engine_core.frontend.api.served_model import ServedModel
from engine_core.proto import checks

PATH = "/v1/responses"


class _Query(Fields):
    id: str
    stream: bool = False


class _PageQuery(_Query):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


def compact(model: ServedModel, body: Body) -> Step[Job]:
    checks.text("model", body.get("model"))  # the API requires it on this route alone
    if body.get("stream"):
        checks.refuse("stream", "false on this route", body["stream"])
    return read_turn(CompactionJob, model, body)


def count_tokens(model: ServedModel, turn: Turn) -> Body:
    tokens = model.chat_token_ids(turn.chat, turn.request.cache_salt)
    return {"object": "response.input_tokens", "input_tokens": len(tokens)}


def retrieve(responses: OwnResponses, query: Body) -> Body:
    asked = convert(query, _Query, strict=False)
    if asked.stream:
        checks.refuse("stream", "false, since events are not stored", True)
    if (response := responses.get(asked.id)) is None:
        raise _not_found(asked.id)
    return response


def delete(responses: OwnResponses, query: Body) -> Body:
    if not responses.delete(query["id"]):
        raise _not_found(query["id"])
    return {"id": query["id"], "object": "response", "deleted": True}


def list_input_items(responses: OwnResponses, query: Body) -> Body:
    asked = convert(query, _PageQuery, strict=False)
    if (items := responses.conversation(asked.id, with_output=False)) is None:
        raise _not_found(asked.id)
    if asked.order == "desc":
        items.reverse()
    if asked.after is not None:
        # Of two items with one id the later counts, so that paging always ends.
        positions = {item["id"]: position for position, item in enumerate(items)}
        if asked.after not in positions:
            checks.refuse("after", "the id of one of the items", asked.after)
        items = items[positions[asked.after] + 1 :]
    page = items[: asked.limit]
    first, last = (page[0]["id"], page[-1]["id"]) if page else (None, None)
    more = len(items) > len(page)
    return {"object": "list", "data": page, "first_id": first, "last_id": last, "has_more": more}


def _not_found(response_id: str) -> StatusError:
    return not_stored("response_not_found", "response", response_id)


def _from_store(route: Callable[[OwnResponses, Body], Body], _: Catalog, query: Body) -> Step[Body]:
    return NeedsStore(lambda responses: route(responses, query), lambda answer: answer)


RESPONSES = Dialect(
    endpoints={PATH: partial(read_turn, ResponseJob), f"{PATH}/compact": compact},
    lookups={("POST", f"{PATH}/input_tokens"): partial(read_turn, count_tokens)},
    listings={
        ("GET", PATH + "/{id}"): partial(_from_store, retrieve),
        ("DELETE", PATH + "/{id}"): partial(_from_store, delete),
        ("GET", PATH + "/{id}/input_items"): partial(_from_store, list_input_items),
    },
    error_body=error_body,
)
