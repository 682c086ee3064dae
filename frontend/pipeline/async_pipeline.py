"""Drives a pipeline from an asyncio loop: the loop watches the socket, and no task is needed."""

import asyncio
import contextlib
from collections import OrderedDict
from collections.abc import AsyncGenerator, Iterator, Sequence
from functools import partial
from typing import Any

from engine_core.client.core_client import CoreClient
from engine_core.frontend.pipeline.images.download import download_images
from engine_core.frontend.pipeline.input_processor import PreparedRequest, RawRequest
from engine_core.frontend.pipeline.lanes import Lanes
from engine_core.frontend.pipeline.pipeline import Pipeline
from engine_core.frontend.pipeline.prompts import images_of, with_fields
from engine_core.frontend.pipeline.request_state import RequestState
from engine_core.proto.errors import EngineDeadError
from engine_core.proto.validation import check_takes_images


class AsyncPipeline:
    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self._fileno = pipeline.client.fileno()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._pump_scheduled = False
        self.lanes = Lanes()
        self.image_lanes = Lanes(inline=False)  # their threads wait for room to decode an image

    async def prepare(self, raw: RawRequest) -> PreparedRequest:
        prompt: Any = raw.prompt
        if images := images_of(prompt):
            fetched = {"image": await self.download(images)}
            raw = raw._replace(prompt=with_fields(prompt, multi_modal_data=fetched))
        lanes = self.image_lanes if images else self.lanes
        return await lanes.run(0, partial(self.pipeline.inputs.prepare, raw))

    async def download(self, images: list[Any]) -> list[Any]:
        """Fetch the images that are web addresses. It runs on the loop, so that a slow host holds
        no thread."""
        check_takes_images(self.pipeline.client.info, "multi_modal_data")
        return await download_images(images, self.pipeline.prompts.allowed_media_domains)

    async def follow(
        self, requests: Sequence[PreparedRequest], states: list[RequestState[Any]] | None = None
    ) -> AsyncGenerator[tuple[int, Any], None]:
        """Run requests together, and yield each output with the position of its request. Leaving
        early, for whatever reason, aborts them all. An empty list given as `states` is filled with
        each request's state."""
        self.watch()
        news: OrderedDict[int, None] = OrderedDict()  # positions, the longest waiting first
        updated = asyncio.Event()

        def announce(position: int) -> None:
            news[position] = None
            updated.set()

        states = [] if states is None else states
        try:
            for position, request in enumerate(requests):
                if position:
                    await asyncio.sleep(0)  # a long list must not hold up other streams
                self._schedule_pump()
                states.append(self.pipeline.submit(request, partial(announce, position)))
            unfinished = len(states)
            while unfinished:
                while not news:
                    self.pipeline.client.check_alive()
                    updated.clear()
                    await updated.wait()
                position, _ = news.popitem(last=False)
                if states[position].has_output:
                    output = states[position].take()
                    if output.error:
                        raise output.error
                    unfinished -= output.finished
                    yield position, output
        finally:
            for state in states:
                self._abort(state)

    def abort(self, request_ids: set[str]) -> None:
        for state in list(self.pipeline.outputs.requests.values()):
            if state.request_id in request_ids:
                self._abort(state)

    @contextlib.contextmanager
    def client(self) -> Iterator[CoreClient]:
        """Lend out the client, after reading what has arrived. Afterwards the loop polls it again,
        to pick up the results of whatever the caller did."""
        self.watch()
        try:
            self.pipeline.client.advance()
            yield self.pipeline.client
        finally:
            self._schedule_pump()

    def check_health(self) -> None:
        """Raise `EngineDeadError` unless some core is ready. It never waits for a step."""
        with self.client() as client:
            client.check_health()

    def watch(self) -> None:
        """Have the running loop read outputs. It may be a new one, as after `asyncio.run`."""
        self.pipeline.client.check_open()
        loop = asyncio.get_running_loop()
        if loop is self._loop:
            return
        if self._loop and self._loop.is_running():
            raise RuntimeError("An AsyncLLM serves one event loop at a time.")
        self.stop()
        self._loop = loop
        loop.add_reader(self._fileno, self._pump)
        self._schedule_pump()

    def stop(self) -> None:
        """Stop watching, and wake every reader so that it sees why."""
        loop, self._loop, self._pump_scheduled = self._loop, None, False
        if loop and not loop.is_closed():
            loop.remove_reader(self._fileno)
            self._wake_readers()

    def _abort(self, state: RequestState[Any]) -> None:
        if not state.finished:
            self.pipeline.abort(state)
            self._schedule_pump()

    def _schedule_pump(self) -> None:
        # A send can swallow the edge that would have told the loop of new input.
        if self._loop and not self._loop.is_closed() and not self._pump_scheduled:
            self._pump_scheduled = True
            self._loop.call_soon(self._pump)

    def _pump(self) -> None:
        self._pump_scheduled = False
        if self._timer:
            self._timer.cancel()
        if not self._loop:
            return
        try:
            if self.pipeline.pump(block=False):
                self._schedule_pump()  # for whatever remains, once readers have had a turn
        except EngineDeadError:
            self._wake_readers()
        delay = self.pipeline.client.next_timer()
        self._timer = None if delay is None else self._loop.call_later(delay, self._pump)

    def _wake_readers(self) -> None:
        for state in list(self.pipeline.outputs.requests.values()):
            state.on_output()
