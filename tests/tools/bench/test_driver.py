import asyncio
import time

import pytest

from engine_core.tools.bench.driver import drive
from engine_core.tools.bench.event_stream import EventStream
from engine_core.tools.bench.target import Answer, BenchError
from engine_core.tools.bench.timing import Chunk
from engine_core.tools.bench.workloads import WORKLOADS, PoissonOptions, poisson


class Turnstile:
    """A target that answers only when `crowd` requests are waiting."""

    def __init__(self, crowd):
        self.barrier = asyncio.Barrier(crowd)
        self.inside = self.most_inside = 0

    async def complete(self, prompt, output_len, deadlines):
        self.inside += 1
        self.most_inside = max(self.most_inside, self.inside)
        await self.barrier.wait()
        await asyncio.sleep(0)
        self.inside -= 1
        return Answer([Chunk(time.perf_counter(), output_len)], output_len)


@pytest.mark.parametrize(
    ("workload", "crowd"),
    [
        (WORKLOADS["decode"], 1),
        (WORKLOADS["batch"], 16),
        (WORKLOADS["prefix"], 8),
        (poisson(PoissonOptions(request_rate=1e4, num_prompts=200)), 200),
    ],
    ids=lambda each: getattr(each, "name", None),
)
def test_a_workload_keeps_its_number_of_requests_in_flight(workload, crowd):
    target = Turnstile(crowd)
    timings = asyncio.run(drive(target, workload, [5, 6]))
    assert target.most_inside == crowd
    assert [(t.prompt_len, t.output_len) for t in timings] == [r[:2] for r in workload.requests]


def test_a_request_waits_for_its_arrival_time(monkeypatch):
    clock = [50.0]
    yield_once = asyncio.sleep

    async def sleep(seconds):
        await yield_once(0)
        clock[0] += seconds

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(asyncio, "sleep", sleep)
    timings = asyncio.run(drive(Turnstile(12), WORKLOADS["burst"], [5]))
    assert [each.sent - 50 for each in timings] == pytest.approx([0] * 4 + [1] * 2 + [1.1] * 6)


def test_a_short_answer_ends_the_run_and_cancels_the_rest():
    class Failing:
        started = 0

        async def complete(self, prompt, output_len, deadlines):
            self.started += 1
            if self.started < 16:
                await asyncio.Event().wait()
            return Answer([Chunk(0, 5)], 5)

    with pytest.raises(BenchError, match="asked for 128 tokens and got 5"):
        asyncio.run(drive(Failing(), WORKLOADS["batch"], [5]))


STREAM = (
    b": ping\r\n\r\n"
    b'data: {"choices": [{"text": "\xc3\xa9"}], "usage": null}\r\n\r\n'
    b'data:{"choices": [{"text": ""}], "usage": {"completion_tokens": 3}}\n\n'
    b'data: {"choices": [], "usage": {"completion_tokens": 4}}\n\n'
    b"data: [DONE]\n\n"
)


def test_a_stream_reads_the_same_wherever_it_is_split():
    for cut in range(len(STREAM)):
        events = EventStream()
        events.feed(STREAM[:cut], 7)
        events.feed(STREAM[cut:], 7)
        assert events.finish() == ([(7, None, True), (7, 3, False)], 4, ["é"], None)


@pytest.mark.parametrize(
    ("stream", "message"),
    [
        (b'{"choices": [{"text": "whole"}]}\n', "streamed no tokens"),
        (b'data: {"choices": [{"text": "a"}]}\n\n', "no count of its tokens"),
        (b'data: {"choices": 3}\n\n', "malformed"),
        (b'data: {"choices": [{"text": "\xff"}]}\n\n', "malformed"),
        (b'data: {"error": {"message": "on\\u001bfire"}}\n\n', "mid-stream: on fire"),
        (b'data: {"error": "full"}\n\n', "mid-stream: .*full"),
    ],
)
def test_a_broken_stream_is_an_error(stream, message):
    events = EventStream()
    with pytest.raises(BenchError, match=message):
        events.feed(stream, 0)
        events.finish()
