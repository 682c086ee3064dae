"""Sends workloads to a target. A failed request ends the run, as it would skew the figures.

The driver is one thread that sleeps between chunks, since it usually shares CPUs with the target.
"""

import asyncio
import time
from collections.abc import Callable, Sequence

import msgspec
from tqdm import tqdm

from engine_core.proto.errors import ConfigError
from engine_core.tools.bench.prompts import draw_prompts
from engine_core.tools.bench.summary import LatencyLimits, Summary, summarize
from engine_core.tools.bench.target import BenchError, Deadlines, Description, Target
from engine_core.tools.bench.timing import Timing, count_deliveries
from engine_core.tools.bench.workloads import WARM_UP, Figures, Workload


class Result(msgspec.Struct, frozen=True):
    workload: str
    figures: Figures
    summary: Summary


class Report(msgspec.Struct, frozen=True):
    model: str
    limits: LatencyLimits
    results: list[Result]


async def measure(target: Target, workloads: Sequence[Workload], limits: LatencyLimits) -> Report:
    """Warm the target up, then run each workload in turn."""
    described = await target.describe()
    _check_fit(workloads, described)
    await drive(target, WARM_UP, described.token_ids)
    results = []
    for workload in workloads:
        count = len(workload.requests)
        with tqdm(desc=workload.name, total=count, unit="req", leave=False, disable=None) as bar:
            timings = await drive(target, workload, described.token_ids, bar.update)
        results.append(Result(workload.name, workload.figures(timings), summarize(timings, limits)))
    return Report(described.model, limits, results)


async def drive(
    target: Target,
    workload: Workload,
    token_ids: Sequence[int],
    on_finish: Callable[[], object] = lambda: None,
) -> list[Timing]:
    """The timing of each of a workload's requests, in their order."""
    seats = asyncio.Semaphore(workload.streams or len(workload.requests))

    def release(_: object) -> None:
        seats.release()
        on_finish()

    tasks = []
    start = time.perf_counter()
    prompts = draw_prompts(workload, token_ids)
    try:
        async with asyncio.TaskGroup() as group:
            for request, prompt in zip(workload.requests, prompts, strict=True):
                if (early := start + request.delay - time.perf_counter()) > 0:
                    await asyncio.sleep(early)
                await seats.acquire()
                timed = _time(target, prompt, request.output_len, workload.deadlines)
                tasks.append(group.create_task(timed))
                tasks[-1].add_done_callback(release)
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]


async def _time(target: Target, prompt: list[int], output_len: int, deadlines: Deadlines) -> Timing:
    sent = time.perf_counter()
    answer = await target.complete(prompt, output_len, deadlines)
    if answer.output_len != output_len:
        raise BenchError(
            f"A request asked for {output_len} tokens and got {answer.output_len}. The server must "
            f"honour `ignore_eos`, and have a context of {len(prompt) + output_len} tokens."
        )
    return Timing(len(prompt), sent, count_deliveries(answer.chunks, output_len))


def _check_fit(workloads: Sequence[Workload], described: Description) -> None:
    if not described.token_ids:
        raise ConfigError("The model's vocabulary has no ordinary tokens to make prompts from.")
    for workload in (*workloads, WARM_UP):
        if described.max_model_len and workload.context_len > described.max_model_len:
            raise ConfigError(
                f"The {workload.name} workload needs a context of {workload.context_len} tokens, "
                f"and the model has {described.max_model_len}. Name only workloads that fit, or "
                "start it with a longer context."
            )
