"""The routes of `--enable-admin-api`. Each is a call of `Controls`, with its arguments in the
query or in a JSON body. A call is for one model, which it must name if there are several.

What they change lives in the cores, which tell every client, so any server process may take a call.
Only the set of cores belongs to one process.
"""

import re
from functools import partial
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from engine_core.frontend.api.errors import StatusError
from engine_core.frontend.api.fields import Body, convert, read_body
from engine_core.frontend.api.models import Models
from engine_core.frontend.controls import AsyncControls
from engine_core.frontend.http import exchange
from engine_core.frontend.http.options import ServerOptions
from engine_core.frontend.pipeline.async_pipeline import AsyncPipeline
from engine_core.proto import checks
from engine_core.proto.errors import InvalidRequestError


class _Call(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    model: str | None = None
    timeout: float | None = None


class _Sleep(_Call):
    level: int = 1
    mode: str = "abort"


class _WakeUp(_Call):
    tags: list[str] | None = None


class _Pause(_Call):
    mode: str = "abort"
    clear_cache: bool = True


class _UpdateWeights(_Call):
    path: str | None = None
    version: int | None = None


class _Rpc(_Call):
    method: str
    args: list[Any] = []
    kwargs: dict[str, Any] = {}


class _AddCore(_Call):
    address: str | None = None


class _RemoveCore(_Call):
    rank: int


class _Admin(AsyncControls):
    def __init__(self, driver: AsyncPipeline, options: ServerOptions) -> None:
        self._driver, self._options = driver, options

    async def update(self, path: str | None, version: int | None, timeout: float | None) -> object:
        try:
            return await self.update_weights(path, version=version, timeout=timeout)
        except InvalidRequestError as error:
            if error.param != "weights":  # Python's name for the path
                raise
            raise InvalidRequestError(re.sub("^weights ", "path ", str(error)), "path") from None

    async def add(self, address: str | None, timeout: float | None) -> int:
        self._check_alone()
        return await self.add_core(address, timeout=timeout)

    async def remove(self, rank: int, timeout: float | None) -> int:
        self._check_alone()
        await self.remove_core(rank)
        return rank

    def _check_alone(self) -> None:
        if self._options.api_server_count > 1:
            message = "Adding or removing a core needs --api-server-count 1."
            raise StatusError(409, "not_allowed", message)


def admin_routes(models: Models, options: ServerOptions) -> list[Route]:
    if not options.enable_admin_api:
        return []
    # Each path's method, its call and arguments, and the key of the answer that holds its result.
    table: dict[str, tuple[str, str, type[_Call], str | None]] = {
        "/sleep": ("POST", "sleep", _Sleep, "cores"),
        "/wake_up": ("POST", "wake_up", _WakeUp, "cores"),
        "/is_sleeping": ("GET", "is_sleeping", _Call, "is_sleeping"),
        "/pause": ("POST", "pause_generation", _Pause, "cores"),
        "/resume": ("POST", "resume_generation", _Call, "cores"),
        "/is_paused": ("GET", "is_paused", _Call, "is_paused"),
        "/update_weights": ("POST", "update", _UpdateWeights, "cores"),
        "/collective_rpc": ("POST", "collective_rpc", _Rpc, "results"),
        "/execute_dummy_batch": ("POST", "execute_dummy_batch", _Call, None),
        "/start_profile": ("POST", "start_profile", _Call, None),
        "/stop_profile": ("POST", "stop_profile", _Call, "traces"),
        "/reset_prefix_cache": ("POST", "reset_prefix_cache", _Call, "success"),
        "/reset_encoder_cache": ("POST", "reset_encoder_cache", _Call, None),
        "/add_core": ("POST", "add", _AddCore, "rank"),
        "/remove_core": ("POST", "remove", _RemoveCore, "rank"),
    }
    return [
        Route(path, partial(_answer, models, options, call, arguments, key), methods=[method])
        for path, (method, call, arguments, key) in table.items()
    ]


async def _answer(
    models: Models,
    options: ServerOptions,
    call: str,
    arguments: type[_Call],
    key: str | None,
    request: Request,
) -> Response:
    raw = await exchange.receive_body(request, options.max_body_bytes)
    given = _query(request) | (read_body(raw) if raw else {})
    keywords = msgspec.structs.asdict(convert(given, arguments, strict=False))
    model = models.catalog.for_call(name := keywords.pop("model"))
    if name in model.adapters:  # the call would reach far more than the adapter
        checks.refuse("model", f"the name of a model, such as {model.name!r}, and no adapter", name)
    result = await getattr(_Admin(models.service(model).driver, options), call)(**keywords)
    return exchange.json_response({key: result} if key else {})


def _query(request: Request) -> Body:
    query = request.query_params
    return {name: query.getlist(name) if name == "tags" else query[name] for name in query}
