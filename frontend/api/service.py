"""Runs a dialect's jobs on one model's cores. The server and batch files are shells over this."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable
from functools import partial
from typing import Any, TypeVar

import msgspec

from engine_core.client.core_client import CoreClient
from engine_core.client.pool import CoreStatus
from engine_core.frontend.api.answer_memory import AnswerMemory
from engine_core.frontend.api.config import ServingConfig
from engine_core.frontend.api.dialect import (
    Job,
    NeedsImages,
    NeedsStore,
    Step,
    StreamedJob,
    is_stored,
)
from engine_core.frontend.api.errors import blaming
from engine_core.frontend.api.response_store import ResponseStore
from engine_core.frontend.api.served_model import ServedModel
from engine_core.frontend.outputs import Pooled, RequestOutput
from engine_core.frontend.pipeline.async_pipeline import AsyncPipeline
from engine_core.frontend.pipeline.pipeline import Pipeline
from engine_core.frontend.pipeline.request_state import RequestState
from engine_core.frontend.telemetry.stats import StatLogger
from engine_core.proto.errors import EngineError, InvalidRequestError

SIZE_PER_TOKEN = 4
"""About how many bytes take as long to tokenize as one token of an answer takes to word."""

NUMBERS_PER_TOKEN = 16
"""About how many of a vector's numbers take as long to word as one token."""

_IMAGE_FIELDS = ("messages", "multi_modal_data", "image", "mm_features")

T = TypeVar("T")


class Service:
    """An `owner` stands for the API key whose stored responses a call may use."""

    def __init__(
        self,
        client: CoreClient,
        serving: ServingConfig,
        stat_logger: StatLogger | None,
        store: ResponseStore,
    ) -> None:
        self._pipeline = Pipeline(client, stat_logger, serving.options)
        self._store = store
        self.model = ServedModel(self._pipeline, serving)
        self.driver = AsyncPipeline(self._pipeline)
        self.memory = AnswerMemory(client.info, serving.options.max_answer_bytes)

    async def interpret(self, size: int, work: Callable[[], Step[T]], owner: str = "") -> T:
        """Do the work of reading a request of `size` bytes. It may be started more than once."""
        result = await self.driver.lanes.run(size, work)
        while isinstance(result, NeedsStore):
            found = await self._store.run(owner, result.use)
            result = await self.driver.lanes.run(size, partial(result.resume, found))
        if isinstance(result, NeedsImages):
            with blaming(result.field, _IMAGE_FIELDS):
                images = await self.driver.download(result.images)
                return await self.driver.image_lanes.run(0, partial(result.resume, images))
        return result

    async def answer(self, job: Job, states: list[RequestState[Any]], owner: str = "") -> bytes:
        """An unstreamed job's answer, as JSON. `states` comes from `memory.room_for`."""
        try:
            async with contextlib.aclosing(self.driver.follow(job.requests, states)) as follow:
                finished = {position: output async for position, output in follow}
        except EngineError as error:
            raise _blamed(error, job) from None
        outputs = [finished[position] for position in range(len(finished))]
        size = SIZE_PER_TOKEN * sum(map(_num_tokens, outputs))
        body = await self.driver.lanes.run(size, partial(job.answer, outputs))
        await self.keep(job, owner)
        return msgspec.json.encode(body)

    async def stream(
        self, job: StreamedJob, lock: asyncio.Lock, states: list[RequestState[Any]], owner: str
    ) -> AsyncGenerator[bytes, None]:
        """A streamed job's events. `lock` is held while each is worded and sent, which keeps
        keep-alives out of it. An error is raised, since it may still be able to have a status."""
        try:
            async with contextlib.aclosing(self.driver.follow(job.requests, states)) as follow:
                async for position, output in follow:
                    # One output may hold a whole prompt's scores, or a slow reader's backlog.
                    size = SIZE_PER_TOKEN * _num_tokens(output)
                    async with lock:
                        yield await self.driver.lanes.run(
                            size, partial(job.events, position, output)
                        )
        except EngineError as error:
            raise _blamed(error, job) from None
        await self.keep(job, owner)
        async with lock:
            yield job.last_events(None)

    async def keep(self, job: Job, owner: str) -> None:
        """Store a finished answer that asks for it. If that cannot be done, the answer says so."""
        if is_stored(job) and job.record and job.record.response["store"]:
            job.record.response["store"] = await self._store.save(owner, job.record)

    def cores(self) -> list[CoreStatus]:
        with self.driver.client() as client:
            return client.cores()

    def close(self) -> None:
        """Every job that is still running ends with an error."""
        self.driver.stop()
        self._pipeline.close()


def _blamed(error: EngineError, job: Job) -> EngineError:
    """Reword a grammar's error to name the body's own field, such as `response_format`, in place of
    `structured_outputs`."""
    refused = isinstance(error, InvalidRequestError) and error.param == "structured_outputs"
    if job.grammar_field and refused:
        message = str(error).replace("structured_outputs", job.grammar_field, 1)
        return InvalidRequestError(message, job.grammar_field)
    return error


def _num_tokens(output: RequestOutput | Pooled) -> int:
    if not isinstance(output, RequestOutput):
        return 1 + len(output.outputs.data) // NUMBERS_PER_TOKEN
    scored = len(output.prompt_logprobs or ())
    # Each choice may repeat its prompt.
    repeated = (len(output.outputs) - 1) * len(output.prompt_token_ids) // NUMBERS_PER_TOKEN
    return repeated + sum(scored + len(completion.token_ids) for completion in output.outputs)
