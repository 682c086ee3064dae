"""Plays traffic through the real dispatcher and router to virtual cores, in order of time.

A step is computed whole when it starts, and its outputs are held back until it ends, so the router
never knows more than a frontend would.
"""

import heapq
import math
import random
from collections import deque
from dataclasses import dataclass

from engine_core.client.dispatcher import Dispatcher
from engine_core.proto.config import ResolvedConfig, make_config, resolve_defaults
from engine_core.proto.errors import ConfigError
from engine_core.proto.messages import (
    Add,
    EngineCoreOutput,
    EngineCoreOutputs,
    EngineCoreRequest,
    SchedulerStats,
)
from engine_core.proto.sampling_params import RequestOutputKind, SamplingParams
from engine_core.tools.simulation.outcome import Outcome, Record, summarize
from engine_core.tools.simulation.profile import CoreProfile
from engine_core.tools.simulation.traffic import PREFIX_BLOCK_TOKENS, Arrival, Shape, Traffic
from engine_core.tools.simulation.virtual_core import OUTPUT_TOKEN, StepSeconds, VirtualCore

NO_NEWS = SchedulerStats()
"""The router reads a core's stats only for other frontends' load, and a simulation has none."""


@dataclass(frozen=True)
class Cluster:
    profile: CoreProfile
    policy: str
    cores: int = 1
    step_seconds: StepSeconds | None = None  # in place of the profile's, for another kind of curve
    seed: int = 0  # of the steps' jitter


def simulate(cluster: Cluster, traffic: Traffic) -> Outcome:
    """The same arguments give the same outcome."""
    return summarize(play(cluster, traffic), traffic, cluster.policy, cluster.cores)


def play(cluster: Cluster, traffic: Traffic) -> Record:
    """Record when each token came. A request longer than the context is left out, as refused."""
    profile = cluster.profile
    context = profile.context
    served = [each for each in traffic.arrivals if each.shape.total_len <= context]
    if not served:
        shortest = min(each.shape.total_len for each in traffic.arrivals)
        raise ConfigError(
            f"No request fits the context of {context} tokens: the shortest has "
            f"{shortest}. Raise --max-model-len, or --kv-cache-tokens, which caps it."
        )
    config = _config(cluster, traffic)
    step_seconds = _step_seconds(cluster)
    cores = [VirtualCore(profile, config, step_seconds) for _ in range(cluster.cores)]
    token_times = _Replay(cores, traffic, served).run()
    totals = [core.engine.scheduler.stats() for core in cores]
    return Record(served, token_times, sum(core.busy_seconds for core in cores), totals)


def _step_seconds(cluster: Cluster) -> StepSeconds:
    """Jitter matters beyond the tails: the deadline policy leaves a margin for what it sees."""
    mean, jitter = cluster.step_seconds or cluster.profile.step_seconds, cluster.profile.step_jitter
    if not jitter:
        return mean
    chance = random.Random(cluster.seed)
    return lambda load: mean(load) * chance.lognormvariate(-(jitter**2) / 2, jitter)


def _config(cluster: Cluster, traffic: Traffic) -> ResolvedConfig:
    """slai has one deadline for all requests, so it is given the tightest class's."""
    deadlines = [each.tbt_deadline_ms for each in traffic.classes if each.tbt_deadline_ms]
    config = make_config(
        model="simulated",
        scheduling_policy=cluster.policy,
        tbt_deadline_ms=min(deadlines, default=None) if cluster.policy == "slai" else None,
        max_num_seqs=cluster.profile.max_num_seqs,
        max_num_batched_tokens=cluster.profile.max_num_batched_tokens,
        enable_prefix_caching=cluster.profile.enable_prefix_caching,
        num_speculative_tokens=0,
    )
    return resolve_defaults(config, gpu=False)


class _Replay:
    def __init__(self, cores: list[VirtualCore], traffic: Traffic, served: list[Arrival]) -> None:
        self._cores = cores
        self._classes = traffic.classes
        self._due = deque(enumerate(served))  # a request's handle is its index
        self._token_times: list[list[float]] = [[] for _ in served]
        self._steps: list[tuple[float, int, list[EngineCoreOutput]]] = []  # a heap, by their end
        self._dispatcher = Dispatcher()
        for rank, core in enumerate(cores):
            self._dispatcher.core_joined(rank, core.engine.info)

    def run(self) -> list[list[float]]:
        due, steps = self._due, self._steps
        while due or steps:
            now = min(due[0][1].time if due else math.inf, steps[0][0] if steps else math.inf)
            # All that happens at one moment comes before the steps that start then.
            stirred = []
            while steps and steps[0][0] == now:
                stirred.append(self._end_step(*heapq.heappop(steps)))
            while due and due[0][1].time == now:
                stirred.append(self._send(*due.popleft()))
            for rank in stirred:
                self._start_step(rank, now)
        return self._token_times

    def _send(self, handle: int, arrival: Arrival) -> int:
        deadlines = self._classes[arrival.class_index]
        params = SamplingParams(
            max_tokens=arrival.shape.output_len,
            seed=0,
            output_kind=RequestOutputKind.DELTA,
            tbt_deadline_ms=deadlines.tbt_deadline_ms,
            ttft_deadline_ms=deadlines.ttft_deadline_ms,
        )
        prompt = _prompt(handle, arrival.shape)
        request = EngineCoreRequest(str(handle), prompt, params)
        self._dispatcher.add(handle, request, self._cores[0].engine.info.max_model_len)
        [(rank, message)] = self._dispatcher.place(arrival.time)
        assert isinstance(message, Add)
        self._cores[rank].inbox.append(message)
        return rank

    def _start_step(self, rank: int, now: float) -> None:
        core = self._cores[rank]
        if not core.is_stepping and (core.inbox or core.engine.has_work):
            core.is_stepping = True
            end, outputs = core.step(now)
            heapq.heappush(self._steps, (end, rank, outputs))

    def _end_step(self, now: float, rank: int, outputs: list[EngineCoreOutput]) -> int:
        self._cores[rank].is_stepping = False
        token_times = self._token_times
        for output in outputs:  # without speculation, each holds one token
            token_times[output.handle].append(now)
        self._dispatcher.received(rank, EngineCoreOutputs(outputs, NO_NEWS), now)
        return rank


def _prompt(handle: int, shape: Shape) -> list[int]:
    """Tokens that are equal where the trace says so, and nowhere else.

    A block that the trace names repeats one odd token. The rest of a prompt repeats one even
    token, which no other request has.
    """
    prompt: list[int] = []
    for block in shape.prefix_blocks:
        prompt += [OUTPUT_TOKEN + 1 + 2 * block] * PREFIX_BLOCK_TOKENS
    del prompt[shape.prompt_len :]
    return prompt + [OUTPUT_TOKEN + 2 + 2 * handle] * (shape.prompt_len - len(prompt))
