"""OpenVINO GenAI as a benchmark's target. It has no server, so it pays for no HTTP."""

import asyncio
import importlib
import itertools
import os
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

import numpy as np

from engine_core.tools.bench.prompts import ordinary_ids
from engine_core.tools.bench.target import Answer, Deadlines, Description, Prompt
from engine_core.tools.bench.timing import Chunk
from scripts.peers.distance import Sample


class OpenVinoTarget:
    """Use it in an `async with` block."""

    def __init__(self, folder: str, vocab_size: int, threads: int, cache_gib: int) -> None:
        os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
        self._tensor = importlib.import_module("openvino").Tensor
        self._library: Any = importlib.import_module("openvino_genai")
        config = self._library.SchedulerConfig()
        config.enable_prefix_caching, config.cache_size = True, cache_gib
        self._pipeline = self._library.ContinuousBatchingPipeline(
            folder, config, "CPU", {"INFERENCE_NUM_THREADS": threads}
        )
        self._description = Description(folder, None, ordinary_ids(vocab_size))
        self._ids, self._thread = itertools.count(), ThreadPoolExecutor(1)
        self._step: asyncio.Future[None] | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._thread.shutdown()
        del self._pipeline

    async def describe(self) -> Description:
        return self._description

    async def complete(
        self, prompt: Prompt, output_len: int, deadlines: Deadlines, *, with_content: bool = False
    ) -> Answer:
        chunks = []
        content: list[int] = []
        async for output in self._generate(prompt, output_len):
            content += output.generated_ids
            chunks.append(Chunk(time.perf_counter(), len(content)))
        return Answer(chunks, len(content), content)

    async def sample(self, prompt: list[int], output_len: int, seed: int) -> Sample:
        sample = Sample([], [])
        sampling = {"do_sample": True, "top_k": 0, "logprobs": 1, "rng_seed": seed}
        async for output in self._generate(prompt, output_len, **sampling):
            sample.token_ids.extend(output.generated_ids)
            sample.logprobs.extend(output.generated_log_probs)
        return sample

    async def _generate(self, prompt: Prompt, length: int, **sampling: Any) -> AsyncIterator[Any]:
        """All the requests wait on one step of the pipeline at a time."""
        config = self._library.GenerationConfig(max_new_tokens=length, ignore_eos=True, **sampling)
        ids = self._tensor(np.array([prompt], np.int64))
        handle = self._pipeline.add_request(next(self._ids), ids, config)
        while length > 0:
            if self._step is None or self._step.done():
                self._step = asyncio.wrap_future(self._thread.submit(self._pipeline.step))
            await self._step
            while handle.can_read():
                for output in handle.read().values():
                    length -= len(output.generated_ids)
                    yield output
