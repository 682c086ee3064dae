"""All that the kernels' launchers ask of a GPU. Work is queued on one stream and runs in order."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from engine_core.backends.interface import DTYPES, HostArray

ROW_ALIGNMENT = 16
"""Rows start at multiples of this many values. Triton compiles a kernel again for a pointer that is
aligned differently, and may then sum in another order."""


class Device(Protocol):
    name: str
    capability: int  # 90 for 9.0
    processors: int  # streaming multiprocessors
    shared_memory: int  # the most bytes that one program may use

    def free_memory(self) -> int:
        """What is left of this process's share."""

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor: ...

    def upload(self, values: HostArray, out: Tensor) -> None:
        """Queue a copy, rounded to the tensor's type. The caller may reuse `values` at once."""

    def stage(self, values: HostArray) -> Callable[[], Tensor]:
        """The host's part of an upload, on any thread. Calling the result queues the rest."""

    def download(self, tensor: Tensor) -> Callable[[], HostArray]:
        """Queue a copy. Calling the result waits for it, and for nothing that was queued later."""

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        """An empty grid compiles the kernel and runs nothing."""

    def compile(self, launches: Sequence[Callable[[], None]]) -> None:
        """Call each, perhaps twice. Their grids are empty, so they can compile side by side."""

    def matmul(self, x: Tensor, weights: Tensor, out: Tensor) -> None:
        """`x @ weights.T` by the vendor's library, which sums in an order of its own choosing."""

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Note the launches of `work`, without running them, as a function that repeats them.

        It gives back the scratch space of earlier steps, so `free_memory` then reads too high.
        """


def empty(device: Device, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    *leading, width = shape
    return device.allocate((*leading, round_up(width, ROW_ALIGNMENT)), dtype)[..., :width]


def uploaded(device: Device, values: HostArray, dtype: torch.dtype = torch.int32) -> Tensor:
    tensor = device.allocate(values.shape, dtype)
    device.upload(values, tensor)
    return tensor


def as_array(tensor: Tensor) -> HostArray:
    """A view of a tensor on the host. torch cannot hand bfloat16 to numpy by itself."""
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(DTYPES["bfloat16"])
    return tensor.numpy()


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def round_up(count: int, step: int) -> int:
    return ceil_div(count, step) * step


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def power_of_two(count: int) -> int:
    """The first that is at least `count`. Every side of a Triton tile must be one."""
    return 1 << (count - 1).bit_length()
