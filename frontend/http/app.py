"""The routes: each dialect's, and the probes, the figures and the page beside them."""

import contextlib
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from urllib.parse import quote

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import BaseRoute, Route, WebSocketRoute
from starlette.types import ASGIApp, Receive, Scope, Send

from engine_core.frontend.api.dialect import (
    Endpoint,
    Job,
    Listing,
    Lookup,
    Step,
    StreamedJob,
    is_streamed,
)
from engine_core.frontend.api.dialects import DIALECTS
from engine_core.frontend.api.errors import StatusError, with_status
from engine_core.frontend.api.fields import Body, read_body
from engine_core.frontend.api.models import Models
from engine_core.frontend.api.responses.routes import PATH as RESPONSES_PATH
from engine_core.frontend.api.service import Service
from engine_core.frontend.http import exchange
from engine_core.frontend.http.access import RefuseForeignPages, RequireApiKey, owner_of, salted
from engine_core.frontend.http.adapter_routes import adapter_routes
from engine_core.frontend.http.admin_routes import admin_routes
from engine_core.frontend.http.admission import Admission, Uploads
from engine_core.frontend.http.monitoring_routes import monitoring_routes
from engine_core.frontend.http.options import ServerOptions
from engine_core.frontend.http.page import Page, build_page
from engine_core.frontend.http.websocket import ResponseSocket
from engine_core.frontend.telemetry.metrics import Metrics
from engine_core.proto.errors import EngineError


@dataclass(frozen=True, slots=True)
class AppState:
    """What the routes work with."""

    models: Models
    admission: Admission
    uploads: Uploads
    metrics: Metrics
    options: ServerOptions


def build_app(state: AppState, address: str) -> ASGIApp:
    """`address` is the IP address that it is served on."""
    routes: list[BaseRoute] = [
        Route("/", partial(_page, build_page())),
        *monitoring_routes(state.models, state.admission, state.metrics),
        Route("/version", partial(_version, version("engine-core"))),
        WebSocketRoute(RESPONSES_PATH, _ServeSocket(state)),
        *adapter_routes(state.models, state.options),
        *admin_routes(state.models, state.options),
    ]
    for dialect in DIALECTS:
        for path, endpoint in dialect.endpoints.items():
            generate = _Generate(state, endpoint, dialect.tasks(path))
            routes.append(Route(path, generate, methods=["POST"]))
        for (method, path), lookup in dialect.lookups.items():
            routes.append(Route(path, partial(_look_up, state, lookup), methods=[method]))
        for (method, path), listing in dialect.listings.items():
            routes.append(Route(path, partial(_list, state, listing), methods=[method]))
    handlers = {HTTPException: _unrouted, EngineError: _refused, ClientDisconnect: _abandoned}
    routed = Starlette(routes=routes, exception_handlers=handlers)
    routed.router.redirect_slashes = False  # it would build a URL from the client's Host header
    app: ASGIApp = routed
    if state.options.api_key:
        app = RequireApiKey(app, state.options.api_key)
    if origins := state.options.allowed_origins:  # a browser's preflight has no key
        app = CORSMiddleware(
            app, origins, allow_methods=["GET", "POST", "DELETE"], allow_headers=["*"]
        )
    app = RefuseForeignPages(app, state.options, address)
    root_path = (state.options.root_path or "").strip("/")
    return _under(f"/{root_path}", app) if root_path else app


