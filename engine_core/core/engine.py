"""The scheduler and the runner, stepped together. Clients are just owners of requests here."""

import secrets
import time
from collections import defaultdict
from collections.abc import Callable

import msgspec

from engine_core.proto.messages import CoreInfo, EngineCoreOutput, EngineCoreRequest
from engine_core.proto.validation import check_request, check_single_sequence
from engine_core.runner.interface import Runner
from engine_core.scheduling.plan import SequenceKey
from engine_core.scheduling.scheduler import Scheduler


class EngineCore:
    def __init__(
        self,
        info: CoreInfo,
        scheduler: Scheduler,
        runner: Runner,
        model_files: dict[str, bytes],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.info = info
        self.scheduler = scheduler
        self.model_files = model_files
        self.clock = clock
        self._runner = runner

    @property
    def has_work(self) -> bool:
        return self.scheduler.has_work

    def add(self, key: SequenceKey, request: EngineCoreRequest) -> None:
        """Queue a request, or raise `InvalidRequestError`."""
        check_single_sequence(request)
        check_request(request, self.info)
        params = request.sampling_params
        if params.seed is None:
            seeded = params.clone(seed=secrets.randbits(63))
            request = msgspec.structs.replace(request, sampling_params=seeded)
        self.scheduler.add(key, request, self.clock())

    def abort(self, key: SequenceKey) -> None:
        self.scheduler.abort(key)

    def step(self) -> dict[bytes, list[EngineCoreOutput]]:
        """Run one step, and return each client's outputs."""
        started = self.clock()
        plan = self.scheduler.schedule(started)
        self._runner.submit(plan)
        by_client = defaultdict(list)
        for client, output in self.scheduler.commit(plan, self._runner.result(), started):
            by_client[client].append(output)
        return by_client
