"""The logic around torch's CUDA calls, with stand-ins that have their signatures."""

import gc
import threading
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import create_autospec

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from engine_core import ConfigError
from engine_core.backends.cuda.gpu import UNTRACKED_BYTES, Gpu
from engine_core.backends.cuda.language import Kernel

GIB = 2**30


@pytest.fixture
def cuda(monkeypatch):
    names = "get_device_properties set_device device Stream memory_reserved mem_get_info graph"
    for name in names.split():
        monkeypatch.setattr(torch.cuda, name, create_autospec(getattr(torch.cuda, name)))
    torch.cuda.get_device_properties.return_value = SimpleNamespace(
        name="H100",
        major=9,
        minor=0,
        multi_processor_count=132,
        total_memory=80 * GIB,
    )
    utils = SimpleNamespace(get_device_properties=lambda _: {"max_shared_mem": 227 * 1024})
    monkeypatch.setattr(triton.runtime.driver, "_active", SimpleNamespace(utils=utils))
    return torch.cuda


def test_free_memory_is_within_the_share_and_what_others_leave(cuda):
    gpu, cuda.memory_reserved.return_value = Gpu(0, 0.5), 16 * GIB
    for free, expected in (60, 24), (10, 10):
        cuda.mem_get_info.return_value = free * GIB, 80 * GIB
        assert gpu.free_memory() == expected * GIB - UNTRACKED_BYTES


def test_values_cross_through_pinned_memory_and_the_host_waits_only_when_asked(cuda, monkeypatch):
    pinned, empty = [], torch.empty

    def unpinned(*shape, pin_memory=False, **options):
        pinned.append(pin_memory)
        return empty(*shape, **options)

    with torch.inference_mode():
        gpu, tensor = Gpu(0, 0.9), torch.zeros(4, 3, dtype=torch.bfloat16)
    monkeypatch.setattr(torch, "empty", unpinned)
    monkeypatch.setattr(cuda, "current_stream", create_autospec(cuda.current_stream))
    event = cuda.current_stream.return_value.record_event.return_value
    gpu.upload(np.full((2, 3), 1 + 3 * 2**-8, np.float32), tensor[1::2])
    wait = gpu.download(tensor[:, :1])
    assert not event.synchronize.called
    assert wait().astype(np.float32).ravel().tolist() == [0, 1 + 2**-6] * 2
    assert event.synchronize.called and pinned == [True, True]


def test_an_old_gpu_is_refused(cuda):
    cuda.get_device_properties.return_value.major = 7
    with pytest.raises(ConfigError, match=r"7\.0.*needs 8\.0"):
        Gpu(0, 0.9)


def test_graphs_share_a_pool_only_while_one_of_them_lives(cuda, monkeypatch):
    pools, collecting = [], []

    class Graph:
        def replay(self): ...

        def pool(self):
            return "shared"

    def capture():
        replay = gpu.capture(lambda: collecting.append(gc.isenabled()))
        pools.append(cuda.graph.call_args.args[1])
        assert cuda.graph.call_args.args[2] is cuda.Stream.return_value
        cuda.graph.reset_mock()  # it holds its arguments
        return replay

    monkeypatch.setattr(cuda, "CUDAGraph", Graph)
    gpu = Gpu(0, 0.9)
    replays = [capture(), capture()]
    replays.clear()
    gc.collect()
    capture()
    assert pools == [None, "shared", None]
    cuda.Stream.assert_called_once_with(torch.device("cuda", 0))
    assert not any(collecting) and gc.isenabled()


def test_kernels_compile_on_other_threads_and_are_then_loaded_on_their_own_gpu(cuda, monkeypatch):
    current, compilers, loaded, grids = [0], [], [], []

    @contextmanager
    def as_current(index):
        current.append(index)
        try:
            yield
        finally:
            current.pop()

    def load_binary(name, binary, shared, device):
        loaded.append(device)
        return "module", "function", 32, 0, 1024

    @Kernel
    def fill(out, VALUE: tl.constexpr):
        tl.static_assert(VALUE > 0)
        tl.store(out, VALUE)

    monkeypatch.setattr(cuda, "device", as_current)
    monkeypatch.setattr("triton.compiler.compiler.max_shared_mem", lambda _: GIB)
    monkeypatch.setattr(
        triton.knobs.compilation, "listener", lambda **_: compilers.append(threading.get_ident())
    )
    driver = triton.runtime.driver.active
    driver.get_current_device, driver.get_current_stream = lambda: current[-1], lambda _: 0
    driver.get_current_target = lambda: GPUTarget("cuda", 90, 32)
    driver.launcher_cls = lambda *_: lambda across, *_: grids.append(across)
    driver.utils.load_binary = load_binary

    gpu, out = Gpu(3, 0.9), torch.zeros(4)
    with pytest.raises(triton.CompilationError):  # which leaves Triton as it was
        gpu.compile([partial(fill, gpu, (0,), out, VALUE=0)])
    gpu.compile([partial(fill, gpu, (0,), out, VALUE=value) for value in (1, 2)])
    assert len(compilers) == 2 and threading.get_ident() not in compilers
    assert loaded == [3, 3]
    fill(gpu, (5,), out, VALUE=2)
    assert (len(compilers), loaded, grids, current) == (2, [3, 3], [0, 0, 5], [0])
