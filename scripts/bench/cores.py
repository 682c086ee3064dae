"""Several cores behind one frontend: how soon a loss is noticed, how they scale, and routing.

    python scripts/bench_cores.py [notice] [scaling] [conversations] [--model X]

Each core has one thread, and speculation is off.
"""

import argparse
import asyncio
import json
import logging
import os
import random
import signal
import time
from collections import Counter
from typing import Any

from engine_core import AsyncLLM, IterationStats, RequestOutput, SamplingParams, SchedulerStats

Figures = dict[str, Any]


def launch(model: str, cores: int, **options: Any) -> AsyncLLM:
    return AsyncLLM(model, data_parallel_size=cores, threads=1, num_speculative_tokens=0, **options)


def tokens(count: int) -> list[int]:
    return random.choices(range(1000, 30000), k=count)


def greedy(length: int) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=length, ignore_eos=True)


async def complete(llm: AsyncLLM, prompt: list[int], length: int) -> RequestOutput:
    return [output async for output in llm.generate(prompt, greedy(length))][-1]


async def notice(model: str) -> Figures:
    """Seconds from the signal until the core is marked down, and until its stream goes on."""
    figures: Figures = {}
    async with launch(model, 2) as llm:
        for name in ["SIGKILL", "SIGSTOP"] * 3:
            while any(core.state != "ready" for core in await llm.get_cores()):
                await asyncio.sleep(0.05)
            stream = llm.generate(tokens(128), greedy(1000), data_parallel_rank=0)
            await anext(stream)
            await asyncio.sleep(random.uniform(0, 0.5))  # anywhere between two heartbeats
            pid = (await llm.get_cores())[0].pid
            assert pid
            os.kill(pid, signal.Signals[name])
            struck = time.perf_counter()
            while (await llm.get_cores())[0].state == "ready":
                await asyncio.sleep(0.001)
            figures.setdefault(f"{name}_noticed_s", []).append(time.perf_counter() - struck)
            await anext(stream)  # what had come before
            await anext(stream)
            figures.setdefault(f"{name}_resumed_s", []).append(time.perf_counter() - struck)
            await stream.aclose()
    return {name: round(max(times), 3) for name, times in figures.items()}


async def scaling(model: str) -> Figures:
    """Output tokens a second at 16 streams a core, 128 tokens in and out. The better of two."""
    best = {1: 0.0, 2: 0.0}
    for cores in (1, 2, 1, 2):
        async with launch(model, cores) as llm:
            started = time.perf_counter()
            await asyncio.gather(*(complete(llm, tokens(128), 128) for _ in range(16 * cores)))
            best[cores] = max(best[cores], 16 * cores * 128 / (time.perf_counter() - started))
    return {
        "one": round(best[1], 1),
        "two": round(best[2], 1),
        "ratio": round(best[2] / best[1], 2),
    }


class Work(Counter[int]):
    """The tokens that each core computed."""

    def record(self, scheduler_stats: SchedulerStats, iteration_stats: IterationStats) -> None:
        read = iteration_stats.num_prompt_tokens - iteration_stats.num_cached_tokens
        self[iteration_stats.engine_index] += read + iteration_stats.num_generation_tokens


async def conversations(model: str) -> Figures:
    """16 users hold 6 turns each after one system prompt, on two cores."""
    system, totals, work = tokens(128), Counter[str](), Work()

    async def talk(llm: AsyncLLM) -> None:
        said = system
        for turn in range(6):
            await asyncio.sleep(random.uniform(0, 1))
            output = await complete(
                llm, said + tokens(random.randint(20, 60)), random.randint(20, 50)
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
    parts = {part.__name__: part for part in (notice, scaling, conversations)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    logging.getLogger("engine_core").setLevel(logging.ERROR)
    for name in args.parts or parts:
        print(json.dumps({"part": name} | asyncio.run(parts[name](args.model))), flush=True)


if __name__ == "__main__":
    main()
