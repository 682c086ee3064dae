"""Orders of arrival that a core does not produce on demand."""

import contextlib
from dataclasses import replace

from engine_core.client.core_client import CoreClient
from engine_core.frontend.api.config import ModelOptions, ServingConfig
from engine_core.frontend.api.openai.completions import CompletionJob
from engine_core.frontend.api.served_model import ServedModel
from engine_core.frontend.pipeline.pipeline import Pipeline
from engine_core.proto.config import PoolConfig
from tests.frontend.http.servers import parse_events


def test_a_sample_that_overtakes_the_prompts_logprobs_waits_for_them(fake_core):
    with contextlib.closing(CoreClient.connect([fake_core.address], None, PoolConfig())) as client:
        pipeline = Pipeline(client, None)
        body = {"prompt": [7, 8, 9], "n": 2, "echo": True, "logprobs": 0, "stream": True}
        job = CompletionJob(ServedModel(pipeline, ServingConfig(ModelOptions())), body)
        state = pipeline.submit(job.requests[0])
        while not state.finished:
            pipeline.pump(None)
    whole = state.take()
    first, second = whole.outputs
    assert job.events(0, replace(whole, outputs=[second], prompt_logprobs=None)) == b""
    events = parse_events(job.events(0, replace(whole, outputs=[first])) + job.last_events(None))
    choices = [event["choices"][0] for event in events]
    assert [choice["index"] for choice in choices] == [1, 0]
    assert [len(choice["logprobs"]["token_logprobs"]) for choice in choices] == [19, 19]
