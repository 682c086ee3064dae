"""A core as the target, reached as any asyncio program would reach it, with no HTTP between."""

import time

from engine_core.frontend.async_llm import AsyncLLM
from engine_core.proto.sampling_params import RequestOutputKind, SamplingParams
from engine_core.tools.bench.prompts import ordinary_ids
from engine_core.tools.bench.target import Answer, Deadlines, Description
from engine_core.tools.bench.timing import Chunk


class CoreTarget(AsyncLLM):
    async def describe(self) -> Description:
        info, tokenizer = self._pipeline.client.info, self._pipeline.tokenizer
        special_ids = {*info.eos_token_ids, *(tokenizer.special_ids if tokenizer else ())}
        token_ids = ordinary_ids(info.vocab_size, special_ids)
        return Description(info.model, info.max_model_len, token_ids)

    async def complete(self, prompt: list[int], output_len: int, deadlines: Deadlines) -> Answer:
        params = SamplingParams(
            max_tokens=output_len,
            temperature=0,
            ignore_eos=True,
            output_kind=RequestOutputKind.DELTA,
        ).clone(**deadlines.as_params())
        chunks, total = [], 0
        async for output in self.generate({"prompt_token_ids": prompt}, params):
            total += len(output.outputs[0].token_ids)
            chunks.append(Chunk(time.perf_counter(), total))
        return Answer(chunks, total)
