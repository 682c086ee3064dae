"""Stored responses on a server with two processes, two API keys and a root path."""

import os
import stat

import openai
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.frontend.http.servers import Server, say
from tests.frontend.http.test_workers import TWO, frozen, workers
from tests.processes import wait_until


def test_processes_share_a_private_store_which_keys_do_not(fake_core, own_sockets):
    def sdk(key):
        return openai.OpenAI(base_url=f"{server.url}/llm/v1", api_key=key, max_retries=0)

    with Server.on(fake_core, *TWO, "--api-key", "a", "b", "--root-path", "/llm") as server:
        first, second = workers(server)
        with frozen(second), sdk("a") as client:
            events = client.responses.create(model="fake", input=say("kept"), stream=True)
            kept = next(each.response for each in events if each.type == "response.completed")
        with frozen(first), sdk("a") as client, sdk("b") as other:
            continued = {"model": "fake", "input": "Again.", "previous_response_id": kept.id}
            assert client.responses.create(**continued).output_text == "kept"
            with pytest.raises(openai.NotFoundError):
                other.responses.create(**continued)
            with pytest.raises(openai.NotFoundError):
                other.responses.delete(kept.id)
            for each, ending in ((client, "response.completed"), (other, "error")):
                with each.responses.connect() as socket:
                    socket.send({"type": "response.create", **continued})
                    assert (
                        next(e.type for e in socket if e.type in ("response.completed", "error"))
                        == ending
                    )

        address = f"ws://127.0.0.1:{server.port}/v1/responses"
        foreign = {"Authorization": "Bearer a", "Origin": "http://example.com"}
        for headers, status in (({}, 401), (foreign, 403)):
            with pytest.raises(InvalidStatus, match=str(status)):
                connect(address, additional_headers=headers, proxy=None)

        bare = server.get("/llm")
        assert (bare.status, bare.headers["Location"]) == (307, "./llm/")

        [store] = own_sockets.glob("*/responses.sqlite")
        assert stat.S_IMODE(os.stat(store.parent).st_mode) == 0o700
        server.kill()
        wait_until(lambda: not store.parent.exists())
