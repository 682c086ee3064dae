"""All that control does to a model itself: its memory, its weights and the operator's extension.

No step may be in flight, and after a change the caller must forget what the KV pool held.
"""

import contextlib
import ctypes
import gc
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from engine_core.backends.interface import Backend
from engine_core.backends.pages import PageCopier
from engine_core.core.extension import Extension
from engine_core.core.ranks.leader import LeadingModel
from engine_core.core.sizing import PoolPlan, PoolSize, give_places, make_pool
from engine_core.core.weight_update import CheckpointUpdate, SentUpdate, WeightUpdate
from engine_core.models.checkpoint import Checkpoint
from engine_core.models.interface import Model
from engine_core.models.weight_table import WeightTable
from engine_core.proto import checks
from engine_core.proto.errors import InvalidRequestError
from engine_core.proto.messages import TensorSpec


class Releasable(Protocol):
    """The part of `WeightMemory` that sleep uses."""

    def release(self, *, keep: bool) -> None: ...

    def restore(self) -> None: ...


class ModelHost:
    def __init__(
        self,
        backend: Backend[Any],
        models: Sequence[Model[Any]],
        pool_plan: PoolPlan,
        pool_size: PoolSize,
        extension: Extension,
        cache_droppers: Sequence[Callable[[], None]] = (),
    ) -> None:
        """The first of `models` is the one that serves, and any other is its draft."""
        self._backend, self._models = backend, models
        self._pool_plan, self._pool_size = pool_plan, pool_size
        self._extension, self._cache_droppers = extension, cache_droppers
        self._memories: list[Releasable] = [backend.weight_memory]
        self._memories += [model.tower.weight_memory for model in models if model.tower]
        self._memories += [each.others_memory for each in models if isinstance(each, LeadingModel)]
        table = models[0].weights
        # Of each tensor that may be served with. One that was dropped or half written has none.
        self._digests = dict(table.launch_digests) if table else {}
        self._head_digests: dict[str, str] = {}  # of what updates have written to an MTP head
        self._last_checkpoint: Checkpoint | None = None
        self._drafts_dropped = False
        self._update: WeightUpdate | None = None
        self._reading: Checkpoint | None = None
        self._spoiled: set[str] = set()  # what the update's first row will make missing

    @property
    def is_batch_invariant(self) -> bool:
        return self._backend.batch_invariant

    @property
    def page_layout(self) -> object:
        """What lies where in a page."""
        return self._pool_plan.layout, [list(model.caches) for model in self._models]

    def copier(self) -> PageCopier:
        """Of the pool's present memory. Any thread may ask."""
        main, own = self._models[0], self._backend.pages
        assert own
        return main.every_ranks_pages(own) if isinstance(main, LeadingModel) else own

    def weights_identity(self) -> list[object] | None:
        """Names the present weights of each model. None if some are missing, or if the extension
        may have changed them."""
        main, *drafts = self._models
        if self._extension.has_run or self.missing():
            return None
        identity: list[object] = [
            main.weights.model_digest(self._digests) if main.weights else main.weights_digest
        ]
        for each in drafts:
            launched = each.weights.launch_digests if each.weights else {}
            identity += each.weights_digest, sorted({**launched, **self._head_digests}.items())
        return identity

    def missing(self) -> list[str]:
        """The tensors that must be written before the model may run."""
        table = self._models[0].weights
        return [name for name in table.slots if name not in self._digests] if table else []

    def check_sleep(self, level: int) -> None:
        if level == 2 and not all(model.weights for model in self._models):
            raise InvalidRequestError(
                "Level 2 would drop weights that cannot be loaded again, since transformers' "
                "modules hold them. Sleep at level 1.",
                "level",
            )

    def sleep(self, level: int) -> None:
        """Level 1 drops the KV pool and moves the weights to the host. Level 2 drops both."""
        self._drop_encodings()
        give_places(self._backend, self._models, self._pool_plan.layout, PoolSize(1, 1))
        gc.collect()
        if level == 2:
            self._digests, self._head_digests, self._drafts_dropped = {}, {}, True
        for memory in self._memories:
            memory.release(keep=level == 1)
        with contextlib.suppress(AttributeError):  # only glibc has it, and only glibc needs it
            ctypes.CDLL(None).malloc_trim(0)

    def wake_weights(self) -> None:
        for memory in self._memories:
            memory.restore()

    def reload_drafts(self) -> Iterator[None]:
        """After `wake_weights`. It reads a little at a time."""
        for draft in self._models[1:] if self._drafts_dropped else ():
            table = draft.weights
            assert table
            update = CheckpointUpdate(table, table.place_checkpoint(table.origin))
            while update.read_next():
                yield
        self._drafts_dropped = False

    def wake_kv_cache(self) -> None:
        """After the weights, since a GPU runs the model to capture its graphs."""
        make_pool(self._backend, self._models, self._pool_plan, self._pool_size)

    def begin_update(self, source: list[TensorSpec] | str | None, outdated: bool) -> str | None:
        """Check the tensors that will be sent, or a checkpoint's, or with None the last one's.
        Nothing changes yet. If `outdated`, none of the present weights may stay.

        Return the checkpoint's path, if another core could catch up by reading it.
        """
        if not (table := self._models[0].weights):
            raise InvalidRequestError(
                "This model runs through transformers' modules, whose weights cannot be updated. "
                "Start a core with the new checkpoint.",
                "weights",
            )
        if isinstance(source, list):
            self._reading, self._update = None, SentUpdate(table, source)
        else:
            self._reading = self._checkpoint(table, source)
            self._update = CheckpointUpdate(table, table.place_checkpoint(self._reading))
        self._spoiled = set(table.slots) if outdated else self._update.slots
        return os.path.abspath(self._reading.path) if self._reading else None

    def write(self, name: str, first_row: int, content: bytes) -> None:
        if not isinstance(self._update, SentUpdate):
            raise InvalidRequestError("This update reads a checkpoint: call read_weights.")
        self._spoil()
        self._update.write(name, first_row, content)

    def read_next(self) -> bool:
        """Read a little more of the checkpoint. Return False once nothing is left."""
        if not isinstance(self._update, CheckpointUpdate):
            raise InvalidRequestError("This update lists its tensors: call write_weights.")
        self._spoil()
        return self._update.read_next()

    def digest_after_update(self) -> str | None:
        """The `weights` in the fingerprint of a core launched with the same tensors. None if some
        will be missing."""
        table = self._models[0].weights
        assert table and self._update
        self._spoil()
        digests = self._digests | self._update.digests()
        if len(digests) < len(table.slots):
            return None
        return table.model_digest(digests)

    def finish_update(self) -> None:
        assert self._update
        self._spoil()
        self._digests |= self._update.digests()
        self._head_digests |= self._update.head_digests()
        self._last_checkpoint = self._reading or self._last_checkpoint
        self.cancel_update()

    def cancel_update(self) -> None:
        """If a row was written, all of the update's tensors stay missing."""
        self._update, self._reading, self._spoiled = None, None, set()

    def call_extension(self, method: str, args: list[Any], kwargs: dict[str, Any]) -> object:
        return self._extension.call(method, args, kwargs)

    def _checkpoint(self, table: WeightTable, path: str | None) -> Checkpoint:
        if path is None:
            return self._last_checkpoint or table.origin
        if not (found := Checkpoint.local(path)):  # a hub name would hold the loop for a download
            checks.refuse(
                "weights", "a checkpoint's folder or GGUF file on the core's machine", path
            )
        return found

    def _drop_encodings(self) -> None:
        for drop in self._cache_droppers:
            drop()

    def _spoil(self) -> None:
        if self._spoiled:
            self._drop_encodings()
            self._digests = {k: v for k, v in self._digests.items() if k not in self._spoiled}
            self._spoiled = set()
