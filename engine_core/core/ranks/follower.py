"""What a rank above 0 does for rank 0. It holds its share of the layers, and never sees a token."""

import sys
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

from engine_core.backends.batch import Batch, Floats
from engine_core.backends.pages import Place
from engine_core.backends.select import create_backend
from engine_core.core.ranks.pages import FollowersPages
from engine_core.core.ranks.sums import OrderedSums, ProcessGroup
from engine_core.core.ranks.team import FROZEN_SECONDS
from engine_core.kv_cache.layout import CacheSpec
from engine_core.models.catalog import open_model
from engine_core.models.checkpoint import Checkpoint
from engine_core.models.interface import Adapter, EncodedImage, Extras
from engine_core.models.tensor_sources import Rows
from engine_core.proto.config import EngineConfig
from engine_core.proto.launch import Board


class LoadedPart(NamedTuple):
    caches: Sequence[CacheSpec]
    kernel_version: str


class Follower:
    """`load` is called first."""

    def __init__(self, rank: int, page_pipe: "Connection[Any, Any]") -> None:
        self.rank, self._page_pipe = rank, page_pipe

    def load(
        self, config: EngineConfig, checkpoint: Checkpoint, store: int, board: Board | None = None
    ) -> LoadedPart:
        backend = self._backend = create_backend(config, board)
        size, description = config.tensor_parallel_size, open_model(checkpoint, config, backend)
        self._group = ProcessGroup(self.rank, size, store, self._broken)
        sums = OrderedSums(backend, description.hidden_size, self.rank, size, self._group.gather)
        assert description.load_share
        self._model = description.load_share(backend, sums)
        return LoadedPart(self._model.caches, backend.kernel_version)

    def join(self) -> None:
        self._group.join(self._backend)
        self._pages = FollowersPages(self._backend, self._page_pipe)

    def free_memory(self) -> int:
        return self._backend.free_memory()

    def reserve(
        self, shapes: dict[int, tuple[int, int]], places: Sequence[Place], max_model_len: int
    ) -> int:
        """Each place has a key of `shapes` for its memory. Returns the width of a copied page."""
        memories = {key: self._backend.new_pages(*shape) for key, shape in shapes.items()}
        own = [place._replace(memory=memories[place.memory]) for place in places]
        self._model.reserve(own, max_model_len)
        self._backend.attach_pool(own)
        return self._backend.pages.width if self._backend.pages else 0

    def read_pages(self, ticket: int, pages: Sequence[int]) -> None:
        self._pages.read(ticket, pages)

    def write_pages(self, ticket: int) -> None:
        self._pages.write(ticket)

    def forward(self, batch: Batch, images: Sequence[tuple[range, list[Floats]]]) -> None:
        """An image comes as its embeddings, and then its features for the early layers."""
        placed = []
        for rows, arrays in images:
            embeddings, *deepstack = map(self._tensor, arrays)
            placed.append((rows, EncodedImage(embeddings, deepstack)))
        self._model.forward(batch, Extras(placed))

    def install(self, slot: int, adapter: Adapter) -> None:
        assert self._model.adapters
        self._model.adapters.install(slot, adapter)

    def write(self, name: str, first_row: int, rows: Rows) -> None:
        assert self._model.weights
        self._model.weights.slots[name].write(first_row, rows)

    def release(self, keep: bool) -> None:
        self._backend.weight_memory.release(keep=keep)

    def restore(self) -> None:
        self._backend.weight_memory.restore()

    def _tensor(self, values: Floats) -> Any:
        tensor = self._backend.empty(*values.shape)
        self._backend.write(tensor, values)
        return tensor

    def _broken(self, reason: str) -> NoReturn:
        time.sleep(FROZEN_SECONDS)  # if another rank has gone, rank 0 names it and ends us all
        sys.exit(f"Rank {self.rank} could not reach the others: {reason}")
