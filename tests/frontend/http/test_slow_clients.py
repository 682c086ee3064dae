"""How slow a client may be. The connection is fed by hand, on a clock that the test moves."""

import asyncio
import heapq
from itertools import count

import pytest
import uvicorn
from uvicorn.server import ServerState

from engine_core.frontend.http.protocol import BoundedProtocol

HEAD = b"POST / HTTP/1.1\r\nContent-Length: %d\r\n\r\n"
IDLE_SECONDS = 75


class Client(asyncio.Transport):
    """The transport and the loop of one connection."""

    def __init__(self):
        super().__init__()
        self.received, self.closed, self.now = b"", False, 0
        self._timers, self._numbers = [], count()
        self._loop = asyncio.new_event_loop()
        self.create_task = self._loop.create_task
        options = {"log_config": None, "ws": "none", "timeout_keep_alive": IDLE_SECONDS}
        config = uvicorn.Config(self.app, interface="asgi3", **options)
        self.protocol = BoundedProtocol(config, ServerState(), {}, self)
        self.protocol.connection_made(self)

    async def app(self, scope, receive, send):
        while scope["path"] != "/unread" and (await receive()).get("more_body"):
            pass
        while scope["path"] == "/slow" and (await receive())["type"] != "http.disconnect":
            pass
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body"})

    def send(self, data, then_wait=0):
        if data and not self.closed:
            self.protocol.data_received(data)
        self._loop.run_until_complete(asyncio.sleep(0))
        end = self.now + then_wait
        while self._timers and self._timers[0][0] <= end:
            self.now, _, timer, callback = heapq.heappop(self._timers)
            if not timer.cancelled():
                callback()
        self.now = end

    def call_later(self, delay, callback):
        timer = self._loop.call_later(1e6, callback)
        heapq.heappush(self._timers, (self.now + delay, next(self._numbers), timer, callback))
        return timer

    def write(self, data):
        self.received += data

    def close(self):
        self.closed = True

    abort = close

    def is_closing(self):
        return self.closed

    def finish(self):
        self.protocol.connection_lost(None)
        self.send(b"")
        self._loop.close()

    @property
    def statuses(self):
        return [int(answer[:3]) for answer in self.received.split(b"HTTP/1.1 ")[1:]]


@pytest.fixture
def client():
    client = Client()
    yield client
    client.finish()


@pytest.mark.parametrize("start", [b"GET / HTTP/1.1\r\nX: ", HEAD % 1000])
def test_headers_or_a_body_that_trickle_get_408(client, start):
    client.send(start)
    while not client.closed and client.now < 100:
        client.send(b"a", then_wait=1)
    assert client.statuses == [408] and client.now <= 21


def test_a_quick_start_buys_no_long_pause(client):
    client.send(HEAD % 10**7)
    for _ in range(100):
        client.send(bytes(50_000))
    client.send(b"", then_wait=21)
    assert client.statuses == [408]


def test_a_large_body_over_a_slow_line_with_pauses_is_served(client):
    client.send(HEAD % (100 * 65_000))
    for _ in range(100):
        client.send(bytes(65_000), then_wait=15)
    assert client.statuses == [200] and not client.closed


def test_each_request_of_a_connection_has_its_own_time(client):
    for _ in range(5):
        client.send(b"GET / HT", then_wait=15)
        client.send(b"TP/1.1\r\n\r\n", then_wait=60)
    assert client.statuses == [200] * 5 and not client.closed


@pytest.mark.parametrize("behind", [b"", b"\r\n", b"GET / HT"])
def test_the_time_that_an_answer_takes_is_not_the_clients(client, behind):
    client.send(b"GET /slow HTTP/1.1\r\n\r\n")
    client.send(behind, then_wait=1000)
    assert not client.closed


@pytest.mark.parametrize(
    ("pieces", "statuses"),
    [
        ([], []),
        ([b"\r\n"] * 3, []),
        ([HEAD.replace(b"/ ", b"/unread ") % 2, b"a"], [200]),
        ([HEAD.replace(b"/ ", b"/unread ") % 2, b"ab"], [200]),
    ],
    ids=["silent", "blank lines", "in a refused body", "after a refused body"],
)
def test_a_connection_that_asks_for_nothing_is_closed(client, pieces, statuses):
    for piece in pieces:
        client.send(piece)
    client.send(b"", then_wait=IDLE_SECONDS)
    assert client.closed and client.statuses == statuses


def test_a_client_that_reads_nothing_for_ten_minutes_is_cut_off(client):
    client.send(b"GET /slow HTTP/1.1\r\n\r\n")
    client.protocol.pause_writing()
    client.send(b"", then_wait=599)
    client.protocol.resume_writing()
    client.protocol.pause_writing()
    client.send(b"", then_wait=599)
    assert not client.closed
    client.send(b"", then_wait=1)
    assert client.closed


@pytest.mark.parametrize(
    "head",
    [
        b"GET / HTTP/1.1\r\nX: " + b"a" * 120_000,
        b"GET / HTTP/1.1" + b"\r\nX: a" * 20_000,
        b"GET /" + b"a" * 120_000 + b" HTTP/1.1",
    ],
    ids=["one", "many", "path"],
)
@pytest.mark.parametrize("piece", [1000, 60_500, 10**6])
def test_large_headers_are_refused_however_they_arrive(client, head, piece):
    request = head + b"\r\n\r\n"
    for start in range(0, len(request), piece):
        client.send(request[start : start + piece])
    assert client.statuses == [400] and b"65536 bytes" in client.received
