"""A real core with no frontend, stepped by the test."""

from dataclasses import dataclass, field

from engine_core import EngineCoreRequest, SamplingParams
from engine_core.core.assembly import assemble_engine
from engine_core.proto.config import make_config


@dataclass
class Answer:
    """All that must not depend on how a request was run, and how much of it was cached."""

    token_ids: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list | None = None
    finish_reason: str | None = None
    failure: object = None
    pooled: bytes | None = None
    num_cached_tokens: int = field(default=0, compare=False)


class Driver:
    def __init__(self, model, **options):
        # Under fifo the steps do not depend on the clock, so a test may count them.
        self.engine = assemble_engine(make_config(model=model, scheduling_policy="fifo", **options))
        self.answers = {}
        self.num_steps = 0

    @property
    def num_preemptions(self):
        return self.engine.scheduler.stats().num_preemptions

    def add(self, handle, request):
        [sample] = self.engine.accept(request)
        self.engine.add((b"test", handle), sample)
        answer = self.answers[handle] = Answer()
        return answer

    def abort(self, handle):
        self.engine.abort((b"test", handle))
        del self.answers[handle]

    def step(self):
        outputs = self.engine.step()[b"test"]
        self.num_steps += bool(outputs)
        for output in outputs:
            answer = self.answers[output.handle]
            assert (answer.finish_reason, output.start) == (None, len(answer.token_ids))
            answer.token_ids += output.new_token_ids
            answer.logprobs += output.new_logprobs or []
            answer.finish_reason, answer.failure = output.finish_reason, output.failure
            answer.pooled = output.pooling_output
            if output.prefill:
                answer.prompt_logprobs = output.prefill.prompt_logprobs
                answer.num_cached_tokens = output.prefill.num_cached_tokens

    def finish(self):
        while self.engine.has_work:
            self.step()

    def together(self, requests):
        answers = [self.add(handle, each) for handle, each in enumerate(requests)]
        self.finish()
        return answers

    def alone_and_cold(self, requests):
        answers = []
        for each in requests:
            self.engine.scheduler.kv_cache.reset_prefix_cache()
            answers += self.together([each])
        return answers


def request(prompt, *, adapter=None, mm_features=(), **params):
    params = {"seed": 1, "max_tokens": 24, "logprobs": 2, "ignore_eos": True} | params
    return EngineCoreRequest(
        "r", list(prompt), SamplingParams(**params), adapter=adapter, mm_features=list(mm_features)
    )
