"""LoRA adapters: from a path into host memory, and from there into one of the model's slots.

An adapter is known by its digest, so a folder that has changed can never pass for what it held.
"""

import dataclasses
import threading
from collections import OrderedDict
from concurrent.futures import Future
from weakref import WeakValueDictionary

import numpy as np

from engine_core.models.interface import Adapter, Adapters
from engine_core.proto.errors import InvalidRequestError
from engine_core.proto.messages import AdapterRef, EngineCoreRequest
from engine_core.runner.inputs.interface import PassInputs
from engine_core.runner.preparation import Worker
from engine_core.scheduling.plan import Plan, SequenceKey

_Name = tuple[str, str]  # a path and a digest


class AdapterCache:
    """Holds the `capacity` adapters used last, and one copy of each that a request still holds."""

    def __init__(self, adapters: Adapters, capacity: int) -> None:
        self._adapters = adapters
        self._capacity = capacity
        self._worker = Worker("adapter")
        self._lock = threading.Lock()
        self._held: WeakValueDictionary[_Name, Future[Adapter]] = WeakValueDictionary()
        self._recent: OrderedDict[_Name, Future[Adapter]] = OrderedDict()

    def load(self, path: str) -> Future[str]:
        return self._worker.submit(self._load, path)

    def unload(self, digest: str) -> None:
        with self._lock:
            for name in [name for name in self._recent if name[1] == digest]:
                del self._recent[name]

    def get(self, ref: AdapterRef) -> Future[Adapter]:
        name = ref.path, ref.digest
        with self._lock:
            read = self._held.get(name)
            if read is None or (read.done() and read.exception()):
                read = self._held[name] = self._worker.submit(self._read_again, ref)
        read.add_done_callback(lambda done: self._keep(name, done))
        return read

    def for_images(self, read: Future[Adapter]) -> Future[Adapter]:
        """What `get` gave, but failing if images cannot be read with that adapter."""

        def checked() -> Adapter:
            if (adapter := read.result()).text_only:
                raise InvalidRequestError(
                    "This adapter changes the vision tower, and only the text model can be "
                    "adapted. Send no images with it, or merge it into its model.",
                    "lora_request",
                )
            return adapter

        return self._worker.submit(checked)

    def _load(self, path: str) -> str:
        read: Future[Adapter] = Future()
        read.set_result(adapter := self._adapters.read(path))
        self._keep((path, adapter.digest), read)
        return adapter.digest

    def _read_again(self, ref: AdapterRef) -> Adapter:
        adapter = self._adapters.read(ref.path)
        if adapter.digest != ref.digest:
            raise InvalidRequestError(
                f"The adapter at {ref.path} has changed since it was loaded: its digest is "
                f"{adapter.digest}, and the request's is {ref.digest}. Load it again.",
                "adapter",
            )
        return adapter

    def _keep(self, name: _Name, read: Future[Adapter]) -> None:
        if read.exception():
            return
        with self._lock:
            self._held[name] = self._recent[name] = read
            self._recent.move_to_end(name)
            if len(self._recent) > self._capacity:
                self._recent.popitem(last=False)


class AdapterSlots:
    """The scheduler runs no more adapters at once than there are slots."""

    def __init__(self, adapters: Adapters, cache: AdapterCache, num_slots: int) -> None:
        self._adapters = adapters
        self._cache = cache
        self._num_slots = num_slots
        self._reads: dict[SequenceKey, Future[Adapter]] = {}
        self._slots: OrderedDict[str, int] = OrderedDict()  # by digest, the longest unused first

    def prepare(self, key: SequenceKey, request: EngineCoreRequest) -> Future[Adapter] | None:
        if request.adapter is None:
            return None
        read = self._reads[key] = self._cache.get(request.adapter)
        return self._cache.for_images(read) if request.mm_features else read

    def forget(self, key: SequenceKey) -> None:
        self._reads.pop(key, None)

    def add_to(self, inputs: PassInputs, plan: Plan) -> None:
        if not self._reads:
            return
        refs = [chunk.request.adapter for chunk in plan.chunks]
        users = {ref.digest: c.key for ref, c in zip(refs, plan.chunks, strict=True) if ref}
        if not users:
            return
        for digest in users.keys() & self._slots.keys():
            self._slots.move_to_end(digest)
        for digest in users.keys() - self._slots.keys():
            self._install(self._reads[users[digest]].result())
        slots = np.array([self._slots[ref.digest] if ref else -1 for ref in refs], np.int32)
        inputs.batch = dataclasses.replace(inputs.batch, adapter_slots=slots)

    def _install(self, adapter: Adapter) -> None:
        slot = len(self._slots)
        if slot == self._num_slots:
            _, slot = self._slots.popitem(last=False)
        self._adapters.install(slot, adapter)
        self._slots[adapter.digest] = slot
