"""Any server with OpenAI's /v1/completions as the target."""

import contextlib
import re
import time
from collections.abc import AsyncIterator
from typing import Any, Self
from urllib.parse import urlsplit

import aiohttp
import msgspec

from engine_core.frontend.telemetry.terminal import printable
from engine_core.proto.errors import ConfigError
from engine_core.tools.bench.event_stream import EventStream, complaint
from engine_core.tools.bench.prompts import USUAL_VOCAB_SIZE, ordinary_ids
from engine_core.tools.bench.target import Answer, BenchError, Deadlines, Description, Prompt

CONNECT_SECONDS = 30
SILENCE_SECONDS = 900
"""A long prompt behind a queue can keep a CPU silent for minutes."""


class _Details(msgspec.Struct):
    """Where llama.cpp describes a model."""

    n_vocab: int | None = None
    n_ctx: int | None = None


class _Model(msgspec.Struct):
    id: str
    max_model_len: int | None = None
    meta: _Details | None = None
    supported_tasks: list[str] | None = None  # only our server says


class _Listing(msgspec.Struct):
    data: list[_Model]


class HttpTarget:
    """Use it in an `async with` block. Details that are not given are read from /v1/models."""

    def __init__(
        self,
        url: str,
        *,
        model: str | None = None,
        api_key: str | None = None,
        vocab_size: int | None = None,
    ) -> None:
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise ConfigError("The API key must be printable ASCII, with no line break.")
        self._root = _api_root(url)
        self._model = model
        self._vocab_size = vocab_size
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            # No limit, or the client would queue requests itself. No reuse, since a server may
            # close an idle connection just as a request is sent on it.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=SILENCE_SECONDS),
            headers=self._headers,
            skip_auto_headers=["Accept-Encoding"],  # a compressor holds chunks back
        )
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._session.close()

    async def describe(self) -> Description:
        model = await self._choose_model()
        self._model = model.id
        details = model.meta or _Details()
        token_ids = ordinary_ids(self._vocab_size or details.n_vocab or USUAL_VOCAB_SIZE)
        return Description(model.id, model.max_model_len or details.n_ctx, token_ids)

    async def complete(
        self, prompt: Prompt, output_len: int, deadlines: Deadlines, *, with_content: bool = False
    ) -> Answer:
        body = {
            "model": self._model,
            "prompt": prompt,
            "max_tokens": output_len,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
            **deadlines.as_params(),
        }
        if with_content:  # as vLLM names it
            body["return_token_ids"] = True
        events = EventStream()
        async with self._exchange("POST", "/completions", body) as response:
            async for data in response.content.iter_any():
                events.feed(data, time.perf_counter())
        return events.finish()

    async def _choose_model(self) -> _Model:
        try:
            models = await self._list_models()
        except BenchError:
            if self._model is None:
                raise
            models = []  # the listing is optional, and a broken server will fail a request
        if self._model is not None:
            return next((each for each in models if each.id == self._model), _Model(self._model))
        models = [m for m in models if "generate" in (m.supported_tasks or ["generate"])] or models
        if len(models) != 1:
            names = printable(", ".join(each.id for each in models)) or "no model"
            raise ConfigError(f"{self._root}/models lists {names}. Name one with --model.")
        return models[0]

    async def _list_models(self) -> list[_Model]:
        async with self._exchange("GET", "/models") as response:
            body = await response.read()
        try:
            return msgspec.json.decode(body, type=_Listing).data
        except (ValueError, RecursionError):
            raise BenchError(
                f"{self._root}/models is not a list of models. Check --url, or give --model."
            ) from None

    @contextlib.asynccontextmanager
    async def _exchange(
        self, method: str, path: str, body: dict[str, Any] | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = self._root + path
        try:
            async with self._session.request(method, url, json=body, allow_redirects=False) as got:
                if got.status != 200:
                    said = complaint(await got.content.read(2**16))
                    raise BenchError(_refusal(url, got.status, said))
                yield got
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise BenchError(
                f"Cannot reach {url}: {printable(str(error))}. Start the server, or check --url."
            ) from None
        except aiohttp.SocketTimeoutError:
            raise BenchError(f"{url} sent nothing for {SILENCE_SECONDS} s.") from None
        except (aiohttp.ClientError, OSError) as error:
            raise BenchError(f"The request to {url} failed: {printable(str(error))}") from None


def _refusal(url: str, status: int, said: str) -> str:
    remedy = ""
    if status in (401, 403):
        remedy = " (Check --api-key.)"
    elif status == 400 and re.search("vocab|token id|invalid token", said, re.IGNORECASE):
        remedy = " (Give the model's --vocab-size.)"
    return f"{url} answered HTTP {status}: {said}{remedy}"


def _api_root(url: str) -> str:
    """Both http://host and http://host/v1 are in common use."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.port != 0
        valid = valid and bool((parts.hostname or "").encode("idna")) and url.isprintable()
    except ValueError:
        valid = False
    if not valid or parts.query or parts.fragment:
        raise ConfigError(f"--url must look like http://127.0.0.1:8000, and it is {url!r}.")
    if "@" in parts.netloc:
        raise ConfigError("--url must hold no user name or password. Use --api-key.")
    return url.rstrip("/").removesuffix("/completions").removesuffix("/v1") + "/v1"
