"""A real `EngineCore` whose runner computes nothing, and moves a clock on by what it would cost.

The scheduler sees only that clock. It fits its step-time model to those times, as in a real core.
"""

from collections import deque
from collections.abc import Callable

from engine_core.core.engine import EngineCore
from engine_core.proto.config import ResolvedConfig
from engine_core.proto.messages import Add, CoreInfo, EngineCoreOutput, EngineCoreRequest
from engine_core.scheduling.plan import ChunkResult, Plan, SequenceKey
from engine_core.scheduling.scheduler import Scheduler
from engine_core.scheduling.step_time import StepLoad, load_of
from engine_core.tools.simulation.profile import CoreProfile

StepSeconds = Callable[[StepLoad], float]
"""The time that a step takes, as opposed to what the scheduler predicts."""

CLIENT = b"simulator"
OUTPUT_TOKEN = 0


class VirtualRunner:
    def __init__(self, step_seconds: StepSeconds) -> None:
        self.now = 0.0
        self._step_seconds = step_seconds
        self._plans: deque[Plan] = deque()

    def prepare(self, key: SequenceKey, request: EngineCoreRequest) -> None:
        return None

    def forget(self, key: SequenceKey) -> None:
        pass

    def submit(self, plan: Plan) -> None:
        self._plans.append(plan)

    def can_overlap(self) -> bool:
        return True

    def result(self) -> list[ChunkResult]:
        chunks = self._plans.popleft().chunks
        self.now += self._step_seconds(load_of(chunks))
        picked, silent = ChunkResult([OUTPUT_TOKEN]), ChunkResult([])
        return [picked if chunk.samples else silent for chunk in chunks]


class VirtualCore:
    def __init__(
        self, profile: CoreProfile, config: ResolvedConfig, step_seconds: StepSeconds
    ) -> None:
        runner = self._runner = VirtualRunner(step_seconds)
        scheduler, info = weightless_parts(profile, config)
        self.engine = EngineCore(info, scheduler, runner, {}, lambda: runner.now)
        self.engine.warm_up()
        self.inbox: list[Add] = []  # a core reads its socket only between steps
        self.is_stepping = False
        self.busy_seconds = 0.0

    def step(self, now: float) -> tuple[float, list[EngineCoreOutput]]:
        """Run a step that starts `now`. Return when it ends, and what the core sends then."""
        self._runner.now = now
        for message in self.inbox:
            self.engine.add((CLIENT, message.handle), message.request)
        self.inbox.clear()
        outputs = self.engine.step()[CLIENT]
        self.busy_seconds += self._runner.now - now
        return self._runner.now, outputs


def weightless_parts(profile: CoreProfile, config: ResolvedConfig) -> tuple[Scheduler, CoreInfo]:
    """The scheduler and the description of a core that has a profile in place of a model."""
    scheduler = Scheduler(
        config,
        num_pages=profile.num_pages,
        footprint=profile.footprint._replace(longest_chunk=config.max_num_batched_tokens),
        max_model_len=profile.context,
        eos_token_ids=frozenset(),
    )
    return scheduler, CoreInfo(
        boot_id="",
        model="simulated",
        fingerprint={},
        supported_tasks=("generate",),
        vocab_size=2**31,
        eos_token_ids=(),
        max_model_len=profile.context,
        max_logprobs=0,
        max_num_seqs=scheduler.seats,
        block_size=profile.block_size,
        num_blocks=profile.num_blocks,
        enable_prefix_caching=profile.enable_prefix_caching,
        max_backlog_bytes=config.max_client_backlog_bytes,
    )
