"""The only code that needs a real GPU: memory, pinned copies, events and graphs."""

import gc
import subprocess
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any

import torch
import triton
from torch import Tensor

from engine_core.backends.cuda.device import as_array
from engine_core.backends.interface import HostArray
from engine_core.proto.errors import ConfigError

UNTRACKED_BYTES = 2**30
"""An allowance for what torch does not count: the CUDA context, loaded kernels and graphs."""

_only_compiling = ContextVar("only_compiling", default=False)


class Gpu:
    """Triton and torch act on the calling thread's current GPU, which need not be this one."""

    def __init__(self, index: int, memory_utilization: float) -> None:
        properties = torch.cuda.get_device_properties(index)
        self.name: str = properties.name
        if properties.major < 8:
            raise ConfigError(
                f"The {self.name} has compute capability {properties.major}.{properties.minor}, "
                "and the cuda backend needs 8.0 or more. Use --device cpu."
            )
        self.processors: int = properties.multi_processor_count
        self.capability: int = 10 * properties.major + properties.minor
        self._share = int(properties.total_memory * memory_utilization)
        self._device = torch.device("cuda", index)
        self._as_current = partial(torch.cuda.device, index)
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        torch.cuda.set_device(index)
        # torch's own stream for captures lies on whichever GPU captured first.
        self._capture_stream = torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]
        try:
            driver = triton.runtime.driver.active  # builds Triton's own launcher
        except (RuntimeError, AssertionError, subprocess.CalledProcessError) as error:
            raise ConfigError(
                "Triton could not start. It needs a C compiler and Python's headers (on Debian, "
                f"gcc and python3-dev). It said: {error}"
            ) from None
        self.shared_memory: int = driver.utils.get_device_properties(index)["max_shared_mem"]

    def free_memory(self) -> int:
        # What torch has cached counts as used: it is the scratch space of the largest step so far.
        own = self._share - torch.cuda.memory_reserved(self._device)
        free = torch.cuda.mem_get_info(self._device)[0]
        return max(min(own, free) - UNTRACKED_BYTES, 0)

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        try:
            return torch.empty(shape, dtype=dtype, device=self._device)
        except torch.OutOfMemoryError:
            wanted = torch.Size(shape).numel() * dtype.itemsize
            raise ConfigError(
                f"The {self.name} has no room for {wanted / 1e6:,.0f} MB more, beside the "
                f"{torch.cuda.memory_reserved(self._device) / 1e6:,.0f} MB that this core holds. "
                "Try a lower max_num_batched_tokens or max_num_seqs, or a smaller model. If the "
                "core was already serving, try a lower gpu_memory_utilization."
            ) from None

    @torch.inference_mode()  # or a table that was made in that mode could not be filled outside it
    def upload(self, values: HostArray, out: Tensor) -> None:
        # torch lends a pinned block again only when the copies that were queued from it are done,
        # so each step in flight has staging of its own.
        pinned = torch.empty(out.shape, dtype=out.dtype, pin_memory=True)
        as_array(pinned)[...] = values
        out.copy_(pinned, non_blocking=True)

    def stage(self, values: HostArray) -> Callable[[], Tensor]:
        with self._as_current():
            pinned = torch.from_numpy(values).pin_memory()
        return lambda: pinned.to(self._device, non_blocking=True)

    def download(self, tensor: Tensor) -> Callable[[], HostArray]:
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        pinned.copy_(tensor, non_blocking=True)
        copied = torch.cuda.current_stream(self._device).record_event()

        def wait() -> HostArray:
            copied.synchronize()
            return as_array(pinned).copy()

        return wait

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        run = partial(kernel.warmup, grid=grid) if _only_compiling.get() else kernel[grid]
        with self._as_current():
            run(*arguments, **constants)

    def compile(self, launches: Sequence[Callable[[], None]]) -> None:
        def side_by_side() -> None:
            _only_compiling.set(True)
            # In early releases of Python 3.11, a collection can spoil another thread's `ast.parse`.
            with _no_collection(), ThreadPoolExecutor() as pool, triton.AsyncCompileMode(pool):
                for launch in launches:
                    launch()

        copy_context().run(side_by_side)  # so both modes end, even after an error
        for launch in launches:  # only a launch loads a kernel, and refuses one that is too large
            launch()

    def matmul(self, x: Tensor, weights: Tensor, out: Tensor) -> None:
        torch.mm(x, weights.T, out=out)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        # Graphs run one at a time and keep nothing in their scratch space, so they share one pool.
        # torch refuses a pool whose graphs have all gone, so it is taken from a living one.
        sibling = next(iter(self._graphs), None)
        pool = None if sibling is None else sibling.pool()
        graph = torch.cuda.CUDAGraph()
        capturing = torch.cuda.graph(graph, pool, self._capture_stream, "thread_local")
        # Destroying an old graph during a capture would spoil it.
        with _no_collection(), self._as_current(), capturing:
            work()
        self._graphs.add(graph)
        return graph.replay


@contextmanager
def _no_collection() -> Iterator[None]:
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()
