"""LoRA adapters as callers name them, and which of them a frontend has loaded.

A core knows an adapter only by the digest of its contents. Names and ids never leave the frontend,
so no cache can confuse two adapters that shared one.
"""

import os
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from engine_core.client.core_client import CoreClient
from engine_core.proto import checks
from engine_core.proto.messages import AdapterRef


@dataclass(frozen=True, slots=True)
class LoRARequest:
    """Fields have vLLM's names; docs/adapters.md describes each."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]
    load_inplace: bool = False  # read the files again, whatever is loaded under this id

    def __post_init__(self) -> None:
        checks.phrase("lora_name", self.lora_name)
        checks.integer("lora_int_id", self.lora_int_id, 1)
        checks.flag("load_inplace", self.load_inplace)
        path = os.fspath(self.lora_path) if isinstance(self.lora_path, os.PathLike) else None
        object.__setattr__(self, "lora_path", checks.phrase("lora_path", path or self.lora_path))


def checked_lora(lora: object) -> LoRARequest:
    if not isinstance(lora, LoRARequest):
        checks.refuse("lora_request", "a LoRARequest", lora)
    return lora


def read_adapter(client: CoreClient, path: str) -> Future[AdapterRef]:
    """A core has a working folder of its own, so a path that exists here is made absolute. Any
    other may be a hub name, or a folder on the core's host."""
    if "\0" in path:
        checks.refuse("lora_path", "free of null characters", path)
    local = os.path.expanduser(checks.phrase("lora_path", path))
    return client.load_adapter(os.path.abspath(local) if os.path.exists(local) else path)


def release_adapter(client: CoreClient, adapter: AdapterRef, kept: Iterable[AdapterRef]) -> None:
    if all(each.digest != adapter.digest for each in kept):
        client.unload_adapter(adapter)


class LoadedAdapters:
    def __init__(self, client: CoreClient) -> None:
        self._client = client
        self._loaded: dict[int, tuple[LoRARequest, Future[AdapterRef]]] = {}
        self._loading: dict[LoRARequest, Future[AdapterRef]] = {}

    def ids(self) -> set[int]:
        return set(self._loaded)

    def find(self, lora: LoRARequest) -> Future[AdapterRef]:
        """The adapter's reference. It is loaded first, unless the same name, id and path are
        already loaded or loading."""
        if not checked_lora(lora).load_inplace:
            if lora in self._loading:
                return self._loading[lora]
            if (loaded := self._loaded.get(lora.lora_int_id)) and _same_source(loaded[0], lora):
                return loaded[1]
        return self.load(lora)

    def load(self, lora: LoRARequest) -> Future[AdapterRef]:
        """Read its files now. If that works, it replaces whatever had its id."""
        future = read_adapter(self._client, str(checked_lora(lora).lora_path))
        self._loading[lora] = future
        future.add_done_callback(partial(self._on_read, lora))
        return future

    def add(self, lora: LoRARequest) -> Future[bool]:
        """As `load`, with the result that vLLM's `add_lora` has."""
        added: Future[bool] = Future()
        added.set_running_or_notify_cancel()

        def settle(loaded: Future[AdapterRef]) -> None:
            if error := loaded.exception():
                added.set_exception(error)
            else:
                added.set_result(True)

        self.load(lora).add_done_callback(settle)
        return added

    def remove(self, lora_id: int) -> bool:
        removed = self._loaded.pop(checks.integer("lora_id", lora_id, 0), None)
        if removed:
            self._release(removed[1].result())
        return removed is not None

    def _on_read(self, lora: LoRARequest, future: Future[AdapterRef]) -> None:
        if self._loading.get(lora) is not future:
            return  # a later read of the same files has the last word
        del self._loading[lora]
        if not future.exception():
            replaced = self._loaded.get(lora.lora_int_id)
            self._loaded[lora.lora_int_id] = lora, future
            if replaced:
                self._release(replaced[1].result())

    def _release(self, adapter: AdapterRef) -> None:
        release_adapter(self._client, adapter, (each.result() for _, each in self._loaded.values()))


def _same_source(one: LoRARequest, other: LoRARequest) -> bool:
    return (one.lora_name, one.lora_path) == (other.lora_name, other.lora_path)
