"""Measures this machine's read bandwidth and float32 multiply-add peak, and prints them as JSON.

Bandwidth bounds the decoding of one stream, and the peak bounds prefill. It needs a C++ compiler.
"""

import ctypes
import json
import os
import platform
import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from engine_core.backends.cpu.instruction_sets import lineage, runnable_instruction_sets
from engine_core.backends.cpu.memory import reserve
from engine_core.backends.host import usable_cores
from scripts.harness import new_parser, positive

SOURCE = Path(__file__).resolve().with_suffix(".cpp")
KERNELS = SOURCE.parents[2] / "engine_core/backends/cpu/kernels"


def build_loops(instruction_set: str) -> ctypes.CDLL:
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    plain = lineage(instruction_set)[0]  # an extension adds nothing for floats
    flags = ["-std=c++17", "-O2", "-shared", "-fPIC", f"-DISA_{plain.upper()}"]
    if platform.machine() == "x86_64":
        flags.append("-march=native")  # this build never leaves the machine
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/loops.so"
        subprocess.run([*compiler, *flags, "-I", KERNELS, SOURCE, "-o", library], check=True)
        loops = ctypes.CDLL(library)
    loops.read_memory.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    loops.multiply_add.argtypes = [ctypes.c_long, ctypes.c_void_p]
    loops.multiply_add.restype = ctypes.c_double
    return loops


def rates(threads: int, work: Callable[[int], float]) -> list[float]:
    """The work a second in each of several tries. ctypes releases the GIL, so threads overlap."""
    found = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(8):
            start = time.perf_counter()
            done = sum(pool.map(work, range(threads)))
            found.append(done / (time.perf_counter() - start))
    return found


def reading(loops: ctypes.CDLL, threads: int, megabytes: int) -> list[Callable[[int], float]]:
    """Ways for a thread to read its share of some memory. Each returns the bytes that it read."""
    share = megabytes * 2**20 // threads // 4096 * 4096
    memory = reserve(share * threads)
    memory[:] = 1  # pages that were never written all map to one page of zeros

    def read(streams: int, thread: int) -> float:
        loops.read_memory(memory.ctypes.data + thread * share, share, streams)
        return share

    return [partial(read, streams) for streams in (1, 2, 4, 8)]


def measure(threads: int, megabytes: int) -> dict[str, str | float]:
    instruction_set = runnable_instruction_sets()[0]
    loops = build_loops(instruction_set)

    def multiply_add(thread: int) -> float:
        values = np.full(16, 0.5, np.float32)
        return float(loops.multiply_add(30_000_000, values.ctypes.data))

    bandwidth = max(max(rates(threads, read)) for read in reading(loops, threads, megabytes))
    return {
        "instruction_set": instruction_set,
        "threads": threads,
        "read_gb_per_s": round(bandwidth / 1e9, 1),
        "fma_gflop_per_s": round(max(rates(threads, multiply_add)) / 1e9, 1),
    }


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--threads", type=positive, default=usable_cores())
    parser.add_argument("--megabytes", type=positive, default=1024, help="to outsize the caches")
    arguments = parser.parse_args()
    print(json.dumps(measure(arguments.threads, arguments.megabytes)))


if __name__ == "__main__":
    main()
