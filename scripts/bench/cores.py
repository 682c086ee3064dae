"""Several cores behind one frontend: how soon a loss is noticed, how they scale, and routing.

    python -m scripts.bench.cores [notice] [scaling] [conversations] [--model X]

Each core has one thread, and speculation is off.
"""

import asyncio
import json
import logging
import os
import random
import signal
import time
from collections import Counter
from typing import Any

from engine_core import AsyncLLM, IterationStats, RequestOutput, SchedulerStats
from scripts.harness import SMOLLM2_135M, choose_parts, greedy, random_prompt
from scripts.rounds import alternate

Figures = dict[str, Any]


def launch(model: str, cores: int, **options: Any) -> AsyncLLM:
    return AsyncLLM(model, data_parallel_size=cores, threads=1, num_speculative_tokens=0, **options)


async def complete(llm: AsyncLLM, prompt: list[int], length: int) -> RequestOutput:
    return [output async for output in llm.generate(prompt, greedy(length))][-1]


async def notice(model: str) -> Figures:
    """Seconds from the signal until the core is marked down, and until its stream goes on."""
    figures: Figures = {}
    async with launch(model, 2) as llm:
        for name in ["SIGKILL", "SIGSTOP"] * 3:
            while any(core.state != "ready" for core in await llm.get_cores()):
                await asyncio.sleep(0.05)
            stream = llm.generate(random_prompt(128), greedy(1000), data_parallel_rank=0)
            await anext(stream)
            await asyncio.sleep(random.uniform(0, 0.5))  # anywhere between two heartbeats
            pid = (await llm.get_cores())[0].pid
            assert pid
            os.kill(pid, signal.Signals[name])
            struck = time.perf_counter()
            while (await llm.get_cores())[0].state == "ready":
                await asyncio.sleep(0.001)
            figures.setdefault(f"{name}_noticed_s", []).append(time.perf_counter() - struck)
            await anext(stream)  # this output had arrived before the signal
            await anext(stream)
            figures.setdefault(f"{name}_resumed_s", []).append(time.perf_counter() - struck)
            await stream.aclose()
    return {name: round(max(times), 3) for name, times in figures.items()}


def scaling(model: str) -> Figures:
    """Output tokens a second at 16 streams a core, 128 tokens in and out: the best of 2 rounds."""

    async def rate(cores: int) -> float:
        async with launch(model, cores) as llm:
            prompts, started = [random_prompt(128) for _ in range(16 * cores)], time.perf_counter()
            await asyncio.gather(*(complete(llm, prompt, 128) for prompt in prompts))
            return len(prompts) * 128 / (time.perf_counter() - started)

    rates = alternate((1, 2), 2, lambda cores, _: asyncio.run(rate(cores)))
    one, two = map(max, rates.values())
    return {"one": round(one, 1), "two": round(two, 1), "ratio": round(two / one, 2)}


class Work(Counter[int]):
    """The tokens that each core computed."""

    def record(self, scheduler_stats: SchedulerStats, iteration_stats: IterationStats) -> None:
        read = iteration_stats.num_prompt_tokens - iteration_stats.num_cached_tokens
        self[iteration_stats.engine_index] += read + iteration_stats.num_generation_tokens


async def conversations(model: str) -> Figures:
    """16 users hold 6 turns each after one system prompt, on two cores."""
    system, totals, work = random_prompt(128), Counter[str](), Work()

    async def talk(llm: AsyncLLM) -> None:
        said = system
        for turn in range(6):
            await asyncio.sleep(random.uniform(0, 1))
            output = await complete(
                llm, said + random_prompt(random.randint(20, 60)), random.randint(20, 50)
            )
            if turn:
                totals.update(history=len(said), hits=output.num_cached_tokens)
            said = output.prompt_token_ids + output.outputs[0].token_ids

    async with launch(model, 2, stat_logger=work) as llm:
        await asyncio.gather(*(talk(llm) for _ in range(16)))
    return {
        "history_hit_rate": round(totals["hits"] / totals["history"], 3),
        "tokens_by_core": dict(work),
        "imbalance": round(max(work[0], work[1]) / min(work[0], work[1]) - 1, 3),
    }


def main() -> None:
    logging.getLogger("engine_core").setLevel(logging.ERROR)
    parts, model = choose_parts(__doc__, SMOLLM2_135M, notice, scaling, conversations)
    for part in parts:
        result: Any = part(model)
        figures = asyncio.run(result) if asyncio.iscoroutine(result) else result
        print(json.dumps({"part": part.__name__} | figures), flush=True)


if __name__ == "__main__":
    main()
