"""A core as the target, reached as any asyncio program would reach it, with no HTTP between."""

import time
from typing import cast

from engine_core.frontend.async_llm import AsyncLLM
from engine_core.proto.sampling_params import RequestOutputKind, SamplingParams
from engine_core.tools.bench.prompts import ordinary_ids
from engine_core.tools.bench.target import Answer, Deadlines, Description, Prompt
from engine_core.tools.bench.timing import Chunk


class CoreTarget(AsyncLLM):
    async def describe(self) -> Description:
        info, tokenizer = self._pipeline.client.info, self._pipeline.tokenizer
        special_ids = {*info.eos_token_ids, *(tokenizer.special_ids if tokenizer else ())}
        token_ids = ordinary_ids(info.vocab_size, special_ids)
        return Description(info.model, info.max_model_len, token_ids)

    async def complete(
        self, prompt: Prompt, output_len: int, deadlines: Deadlines, *, with_content: bool = False
    ) -> Answer:
        params = SamplingParams(
            max_tokens=output_len,
            temperature=0,
            ignore_eos=True,
            output_kind=RequestOutputKind.DELTA,
        ).clone(**deadlines.as_params())
        chunks, cached_len = [], None
        content: list[int] = []
        token_ids = cast(list[int], prompt)  # since a core's answers are ids too
        async for output in self.generate({"prompt_token_ids": token_ids}, params):
            content += output.outputs[0].token_ids
            chunks.append(Chunk(time.perf_counter(), len(content)))
            cached_len = output.num_cached_tokens
        return Answer(chunks, len(content), content, cached_len)
