"""Lets torch modules work beside a backend: on its device, in its memory, and out of its way."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import transformers
from torch.utils.dlpack import from_dlpack

from engine_core.backends.interface import DTYPES, Backend, HostArray


class Bridge:
    def __init__(self, backend: Backend[Any]) -> None:
        probe = backend.empty(1)
        self.backend = backend
        self.device = from_dlpack(probe).device
        self._takes_numpy = isinstance(probe, np.ndarray)

    @property
    def arithmetic(self) -> str:
        """The code that runs transformers' modules here."""
        if self.device.type == "cpu":
            device = torch.backends.cpu.get_cpu_capability()
        else:
            device = torch.cuda.get_device_name(self.device)
        return f"torch {torch.__version__}, transformers {transformers.__version__}, {device}"

    def empty(self, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self.device)

    def lend(self, tensor: torch.Tensor) -> Any:
        """As the backend's type. If it is contiguous float32, the two share their memory."""
        tensor = tensor.detach().to(self.device, torch.float32).contiguous()
        return tensor.numpy() if self._takes_numpy else tensor

    @contextmanager
    def running(self, *, between_kernels: bool) -> Iterator[None]:
        """Both torch's threads and ours spin while they wait, and would take each other's cores.
        So where the two alternate, torch is left one thread."""
        before = torch.get_num_threads()
        alone = between_kernels and self._takes_numpy
        torch.set_num_threads(1 if alone else self.backend.threads)
        try:
            with torch.no_grad():
                yield
        finally:
            torch.set_num_threads(before)


def to_host(tensor: torch.Tensor) -> HostArray:
    """In its own type, which for bfloat16 torch cannot hand to numpy directly."""
    dtype = DTYPES[str(tensor.dtype).removeprefix("torch.")]
    return tensor.detach().cpu().contiguous().view(torch.uint8).numpy().view(dtype)
