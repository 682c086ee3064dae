"""Memory that torch holds: weights that can be given back in sleep, and views of the pool."""

import math
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from engine_core.backends.batch import Batch
from engine_core.backends.pages import KvPlace, StatePlace

Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]


class _Released(NamedTuple):
    tensor: Tensor
    shape: tuple[int, ...]
    copy: Tensor | None  # on the host


class TorchMemory:
    """Each tensor keeps its identity and gets a new address, so recorded passes must be dropped."""

    def __init__(self, allocate: Allocate, *, on_host: bool) -> None:
        self._allocate, self._on_host = allocate, on_host
        self._tensors: list[weakref.ref[Tensor]] = []
        self._released: list[_Released] = []

    def new(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        # A view would keep its base alive, and `data` has no base.
        return self.adopt(self._allocate(shape, dtype).data)

    def adopt(self, tensor: Tensor) -> Tensor:
        self._tensors.append(weakref.ref(tensor))
        return tensor

    def end_region(self) -> None:
        pass

    def release(self, *, keep: bool) -> None:
        if keep and self._on_host:
            return
        if not keep:
            self._released = [each._replace(copy=None) for each in self._released]
        for reference in self._tensors:
            if (tensor := reference()) is not None and tensor.numel():
                copy = tensor.detach().to("cpu", copy=True) if keep else None
                self._released.append(_Released(tensor, tuple(tensor.shape), copy))
                tensor.data = tensor.new_empty(0)
        torch.cuda.empty_cache()  # which does nothing in a process that has used no GPU

    def restore(self) -> None:
        while self._released:  # so that it can go on after running out of memory
            tensor, shape, copy = self._released[-1]
            tensor.data = self._allocate(shape, tensor.dtype)
            if copy is not None:
                tensor.data.copy_(copy)
            self._released.pop()


def kv_blocks(place: KvPlace, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """A layer's part of every page, as [pages, *shape]."""
    pages: Tensor = place.memory.view(dtype)
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    start = (place.offset or 0) // dtype.itemsize
    if start + math.prod(shape) > pages.shape[1]:
        raise ValueError("A KV cache does not fit its pages.")
    return pages.as_strided((len(pages), *shape), (pages.shape[1], *strides), start)


def read_state(place: StatePlace, batch: Batch, sequence: int) -> Tensor:
    """A copy of the state that a sequence starts from, as [pieces, floats]."""
    assert batch.states
    if (slot := batch.states.reads[sequence]) < 0:
        return torch.zeros(len(place.pieces), place.floats, device=place.memory.device)
    return torch.stack(_pieces(place, batch, slot))


def write_state(place: StatePlace, batch: Batch, row: int, state: Tensor) -> None:
    """Keep the state after a row, if the batch asks for that."""
    assert batch.states
    if (slot := batch.states.writes[row]) >= 0:
        values = state.reshape(-1, place.floats)
        for piece, own in zip(_pieces(place, batch, slot), values, strict=True):
            piece.copy_(own)


def _pieces(place: StatePlace, batch: Batch, slot: int) -> list[Tensor]:
    assert batch.states
    pages, floats = batch.states.pages[slot].tolist(), place.memory.view(torch.float32)
    return [floats[pages[page], at // 4 :][: place.floats] for page, at in place.pieces.tolist()]
