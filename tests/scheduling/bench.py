"""The scheduler and the fake runner on a virtual clock."""

from collections import defaultdict

from engine_core import EngineCoreRequest, SamplingParams
from engine_core.kv_cache.layout import DENSE
from engine_core.proto.config import make_config
from engine_core.proto.messages import AdapterRef
from engine_core.proto.multimodal import Array, MultiModalFeature
from engine_core.proto.pooling_params import PoolingParams
from engine_core.scheduling.step_time import StepLoad, load_of
from tests.fake_core import FakeRunner, fake_scheduler


class Bench:
    def __init__(
        self,
        num_blocks=200,
        lookahead=0,
        block_size=2,
        whole_prompts=False,
        images=None,
        groups=DENSE,
        overshoot=0,
        **options,
    ):
        config = make_config(**{"model": "fake", "scheduling_policy": "fifo"} | options)
        terms = {"whole_prompts": whole_prompts, "images": images}
        self.scheduler = fake_scheduler(
            config, num_blocks, block_size, lookahead, groups, overshoot, **terms
        )
        self.runner = FakeRunner(block_size, groups=groups)
        self.runner.images = images or self.runner.images
        self.now = 0.0
        self.in_flight = []
        self.outputs = defaultdict(list)
        self.times = defaultdict(list)  # of the arrival, and then of each output
        self.cost = lambda load: 0.001
        self.per_encoded_token = 0.0

    def warm(self, cost):
        """From now on a step takes `cost(load)`, and the scheduler has seen two."""
        self.cost = cost
        for size in (1, 16):
            load = StepLoad(size, 1, size * (size + 1) // 2, size)
            self.scheduler.step_times.observe(load, cost(load))
        return self

    def add(
        self,
        name,
        prompt,
        priority=0,
        salt=None,
        resumed=(),
        adapter=None,
        images=(),
        pooling=False,
        **params,
    ):
        """An image is its offset, its length and its pixels."""
        params = SamplingParams(**{"temperature": 0, "max_tokens": 4} | params)
        request = EngineCoreRequest("r", list(prompt), params, priority, salt, 0, list(resumed))
        request.adapter = adapter and AdapterRef("path", adapter)
        request.pooling_params = PoolingParams() if pooling else None
        request.mm_features = [
            MultiModalFeature(offset, length, {"pixels": Array("uint8", (len(pixels),), pixels)})
            for offset, length, pixels in images
        ]
        self.scheduler.add((b"", name), request, self.now)
        self.times[name].append(self.now)

    def abort(self, name):
        self.scheduler.abort((b"", name))

    def step(self, seconds=None, during=lambda: None):
        """As the engine does it. Return how many tokens each request was planned."""
        if self.in_flight and not self.runner.can_overlap():
            self._finish_step(seconds, during)
        plan = self.scheduler.schedule(self.now)
        if plan.is_step:
            self.runner.submit(plan)
            self.in_flight.append(plan)
        if len(self.in_flight) >= (self.scheduler.steps_in_flight if plan.is_step else 1):
            self._finish_step(seconds, during)
        return {chunk.key[1]: chunk.end + chunk.lookahead - chunk.start for chunk in plan.chunks}

    def _finish_step(self, seconds, during):
        oldest, results = self.in_flight.pop(0), self.runner.result()
        during()
        encoding = self.per_encoded_token * sum(each.cost for each in oldest.encode)
        self.now += seconds or self.cost(load_of(oldest.chunks)) + encoding
        for output in self.scheduler.commit(oldest, results, self.now)[b""]:
            self.outputs[output.handle].append(output)
            self.times[output.handle].append(self.now)

    def run(self):
        for _ in range(5000):
            if not self.scheduler.has_work and not self.in_flight:
                return self
            self.step()
        raise AssertionError("something starved")

    def tokens(self, name):
        return [token for output in self.outputs[name] for token in output.new_token_ids]

    def cached(self, name):
        return self.outputs[name][0].prefill.num_cached_tokens

    def everything(self, name):
        outputs = self.outputs[name]
        logprobs = [each for output in outputs for each in output.new_logprobs or ()]
        ending = outputs[-1].finish_reason, outputs[-1].pooling_output
        return self.tokens(name), logprobs, outputs[0].prefill.prompt_logprobs, ending


def prompt(first, length):
    return range(first, first + length)
