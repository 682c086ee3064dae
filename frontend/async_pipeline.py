"""Drives a pipeline from an asyncio loop: the loop watches the socket, and no task is needed."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncGenerator, Callable, Sequence
from functools import partial
from typing import Any

from engine_core.frontend.input_processor import PreparedRequest, Prompt
from engine_core.frontend.outputs import RequestOutput
from engine_core.frontend.pipeline import Pipeline
from engine_core.frontend.request_state import RequestState
from engine_core.proto.errors import EngineDeadError
from engine_core.proto.sampling_params import SamplingParams

MAX_INLINE_CHARS = 2000
"""A longer text is tokenized on a thread, so that it holds up no stream."""


class AsyncPipeline:
    def __init__(
        self, pipeline: Pipeline, on_loss: Callable[[EngineDeadError], object] | None = None
    ) -> None:
        """`on_loss` is told once if the core is lost while the loop is watching."""
        self._on_loss = on_loss
        self._pipeline = pipeline
        self._filenos = pipeline.client.filenos()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._pump_scheduled = False

    async def prepare(
        self, request_id: str, prompt: Prompt, params: SamplingParams | None, priority: int
    ) -> PreparedRequest:
        prepare = partial(self._pipeline.inputs.prepare, request_id, prompt, params, priority)
        untokenized = isinstance(prompt, dict) and "prompt_token_ids" not in prompt
        text = prompt.get("prompt") if untokenized else prompt  # type: ignore[union-attr]
        if isinstance(text, str) and len(text) > MAX_INLINE_CHARS:
            return await asyncio.to_thread(prepare)
        return prepare()

    async def follow(
        self, requests: Sequence[PreparedRequest]
    ) -> AsyncGenerator[tuple[int, RequestOutput], None]:
        """Run requests together, and yield each output with the position of its request. Leaving
        early, for whatever reason, aborts them all."""
        self.watch()
        news: OrderedDict[int, None] = OrderedDict()  # positions, the longest waiting first
        updated = asyncio.Event()

        def announce(position: int) -> None:
            news[position] = None
            updated.set()

        states: list[RequestState] = []
        try:
            for position, request in enumerate(requests):
                if position:
                    await asyncio.sleep(0)  # a long list must not hold up other streams
                self._schedule_pump()
                states.append(self._pipeline.submit(request, partial(announce, position)))
            unfinished = len(states)
            while unfinished:
                while not news:
                    self._pipeline.client.check_alive()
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
        for state in list(self._pipeline.outputs.requests.values()):
            if state.request_id in request_ids:
                self._abort(state)

    async def call(self, method: str) -> Any:
        self.watch()
        call = self._pipeline.client.call(method)
        self._schedule_pump()
        return await asyncio.wrap_future(call)

    def check_health(self) -> None:
        """Raise `EngineDeadError` if the core is lost. It never waits for a step."""
        self.watch()
        self._pump()
        self._pipeline.client.check_alive()

    def watch(self) -> None:
        """Have the running loop read outputs. It may be a new one, as after `asyncio.run`."""
        self._pipeline.client.check_alive()
        loop = asyncio.get_running_loop()
        if loop is self._loop:
            return
        if self._loop and self._loop.is_running():
            raise RuntimeError("An AsyncLLM serves one event loop at a time.")
        self.stop()
        self._loop = loop
        for fileno in self._filenos:
            loop.add_reader(fileno, self._pump)
        self._schedule_pump()

    def stop(self) -> None:
        """Stop watching, and wake every reader so that it looks at the core's state."""
        loop, self._loop, self._pump_scheduled = self._loop, None, False
        if loop and not loop.is_closed():
            for fileno in self._filenos:
                loop.remove_reader(fileno)
            for state in list(self._pipeline.outputs.requests.values()):
                state.on_output()

    def _abort(self, state: RequestState) -> None:
        if not state.finished:
            self._pipeline.abort(state)
            self._schedule_pump()

    def _schedule_pump(self) -> None:
        # A send can swallow the edge that would have told the loop of new input.
        if self._loop and not self._loop.is_closed() and not self._pump_scheduled:
            self._pump_scheduled = True
            self._loop.call_soon(self._pump)

    def _pump(self) -> None:
        self._pump_scheduled = False
        try:
            if self._pipeline.pump(0):
                self._schedule_pump()  # for whatever remains, once readers have had a turn
        except EngineDeadError as error:
            if self._loop and self._on_loss:
                self._on_loss(error)
            self.stop()
