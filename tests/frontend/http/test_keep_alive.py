"""A stream is never silent for long: first on a clock that skips each wait, then on a server."""

import asyncio
import json
import selectors
from itertools import pairwise

import pytest

from engine_core.frontend.http.exchange import Sender
from engine_core.tools.bench.event_stream import EventStream
from tests.frontend.http.servers import ask, parse_events, say

PING = b": ping\n\n"


class SkippingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        self.now += timeout
        return super().select(0)


def sent(steps, wording_seconds=0):
    """When each piece of a stream is sent, if its events come after these delays."""
    selector, log = SkippingSelector(), []
    loop = asyncio.SelectorEventLoop(selector)
    loop.time = lambda: selector.now

    async def send(message):
        log.append((round(selector.now), message.get("body", "status")))

    async def events(reply):
        for delay, event in steps:
            await asyncio.sleep(delay)
            async with reply.lock:
                await asyncio.sleep(wording_seconds)
                yield event

    async def main():
        reply = Sender(send)
        with reply.kept_alive(lambda: PING):
            await reply.send_events(events(reply))
            await asyncio.sleep(60)

    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.run(main())
    return log


def test_not_even_the_status_is_sent_in_the_first_ten_seconds():
    assert sent([(9, b"a")]) == [(9, "status"), (9, b"a"), (9, b"")]


def test_a_long_wait_for_the_first_token_is_broken_every_ten_seconds():
    assert sent([(25, b"a")]) == [(10, "status"), (10, PING), (20, PING), (25, b"a"), (25, b"")]


def test_a_stream_that_flows_gets_no_keep_alive():
    assert PING not in [piece for _, piece in sent([(7, b"a")] * 20)]


def test_outputs_that_send_nothing_do_not_count_as_signs_of_life():
    times = [time for time, _ in sent([(1, b"a"), *[(1, b"")] * 100])]
    assert max(later - earlier for earlier, later in pairwise(times)) == 10


def test_a_keep_alive_waits_while_an_event_is_worded():
    assert sent([(1, b"a")], wording_seconds=30) == [(31, "status"), (31, b"a"), (31, b"")]


def held_back(server, path, body):
    """The bytes of a stream whose request is kept waiting until it has had two keep-alives."""
    with server.connection() as connection:
        assert server.post("/pause?mode=keep", b"").status == 200
        try:
            connection.request("POST", path, json.dumps(body | {"stream": True}))
            response = connection.getresponse()
            early = b""
            while early.count(b"\n\n") < 2:
                early += response.readline()
        finally:
            server.post("/resume", b"")
        assert response.status == 200
        return early, response.read()


def test_a_waiting_chat_gets_comments_which_a_benchmark_does_not_time(eager):
    body = {"messages": ask(say("hello")), "stream_options": {"include_usage": True}}
    early, rest = held_back(eager, "/v1/chat/completions", body)
    assert early == b": keep-alive\n\n" * 2
    *chunks, _ = parse_events(rest)
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == "hello"
    stream = EventStream()
    stream.feed(early, now=1.0)
    stream.feed(rest, now=2.0)
    assert {chunk.time for chunk in stream.finish().chunks} == {2.0}


def test_a_failure_after_a_keep_alive_is_the_last_event(eager):
    _, rest = held_back(eager, "/v1/completions", {"prompt": "<|fail|>"})
    [last] = parse_events(rest)
    assert last["error"]["code"] == "generation_failed"


def test_a_waiting_message_starts_with_its_real_length_and_then_gets_pings(eager):
    body = {"messages": ask(say("hello")), "max_tokens": 9}
    early, rest = held_back(eager, "/v1/messages", body)
    start, ping = (json.loads(line[6:]) for line in early.splitlines() if line.startswith(b"data"))
    length = eager.post("/v1/messages/count_tokens", body).json["input_tokens"]
    assert (start["message"]["usage"]["input_tokens"], ping) == (length, {"type": "ping"})
    assert b"message_start" not in rest and rest.endswith(b'{"type":"message_stop"}\n\n')


@pytest.mark.parametrize(
    ("fields", "blocks"),
    [
        ({}, [("text", "hello")]),
        ({"thinking": {"type": "adaptive"}}, [("thinking", ""), ("text", "hello")]),
    ],
)
def test_a_message_that_waits_for_long_gets_events_of_a_block_too(eager, fields, blocks):
    body = {"model": "fake", "messages": ask(say("hello")), "max_tokens": 9, **fields}
    assert eager.post("/pause?mode=keep", b"").status == 200
    try:
        with eager.anthropic.messages.stream(**body) as stream:
            early = [next(stream).type for _ in range(3)]
            eager.post("/resume", b"")
            message = stream.get_final_message()
    finally:
        eager.post("/resume", b"")
    assert early == ["message_start", "content_block_start", "content_block_delta"]
    assert [(each.type, getattr(each, each.type)) for each in message.content] == blocks
