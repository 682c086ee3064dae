"""An answer's size is judged before it is made, and measured while it is."""

import asyncio
import contextlib
import json
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from engine_core.client.core_client import CoreClient
from engine_core.frontend.api import answer_memory
from engine_core.frontend.api.answer_memory import AnswerMemory
from engine_core.frontend.api.config import ModelOptions, ServingConfig
from engine_core.frontend.api.errors import StatusError
from engine_core.frontend.api.openai.routes import OPENAI
from engine_core.frontend.api.served_model import ServedModel
from engine_core.frontend.http import exchange
from engine_core.frontend.outputs import CompletionOutput, RequestMetrics, RequestOutput
from engine_core.frontend.pipeline.pipeline import Pipeline
from engine_core.proto.config import PoolConfig
from tests.frontend.http.servers import Server, ask, parse_events
from tests.processes import wait_until

TOP_20 = {"messages": ask("hi"), "logprobs": True, "top_logprobs": 20}
LIMIT = ModelOptions().max_answer_bytes


@pytest.fixture(scope="module")
def model(fake_core):
    """The fake core's, as if it had a context of 128k tokens and made vectors too."""
    with contextlib.closing(CoreClient.connect([fake_core.address], None, PoolConfig())) as client:
        wider = {"max_model_len": 2**17, "supported_tasks": ("generate", "embed")}
        info = replace(client.info, embedding_size=4096, **wider)
        wide = SimpleNamespace(info=info, options=client.options, model_files=client.model_files)
        yield ServedModel(Pipeline(wide, None), ServingConfig(ModelOptions()))


def job_for(model, body):
    route = "chat/completions" if "messages" in body else "completions"
    return OPENAI.endpoints["/v1/embeddings" if "input" in body else f"/v1/{route}"](model, body)


def grow(states, num_tokens):
    states[:] = [SimpleNamespace(completions=[SimpleNamespace(token_ids=range(num_tokens))])]


async def hold(memory, job, entered, num_tokens=0):
    async with memory.room_for(job) as states:
        grow(states, num_tokens)
        entered.append(asyncio.current_task())
        await asyncio.Event().wait()


async def start(memory, job, count, num_tokens=0):
    """Their tasks, and a list of those that have been let in."""
    entered = []
    tasks = [asyncio.create_task(hold(memory, job, entered, num_tokens)) for _ in range(count)]
    await asyncio.sleep(0)
    return tasks, entered


@pytest.mark.parametrize(
    ("body", "param"),
    [
        (TOP_20 | {"n": 1024, "max_tokens": 30_000}, "max_tokens"),
        (TOP_20 | {"n": 1024}, "max_tokens"),
        (TOP_20 | {"ignore_eos": True}, "max_tokens"),
        (TOP_20 | {"max_tokens": 10**6, "min_tokens": 10**6}, "max_tokens"),
        (TOP_20 | {"n": 4, "min_tokens": 30_000}, "max_tokens"),
        ({"prompt": ["a"] * 64, "logprobs": 20, "max_tokens": 4000}, "max_tokens"),
        ({"prompt": "a", "n": 1024, "max_tokens": 100_000}, "max_tokens"),
        ({"prompt": "a", "n": 1024, "max_tokens": 100_000, "stream": True}, "max_tokens"),
        ({"messages": ask("é" * 50_000), "prompt_logprobs": 20}, "prompt"),
        ({"prompt": [9] * 4000, "n": 100, "prompt_logprobs": 20, "stream": True}, "prompt"),
        ({"prompt": [9] * 30_000, "n": 1024, "return_token_ids": True}, "prompt"),
        ({"prompt": "\0" * 30_000, "n": 1024, "echo": True}, "prompt"),
        ({"input": [[9]] * 4096}, "input"),
    ],
)
def test_an_answer_that_would_be_too_large_is_refused_before_it_runs(model, body, param):
    with pytest.raises(StatusError, match="--max-answer-bytes") as raised:
        asyncio.run(hold(AnswerMemory(model.info, LIMIT), job_for(model, body), None))
    error = raised.value
    assert (error.status, error.code, error.param) == (400, "answer_too_large", param)


@pytest.mark.parametrize(
    ("body", "at_once"),
    [
        ({"messages": ask("hi")}, 4096),
        (TOP_20, 128),
        (TOP_20 | {"max_tokens": 32_768}, 128),
        (TOP_20 | {"max_tokens": 10**6}, 128),
        (TOP_20 | {"n": 64, "max_tokens": 30_000, "stream": True}, 64),
        ({"prompt": "a", "n": 16, "logprobs": 0, "max_tokens": 16_384}, 64),
        ({"prompt": "a", "n": 256, "max_tokens": 32_768}, 16),
        ({"prompt": [[9] * 2048] * 16, "echo": True, "logprobs": 1, "max_tokens": 0}, 32),
        ({"input": [[9]] * 2048}, 3),
    ],
)
def test_real_use_is_neither_refused_nor_kept_waiting(model, body, at_once):
    async def main():
        _, entered = await start(AnswerMemory(model.info, LIMIT), job_for(model, body), at_once)
        assert len(entered) == at_once

    asyncio.run(main())


