"""The bodies that are being read have a limit together."""

import asyncio

import pytest
from starlette.requests import ClientDisconnect, Request

from engine_core.frontend.api.errors import StatusError
from engine_core.frontend.http.admission import MAX_BODIES, SMALL_BODY_BYTES, Uploads

LARGE = 2 * SMALL_BODY_BYTES


class Client:
    """It announces a large body, and sends it when it is told to."""

    def __init__(self, uploads):
        self.messages = asyncio.Queue()
        self.reading = asyncio.create_task(self._read(uploads))

    async def _read(self, uploads):
        scope = {"type": "http", "headers": [(b"content-length", b"%d" % LARGE)]}
        async with uploads.receive(Request(scope, self.messages.get)) as body:
            return len(body)

    async def send(self, size, more=False):
        self.messages.put_nowait({"type": "http.request", "body": bytes(size), "more_body": more})
        await asyncio.sleep(0)
        return self.reading


async def size_read(uploads, size):
    return await (await Client(uploads).send(size))


def test_a_large_body_is_turned_away_until_another_has_ended_or_been_abandoned():
    async def main():
        uploads = Uploads(LARGE)
        first, second, *_ = clients = [Client(uploads) for _ in range(MAX_BODIES)]
        assert await size_read(uploads, LARGE) == LARGE  # they have only announced theirs
        for client in clients:
            await client.send(LARGE, more=True)
        with pytest.raises(StatusError, match="64 times --max-body-bytes") as raised:
            await size_read(uploads, LARGE)
        assert raised.value.status == 429
        assert await size_read(uploads, SMALL_BODY_BYTES) == SMALL_BODY_BYTES

        assert await (await first.send(0)) == LARGE
        second.messages.put_nowait({"type": "http.disconnect"})
        with pytest.raises(ClientDisconnect):
            await second.reading
        held = await Client(uploads).send(LARGE, more=True)
        assert await size_read(uploads, LARGE) == LARGE and not held.done()

    asyncio.run(main())
