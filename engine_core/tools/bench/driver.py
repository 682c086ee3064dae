"""Sends workloads to a target. A failed request ends the run, as it would skew the figures.

The driver is one thread that sleeps between chunks, since it usually shares CPUs with the target.
"""

import asyncio
import random
import time
from collections.abc import Callable, Sequence
from typing import Literal

import msgspec
from tqdm import tqdm

from engine_core.proto.errors import ConfigError
from engine_core.tools.bench.prompts import draw_prompts
from engine_core.tools.bench.summary import LatencyLimits, Summary, summarize
from engine_core.tools.bench.target import (
    Answer,
    BenchError,
    Deadlines,
    Description,
    Prompt,
    Target,
)
from engine_core.tools.bench.timing import Timing, count_deliveries
from engine_core.tools.bench.workloads import WARM_UP, Figures, Request, Workload

History = Literal["token_ids", "text", "stand_ins"]
"""The form in which a target's answers go back into its later prompts."""


class Result(msgspec.Struct, frozen=True):
    workload: str
    figures: Figures
    summary: Summary
    history: History | None = None  # of a workload that takes turns


class Report(msgspec.Struct, frozen=True):
    model: str
    limits: LatencyLimits
    results: list[Result]


async def measure(target: Target, workloads: Sequence[Workload], limits: LatencyLimits) -> Report:
    """Warm the target up, then run each workload in turn."""
    described = await target.describe()
    _check_fit(workloads, described)
    await drive(target, WARM_UP, described.token_ids)
    results, token_ids = [], described.token_ids
    for workload in workloads:
        count = len(workload.requests)
        history = await _find_history(target, token_ids) if workload.takes_turns else None
        with tqdm(desc=workload.name, total=count, unit="req", leave=False, disable=None) as bar:
            if history:
                timings = await converse(target, workload, token_ids, history, bar.update)
            else:
                timings = await drive(target, workload, token_ids, bar.update)
        summary = summarize(timings, limits)
        results.append(Result(workload.name, workload.figures(timings), summary, history))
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
                timed = _time(target, prompt, request, workload.deadlines)
                tasks.append(group.create_task(timed))
                tasks[-1].add_done_callback(release)
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]


async def converse(
    target: Target,
    workload: Workload,
    token_ids: Sequence[int],
    history: History,
    on_finish: Callable[[], object] = lambda: None,
) -> list[Timing]:
    """The timing of each turn. Random tokens make up what a prompt adds to the turns before it."""
    chance, real = random.Random(workload.prompt_seed), history != "stand_ins"
    prompt: Prompt = []
    timings, length = [], 0
    for request in workload.requests:
        prompt = [*prompt, *chance.choices(token_ids, k=request.prompt_len - length)]
        sent = time.perf_counter()
        answer = await target.complete(
            prompt, request.output_len, workload.deadlines, with_content=real
        )
        timings.append(_timing(request, sent, answer))
        on_finish()
        said = answer.content if real else chance.choices(token_ids, k=request.output_len)
        prompt, length = [*prompt, *said], request.prompt_len + request.output_len
    return timings


async def _find_history(target: Target, token_ids: Sequence[int]) -> History:
    """OpenAI's API gives no token ids, and takes no prompt that mixes them with text. Most servers
    add one or the other, and two short turns show which."""
    prompt, output_len = random.choices(token_ids, k=8), 4
    try:
        first = await target.complete(prompt, output_len, Deadlines(), with_content=True)
        second = await target.complete([*prompt, *first.content, *prompt], output_len, Deadlines())
    except BenchError:  # a server that has broken since the warm-up will fail the first turn too
        return "stand_ins"
    if second.output_len != output_len:  # it took the pieces for several prompts
        return "stand_ins"
    return "text" if any(isinstance(each, str) for each in first.content) else "token_ids"


async def _time(target: Target, prompt: Prompt, request: Request, deadlines: Deadlines) -> Timing:
    sent = time.perf_counter()
    return _timing(request, sent, await target.complete(prompt, request.output_len, deadlines))


def _timing(request: Request, sent: float, answer: Answer) -> Timing:
    prompt_len, output_len, _ = request
    if answer.output_len != output_len:
        raise BenchError(
            f"A request asked for {output_len} tokens and got {answer.output_len}. The server must "
            f"honour `ignore_eos`, and have a context of {prompt_len + output_len} tokens."
        )
    return Timing(prompt_len, sent, count_deliveries(answer.chunks, output_len), answer.cached_len)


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