def _under(root_path: str, app: ASGIApp) -> ASGIApp:
    """Take `--root-path` off a request's path, before the key or a route is checked. A path without
    it is served too, since some proxies take it off themselves."""
    # The page's links are relative, so a browser at `/llm` is sent on to `/llm/`.
    to_page = RedirectResponse(f"./{quote(root_path.rpartition('/')[2])}/")

    async def served(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == root_path and scope.get("method") in ("GET", "HEAD"):
            return await to_page(scope, receive, send)
        if scope["path"].startswith(f"{root_path}/"):
            scope["path"] = scope["path"].removeprefix(root_path)
        await app(scope, receive, send)

    return served


@dataclass(frozen=True, slots=True)
class _Generate:
    """A bare ASGI application, since it must listen to its client while it answers."""

    state: AppState
    endpoint: Endpoint
    tasks: tuple[str, ...]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with contextlib.suppress(ClientDisconnect), self.state.admission.in_flight():
                await self._answer(scope, receive, send)
        except EngineError as error:
            await exchange.error_response(scope, error)(scope, receive, send)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, job = await self._read(scope, receive)
        exchange.apply_headers(scope, service, job)
        sender, owner = exchange.Sender(send), owner_of(scope)
        with self.state.admission.room_for(job, service.model):
            async with exchange.until_hangup(receive):
                if is_streamed(job):
                    await self._stream(service, job, sender, owner)
                else:
                    await self._send_whole(service, job, sender, owner)

    async def _read(self, scope: Scope, receive: Receive) -> tuple[Service, Job]:
        """The body's bytes are freed when this returns, however long the answer then takes."""

        def work() -> Step[Job]:
            return self.endpoint(service.model, salted(read_body(raw), scope))

        upload = self.state.uploads.receive(Request(scope, receive))
        async with upload as raw, exchange.until_hangup(receive):
            service = await self.state.models.route(raw, self.tasks)
            return service, await service.interpret(len(raw), work, owner_of(scope))

    async def _stream(
        self, service: Service, job: StreamedJob, sender: exchange.Sender, owner: str
    ) -> None:
        """An error has its own status if nothing was sent yet, and is the last event otherwise.
        A stream that was ended inside an event loses its connection."""
        try:
            with sender.kept_alive(job.keep_alive):
                async with service.memory.room_for(job) as states:
                    events = service.stream(job, sender.lock, states, owner)
                    await sender.send_events(events)
            return
        except EngineError as error:
            if not sender.started:
                raise
            last_events = job.last_events(with_status(error))
        if not sender.inside_event:  # by now the error, and the outputs that it holds, are freed
            await sender.send_last(last_events)

    async def _send_whole(
        self, service: Service, job: Job, sender: exchange.Sender, owner: str
    ) -> None:
        """An answer that is ended for its size part of the way loses its connection."""
        try:
            async with service.memory.room_for(job) as states:
                await sender.send_json(await service.answer(job, states, owner))
        except StatusError:
            if not sender.started:
                raise


@dataclass(frozen=True, slots=True)
class _ServeSocket:
    """A class, since Starlette passes the raw ASGI messages only to what is no function."""

    state: AppState

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        socket = ResponseSocket(self.state.models, self.state.admission, scope, send)
        await socket.serve(receive)


async def _look_up(state: AppState, lookup: Lookup, request: Request) -> Response:
    def work() -> Step[Body]:
        return lookup(service.model, salted(read_body(raw), request.scope) if posted else query)

    models, query, posted = state.models, _query(request), request.method == "POST"
    async with state.uploads.receive(request) as raw:
        service = await models.route(raw, None) if posted else models.choose(query, None)
        answer = await service.interpret(len(raw), work, owner_of(request.scope))
    return exchange.json_response(answer)


async def _list(state: AppState, listing: Listing, request: Request) -> Response:
    answer = await state.models.answer(listing, _query(request), owner_of(request.scope))
    return exchange.json_response(answer)


def _query(request: Request) -> Body:
    return {**request.query_params, **request.path_params}


async def _page(page: Page, _: Request) -> Response:
    return HTMLResponse(page.document, headers=page.headers)


async def _version(number: str, _: Request) -> Response:
    return exchange.json_response({"version": number})


async def _refused(request: Request, error: Exception) -> Response:
    assert isinstance(error, EngineError)
    return exchange.error_response(request.scope, error)


async def _abandoned(request: Request, error: Exception) -> Response:
    return Response(status_code=400)  # which nobody will read


async def _unrouted(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
    refusal = StatusError(error.status_code, "no_route", message)
    response = exchange.error_response(request.scope, refusal)
    response.headers.update(error.headers or {})
    return response
