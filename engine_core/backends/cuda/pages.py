"""Copies pages between the GPU and the host, on the steps' stream and so in order with them."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from engine_core.backends.cuda.device import Device, uploaded
from engine_core.backends.pages import Bytes


class CudaPages:
    batch_bytes = 2**25  # it passes through the scratch space of the steps
    concurrent = False

    def __init__(self, device: Device, memories: Sequence[Tensor]) -> None:
        self._device, self._memories = device, memories
        self._widths = [memory.shape[1] for memory in memories]
        self.width = sum(self._widths)

    def read(self, pages: Sequence[int]) -> Callable[[], Bytes]:
        chosen = self._indices(pages)
        rows = torch.cat([memory.index_select(0, chosen) for memory in self._memories], dim=1)
        return self._device.download(rows)

    def write(self, pages: Sequence[int], rows: Sequence[Bytes]) -> Callable[[], None]:
        upload = self._device.stage(np.stack(rows))

        @torch.inference_mode()  # the pool may have been made in that mode
        def finish() -> None:
            chosen = self._indices(pages)
            for memory, part in zip(
                self._memories, torch.split(upload(), self._widths, 1), strict=True
            ):
                memory.index_copy_(0, chosen, part)

        return finish

    def _indices(self, pages: Sequence[int]) -> Tensor:
        return uploaded(self._device, np.array(pages), torch.int64)
