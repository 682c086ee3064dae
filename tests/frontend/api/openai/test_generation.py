"""Orders of arrival that a core does not produce on demand."""

import contextlib
from dataclasses import replace

import pytest

from engine_core.client.core_client import CoreClient
from engine_core.frontend.api.config import ModelOptions, ServingConfig
from engine_core.frontend.api.openai.chat import create_chat_completion
from engine_core.frontend.api.openai.completions import CompletionJob
from engine_core.frontend.api.served_model import ServedModel
from engine_core.frontend.pipeline.pipeline import Pipeline
from engine_core.proto.config import PoolConfig
from tests.frontend.http.servers import ask, parse_events


@pytest.fixture
def pipeline(fake_core):
    with contextlib.closing(CoreClient.connect([fake_core.address], None, PoolConfig())) as client:
        yield Pipeline(client, None)


@pytest.fixture
def model(pipeline):
    return ServedModel(pipeline, ServingConfig(ModelOptions()))


def test_a_sample_that_overtakes_the_prompts_logprobs_waits_for_them(pipeline, model):
    body = {"prompt": [7, 8, 9], "n": 2, "echo": True, "logprobs": 0, "stream": True}
    job = CompletionJob(model, body)
    state = pipeline.submit(job.requests[0])
    while not state.finished:
        pipeline.pump(None)
    whole = state.take()
    first, second = whole.outputs
    early = replace(whole, outputs=[second], prompt_logprobs=None, finished=False)
    assert job.events(0, early) == b""
    events = parse_events(job.events(0, replace(whole, outputs=[first])) + job.last_events(None))
    choices = [event["choices"][0] for event in events]
    assert [choice["index"] for choice in choices] == [1, 0]
    assert [len(choice["logprobs"]["token_logprobs"]) for choice in choices] == [19, 19]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (CompletionJob, {"prompt": [7, 8, 9], "echo": True, "logprobs": 0}),
        (create_chat_completion, {"messages": ask("Hi"), "prompt_logprobs": 0}),
    ],
)
def test_an_abort_before_the_prompt_is_scored_is_still_told(pipeline, model, route, body):
    job = route(model, body)
    pipeline.abort(state := pipeline.submit(job.requests[0]))
    [choice] = job.answer([state.take()])["choices"]
    assert choice["finish_reason"] == "abort"
