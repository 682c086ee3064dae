"""A frontend's models, each with the service that runs its jobs. One model is a list of one.

The models share only the stored responses, so a conversation may move between them.
"""

import contextlib
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import msgspec

from engine_core.frontend.api.catalog import Catalog
from engine_core.frontend.api.dialect import Listing, NeedsStore
from engine_core.frontend.api.fields import Body, read_body
from engine_core.frontend.api.opening import OpenedModel
from engine_core.frontend.api.response_store import ResponseStore
from engine_core.frontend.api.served_model import ServedModel
from engine_core.frontend.api.service import Service
from engine_core.frontend.pipeline.lanes import Lanes
from engine_core.frontend.telemetry.stats import StatLogger
from engine_core.proto import wire


class _Choice(msgspec.Struct):
    """The fields that choose a model. The rest of a body is skipped, and never built."""

    model: Any = None
    task: Any = None


class Models:
    def __init__(
        self,
        opened: Sequence[OpenedModel],
        store: ResponseStore,
        stat_logger: Callable[[OpenedModel], StatLogger | None] = lambda _: None,
    ) -> None:
        self.services = [
            Service(each.client, each.serving, stat_logger(each), store) for each in opened
        ]
        self.catalog = Catalog([service.model for service in self.services])
        self.lanes = Lanes()  # for reading what has no model yet
        self._store = store

    def service(self, model: ServedModel) -> Service:
        return next(service for service in self.services if service.model is model)

    def choose(self, body: Body, tasks: Collection[str] | None) -> Service:
        """For a body that needs one of `tasks`, or with None only a tokenizer. A lone model is
        chosen unseen, since it refuses another name or task itself."""
        if len(self.services) == 1:
            return self.services[0]
        name = body.get("model")
        if tasks is None:
            model = self.catalog.for_call(name, lambda info: "generate" in info.supported_tasks)
        else:
            asked = [task for task in tasks if task == body.get("task")]
            model = self.catalog.for_task(name, asked or tasks)
        return self.service(model)

    async def route(self, raw: bytes, tasks: Collection[str] | None) -> Service:
        """As `choose`, for a body that has not been parsed."""
        is_needed = len(self.services) > 1
        body = await self.lanes.run(len(raw), partial(_choice, raw)) if is_needed else {}
        return self.choose(body, tasks)

    async def answer(self, listing: Listing, query: Body, owner: str) -> Body:
        """Answer a route that belongs to no one model."""
        step = listing(self.catalog, query)
        if isinstance(step, NeedsStore):
            step = step.resume(await self._store.run(owner, step.use))
        assert isinstance(step, dict)
        return step

    def watch(self) -> None:
        """Have the running loop follow every model's cores."""
        for service in self.services:
            service.driver.watch()

    def close(self) -> None:
        """Every job that is still running ends with an error."""
        for service in self.services:
            service.close()


def _choice(raw: bytes) -> Body:
    with contextlib.suppress(*wire.DECODE_ERRORS):
        return msgspec.structs.asdict(msgspec.json.decode(raw, type=_Choice))
    return read_body(raw)  # which says what is wrong, or reads another encoding