def test_large_answers_take_turns_and_small_ones_go_past_them(model):
    async def main():
        memory = AnswerMemory(model.info, LIMIT)
        tasks, entered = await start(memory, job_for(model, TOP_20 | {"n": 48}), 6)
        assert entered == tasks[:3]
        small, passed = await start(memory, job_for(model, {"messages": ask("hi")}), 1)
        assert passed == small
        for task in (tasks[3], tasks[0]):  # one hangs up while it waits, and one while it runs
            task.cancel()
        while len(entered) == 3:
            await asyncio.sleep(0)
        assert entered[3:] == [tasks[4]]

    asyncio.run(main())


def test_when_all_together_grow_too_large_only_the_largest_is_ended(model, monkeypatch):
    async def main():
        memory, job = AnswerMemory(model.info, LIMIT), job_for(model, TOP_20)
        others, _ = await start(memory, job, 4, num_tokens=45_000)
        [largest], _ = await start(memory, job, 1, num_tokens=50_000)
        with pytest.raises(StatusError, match="this was the largest") as raised:
            await largest
        assert raised.value.status == 429 and not any(task.done() for task in others)

    monkeypatch.setattr(answer_memory, "MEASURE_SECONDS", 0)
    asyncio.run(main())


def test_what_a_stream_has_sent_no_longer_counts(model, monkeypatch):
    def output(num_tokens):
        completion = CompletionOutput(0, "", [9] * num_tokens, None, None, None, None)
        return RequestOutput("r", None, [9], None, [completion], False, RequestMetrics(0), 0)

    async def main():
        memory = AnswerMemory(model.info, LIMIT)
        read, unread = (job_for(model, TOP_20 | {"stream": True}) for _ in range(2))
        for num_tokens in (60_000, 1):
            read.events(0, output(num_tokens))
        unread.events(0, output(60_001))  # its client may not have taken them
        [spared], _ = await start(memory, read, 1, num_tokens=60_001)
        [ended], _ = await start(memory, unread, 1, num_tokens=60_001)
        with pytest.raises(StatusError, match="grew to"):
            await ended
        assert not spared.cancelling()

    monkeypatch.setattr(answer_memory, "MEASURE_SECONDS", 0)
    asyncio.run(main())


def test_a_large_answer_is_handed_over_only_as_fast_as_it_is_read():
    async def send(message):
        messages.append(message)

    messages, answer = [], bytes(range(256)) * 40_000
    asyncio.run(exchange.Sender(send).send_json(answer))
    _, *pieces = messages
    assert [piece["more_body"] for piece in pieces] == [True, True, False]
    assert b"".join(piece["body"] for piece in pieces) == answer


def test_a_backlog_of_events_is_cut_between_them_so_that_an_error_can_follow(monkeypatch):
    async def send(message):
        pieces.append((message.get("body"), reply.inside_event))

    async def events():
        yield b"data: 1\n\ndata: 2\n\ndata: 3456789\n\n"

    monkeypatch.setattr(exchange, "PIECE_BYTES", 12)
    pieces, reply = [], exchange.Sender(send)
    asyncio.run(reply.send_events(events()))
    assert pieces[1:] == [
        (b"data: 1\n\n", False),
        (b"data: 2\n\n", False),
        (b"data: 345678", False),
        (b"9\n\n", True),
        (b"", False),
    ]


@pytest.fixture(scope="module")
def frugal(fake_core):
    with Server.on(fake_core, "--max-answer-bytes", 10 * 2**20) as server:
        yield server


def test_an_answer_that_outgrows_the_guess_at_its_length_ends_with_an_error(frugal, fake_core):
    assert "would take" in frugal.chat(**TOP_20, n=2).error["message"]
    reply = frugal.chat(**TOP_20 | {"messages": ask("<|pause|>")})
    assert reply.status == 400 and "grew to" in reply.error["message"]
    fake_core.wait_until_idle()


def test_a_stream_that_is_not_read_is_ended_and_says_why(frugal, fake_core):
    body = TOP_20 | {"messages": ask("<|pause|>"), "n": 8, "stream": True}
    logged = frugal.log.count("Ended a request")
    with frugal.connection() as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body))
        wait_until(lambda: frugal.log.count("Ended a request") > logged)
        fake_core.wait_until_idle()
        events = parse_events(connection.getresponse().read())
    assert events[-1]["error"]["code"] == "answer_too_large"
