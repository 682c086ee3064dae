"""The scheduler and the runner, stepped together. Clients are just owners of requests here.

With two steps in flight, the next is planned and submitted before the last is waited for, so a
device that works on its own does not wait for Python. The runner may ask for a step's result to
come first, where that step's guesses need it or gain by it.
"""

import contextlib
import secrets
import time
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from msgspec.structs import replace

from engine_core.core.model_host import ModelHost
from engine_core.core.output_checks import Check, OutputChecks
from engine_core.core.profiler import Profiler
from engine_core.core.warm_up import time_step, warm_up
from engine_core.proto import wire
from engine_core.proto.errors import InvalidRequestError
from engine_core.proto.messages import CoreInfo, EngineCoreOutput, EngineCoreRequest
from engine_core.proto.multimodal import SaltedFeature
from engine_core.proto.validation import check_for_core, check_request
from engine_core.runner.interface import AdapterStore, Runner
from engine_core.scheduling.plan import Plan, SequenceKey
from engine_core.scheduling.scheduler import OutputsByClient, Scheduler

PREPARING_WAIT_SECONDS = 0.005
"""With nothing else to do, a step waits this long for slow work, then lets the loop read again."""


class _Preparing(NamedTuple):
    request: EngineCoreRequest
    arrived_at: float
    preparation: Future[Any]


class EngineCore:
    def __init__(
        self,
        info: CoreInfo,
        scheduler: Scheduler,
        runner: Runner,
        model_files: dict[str, bytes],
        clock: Callable[[], float] = time.monotonic,
        *,
        adapters: AdapterStore | None = None,
        check: Check | None = None,
        host: ModelHost | None = None,
        profile_dir: str | None = None,
    ) -> None:
        self.info = info
        self.scheduler = scheduler
        self.model_files = model_files
        self.clock = clock
        self.adapters = adapters
        self.host = host
        self.profiler = Profiler(profile_dir)
        self.profiler.watch(scheduler, schedule="schedule", commit="commit")
        self.profiler.watch(runner, submit="forward", can_overlap="sample", result="sample")
        self._runner = runner
        self._checks = OutputChecks(check)
        self._in_flight: deque[Plan] = deque()
        self._preparing: dict[SequenceKey, _Preparing] = {}
        # Only a step empties this, so it must not hold an aborted request and its images.
        self._prepared: SimpleQueue[tuple[SequenceKey, Future[Any]]] = SimpleQueue()

    @property
    def has_work(self) -> bool:
        return bool(self._in_flight or self._preparing or self._checks) or self._has_scheduled_work

    @property
    def _has_scheduled_work(self) -> bool:
        return self.scheduler.has_work or self.scheduler.store.has_work

    def warm_up(self) -> None:
        """Call it before the first request."""
        warm_up(self.info, self.scheduler, self._runner, self.clock)

    def run_dummy_batch(self) -> None:
        """No step may be in flight. A core with no free block is busy enough, and does nothing."""
        pool, groups = self.scheduler.kv_cache.pool, self.scheduler.kv_cache.footprint.groups
        if pool.num_free:
            time_step(self.info, groups, self._runner, self.clock, 1, [block := pool.take()])
            pool.release(block)

    def accept(self, request: EngineCoreRequest) -> list[EngineCoreRequest]:
        """Its samples, ready to be added. It raises `InvalidRequestError`."""
        check_for_core(request)
        check_request(request, self.info)
        if (salt := request.cache_salt) and request.mm_features:
            salted = [SaltedFeature(f.offset, f.length, f.data, salt) for f in request.mm_features]
            request = replace(request, mm_features=list(salted))
        return request.samples()

    def add(self, key: SequenceKey, request: EngineCoreRequest) -> None:
        """Queue a sample that `accept` gave. The runner may raise `InvalidRequestError`."""
        params = request.sampling_params
        if params.seed is None:
            seeded = params.clone(seed=secrets.randbits(63))
            request = replace(request, sampling_params=seeded)
        if preparation := self._runner.prepare(key, request):
            self._preparing[key] = _Preparing(request, self.clock(), preparation)
            preparation.add_done_callback(lambda done: self._prepared.put((key, done)))
        else:
            self.scheduler.add(key, request, self.clock())

    def abort(self, key: SequenceKey) -> int:
        """Return how many tokens it had produced."""
        produced = self._checks.drop(key) or 0
        if preparing := self._preparing.pop(key, None):
            produced = len(preparing.request.output_token_ids)
        elif sequence := self.scheduler.sequences.get(key):
            produced = sequence.num_made
        self.scheduler.abort(key)
        self._runner.forget(key)
        return produced

    def step(self) -> OutputsByClient:
        refusals = self._queue_prepared() if self._preparing else []
        outputs: OutputsByClient = defaultdict(list)
        if self._in_flight and not self._runner.can_overlap():
            outputs = self.finish_step()  # they go out once the device has its next step
        self.scheduler.store.advance()
        plan = self.scheduler.schedule(self.clock())
        if plan.is_step:
            self._runner.submit(plan)
            self._in_flight.append(plan)
        elif not (outputs or self._in_flight) and self._has_scheduled_work:
            self.scheduler.store.wait(PREPARING_WAIT_SECONDS)
        if len(self._in_flight) >= (self.scheduler.steps_in_flight if plan.is_step else 1):
            outputs = self.finish_step()
        for client, refusal in refusals:
            outputs[client].append(refusal)
            self._runner.forget((client, refusal.handle))
        if self._checks:
            busy = outputs or self.scheduler.has_work or self._in_flight
            self._checks.release(outputs, 0 if busy else PREPARING_WAIT_SECONDS)
        return outputs

    @property
    def has_step_in_flight(self) -> bool:
        return bool(self._in_flight)

    def finish_step(self) -> OutputsByClient:
        """Wait for the oldest step in flight."""
        results = self._runner.result()
        outputs = self.scheduler.commit(self._in_flight.popleft(), results, self.clock())
        for client, own in outputs.items():
            for output in [each for each in own if each.finish_reason]:
                if self._checks.holds((client, output.handle), output):
                    own.remove(output)
                self._runner.forget((client, output.handle))
        return outputs

    def _queue_prepared(self) -> list[tuple[bytes, EngineCoreOutput]]:
        """Hand the scheduler the requests whose slow work is done, and return the refusals."""
        refusals = []
        patience = 0 if self.scheduler.has_work else PREPARING_WAIT_SECONDS
        with contextlib.suppress(Empty):
            while True:
                key, preparation = self._prepared.get(timeout=patience)
                patience = 0
                waiting = self._preparing.get(key)
                if waiting is None or waiting.preparation is not preparation:
                    continue  # aborted meanwhile
                del self._preparing[key]
                try:
                    preparation.result()
                    self.scheduler.add(key, waiting.request, waiting.arrived_at)
                except InvalidRequestError as error:
                    refusals.append((key[0], wire.refusal(key[1], error)))
        return refusals
