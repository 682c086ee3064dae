"""A device that compiles each launch for a GPU that is not there, and runs nothing.

A launch takes Triton's own path up to the driver, so the signature and the constants are those of a
real one. Tensors have shapes and addresses but no memory, so models can be of any size, and
whatever is read from one is all ones.
"""

import re
import subprocess
import tempfile
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from engine_core.backends.cuda.device import as_array

# For each compute capability: processors, and the most shared memory that a program may have.
GPUS = {
    80: (108, 163 * 1024),
    86: (84, 99 * 1024),
    90: (132, 227 * 1024),
    100: (148, 227 * 1024),
}
_TENSOR_MEMORY_COLUMNS = 512  # of Blackwell


class Compiler:
    def __init__(self, capability):
        self.name, self.capability = f"sm_{capability}", capability
        self.processors, self.shared_memory = GPUS[capability]
        self.kernels = {}
        self._driver = SimpleNamespace(
            get_current_device=lambda: self.name,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )

    def free_memory(self):
        return 70 * 2**30

    def allocate(self, shape, dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    def upload(self, values, out):
        assert np.shape(values) == out.shape

    def download(self, tensor):
        return as_array(torch.ones(tensor.shape, dtype=tensor.dtype)).copy

    def launch(self, kernel, grid, *arguments, **constants):
        assert grid[0] < 2**31 and all(size < 2**16 for size in grid[1:])
        with patch.object(triton.runtime.driver, "_active", self._driver):
            compiled = kernel.warmup(*arguments, grid=grid, **constants)
        self.kernels[compiled.hash] = compiled
        # What Triton would refuse at a real launch.
        assert compiled.metadata.shared <= self.shared_memory, compiled.name
        assert (compiled.metadata.tmem_size or 0) <= _TENSOR_MEMORY_COLUMNS, compiled.name
        assert not compiled.metadata.global_scratch_size, compiled.name

    def compile(self, launches):
        for launch in launches:
            launch()

    def matmul(self, x, weights, out):
        torch.mm(x, weights.T, out=out)

    def capture(self, work):
        work()
        return lambda: None


def assert_no_spills(device):
    for kernel in device.kernels.values():
        assert spilled_bytes(kernel) == 0, kernel.name


def spilled_bytes(kernel):
    """How much of each thread's state did not fit in registers."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return int(re.search(r"STACK:(\d+)", usage)[1])
