"""Rank 0's share of a model, offered as the whole: what is done to it is done on every rank.

The scheduler, the head, sampling, a pooler, a tower and a draft model are on rank 0 alone, and know
nothing of the others.
"""

import dataclasses
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from engine_core.backends.batch import Batch
from engine_core.backends.interface import Backend
from engine_core.backends.pages import PageCopier, Place
from engine_core.backends.select import place_ranks
from engine_core.core.ranks.pages import EveryRanksPages
from engine_core.core.ranks.team import Abandon, Team
from engine_core.kv_cache.layout import CacheSpec
from engine_core.models.checkpoint import Checkpoint
from engine_core.models.interface import Adapter, Adapters, Extras, Model, ModelDescription
from engine_core.models.tensor_sources import Rows
from engine_core.models.weight_table import WeightTable
from engine_core.proto.config import EngineConfig
from engine_core.proto.errors import ConfigError
from engine_core.proto.launch import Board


def load_on_ranks(
    config: EngineConfig,
    checkpoint: Checkpoint,
    description: ModelDescription,
    backend: Backend[Any],
    abandon: Abandon | None,
    board: Board | None = None,
) -> "LeadingModel":
    if abandon is None or sys.platform != "linux":
        raise ConfigError(
            "A tensor_parallel_size above 1 needs Linux, and a core in a process of its own, "
            "which LLMEngine.in_process does not have."
        )
    size, (_, *others) = config.tensor_parallel_size, place_ranks(config)
    team = Team(size, abandon, [board.descriptor] if board else [])
    arguments = [(own, checkpoint, team.store, board) for own in others]
    with team.each_asked("load", arguments) as shares:
        from engine_core.core.ranks.sums import OrderedSums, ProcessGroup  # it imports torch

        group = ProcessGroup(0, size, team.store, team.broken)
        sums = OrderedSums(backend, description.hidden_size, 0, size, group.gather)
        assert description.load_share
        own = description.load_share(backend, sums)
    # Ranks that rounded differently could choose different experts.
    if unlike := {share.kernel_version for share in shares} - {backend.kernel_version}:
        raise ConfigError(
            f"The ranks must have one kind of device, but rank 0 has {backend.kernel_version!r} "
            f"and another {unlike.pop()!r}. Choose them with CUDA_VISIBLE_DEVICES."
        )
    with team.asked("join"):
        group.join(backend)
    largest = map(max, zip(own.caches, *(share.caches for share in shares), strict=True))
    return LeadingModel(own, backend, team, list(largest))


class LeadingModel:
    """The pool is sized for the rank with the largest blocks, and for that with the least room."""

    def __init__(
        self, own: Model[Any], backend: Backend[Any], team: Team, caches: Sequence[CacheSpec]
    ) -> None:
        self._own, self._backend, self._team = own, backend, team
        self.dtype, self.weights_digest = own.dtype, own.weights_digest
        self.caches, self.pooler, self.tower = caches, own.pooler, own.tower
        self.adapters: Adapters | None = own.adapters and _EveryRanksAdapters(own.adapters, team)
        self.weights = own.weights and self._every_ranks(own.weights)
        self.others_memory = _OthersMemory(team)
        self._page_widths: list[int] = []

    def free_memory(self) -> int:
        with self._team.asked("free_memory") as others:
            own = self._backend.free_memory()
        return min([own, *others])

    def reserve(self, places: Sequence[Place], max_model_len: int) -> None:
        shapes = {id(place.memory): tuple(place.memory.shape) for place in places}
        outlines = [place._replace(memory=id(place.memory)) for place in places]
        with self._team.asked("reserve", shapes, outlines, max_model_len) as self._page_widths:
            self._own.reserve(places, max_model_len)

    def every_ranks_pages(self, own: PageCopier) -> PageCopier:
        return EveryRanksPages(own, self._page_widths, self._team)

    def forward(self, batch: Batch, extras: Extras[Any] | None = None) -> Any:
        images = [
            (rows, list(map(self._backend.read, (image.embeddings, *image.deepstack))))
            for rows, image in (extras.images if extras else ())
        ]
        # The others do not sample, so an id that stands for a pick would mean nothing to them.
        blank = dataclasses.replace(batch, token_ids=np.zeros_like(batch.token_ids))
        self._team.tell("forward", blank, images)
        return self._own.forward(batch, extras)

    def logits(self, hidden: Any, rows: Sequence[int]) -> Any:
        return self._own.logits(hidden, rows)

    def _every_ranks(self, table: WeightTable) -> WeightTable:
        def write(name: str, first_row: int, rows: Rows) -> None:
            with self._team.asked("write", name, first_row, rows):
                table.slots[name].write(first_row, rows)

        shared = {
            name: slot._replace(write=partial(write, name))
            for name, slot in table.slots.items()
            if not (self.tower and name in self.tower.slots)
        }
        return dataclasses.replace(table, slots={**table.slots, **shared})


class _EveryRanksAdapters:
    def __init__(self, own: Adapters, team: Team) -> None:
        self._own, self._team = own, team

    def read(self, path: str) -> Adapter:
        return self._own.read(path)

    def install(self, slot: int, adapter: Adapter) -> None:
        self._team.tell("install", slot, adapter)
        self._own.install(slot, adapter)


class _OthersMemory:
    """The other ranks' `WeightMemory`."""

    def __init__(self, team: Team) -> None:
        self._team = team

    def release(self, *, keep: bool) -> None:
        with self._team.asked("release", keep):
            pass

    def restore(self) -> None:
        with self._team.asked("restore"):
            pass
