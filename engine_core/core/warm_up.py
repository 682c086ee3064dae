"""A few steps of growing size before the first request, to seed the step-time model."""

from array import array
from collections.abc import Callable, Sequence

from engine_core.kv_cache.groups import StateRoute
from engine_core.kv_cache.layout import CacheGroup, num_tables
from engine_core.proto.messages import CoreInfo, EngineCoreRequest
from engine_core.proto.pooling_params import PoolingParams
from engine_core.proto.sampling_params import SamplingParams
from engine_core.runner.interface import Runner
from engine_core.scheduling.plan import Chunk, Plan
from engine_core.scheduling.scheduler import Scheduler
from engine_core.scheduling.step_time import load_of

_KEY = (b"", -1)  # no client's handle is negative


def warm_up(
    info: CoreInfo, scheduler: Scheduler, runner: Runner, clock: Callable[[], float]
) -> None:
    """It writes in blocks that it does not hold, so nothing may be running or cached."""
    groups = scheduler.kv_cache.footprint.groups
    time_step(info, groups, runner, clock, 1, [0])  # the first step also pays for fresh memory
    longest, length, shortest_step = min(scheduler.token_budget, info.max_model_len), 1, 0.0
    while True:
        blocks = range(-(-length // info.block_size))
        chunk, seconds = time_step(info, groups, runner, clock, length, blocks)
        scheduler.step_times.observe(load_of([chunk]), seconds)
        shortest_step = shortest_step or seconds
        # Once tokens cost as much as the step itself, both costs are known.
        if length == longest or seconds > 2 * shortest_step:
            return
        length = min(max(16, 4 * length), longest)


def time_step(
    info: CoreInfo,
    groups: Sequence[CacheGroup],
    runner: Runner,
    clock: Callable[[], float],
    length: int,
    pages: Sequence[int],
) -> tuple[Chunk, float]:
    """Run a prompt of that length which belongs to no request. All groups overwrite the same pages,
    since nobody reads the result."""
    request = EngineCoreRequest("warm-up", [0] * length, SamplingParams(seed=0))
    if not (generates := "generate" in info.supported_tasks):
        request.pooling_params = PoolingParams()
    tables = [array("i", pages)] * num_tables(groups)
    chunk = Chunk(_KEY, request, request.prompt_token_ids, tables, 0, length, generates)
    if groups[-1].kind == "state":
        chunk.states = StateRoute(None, {length: array("i", pages[:1]) * groups[-1].pages})
    if preparation := runner.prepare(_KEY, request):
        preparation.result()
    started = clock()
    runner.submit(Plan([chunk]))
    runner.result()
    seconds = clock() - started
    runner.forget(_KEY)
    return chunk, seconds
