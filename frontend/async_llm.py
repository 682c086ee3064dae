"""For asyncio programs: any number of streams at once, on one event loop."""

import asyncio
import contextlib
import uuid
import weakref
from collections.abc import AsyncGenerator, Mapping
from typing import Any, Self

from engine_core.frontend.base import Frontend
from engine_core.frontend.controls import AsyncControls
from engine_core.frontend.outputs import ClassificationRequestOutput, Pooled, RequestOutput
from engine_core.frontend.pipeline.async_pipeline import AsyncPipeline
from engine_core.frontend.pipeline.input_processor import RawRequest, check_kind
from engine_core.frontend.pipeline.lora import LoRARequest
from engine_core.frontend.pipeline.prompts import Prompt
from engine_core.proto.pooling_params import PoolingParams
from engine_core.proto.sampling_params import SamplingParams


class AsyncLLM(Frontend, AsyncControls):
    """Making one blocks until its core is ready. It then serves whichever loop first uses it."""

    def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        data_parallel_rank: int | None = None,
        trace_headers: Mapping[str, str] | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield a request's outputs. Cancelling the reader or dropping the iterator aborts it."""
        raw = RawRequest(_label(request_id), prompt, sampling_params, priority, data_parallel_rank)
        return self._run(raw._replace(trace_headers=trace_headers), SamplingParams, lora_request)

    def encode(
        self,
        prompt: Prompt,
        pooling_params: PoolingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        data_parallel_rank: int | None = None,
        trace_headers: Mapping[str, str] | None = None,
    ) -> AsyncGenerator[Pooled, None]:
        """As `generate`, but it yields one output: the prompt's vector, score or probabilities."""
        params = PoolingParams() if pooling_params is None else pooling_params
        raw = RawRequest(_label(request_id), prompt, params, priority, data_parallel_rank)
        return self._run(raw._replace(trace_headers=trace_headers), PoolingParams, lora_request)

    async def classify(
        self,
        prompt: Prompt,
        pooling_params: PoolingParams | None = None,
        request_id: str | None = None,
        **options: Any,
    ) -> ClassificationRequestOutput:
        """The probability of each of `labels`. The options are those of `encode`."""
        check_kind(pooling_params, PoolingParams)
        params = (pooling_params or PoolingParams()).clone(task="classify")
        [output] = [each async for each in self.encode(prompt, params, request_id, **options)]
        return ClassificationRequestOutput.from_base(output, self.labels)

    async def abort(self, request_id: str | list[str]) -> None:
        """End requests; each yields a last output with the finish reason "abort"."""
        self._driver.abort({request_id} if isinstance(request_id, str) else set(request_id))

    async def check_health(self) -> None:
        """Raise `EngineDeadError` unless some core is ready. It never waits for a step."""
        self._driver.check_health()

    def close(self) -> None:
        self._driver.stop()
        super().close()

    def shutdown(self) -> None:
        """vLLM's name for `close`."""
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    async def _run(
        self, raw: RawRequest, kind: type[SamplingParams | PoolingParams], lora: LoRARequest | None
    ) -> AsyncGenerator[Any, None]:
        check_kind(raw.params, kind)
        if lora is not None:
            with self._driver.client():
                loaded = self._pipeline.adapters.find(lora)
            raw = raw._replace(adapter=await asyncio.wrap_future(loaded))
        prepared = await self._driver.prepare(raw)
        async with contextlib.aclosing(self._driver.follow([prepared])) as outputs:
            async for _, output in outputs:
                yield output

    def _start(self) -> None:
        self._driver = AsyncPipeline(self._pipeline)
        # Finalizers run newest first: the loop lets go of the socket before that is closed.
        weakref.finalize(self, self._driver.stop)


AsyncLLMEngine = AsyncLLM  # its older name in vLLM


def _label(request_id: str | None) -> str:
    return uuid.uuid4().hex if request_id is None else request_id
