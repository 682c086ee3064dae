"""Adding up the ranks' parts, by torch.distributed: NCCL among GPUs and gloo among CPUs.

An all-reduce adds in an order that depends on where in the tensor a value lies, and so on the
batch. Here every rank gathers all the parts, and adds them in the order of the ranks.
"""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Generic, NoReturn

import torch
from torch import distributed
from torch.distributed import FileStore  # type: ignore[attr-defined]
from torch.utils.dlpack import from_dlpack

from engine_core.backends.interface import Backend, Tensor
from engine_core.models.buffer import Buffer

Gather = Callable[[torch.Tensor], torch.Tensor]
"""From one rank's [rows, width] to every rank's, [ranks, rows, width]."""

_NEVER = timedelta(days=20)  # rank 0 watches its children, and its watchdog watches a step


class OrderedSums(Generic[Tensor]):
    def __init__(
        self, backend: Backend[Tensor], width: int, rank: int, size: int, gather: Gather
    ) -> None:
        self.rank, self.size, self._gather = rank, size, gather
        self._parts = Buffer(backend, width)

    def add_up(
        self, add_part: Callable[[Tensor], None] | None, out: Tensor, *, accumulate: bool
    ) -> None:
        result = from_dlpack(out)
        part = self._parts.first(len(result))
        own = from_dlpack(part).zero_()
        if add_part:
            add_part(part)
        total, *others = self._gather(own.contiguous())
        for other in others:
            total += other
        if accumulate:
            result += total
        else:
            result.copy_(total)


class ProcessGroup:
    """`broken` is called, with the library's words, when another rank cannot be reached."""

    def __init__(self, rank: int, size: int, store: int, broken: Callable[[str], NoReturn]) -> None:
        self._rank, self._size, self._store, self._broken = rank, size, store, broken

    def join(self, backend: Backend[Tensor]) -> None:
        """Returns when every rank has called it."""
        # Left alone, both libraries listen on an address that other machines can reach.
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        probe = backend.empty(1)
        device = from_dlpack(probe).device
        on_gpu = device.type == "cuda"
        if not isinstance(probe, torch.Tensor):  # torch's threads would spin on the kernels' cores
            torch.set_num_threads(1)
        try:
            distributed.init_process_group(
                "nccl" if on_gpu else "gloo",
                # The file has no name, so that none is left however the ranks end.
                store=FileStore(f"/proc/self/fd/{self._store}", self._size),
                rank=self._rank,
                world_size=self._size,
                timeout=_NEVER,
                device_id=device if on_gpu else None,
            )
        except RuntimeError as error:
            self._broken(str(error))
        # NCCL takes its memory at the first exchange, which must come before the pool is sized.
        self.gather(torch.zeros(1, 1, device=device))

    def gather(self, part: torch.Tensor) -> torch.Tensor:
        parts = part.new_empty(self._size, *part.shape)
        try:
            distributed.all_gather(list(parts), part)
        except RuntimeError as error:
            self._broken(str(error))
        return parts
