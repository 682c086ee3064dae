"""Loading and unloading adapters while serving. They make a core read a path that the caller
names, so they work only if the operator has said so."""

import asyncio
import reprlib
from collections.abc import Awaitable, Callable
from functools import partial

import msgspec
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from engine_core.frontend.api.config import check_adapter_name
from engine_core.frontend.api.errors import StatusError
from engine_core.frontend.api.fields import Body, convert, read_body
from engine_core.frontend.api.models import Models
from engine_core.frontend.api.service import Service
from engine_core.frontend.http import exchange
from engine_core.frontend.http.options import ServerOptions
from engine_core.frontend.pipeline.lora import read_adapter, release_adapter
from engine_core.proto.errors import InvalidRequestError
from engine_core.proto.messages import AdapterRef

MAX_BODY_BYTES = 2**14
"""Ample for a name and a path."""


class _Unload(msgspec.Struct):
    lora_name: str


class _Load(_Unload):
    lora_path: str
    load_inplace: bool = False
    model: str | None = None


def adapter_routes(models: Models, options: ServerOptions) -> list[Route]:
    changes = {"/v1/load_lora_adapter": _load, "/v1/unload_lora_adapter": _unload}
    return [
        Route(path, partial(_answer, options, partial(change, models)), methods=["POST"])
        for path, change in changes.items()
    ]


async def _answer(
    options: ServerOptions, change: Callable[[Body], Awaitable[str]], request: Request
) -> Response:
    if not options.allow_runtime_lora_updating:
        message = "Adapters are fixed here. Start the server with --allow-runtime-lora-updating."
        raise StatusError(403, "not_allowed", message)
    raw = await exchange.receive_body(request, min(MAX_BODY_BYTES, options.max_body_bytes))
    return PlainTextResponse(await change(read_body(raw)))


async def _load(models: Models, body: Body) -> str:
    """Requests that have begun keep the adapter that the name stood for."""
    catalog, request = models.catalog, convert(body, _Load)
    name = request.lora_name
    check_adapter_name(name, [each for listed in catalog.models for each in listed.names])
    # An adapter that is loaded already says which model is meant.
    asked = request.model or (name if catalog.find(name) else None)
    service = models.service(catalog.for_call(asked, lambda info: info.max_loras))

    def check_free() -> None:
        if (holder := catalog.find(name)) and holder is not service.model:
            message = f"{name!r} is an adapter of {holder.name!r}. Unload it, or use another name."
            raise InvalidRequestError(message, "lora_name")
        if holder and not request.load_inplace:
            message = f"{name!r} is loaded already. Unload it first, or set load_inplace."
            raise InvalidRequestError(message, "lora_name")

    check_free()
    with service.driver.client() as client:
        read = read_adapter(client, request.lora_path)
    adapter = await asyncio.wrap_future(read)
    check_free()  # another call may have taken the name meanwhile
    _replace(service, name, {name: adapter})
    return f"Loaded the adapter {name!r}."


async def _unload(models: Models, body: Body) -> str:
    name = convert(body, _Unload).lora_name
    if (model := models.catalog.find(name)) is None or name in model.names:
        message = f"There is no adapter {reprlib.repr(name)} here."
        raise StatusError(404, "model_not_found", message, "lora_name")
    _replace(models.service(model), name, {})
    return f"Unloaded the adapter {name!r}."


def _replace(service: Service, name: str, new: dict[str, AdapterRef]) -> None:
    before = service.model.adapters
    after = service.model.adapters = {k: v for k, v in before.items() if k != name} | new
    if name in before:
        with service.driver.client() as client:
            release_adapter(client, before[name], after.values())
